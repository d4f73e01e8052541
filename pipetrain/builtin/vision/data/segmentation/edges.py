"""Works on one mask's pixels: measures where its values lie, and gives blended ones a class.

A value is a grey level or class number, or with `by_colour` a colour as 0xRRGGBB.
"""

from collections.abc import Collection, Sequence
from itertools import product

import numpy as np

from pipetrain.builtin.shared.image_decoding import LUMA
from pipetrain.builtin.shared.image_files import DamagedImage

NEAR = 24
"""JPEG and sharpening move a level or a colour by up to this much."""

_RAYS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]
_WIDEST_EDGE = 12
_LEAST_PATCH = 4


def coordinates(values: np.ndarray | Sequence[int], by_colour: bool) -> np.ndarray:
    """With a further axis, of red, green and blue, or of the one level."""
    column = np.asarray(values, np.int32)[..., None]
    return column >> np.array([16, 8, 0]) & 255 if by_colour else column


def distances(points: np.ndarray, others: np.ndarray, nth: int = 1) -> np.ndarray:
    """From each point to the `nth` nearest of the `others`, or infinity if there is none."""
    from scipy.spatial import KDTree

    return np.asarray(KDTree(others).query(points, k=[nth])[0][:, 0])


def measure(
    places: np.ndarray, values: np.ndarray, counts: np.ndarray, by_colour: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of the `values`, which `places` index: how many of its `counts` are of three kinds.

    Solid pixels have four neighbours of their own value. Joined ones have one at least, diagonals
    included. Those between lie on a slope from one neighbour to the opposite one, as a blend does.
    """
    rows, columns = np.divmod(np.flatnonzero(~_is_solid(places)), places.shape[1])
    own, padded = places[rows, columns], np.pad(places, 1, "reflect")
    around = {
        (down, across): padded[rows + 1 + down, columns + 1 + across] for down, across in _RAYS
    }
    is_joined = np.any([other == own for other in around.values()], axis=0)
    points, is_between = coordinates(values, by_colour), np.zeros(len(own), bool)
    for down, across in (0, 1), (1, 0):
        before, after = around[down, across], around[-down, -across]
        rises = np.sign(points[own] - points[before]) * np.sign(points[after] - points[own])
        is_between |= (before != own) & (after != own) & (rises >= 0).all(-1)
    joined, between = (
        np.bincount(own[it], minlength=len(values)) for it in (is_joined, is_between)
    )
    solid = counts - np.bincount(own, minlength=len(values))
    return solid, solid + joined, between


def _is_solid(pixels: np.ndarray) -> np.ndarray:
    padded = np.pad(pixels, 1, "reflect")
    sides = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return np.asarray(np.all([side == pixels for side in sides], axis=0))


def without_strays(pixels: np.ndarray, strays: Collection[int]) -> np.ndarray:
    """A stray pixel takes the value of the nearest pixel that is not one."""
    from scipy.ndimage import distance_transform_edt

    is_stray = np.isin(pixels, list(strays))
    if is_stray.all() or not is_stray.any():
        return pixels
    rows, columns = distance_transform_edt(is_stray, return_distances=False, return_indices=True)
    return np.asarray(pixels[rows, columns])


def sharpened(pixels: np.ndarray, pure: Sequence[int], by_colour: bool) -> np.ndarray:
    """Gives every pixel one of the `pure` values.

    The nearest value would not do: halfway from 0 to 255 lies 128, which would make a halo of
    another class. So a pixel on an edge chooses among the classes around it.
    """
    from scipy.spatial import KDTree

    found, places = np.unique(pixels, return_inverse=True)
    places = places.reshape(pixels.shape)
    points, targets = coordinates(found, by_colour), coordinates(pure, by_colour)
    # The quarter sends a level that is halfway between two to the lighter one.
    misses, nearest = KDTree(targets).query(points + 0.25)
    if (misses <= NEAR)[places].mean() < 0.4:
        raise DamagedImage("most of its pixels are of no class, as a photo's would be")
    chosen = nearest[places]
    if len(pure) > 2:
        gaps = distances(targets, targets, nth=2)
        is_close = misses <= np.minimum(NEAR, gaps[nearest] / 4).clip(min=0.5)
        labels = np.where(is_close, nearest, -1)[places]
        # No blend gives the darkest or lightest of each channel, so a thin line of it is sure.
        is_extreme = ((targets == targets.min(0)) | (targets == targets.max(0))).all(1)
        labels[~_is_solid(labels) & ~is_extreme[labels]] = -1
        edges = np.nonzero(labels < 0)
        own, around = places[edges], _classes_around(labels, *edges)
        chosen[edges] = _likeliest(points[own], around, targets, nearest[own])
    return np.asarray(np.take(pure, chosen), np.int32)


def foreign_colours(pixels: np.ndarray, pure: Sequence[int], is_lossy: bool) -> list[int]:
    """Those in patches that no blend of the `pure` colours gives, as a small class would have."""
    from scipy.ndimage import label
    from scipy.spatial import ConvexHull

    found, places = np.unique(pixels, return_inverse=True)
    ends = coordinates(pure, True).astype(np.float64)
    if is_lossy:
        # JPEG blurs hue more than brightness, so each hue occurs at each brightness.
        brightness = ends @ np.array(LUMA)
        shifts = (np.array([brightness.min(), brightness.max()])[:, None] - brightness)[..., None]
        ends = np.vstack([ends, *(ends + shifts).clip(0, 255)])
    # Blends fill the hull of the pure colours. A cube around each keeps it from being flat.
    cube = NEAR / 2 * np.array(list(product((-1, 1), repeat=3)))
    faces = ConvexHull((ends[:, None] + cube).reshape(-1, 3)).equations
    points, outside = coordinates(found, True), np.zeros(len(found))
    for face in faces:
        outside = np.maximum(outside, points @ face[:3] + face[3])
    is_foreign = (outside > NEAR)[places.reshape(pixels.shape)]
    patches = label(is_foreign, np.ones((3, 3)))[0]
    is_foreign &= (np.bincount(patches.ravel()) >= _LEAST_PATCH)[patches]
    return list(np.unique(pixels[is_foreign]).tolist())


def _classes_around(labels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each of these pixels, the first label that is met in each direction, or -1."""
    padded = np.pad(labels, _WIDEST_EDGE, constant_values=-1)
    around = np.full((len(rows), len(_RAYS)), -1, np.int32)
    for met, (down, across) in zip(around.T, _RAYS, strict=True):
        left = np.arange(len(rows))
        for step in range(1, _WIDEST_EDGE + 1):
            met[left] = padded[
                rows[left] + _WIDEST_EDGE + step * down,
                columns[left] + _WIDEST_EDGE + step * across,
            ]
            left = left[met[left] < 0]
    return around


def _likeliest(
    points: np.ndarray, around: np.ndarray, targets: np.ndarray, nearest: np.ndarray
) -> np.ndarray:
    """The closest of the classes around, unless the `nearest` of all explains a pixel better."""
    rows = np.arange(len(points))
    # A direction in which nothing was met repeats another.
    other = around.max(axis=1)
    around = np.where(around < 0, np.where(other < 0, nearest, other)[:, None], around)
    options = targets[around].astype(np.float32)
    closest = around[rows, np.linalg.norm(options - points[:, None], axis=2).argmin(axis=1)]
    unexplained = np.linalg.norm(points - points.clip(options.min(1), options.max(1)), axis=1)
    from_nearest = np.linalg.norm(points - targets[nearest], axis=1)
    return np.where(from_nearest < unexplained, nearest, closest)
