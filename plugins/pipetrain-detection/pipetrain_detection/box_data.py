"""Checks and clips labelled boxes, and makes datasets of them, alike for every format."""

import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipetrain import Data, InputError
from pipetrain.toolkit import first_few, list_classes
from pipetrain.vision import Faults
from pipetrain_detection.formats.labels import Box, Labels
from pipetrain_detection.formats.outlines import BrushRle
from pipetrain_detection.mask_drawing import rasterize
from pipetrain_detection.options import LabelOptions
from pipetrain_detection.preprocess import BoxPreprocess
from pipetrain_detection.upright import upright_labels

_MAX_LISTED, _MIN_PIXELS = 12, 2
_CVAT_CROWDS_NOTE = (
    "CVAT marks every mask and ellipse as a crowd. To ignore them, as pycocotools would, set "
    'crowds = "ignore".'
)


class BoxTargets:
    """One split's boxes. Each is a row of class number, four corners and the crowd flag."""

    def __init__(self, rows: Sequence[np.ndarray], sizes: np.ndarray) -> None:
        self._rows, self._sizes = np.concatenate(rows), sizes.astype(np.int64)
        self._ends = np.cumsum([0, *map(len, rows)])
        self.keys = np.array([zlib.crc32(boxes.tobytes()) for boxes in rows])

    def get_batch(self, indices: Tensor) -> dict[str, Tensor]:
        """Pads to the photo with the most boxes, with the label -1."""
        chosen = indices.numpy()
        starts, ends = self._ends[chosen], self._ends[chosen + 1]
        padded = np.zeros((len(chosen), max((ends - starts).max(), 1), 6), np.float32)
        padded[..., 0] = -1
        for photo_rows, start, end in zip(padded, starts, ends, strict=True):
            photo_rows[: end - start] = self._rows[start:end]
        rows, size = torch.from_numpy(padded), torch.from_numpy(self._sizes[chosen])
        return {
            "boxes": rows[..., 1:5] / size.flip(1).repeat(1, 2)[:, None],
            "labels": rows[..., 0].long(),
            "is_crowd": rows[..., 5] > 0,
            "size": size,
        }


def load(
    labels: Labels,
    shape: Sequence[int],
    cache: Path | None,
    levels: tuple[float, float] | None,
    faults: Faults,
) -> Data:
    entries, options = labels.photos, labels.options
    photos, by_photo, _ = upright_labels(labels, shape, cache, faults, polygons=False)
    for position, boxes in by_photo.items():
        size = photos.sizes[position].tolist()
        boxes[:] = filter(None, [_clipped(box, size, faults) for box in boxes])
    all_boxes = [box for boxes in by_photo.values() for box in boxes]
    crowd_notes = []
    if labels.tool == "cvat" and options.crowds is None and any(box.is_crowd for box in all_boxes):
        options, crowd_notes = replace(options, crowds="count"), [_CVAT_CROWDS_NOTE]

    trained = labels.trained_classes(by_photo)
    known = set(options.classes or labels.declared or trained)
    counts = Counter(box.name for box in all_boxes if box.name in known)
    classes = list(options.classes or list_classes(counts))
    is_listed = options.classes or labels.declared
    why = "it is not among the classes" if is_listed else "train has no box of it"
    for box in all_boxes:
        if box.name not in known:
            faults.add(box.location, f"{box.name!r:.60} is an unknown class: {why}")
    if not trained & known:
        raise InputError(" ".join(["no box is left to train on.", *faults.notes()]), option="root")

    numbers = {name: number for number, name in enumerate(classes)}
    rows = {position: _rows(boxes, numbers, options) for position, boxes in by_photo.items()}
    box_counts = list(map(len, rows.values()))
    splits: dict[str, list[int]] = {"train": [], "valid": [], "test": []}
    for position in rows:
        splits[str(entries[position].split)].append(position)
    return photos.data(
        splits,
        lambda kept: BoxTargets([rows[position] for position in kept], photos.sizes[kept]),
        BoxPreprocess(shape, max(box_counts)),
        classes=classes,
        levels=levels,
        notes=[
            _describe(classes, counts, box_counts),
            *_special_box_notes(by_photo.values(), options),
            *crowd_notes,
            *_tiny_box_notes(by_photo, photos.sizes, shape),
            *labels.notes,
        ],
    )


def _rows(boxes: Sequence[Box], numbers: Mapping[str, int], options: LabelOptions) -> np.ndarray:
    """Sorted, so that the order in the label files does not matter."""
    known = (box for box in boxes if box.name in numbers)
    rows = sorted((numbers[box.name], *box.corners, _is_ignored(box, options)) for box in known)
    return np.array(rows, np.float32).reshape(-1, 6)


def _is_ignored(box: Box, options: LabelOptions) -> bool:
    """An ignored box is not trained on, and neither finding nor missing it counts."""
    is_crowd = box.is_crowd and options.crowds != "count"
    return is_crowd or (box.is_difficult and options.difficult == "ignore")


def _special_box_notes(photos: Collection[list[Box]], options: LabelOptions) -> list[str]:
    def treated(how: str | None) -> str:
        return "count like any other" if how == "count" else "are neither trained on nor scored"

    boxes = list(chain.from_iterable(photos))
    crowds, difficult = sum(box.is_crowd for box in boxes), sum(box.is_difficult for box in boxes)
    outlined = sum(box.outline is not None for box in boxes)
    distinct = sum(len({(box.name, box.corners) for box in photo}) for photo in photos)
    counts = {
        f"are crowds, and {treated(options.crowds)}": crowds,
        f'are marked "difficult", and {treated(options.difficult)}': difficult,
        "are the upright boxes around outlines or rotated boxes": outlined,
        "repeat another of their photo, and count again, which lowers mAP": len(boxes) - distinct,
    }
    return [f"{count:,} box(es) {words}." for words, count in counts.items() if count]


def _tiny_box_notes(
    boxes: Mapping[int, list[Box]], sizes: np.ndarray, shape: Sequence[int]
) -> list[str]:
    count = 0
    for position, photo in boxes.items():
        y_scale, x_scale = (shape[1:] / sizes[position]).tolist()
        for x1, y1, x2, y2 in (box.corners for box in photo):
            count += min((x2 - x1) * x_scale, (y2 - y1) * y_scale) < _MIN_PIXELS
    note = (
        f"{count:,} box(es) are under {_MIN_PIXELS} pixels wide or high at this size, where a "
        "model can hardly see them. They still count; raise data.size, or use tiles."
    )
    return [note] if count else []


def _clipped(box: Box, size: Sequence[int], faults: Faults) -> Box | None:
    """The box clipped to its photo, or None if it is left out."""
    height, width = size
    if isinstance(box.outline, BrushRle):
        try:
            painted = Image.fromarray(rasterize(box.outline, height, width))
        except ValueError as error:
            faults.add(box.location, str(error))
            return None
        box = box._replace(corners=painted.getbbox() or (0, 0, 0, 0))
    x1, y1, x2, y2 = box.corners
    if 0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height:
        return box
    where = f"the box from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g})"
    left, top, right, bottom = inside = (max(x1, 0), max(y1, 0), min(x2, width), min(y2, height))
    area, kept = (x2 - x1) * (y2 - y1), max(right - left, 0) * max(bottom - top, 0)
    if x2 < x1 or y2 < y1:
        faults.add(box.location, f"{where} is empty, since it ends before it starts")
    elif not area:
        faults.remark(box.location, "Boxes that are empty are left out")
    elif kept < area / 2:
        faults.add(box.location, f"{where} lies outside its image of {width}x{height} pixels")
    else:
        # Tools that count pixels from 1 overshoot by one.
        if np.abs(np.subtract(inside, box.corners)).max() > 1:
            faults.remark(box.location, "Boxes that lie partly outside their images are clipped")
        return box._replace(corners=inside)
    return None


def _describe(classes: Sequence[str], counts: Counter[str], box_counts: Sequence[int]) -> str:
    listed = first_few([f"{name} {counts[name]:,}" for name in classes], _MAX_LISTED)
    return (
        f"Boxes: {listed}. The fullest photo has {max(box_counts):,}, and "
        f"{box_counts.count(0):,} photo(s) have none."
    )
