"""Checks labelled boxes against their photos, and makes the same datasets of any format."""

import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipetrain import Data, InputError
from pipetrain.toolkit import list_classes
from pipetrain.vision import Faults, Photos
from pipetrain_detection.formats.labels import Box, Labelled, Labels, shown, stem_of
from pipetrain_detection.geometry import STEPS_IN_A_PIXEL
from pipetrain_detection.preprocess import BoxPreprocess

_MOST_BOXES_IN_A_PHOTO, _MOST_LISTED = 10_000, 12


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
    stated: Sequence[str] | None,
    shape: Sequence[int],
    cache: Path | None,
    levels: tuple[float, float] | None,
    faults: Faults,
) -> Data:
    entries = _in_splits(labels.photos, faults)
    photos = Photos(labels.root, [each.file for each in entries], shape, cache, faults)
    turns = photos.turns(np.array([each.size for each in entries]).reshape(-1, 2))
    boxes: dict[int, list[Box]] = {}
    for at, (entry, (height, width)) in enumerate(zip(entries, photos.sizes.tolist(), strict=True)):
        if not height:
            continue
        if not turns[at]:
            stated_size = f"{entry.size[1]}x{entry.size[0]} pixels"
            cause = f"the labels are for {stated_size}, but {entry.file} is {width}x{height}"
            faults.add(shown(entry.place), cause)
        elif len(entry.boxes) > _MOST_BOXES_IN_A_PHOTO:
            faults.add(
                entry.file, f"it has over {_MOST_BOXES_IN_A_PHOTO:,} boxes; cut it into tiles"
            )
        else:
            placed = (
                _upright(it, width, height, turns[at], labels.are_shares) for it in entry.boxes
            )
            boxes[at] = [it for box in placed if (it := _checked(box, width, height, faults))]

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
            (numbers[it.name], *it.corners, it.is_crowd) for it in each if it.name in known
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
        notes=[_in_words(classes, counts, list(map(len, rows.values()))), *labels.notes],
    )


def _in_splits(photos: list[Labelled], faults: Faults) -> list[Labelled]:
    """In order of name, which is the same in every format. With no splits, all are for training."""
    has_train = any(photo.split == "train" for photo in photos)
    kept: dict[str, Labelled] = {}
    for photo in sorted(photos, key=lambda it: (stem_of(it.file), it.file, it.split is None)):
        photo.split = photo.split or (None if has_train else "train")
        if photo.split is None:
            if photo.file not in kept:
                faults.remark(photo.file, "Images that are in no split are not used")
        elif kept.setdefault(photo.file, photo) is not photo:
            other = shown(kept[photo.file].place)
            faults.add(shown(photo.place), f"{photo.file} has labels already, in {other}")
    return list(kept.values())


def _upright(box: Box, width: int, height: int, orientation: int, are_shares: bool) -> Box:
    """In the upright photo's pixels. `orientation` is EXIF's, for labels that need turning."""
    x1, y1, x2, y2 = box.corners
    if orientation >= 5:
        x1, y1, x2, y2 = y1, x1, y2, x2
    if are_shares:
        x1, y1, x2, y2 = x1 * width, y1 * height, x2 * width, y2 * height
    if orientation in (2, 3, 6, 7):
        x1, x2 = width - x2, width - x1
    if orientation in (3, 4, 7, 8):
        y1, y2 = height - y2, height - y1
    limited = (min(max(each, -1e9), 1e9) for each in (x1, y1, x2, y2))
    return box._replace(
        corners=tuple(round(it * STEPS_IN_A_PIXEL) / STEPS_IN_A_PIXEL for it in limited)
    )


def _checked(box: Box, width: int, height: int, faults: Faults) -> Box | None:
    """Clipped to the photo, or None if it is left out."""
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
