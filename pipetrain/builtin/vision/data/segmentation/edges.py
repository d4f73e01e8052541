"""Pixel operations on one mask: counts kinds of pixels, and gives blended pixels a class.

A value is a grey level or a class number, or with `by_color` a colour packed as 0xRRGGBB.
"""

from collections.abc import Collection, Sequence
from itertools import product

import numpy as np

from pipetrain.builtin.shared.image_decoding import LUMA
from pipetrain.builtin.shared.image_files import DamagedImage

TOLERANCE = 24
"""JPEG and sharpening move a level or a colour by up to this much."""

_DIRECTIONS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]
_MAX_EDGE_WIDTH = 12
_MIN_PATCH_PIXELS = 4


def coordinates(values: np.ndarray | Sequence[int], by_color: bool) -> np.ndarray:
    """The values as points, with a last axis of red, green and blue, or of the grey level."""
    column = np.asarray(values, np.int32)[..., None]
    return column >> np.array([16, 8, 0]) & 255 if by_color else column


def distances(points: np.ndarray, others: np.ndarray, nth: int = 1) -> np.ndarray:
    """From each point to the `nth` nearest of the `others`, or infinity if there is none."""
    from scipy.spatial import KDTree

    return np.asarray(KDTree(others).query(points, k=[nth])[0][:, 0])


def count_pixel_kinds(
    indices: np.ndarray, values: np.ndarray, counts: np.ndarray, by_color: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of the `values`, how many of its pixels are solid, joined and between.

    `indices` is the mask as indices into `values`, and `counts` has each value's pixel count. A
    solid pixel has the same value as its four neighbours. A joined pixel shares it with at least
    one of its eight neighbours. A pixel is between if its value lies between those of two opposite
    neighbours, as a blend's does.
    """
    rows, columns = np.divmod(np.flatnonzero(~_is_solid(indices)), indices.shape[1])
    center, padded = indices[rows, columns], np.pad(indices, 1, "reflect")
    around = {
        (down, across): padded[rows + 1 + down, columns + 1 + across]
        for down, across in _DIRECTIONS
    }
    is_joined = np.any([neighbor == center for neighbor in around.values()], axis=0)
    points, is_between = coordinates(values, by_color), np.zeros(len(center), bool)
    for down, across in (0, 1), (1, 0):
        before, after = around[down, across], around[-down, -across]
        rises = np.sign(points[center] - points[before]) * np.sign(points[after] - points[center])
        is_between |= (before != center) & (after != center) & (rises >= 0).all(-1)
    joined = np.bincount(center[is_joined], minlength=len(values))
    between = np.bincount(center[is_between], minlength=len(values))
    solid = counts - np.bincount(center, minlength=len(values))
    return solid, solid + joined, between


def _is_solid(pixels: np.ndarray) -> np.ndarray:
    padded = np.pad(pixels, 1, "reflect")
    sides = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return np.asarray(np.all([side == pixels for side in sides], axis=0))


def replace_strays(pixels: np.ndarray, strays: Collection[int]) -> np.ndarray:
    """Gives each pixel with a stray value the value of the nearest other pixel."""
    from scipy.ndimage import distance_transform_edt

    is_stray = np.isin(pixels, list(strays))
    if is_stray.all() or not is_stray.any():
        return pixels
    rows, columns = distance_transform_edt(is_stray, return_distances=False, return_indices=True)
    return np.asarray(pixels[rows, columns])


def snap_to_classes(pixels: np.ndarray, class_values: Sequence[int], by_color: bool) -> np.ndarray:
    """Gives every pixel one of the `class_values`.

    Taking the nearest value is not enough: an edge between 0 and 255 passes through 128, which
    would draw a halo of that class. So a pixel on an edge chooses among the classes around it.
    """
    from scipy.spatial import KDTree

    distinct, indices = np.unique(pixels, return_inverse=True)
    indices = indices.reshape(pixels.shape)
    points, class_points = coordinates(distinct, by_color), coordinates(class_values, by_color)
    # Adding a quarter breaks a tie between two classes in favour of the lighter.
    errors, nearest = KDTree(class_points).query(points + 0.25)
    if (errors <= TOLERANCE)[indices].mean() < 0.4:
        raise DamagedImage("most of its pixels are of no class, as a photo's would be")
    chosen = nearest[indices]
    if len(class_values) > 2:
        gaps = distances(class_points, class_points, nth=2)
        is_close = errors <= np.minimum(TOLERANCE, gaps[nearest] / 4).clip(min=0.5)
        labels = np.where(is_close, nearest, -1)[indices]
        # No blend is darkest or lightest in every channel, so even a thin line of that is a class.
        darkest, lightest = class_points.min(0), class_points.max(0)
        is_extreme = ((class_points == darkest) | (class_points == lightest)).all(1)
        labels[~_is_solid(labels) & ~is_extreme[labels]] = -1
        edges = np.nonzero(labels < 0)
        on_edges, around = indices[edges], _classes_around(labels, *edges)
        chosen[edges] = _likeliest_class(points[on_edges], around, class_points, nearest[on_edges])
    return np.asarray(np.take(class_values, chosen), np.int32)


def unexplained_colors(
    pixels: np.ndarray, class_values: Sequence[int], is_lossy: bool
) -> list[int]:
    """The colours of patches that no blend of the classes gives. They may be a small class."""
    from scipy.ndimage import label
    from scipy.spatial import ConvexHull

    distinct, indices = np.unique(pixels, return_inverse=True)
    corners = coordinates(class_values, True).astype(np.float64)
    if is_lossy:
        # JPEG blurs hue more than brightness, so each hue occurs at each brightness.
        brightness = corners @ np.array(LUMA)
        shifts = (np.array([brightness.min(), brightness.max()])[:, None] - brightness)[..., None]
        corners = np.vstack([corners, *(corners + shifts).clip(0, 255)])
    # Blends fill the convex hull of the classes. A cube around each class gives the hull a volume.
    cube = TOLERANCE / 2 * np.array(list(product((-1, 1), repeat=3)))
    faces = ConvexHull((corners[:, None] + cube).reshape(-1, 3)).equations
    points, outside = coordinates(distinct, True), np.zeros(len(distinct))
    for face in faces:
        outside = np.maximum(outside, points @ face[:3] + face[3])
    is_unexplained = (outside > TOLERANCE)[indices.reshape(pixels.shape)]
    patches = label(is_unexplained, np.ones((3, 3)))[0]
    is_unexplained &= (np.bincount(patches.ravel()) >= _MIN_PATCH_PIXELS)[patches]
    return list(np.unique(pixels[is_unexplained]).tolist())


def _classes_around(labels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each given pixel, the first label in each of the eight directions, or -1."""
    padded = np.pad(labels, _MAX_EDGE_WIDTH, constant_values=-1)
    around = np.full((len(rows), len(_DIRECTIONS)), -1, np.int32)
    for met, (down, across) in zip(around.T, _DIRECTIONS, strict=True):
        searching = np.arange(len(rows))
        for step in range(1, _MAX_EDGE_WIDTH + 1):
            met[searching] = padded[
                rows[searching] + _MAX_EDGE_WIDTH + step * down,
                columns[searching] + _MAX_EDGE_WIDTH + step * across,
            ]
            searching = searching[met[searching] < 0]
    return around


def _likeliest_class(
    points: np.ndarray, around: np.ndarray, class_points: np.ndarray, nearest: np.ndarray
) -> np.ndarray:
    """The closest class `around` each pixel, unless the `nearest` overall fits it better."""
    rows = np.arange(len(points))
    # A direction without a class takes that of another direction.
    other = around.max(axis=1)
    around = np.where(around < 0, np.where(other < 0, nearest, other)[:, None], around)
    candidates = class_points[around].astype(np.float32)
    closest = around[rows, np.linalg.norm(candidates - points[:, None], axis=2).argmin(axis=1)]
    unexplained = np.linalg.norm(points - points.clip(candidates.min(1), candidates.max(1)), axis=1)
    from_nearest = np.linalg.norm(points - class_points[nearest], axis=1)
    return np.where(from_nearest < unexplained, nearest, closest)
