"""Draws each photo's outlines into one mask of classes, and makes datasets of those."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from pipetrain import Data, InputError
from pipetrain.toolkit import list_classes
from pipetrain.vision import (
    BACKGROUND,
    DrawnMasks,
    Faults,
    MaskPreprocess,
    paint_regions,
    turn_upright,
)
from pipetrain_detection.formats.labels import Box, Labels, around, shown
from pipetrain_detection.formats.outlines import BrushRle, CocoRle, CvatRle, Outline, Polygons
from pipetrain_detection.mask_drawing import pixels_of
from pipetrain_detection.placing import placed

# Change it whenever the same outlines would give other pixels.
_CACHE = "outlines 1"
_KINDS: dict[str, type[Outline]] = {
    it.__name__: it for it in (Polygons, CocoRle, CvatRle, BrushRle)
}
_MOST_CLASSES, _MOST_LISTED = 32_000, 12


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
    photos, boxes, turns = placed(labels, shape, cache, faults)
    objects = {at: list(_outlined(each, plain_boxes)) for at, each in boxes.items()}
    classes = _classes(labels, objects)
    numbers = {name: number for number, name in enumerate(classes)}
    sources = {}
    for at, each in objects.items():
        # Leaving out one object would teach its pixels as background, so its photo goes too.
        if problems := [
            (it, cause) for it in each if (cause := _problem(it, numbers, photos.sizes[at]))
        ]:
            for box, cause in problems:
                faults.add(shown(box.place), cause)
            continue
        has_layers = labels.tool == "cvat" and entries[at].source.lower().endswith(".xml")
        in_order = overlap == "later" or (overlap is None and has_layers)
        regions = [(numbers[it.name], type(it.outline).__name__, it.outline) for it in each]
        source = photos.sizes[at].tolist(), int(turns[at]), in_order, regions
        sources[at] = json.dumps(source).encode()
    masks = DrawnMasks(labels.root, sources, _draw, shape[1:], cache, _CACHE)
    splits: dict[str, list[int]] = {"train": [], "valid": [], "test": []}
    for at in sources:
        if at in masks.damaged:
            faults.add(shown(entries[at].place) or entries[at].file, masks.damaged[at])
        else:
            splits[str(entries[at].split)].append(at)
    counts = masks.pixel_counts(splits["train"])
    if counts.keys() <= {0}:
        raise InputError(
            " ".join(["no object is left to train on.", *faults.notes()]), option="root"
        )
    listed = [
        f"{name} {counts[at] / counts.total():.1%}"
        for at, name in enumerate(classes[:_MOST_LISTED])
    ]
    note = (
        f"The masks have {len(classes):,} classes, numbered from 0, with these shares of train's "
        f"pixels: {', '.join(listed)}{', ...' * (len(classes) > _MOST_LISTED)}."
    )
    return photos.data(
        splits,
        masks.targets,
        MaskPreprocess(shape),
        classes=classes,
        levels=levels,
        notes=[note, *labels.notes],
    )


def _outlined(boxes: Sequence[Box], plain_boxes: str | None) -> Iterator[Box]:
    for box in boxes:
        if box.outline is not None:
            yield box
        elif plain_boxes == "fill":
            x1, y1, x2, y2 = box.corners
            yield box._replace(outline=Polygons([(x1, y1, x2, y1, x2, y2, x1, y2)]))
        elif plain_boxes is None:
            raise InputError(
                f"{shown(box.place)}: this {box.name!r:.60} has a box and no outline; set "
                'plain_boxes = "fill" to paint such boxes whole, or "skip" to leave them out',
                option="plain_boxes",
            )


def _classes(labels: Labels, objects: Mapping[int, Sequence[Box]]) -> list[str]:
    trained = {
        it.name for at in objects if labels.photos[at].split == "train" for it in objects[at]
    }
    found = {it.name for each in objects.values() for it in each} & {*(labels.declared or trained)}
    classes = list(dict.fromkeys([BACKGROUND, *(labels.options.classes or list_classes(found))]))
    if len(classes) > _MOST_CLASSES:
        raise InputError(f"it takes up to {_MOST_CLASSES:,} classes", option="classes")
    return classes


def _problem(box: Box, numbers: Mapping[str, int], size: np.ndarray) -> str | None:
    if box.name not in numbers:
        return f"{box.name!r:.60} is an unknown class; list it in `classes`"
    if isinstance(box.outline, Polygons) and any(box.outline.parts):
        x1, y1, x2, y2 = around(*box.outline.parts)
        height, width = size.tolist()
        inside = max(min(x2, width) - max(x1, 0), 0) * max(min(y2, height) - max(y1, 0), 0)
        if 2 * inside < (x2 - x1) * (y2 - y1):
            return f"its polygon lies mostly outside its image of {width}x{height} pixels"
    return None


def _draw(source: bytes) -> np.ndarray:
    (height, width), orientation, in_order, regions = json.loads(source)
    stored = (width, height) if orientation >= 5 else (height, width)

    def covered(outline: Outline) -> np.ndarray:
        # Polygons have been turned already.
        if isinstance(outline, Polygons):
            return pixels_of(outline, height, width)
        return turn_upright(pixels_of(outline, *stored), orientation)

    if not regions:
        return np.zeros((height, width), np.uint8)
    return paint_regions(
        ((number, covered(_KINDS[kind](*parts))) for number, kind, parts in regions), in_order
    )
