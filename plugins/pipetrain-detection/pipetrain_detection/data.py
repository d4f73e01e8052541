"""Checks labelled boxes, and makes the same datasets of any format."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipetrain import Data, InputError
from pipetrain.toolkit import list_classes
from pipetrain.vision import Faults
from pipetrain_detection.formats.labels import Box, Labels, shown
from pipetrain_detection.formats.outlines import BrushRle
from pipetrain_detection.mask_drawing import pixels_of
from pipetrain_detection.options import LabelOptions
from pipetrain_detection.placing import placed
from pipetrain_detection.preprocess import BoxPreprocess

_MOST_LISTED, _LEAST_PIXELS = 12, 2
_CROWDS_OF_CVAT = (
    "CVAT marks every mask and ellipse as a crowd. To ignore them, as pycocotools would, set "
    'crowds = "ignore".'
)


class Boxes:
    """One split's targets. A box is a row of its class number, its corners and a crowd's flag."""

    def __init__(self, rows: Sequence[np.ndarray], sizes: np.ndarray) -> None:
        self._rows, self._sizes = np.concatenate(rows), sizes.astype(np.int64)
        self._ends = np.cumsum([0, *map(len, rows)])
        self.keys = np.array([zlib.crc32(each.tobytes()) for each in rows])

    def get_batch(self, indices: Tensor) -> dict[str, Tensor]:
        """Padded to the photo with the most boxes, with the label -1."""
        chosen = indices.numpy()
        starts, ends = self._ends[chosen], self._ends[chosen + 1]
        padded = np.zeros((len(chosen), max((ends - starts).max(), 1), 6), np.float32)
        padded[..., 0] = -1
        for into, start, end in zip(padded, starts, ends, strict=True):
            into[: end - start] = self._rows[start:end]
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
    photos, found_boxes, _ = placed(labels, shape, cache, faults, outlines=False)
    sizes = photos.sizes.tolist()
    boxes = {
        at: [it for box in each if (it := _checked(box, sizes[at], faults))]
        for at, each in found_boxes.items()
    }
    every = [box for each in boxes.values() for box in each]
    about_cvat = []
    if labels.tool == "cvat" and options.crowds is None and any(it.is_crowd for it in every):
        options, about_cvat = replace(options, crowds="count"), [_CROWDS_OF_CVAT]

    stated = options.classes
    trained = {box.name for at in boxes if entries[at].split == "train" for box in boxes[at]}
    known = set(stated or labels.declared or trained)
    counts = Counter(box.name for each in boxes.values() for box in each if box.name in known)
    classes = list(stated or list_classes(counts))
    numbers = {name: number for number, name in enumerate(classes)}
    why = "it is not among the classes" if stated or labels.declared else "train has no box of it"
    rows: dict[int, np.ndarray] = {}
    splits: dict[str, list[int]] = {}
    for at, each in boxes.items():
        for box in each:
            if box.name not in known:
                faults.add(shown(box.place), f"{box.name!r:.60} is an unknown class: {why}")
        found = sorted(
            (numbers[it.name], *it.corners, _is_ignored(it, options))
            for it in each
            if it.name in known
        )
        rows[at] = np.array(found, np.float32).reshape(-1, 6)
        splits.setdefault(str(entries[at].split), []).append(at)
    if not trained & known:
        raise InputError(" ".join(["no box is left to train on.", *faults.notes()]), option="root")
    return photos.data(
        {split: splits[split] for split in ("train", "valid", "test") if split in splits},
        lambda kept: Boxes([rows[at] for at in kept], photos.sizes[kept]),
        BoxPreprocess(shape, max(map(len, rows.values()))),
        classes=classes,
        levels=levels,
        notes=[
            _in_words(classes, counts, list(map(len, rows.values()))),
            *_treatments(boxes, options),
            *about_cvat,
            *_too_small(boxes, photos.sizes, shape),
            *labels.notes,
        ],
    )


def _is_ignored(box: Box, options: LabelOptions) -> bool:
    """Such a box is not trained on, and neither finding nor missing it counts."""
    is_crowd = box.is_crowd and options.crowds != "count"
    return is_crowd or (box.is_difficult and options.difficult == "ignore")


def _treatments(each_photo: Mapping[int, list[Box]], options: LabelOptions) -> list[str]:
    def treated(how: str | None) -> str:
        return "count like any other" if how == "count" else "are neither trained on nor scored"

    boxes = [box for each in each_photo.values() for box in each]
    counts = {
        f"are crowds, and {treated(options.crowds)}": sum(it.is_crowd for it in boxes),
        f'are marked "difficult", and {treated(options.difficult)}': sum(
            it.is_difficult for it in boxes
        ),
        "are the upright boxes around outlines or rotated boxes": sum(
            it.outline is not None for it in boxes
        ),
        "repeat another of their photo, and count again, which lowers mAP": sum(
            len(each) - len({(it.name, it.corners) for it in each}) for each in each_photo.values()
        ),
    }
    return [f"{count:,} box(es) {words}." for words, count in counts.items() if count]


def _too_small(
    boxes: Mapping[int, list[Box]], sizes: np.ndarray, shape: Sequence[int]
) -> list[str]:
    count = 0
    for at, each in boxes.items():
        down, across = (shape[1:] / sizes[at]).tolist()
        sides = (min((x2 - x1) * across, (y2 - y1) * down) for _, (x1, y1, x2, y2), *_ in each)
        count += sum(side < _LEAST_PIXELS for side in sides)
    note = (
        f"{count:,} box(es) are under {_LEAST_PIXELS} pixels wide or high at this size, where a "
        "model can hardly see them. They still count; raise data.size, or use tiles."
    )
    return [note] if count else []


def _checked(box: Box, size: Sequence[int], faults: Faults) -> Box | None:
    """Clipped to the photo, or None if it is left out."""
    height, width = size
    if isinstance(box.outline, BrushRle):
        try:
            painted = Image.fromarray(pixels_of(box.outline, height, width))
        except ValueError as error:
            faults.add(shown(box.place), str(error))
            return None
        box = box._replace(corners=painted.getbbox() or (0, 0, 0, 0))
    x1, y1, x2, y2 = box.corners
    if 0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height:
        return box
    where = f"the box from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g})"
    left, top, right, bottom = inside = (max(x1, 0), max(y1, 0), min(x2, width), min(y2, height))
    area, kept = (x2 - x1) * (y2 - y1), max(right - left, 0) * max(bottom - top, 0)
    if x2 < x1 or y2 < y1:
        faults.add(shown(box.place), f"{where} is empty, since it ends before it starts")
    elif not area:
        faults.remark(shown(box.place), "Boxes that are empty are left out")
    elif kept < area / 2:
        faults.add(shown(box.place), f"{where} lies outside its image of {width}x{height} pixels")
    else:
        # Tools that count pixels from 1 overshoot by one.
        if max(abs(one - other) for one, other in zip(inside, box.corners, strict=True)) > 1:
            faults.remark(
                shown(box.place), "Boxes that lie partly outside their images are clipped"
            )
        return box._replace(corners=inside)
    return None


def _in_words(classes: Sequence[str], counts: Counter[str], each_photo: Sequence[int]) -> str:
    listed = ", ".join(f"{name} {counts[name]:,}" for name in classes[:_MOST_LISTED])
    more = f", and {len(classes) - _MOST_LISTED:,} more classes" * (len(classes) > _MOST_LISTED)
    return (
        f"Boxes: {listed}{more}. The fullest photo has {max(each_photo):,}, and "
        f"{each_photo.count(0):,} photo(s) have none."
    )
