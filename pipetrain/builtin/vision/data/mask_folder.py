"""Photos beside their masks, as datasets that keep each mask at two sizes."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain import Data, InputError
from pipetrain.builtin.shared import batch_memory, first_few
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.builtin.vision.data.faults import Faults
from pipetrain.builtin.vision.data.image_cache import cached
from pipetrain.builtin.vision.data.mask_classes import VOID, Legend, Stated, Value, choose_legend
from pipetrain.builtin.vision.data.mask_layout import find_pairs
from pipetrain.builtin.vision.data.mask_records import MaskRecord, encode
from pipetrain.builtin.vision.data.photos import PhotoPreprocess, Photos

_USUAL_IGNORE_INDEX = -100


class MaskPreprocess(PhotoPreprocess):
    """Also tells the task and the losses which label void pixels have."""

    ignore_index: int | None = None

    def recipe(self) -> dict[str, Any]:
        how = (
            "Resize the output's scores to the upright photo's size, bilinearly and without "
            "aligned corners, and take each pixel's highest. A lone score above 0 means class 1."
        )
        return super().recipe() | {"output": {"how": how}}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"ignore_index": self.ignore_index}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.ignore_index is None:  # Data that has void pixels by now has set its own.
            self.ignore_index = state["ignore_index"]


@dataclass(frozen=True)
class Masks:
    """One split's masks. `labels` has, for each, the class number of each of its values."""

    pixels: MappedArray
    entries: np.ndarray
    orientations: np.ndarray
    labels: Sequence[np.ndarray]

    @property
    def keys(self) -> np.ndarray:
        """They change with a mask's file, and with what its values stand for."""
        files = self.entries["content"].copy().view("<u8").reshape(-1, 2)
        meanings = [zlib.crc32(each.tobytes()) for each in self.labels]
        return np.column_stack([files, np.array(meanings, np.uint64)])

    def get_batch(self, indices: Tensor) -> Tensor:
        # Short integers are quicker to augment, and the loader widens them afterwards.
        shape = (len(indices), *self.pixels.array.shape[1:3])
        masks = batch_memory.empty(shape, torch.int16, indices.device)
        for mask, row in zip(masks.numpy(), indices.tolist(), strict=True):
            places = self._record(row).small(self.orientations[row])
            self.labels[row].take(places, out=mask, mode="clip")
        return masks

    def full_size_targets(self, indices: Tensor) -> list[Tensor]:
        return [
            torch.from_numpy(
                self.labels[row].take(self._record(row).full_size(self.orientations[row]))
            )
            for row in indices.tolist()
        ]

    def _record(self, row: int) -> MaskRecord:
        return MaskRecord(self.pixels.array, self.entries[row])


@dataclass(frozen=True)
class Meanings:
    """What the pipeline says about the masks' values."""

    classes: Stated
    void: Value | None
    ignore_index: int | None


def load(
    root: Path,
    meanings: Meanings,
    preprocess: MaskPreprocess,
    cache: Path | None,
    levels: tuple[float, float] | None,
    faults: Faults,
) -> Data:
    pairs, notes = find_pairs(root, faults)
    photos = Photos(root, [pair.photo for pair in pairs], preprocess.shape, cache, faults)
    size = preprocess.shape[1:]
    files, read = [pair.mask for pair in pairs], partial(encode, size=size)
    store = cached(root.resolve(), files, (1, *size), cache, read, "masks")
    sizes = np.stack([store.entries["height"], store.entries["width"]], axis=1)
    turns = photos.turns(sizes)
    # A mask with an EXIF tag of its own is upright already.
    turns[(store.entries["orientation"] > 1) & (sizes == photos.sizes).all(1)] = 1

    records: dict[int, MaskRecord] = {}
    for at, pair in enumerate(pairs):
        if at in store.damaged:
            faults.add(pair.mask, f"it cannot be read as a mask: {store.damaged[at]}")
        elif turns[at]:
            records[at] = MaskRecord(store.pixels.array, store.entries[at])
        elif photos.sizes[at].all():
            own, wanted = (f"{width}x{height}" for height, width in (sizes[at], photos.sizes[at]))
            faults.add(pair.mask, f"it is {own} pixels, but {pair.photo} is {wanted}")
    train = [record for at, record in records.items() if pairs[at].split == "train"]
    if not train:
        raise InputError(" ".join(["no photo with a mask is left to train on.", *faults.notes()]))
    legend = choose_legend(
        list(records.values()), train, meanings.classes, meanings.void, meanings.ignore_index
    )
    void = _USUAL_IGNORE_INDEX if meanings.ignore_index is None else meanings.ignore_index
    labels = {}
    for at, record in records.items():
        if problem := _problem(record, legend):
            faults.add(pairs[at].mask, problem)
            continue
        found = np.array([legend.labels[value] for value in legend.values_of(record)], np.int32)
        labels[at] = np.where(found == VOID, void, found).astype(np.int16)
        if VOID in found:
            preprocess.ignore_index = void

    splits: dict[str, list[int]] = {}
    for at in labels:
        splits.setdefault(pairs[at].split, []).append(at)
    return photos.data(
        splits,
        lambda kept: Masks(
            store.pixels, store.entries[kept], turns[kept], [labels[at] for at in kept]
        ),
        preprocess,
        classes=legend.names,
        levels=levels,
        notes=[legend.note, *notes],
    )


def _problem(record: MaskRecord, legend: Legend) -> str | None:
    values = legend.values_of(record)
    if record.is_lossy and not legend.is_blurred and not set(values) <= {0, 255}:
        return "it is a JPEG, which changes the values of pixels; save masks as PNG"
    if unknown := [legend.shown(value) for value in values if value not in legend.labels]:
        return (
            f"it has the unknown class {first_few(unknown, 5)}; add that to `classes`, or set "
            "`void` to it"
        )
    return None
