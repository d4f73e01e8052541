"""Checks labels against their photos' sizes, and converts them to the upright photos' pixels."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipetrain import InputError
from pipetrain.vision import Faults, Photos, PhotoSizes
from pipetrain_detection.formats import shapes
from pipetrain_detection.formats.labels import (
    MAX_BOXES_PER_PHOTO,
    TOO_MANY_BOXES,
    Box,
    LabelledPhoto,
    Labels,
    parse_number,
)
from pipetrain_detection.formats.outlines import Polygons
from pipetrain_detection.geometry import SUBPIXEL_STEPS
from pipetrain_detection.rules import DetectionRule


class _Frame(NamedTuple):
    """An upright photo's size, and the coordinates that its labels are in."""

    width: int
    height: int
    orientation: int
    """The EXIF orientation that turns the labels upright."""
    is_normalized: bool

    @property
    def flips_x(self) -> bool:
        return self.orientation in (2, 3, 6, 7)

    @property
    def flips_y(self) -> bool:
        return self.orientation in (3, 4, 7, 8)

    def upright(self, points: Sequence[float]) -> list[float]:
        """Converts x1, y1, x2, y2, ... to the upright photo's pixels."""
        converted: list[float] = []
        for x, y in zip(points[::2], points[1::2], strict=True):
            if self.orientation >= 5:
                x, y = y, x
            if self.is_normalized:
                x, y = x * self.width, y * self.height
            converted.append(self.width - x if self.flips_x else x)
            converted.append(self.height - y if self.flips_y else y)
        return converted


def upright_labels(
    labels: Labels, shape: Sequence[int], cache: Path | None, faults: Faults, polygons: bool
) -> tuple[Photos, dict[int, list[Box]], np.ndarray]:
    """The decoded photos, each valid photo's boxes by its position, and the labels' orientations.

    `polygons` says whether to convert outlines too. Nothing is clipped, and RLE is left alone.
    """
    photos = Photos(labels.root, [entry.file for entry in labels.photos], shape, cache, faults)
    orientations, boxes = _orientations(labels, photos), dict[int, list[Box]]()
    for position, entry in enumerate(labels.photos):
        height, width = photos.sizes[position].tolist()
        if not height:  # Photos has reported that it cannot be read.
            continue
        if not orientations[position]:
            stated_size = f"{entry.size[1]}x{entry.size[0]} pixels"
            cause = f"the labels are for {stated_size}, but {entry.file} is {width}x{height}"
            faults.add(entry.location, cause)
        elif len(entry.boxes) > MAX_BOXES_PER_PHOTO:
            faults.add(entry.file, TOO_MANY_BOXES)
        else:
            boxes[position] = []
            frame = _Frame(width, height, int(orientations[position]), labels.is_normalized)
            is_misscaled = labels.tool == "label_studio" and entry.size == (width, height)
            for box in entry.boxes:
                try:
                    box = _rescaled_polygon(box, frame) if is_misscaled else box
                    boxes[position].append(_upright_box(box, frame, polygons))
                except ValueError:
                    faults.add(box.location, "its polygon is not pairs of numbers")
    return photos, boxes, orientations


def require_known_orientations(labels: Labels) -> None:
    """Raises the run's error about EXIF for a starter, without decoding any photo."""
    if labels.options.exif is None and labels.tool is None:
        files = [photo.file for photo in labels.photos]
        _orientations(labels, PhotoSizes(labels.root, files, Faults(skip=True)))


def _orientations(labels: Labels, photos: PhotoSizes) -> np.ndarray:
    """The EXIF orientation that turns each photo's labels upright. See `PhotoSizes.turns`."""
    stated = np.array([entry.size for entry in labels.photos]).reshape(-1, 2)
    is_swapped = (stated == photos.sizes[:, ::-1]).all(1) & (stated[:, 0] != stated[:, 1])
    is_swapped &= photos.orientations >= 5
    exif, rotated = labels.options.exif, np.flatnonzero(photos.orientations > 1)
    # Label Studio's COCO export has the stored size beside boxes that were drawn upright.
    tool_decides = labels.tool and (labels.tool == "label_studio" or not is_swapped.any())
    has_rotated_boxes = any(labels.photos[position].boxes for position in rotated)
    if exif is None and (tool_decides or not has_rotated_boxes):
        exif = "upright"
    if exif is not None:
        # The option or the tool overrules what the sizes suggest.
        stated[is_swapped | (stated == photos.sizes).all(1)] = 0
    orientations = photos.turns(stated, exif)
    is_checked = DetectionRule.EXIF_BOX_CHECK.applies() and labels.tool != "label_studio"
    if is_checked and not (labels.is_normalized or labels.options.exif):
        for position in np.flatnonzero((photos.orientations >= 5) & (orientations > 0)):
            size = photos.sizes[position].tolist()
            _require_boxes_fit(labels.photos[position], size, orientations[position] >= 5)
    return orientations


def _require_boxes_fit(entry: LabelledPhoto, size: Sequence[int], is_turned: bool) -> None:
    """Converters often take the size from the stored file, and the boxes from an upright view."""
    if not entry.boxes:
        return
    right, bottom = shapes.bounding_box(*(box.corners for box in entry.boxes))[2:]
    height, width = size[::-1] if is_turned else size
    if (right > width + 1 or bottom > height + 1) and right <= height + 1 and bottom <= width + 1:
        raise InputError(
            f"EXIF rotates {entry.file}, and its boxes fit it only if they were drawn on the "
            f"{'upright' if is_turned else 'stored'} photo, which the size in its labels denies; "
            'set exif = "upright" or "stored"',
            option="exif",
        )


def _rescaled_polygon(box: Box, frame: _Frame) -> Box:
    """Label Studio's COCO export scales an upright polygon by the photo's stored size."""
    if frame.is_normalized or not isinstance(box.outline, Polygons):
        return box
    scales = frame.width / frame.height, frame.height / frame.width
    parts = [
        [parse_number(value) * scale for value, scale in zip(part, cycle(scales))]
        for part in box.outline.parts
    ]
    return box._replace(corners=shapes.bounding_box(*parts), outline=Polygons(parts))


def _upright_box(box: Box, frame: _Frame, polygons: bool) -> Box:
    if polygons and isinstance(box.outline, Polygons):
        try:
            parts = [frame.upright(list(map(parse_number, part))) for part in box.outline.parts]
        except TypeError:
            raise ValueError from None
        box = box._replace(outline=Polygons(parts))
    if not box.corners:
        return box
    x1, y1, x2, y2 = frame.upright(box.corners)
    if frame.flips_x:
        x1, x2 = x2, x1
    if frame.flips_y:
        y1, y2 = y2, y1
    limited = (min(max(value, -1e9), 1e9) for value in (x1, y1, x2, y2))
    corners = tuple(round(value * SUBPIXEL_STEPS) / SUBPIXEL_STEPS for value in limited)
    return box._replace(corners=corners)
