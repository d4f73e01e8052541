"""Draws each photo's outlines into one mask of classes, and makes datasets of the masks."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from pipetrain import Data, InputError
from pipetrain.toolkit import first_few, list_classes
from pipetrain.vision import (
    BACKGROUND,
    DrawnMasks,
    Faults,
    MaskPreprocess,
    paint_regions,
    turn_upright,
)
from pipetrain_detection.formats import shapes
from pipetrain_detection.formats.labels import Box, Labels
from pipetrain_detection.formats.outlines import BrushRle, CocoRle, CvatRle, Outline, Polygons
from pipetrain_detection.mask_drawing import rasterize
from pipetrain_detection.upright import upright_labels

# Change it whenever the same outlines would give other pixels.
_CACHE_VARIANT = "outlines 1"
_OUTLINE_TYPES: dict[str, type[Outline]] = {
    kind.__name__: kind for kind in (Polygons, CocoRle, CvatRle, BrushRle)
}
_MAX_CLASSES, _MAX_LISTED = 32_000, 12


def load(
    labels: Labels,
    overlap: Literal["smaller", "later"] | None,
    plain_boxes: Literal["fill", "skip"] | None,
    shape: Sequence[int],
    cache: Path | None,
    levels: tuple[float, float] | None,
    faults: Faults,
) -> Data:
    entries = labels.photos
    photos, by_photo, orientations = upright_labels(labels, shape, cache, faults, polygons=True)
    for boxes in by_photo.values():
        boxes[:] = _outlined(boxes, plain_boxes)
    classes = _classes(labels, by_photo)
    numbers = {name: number for number, name in enumerate(classes)}
    sources = {}
    for position, boxes in by_photo.items():
        size = photos.sizes[position].tolist()
        faulty = [(box, cause) for box in boxes if (cause := _fault(box, numbers, size))]
        for box, cause in faulty:
            faults.add(box.location, cause)
        # Leaving out one object would teach its pixels as background, so its photo goes too.
        if faulty:
            continue
        has_layers = labels.tool == "cvat" and entries[position].source.lower().endswith(".xml")
        in_order = overlap == "later" or (overlap is None and has_layers)
        regions = [(numbers[box.name], type(box.outline).__name__, box.outline) for box in boxes]
        source = size, int(orientations[position]), in_order, regions
        sources[position] = json.dumps(source).encode()
    masks = DrawnMasks(labels.root, sources, _draw, shape[1:], cache, _CACHE_VARIANT)
    splits: dict[str, list[int]] = {"train": [], "valid": [], "test": []}
    for position in sources:
        entry = entries[position]
        if position in masks.damaged:
            faults.add(str(entry.location) or entry.file, masks.damaged[position])
        else:
            splits[str(entry.split)].append(position)
    counts = masks.pixel_counts(splits["train"])
    if counts.keys() <= {0}:
        raise InputError(
            " ".join(["no object is left to train on.", *faults.notes()]), option="root"
        )
    shares = [
        f"{name} {counts[number] / counts.total():.1%}" for number, name in enumerate(classes)
    ]
    note = (
        f"The masks have {len(classes):,} classes, numbered from 0, with these shares of train's "
        f"pixels: {first_few(shares, _MAX_LISTED)}."
    )
    preprocess, notes = MaskPreprocess(shape), [note, *labels.notes]
    return photos.data(
        splits, masks.targets, preprocess, classes=classes, levels=levels, notes=notes
    )


def _outlined(boxes: Sequence[Box], plain_boxes: str | None) -> Iterator[Box]:
    """The objects with outlines. `plain_boxes` says what becomes of an object without one."""
    for box in boxes:
        if box.outline is not None:
            yield box
        elif plain_boxes == "fill":
            x1, y1, x2, y2 = box.corners
            yield box._replace(outline=Polygons([(x1, y1, x2, y1, x2, y2, x1, y2)]))
        elif plain_boxes is None:
            raise InputError(
                f"{box.location}: this {box.name!r:.60} has a box and no outline; set "
                'plain_boxes = "fill" to paint such boxes whole, or "skip" to leave them out',
                option="plain_boxes",
            )


def _classes(labels: Labels, objects: Mapping[int, Sequence[Box]]) -> list[str]:
    known = labels.declared or labels.trained_classes(objects)
    found = {box.name for boxes in objects.values() for box in boxes} & {*known}
    classes = list(dict.fromkeys([BACKGROUND, *(labels.options.classes or list_classes(found))]))
    if len(classes) > _MAX_CLASSES:
        raise InputError(f"it takes up to {_MAX_CLASSES:,} classes", option="classes")
    return classes


def _fault(box: Box, numbers: Mapping[str, int], size: Sequence[int]) -> str | None:
    if box.name not in numbers:
        return f"{box.name!r:.60} is an unknown class; list it in `classes`"
    if isinstance(box.outline, Polygons) and any(box.outline.parts):
        x1, y1, x2, y2 = shapes.bounding_box(*box.outline.parts)
        height, width = size
        inside = max(min(x2, width) - max(x1, 0), 0) * max(min(y2, height) - max(y1, 0), 0)
        if 2 * inside < (x2 - x1) * (y2 - y1):
            return f"its polygon lies mostly outside its image of {width}x{height} pixels"
    return None


def _draw(source: bytes) -> np.ndarray:
    (height, width), orientation, in_order, regions = json.loads(source)
    stored = (width, height) if orientation >= 5 else (height, width)

    def covered(outline: Outline) -> np.ndarray:
        # Polygons are upright already.
        if isinstance(outline, Polygons):
            return rasterize(outline, height, width)
        return turn_upright(rasterize(outline, *stored), orientation)

    if not regions:
        return np.zeros((height, width), np.uint8)
    pixels = ((number, covered(_OUTLINE_TYPES[kind](*parts))) for number, kind, parts in regions)
    return paint_regions(pixels, in_order)
