"""Checks labels against their photos' sizes, and puts them in the upright photos' pixels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipetrain import InputError
from pipetrain.vision import Faults, Photos, PhotoSizes
from pipetrain_detection.formats.labels import (
    MOST_BOXES_IN_A_PHOTO,
    TOO_MANY_BOXES,
    Box,
    Labelled,
    Labels,
    around,
    number,
    shown,
)
from pipetrain_detection.formats.outlines import Polygons
from pipetrain_detection.geometry import STEPS_IN_A_PIXEL
from pipetrain_detection.rules import DetectionRule


def placed(
    labels: Labels,
    shape: Sequence[int],
    cache: Path | None,
    faults: Faults,
    outlines: bool = True,
) -> tuple[Photos, dict[int, list[Box]], np.ndarray]:
    """The photos, the boxes of each valid one by its position, and the turns that labels need.

    Polygons are placed too if `outlines` is true, and nothing is clipped. Run lengths stay as they
    are.
    """
    entries = labels.photos
    photos = Photos(labels.root, [each.file for each in entries], shape, cache, faults)
    turns, boxes = _turns(labels, photos), dict[int, list[Box]]()
    for at, (entry, (height, width)) in enumerate(zip(entries, photos.sizes.tolist(), strict=True)):
        if not height:
            continue
        if not turns[at]:
            stated_size = f"{entry.size[1]}x{entry.size[0]} pixels"
            cause = f"the labels are for {stated_size}, but {entry.file} is {width}x{height}"
            faults.add(shown(entry.place), cause)
        elif len(entry.boxes) > MOST_BOXES_IN_A_PHOTO:
            faults.add(entry.file, TOO_MANY_BOXES)
        else:
            boxes[at] = []
            for box in entry.boxes:
                try:
                    box = _mended(box, labels, entry, height, width)
                    frame = width, height, int(turns[at]), labels.are_shares
                    boxes[at].append(_upright_box(box, frame, outlines))
                except ValueError:
                    faults.add(shown(box.place), "its polygon is not pairs of numbers")
    return photos, boxes, turns


def require_known_turns(labels: Labels) -> None:
    """For a starter: asks about EXIF where the run would, without decoding a photo."""
    if labels.options.exif is None and labels.tool is None:
        files = [each.file for each in labels.photos]
        _turns(labels, PhotoSizes(labels.root, files, Faults(skip=True)))


def _turns(labels: Labels, photos: PhotoSizes) -> np.ndarray:
    stated = np.array([each.size for each in labels.photos]).reshape(-1, 2)
    is_swapped = (stated == photos.sizes[:, ::-1]).all(1) & (stated[:, 0] != stated[:, 1])
    is_swapped &= photos.orientations >= 5
    exif = labels.options.exif
    # Label Studio's COCO export has the stored size beside boxes that were drawn upright.
    if exif is None and labels.tool and (labels.tool == "label_studio" or not is_swapped.any()):
        exif = "upright"
    elif exif is None and not any(
        labels.photos[at].boxes for at in np.flatnonzero(photos.orientations > 1)
    ):
        exif = "upright"  # There is nothing to turn.
    if exif is not None:
        # What is said of the boxes counts for more than what the sizes suggest.
        stated[is_swapped | (stated == photos.sizes).all(1)] = 0
    turns = photos.turns(stated, exif)
    if not (labels.are_shares or labels.options.exif):
        for at in np.flatnonzero((photos.orientations >= 5) & (turns > 0)):
            _check_frame(labels, labels.photos[at], photos.sizes[at].tolist(), turns[at] >= 5)
    return turns


def _check_frame(labels: Labels, entry: Labelled, size: Sequence[int], is_turned: bool) -> None:
    """Converters often take the size from the file, and the boxes from a viewer."""
    if (
        not DetectionRule.EXIF_BOX_CHECK.applies()
        or labels.tool == "label_studio"
        or not entry.boxes
    ):
        return
    right, bottom = around(*(box.corners for box in entry.boxes))[2:]
    height, width = size[::-1] if is_turned else size
    if (right > width + 1 or bottom > height + 1) and right <= height + 1 and bottom <= width + 1:
        raise InputError(
            f"EXIF turns {entry.file}, and its boxes fit it only if they were drawn on the "
            f"{'upright' if is_turned else 'stored'} photo, which the size in its labels denies; "
            'set exif = "upright" or "stored"',
            option="exif",
        )


def _mended(box: Box, labels: Labels, entry: Labelled, height: int, width: int) -> Box:
    """Label Studio's COCO export scales a polygon by the stored size, though a box is upright."""
    is_swapped = labels.tool == "label_studio" and entry.size == (width, height)
    if not is_swapped or labels.are_shares or not isinstance(box.outline, Polygons):
        return box
    scale = width / height, height / width
    parts = [
        [number(it) * scale[at % 2] for at, it in enumerate(each)] for each in box.outline.parts
    ]
    return box._replace(corners=around(*parts), outline=Polygons(parts))


def _upright_box(box: Box, frame: tuple[int, int, int, bool], outlines: bool) -> Box:
    if outlines and isinstance(box.outline, Polygons):
        try:
            parts = [_upright(list(map(number, part)), *frame) for part in box.outline.parts]
        except TypeError:
            raise ValueError from None
        box = box._replace(outline=Polygons(parts))
    if not box.corners:
        return box
    x1, y1, x2, y2 = _upright(box.corners, *frame)
    if frame[2] in (2, 3, 6, 7):
        x1, x2 = x2, x1
    if frame[2] in (3, 4, 7, 8):
        y1, y2 = y2, y1
    limited = (min(max(each, -1e9), 1e9) for each in (x1, y1, x2, y2))
    return box._replace(
        corners=tuple(round(it * STEPS_IN_A_PIXEL) / STEPS_IN_A_PIXEL for it in limited)
    )


def _upright(
    points: Sequence[float], width: int, height: int, orientation: int, are_shares: bool
) -> list[float]:
    """In the upright photo's pixels. `orientation` is EXIF's, for labels that need turning."""
    found: list[float] = []
    for x, y in zip(points[::2], points[1::2], strict=True):
        if orientation >= 5:
            x, y = y, x
        if are_shares:
            x, y = x * width, y * height
        found.append(width - x if orientation in (2, 3, 6, 7) else x)
        found.append(height - y if orientation in (3, 4, 7, 8) else y)
    return found
