"""Photos beside their masks, as datasets of class numbers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pipetrain import Data, InputError
from pipetrain.builtin.shared import first_few
from pipetrain.builtin.shared.image_decoding import QUARTER_TURNS, Decoded
from pipetrain.builtin.vision.data.cache.store import decode_cached
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.photos import PhotoPreprocess, Photos
from pipetrain.builtin.vision.data.segmentation.classes import VOID, Legend, Meanings, choose_legend
from pipetrain.builtin.vision.data.segmentation.layouts.read import Layout
from pipetrain.builtin.vision.data.segmentation.records import (
    FORMAT,
    GREY,
    MOST_VALUES,
    Mask,
    MaskRecord,
    encode,
    read_mask,
)
from pipetrain.builtin.vision.data.segmentation.stray_values import (
    Mending,
    choose_mending,
    jpegs_are_spoilt,
)
from pipetrain.builtin.vision.data.segmentation.targets import Masks
from pipetrain.toolkit import Rule

Exif = Literal["upright", "stored"] | None

_USUAL_IGNORE_INDEX = -100
_IS_JPEG = "it is a JPEG, which changes the values of pixels; save masks as PNG"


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


def load(
    root: Path,
    layout: Layout,
    meanings: Meanings,
    exif: Exif,
    preprocess: MaskPreprocess,
    cache: Path | None,
    levels: tuple[float, float] | None,
    faults: Faults,
) -> Data:
    pairs, meanings = layout.pairs, replace(meanings, declared=layout.declared)
    photos = Photos(root, [pair.photo for pair in pairs], preprocess.shape, cache, faults)
    files = _MaskFiles(root, layout, preprocess.shape[1:], cache, faults)
    turns = _turns(photos, files, exif or layout.exif)
    files.drop([at for at in files.records if not turns[at]])
    _require_train(files)
    notes = files.mend(meanings)
    train = _require_train(files)
    legend = choose_legend(list(files.records.values()), train, meanings)
    void = _USUAL_IGNORE_INDEX if meanings.ignore_index is None else meanings.ignore_index
    labels = {}
    for at, record in files.records.items():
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
    # Cityscapes keeps its test labels to itself, and ships blank masks in their place.
    is_blank = "test" in splits and all((labels[at] == void).all() for at in splits["test"])
    if is_blank and Rule.VOID_MASK_CHECKS.applies():
        del splits["test"]
        notes.append("The test split's masks are all void, so it is not used.")
    store = files.store
    return photos.data(
        splits,
        lambda kept: Masks(
            store.pixels, store.entries[kept], turns[kept], [labels[at] for at in kept]
        ),
        preprocess,
        classes=legend.names,
        levels=levels,
        notes=[legend.note, *notes, *layout.notes],
    )


class _MaskFiles:
    """A layout's masks in the cache. `records` has those that are not at fault, by position."""

    def __init__(
        self, root: Path, layout: Layout, size: Sequence[int], cache: Path | None, faults: Faults
    ) -> None:
        self.pairs, self.faults = layout.pairs, faults
        self._root, self._layout, self._size, self._cache = root, layout, size, cache
        self._read(range(len(self.pairs)), None)

    def _read(self, positions: Iterable[int], mending: Mending | None) -> None:
        takes_blends = Rule.MASK_EDGE_REPAIR.applies()
        draw = self._layout.draw

        def decode(content: bytes) -> Decoded:
            mask = Mask(GREY, draw(content)) if draw else read_mask(content, takes_blends)
            return encode(mending(mask) if mending else mask, self._size)

        files = [pair.source or pair.mask for pair in self.pairs]
        shape, variant = (1, *self._size), (FORMAT, takes_blends, mending)
        self.store = store = decode_cached(
            self._root.resolve(), files, shape, self._cache, decode, variant
        )
        self.records: dict[int, MaskRecord] = {}
        for at in positions:
            if at in store.damaged:
                self.drop([at], f"it cannot be read as a mask: {store.damaged[at]}")
            else:
                self.records[at] = MaskRecord(store.pixels.array, store.entries[at])

    def drop(self, positions: Iterable[int], cause: str | None = None) -> None:
        for at in positions:
            self.records.pop(at, None)
            if cause:
                self.faults.add(self.pairs[at].mask, cause)

    def mend(self, meanings: Meanings) -> list[str]:
        """Reads the masks again if they have smoothed edges or stray pixels, and says so."""
        mending = None
        if Rule.MASK_EDGE_REPAIR.applies() and meanings.edges != "exact" and not self._layout.draw:
            lossy = [at for at, record in self.records.items() if record.is_lossy]
            if lossy and jpegs_are_spoilt(list(self.records.values()), meanings):
                self.drop(lossy, _IS_JPEG)
            _require_train(self)
            if mending := choose_mending(list(self.records.values()), meanings):
                self._read(list(self.records), mending)
        too_many = [at for at, record in self.records.items() if not record.is_whole]
        self.drop(too_many, f"it has over {MOST_VALUES} different values")
        return [mending.describe()] if mending else []


def _require_train(files: _MaskFiles) -> list[MaskRecord]:
    train = [record for at, record in files.records.items() if files.pairs[at].split == "train"]
    if not train:
        said = files.faults.notes()
        raise InputError(" ".join(["no photo with a mask is left to train on.", *said]))
    return train


def _turns(photos: Photos, files: _MaskFiles, exif: Exif) -> np.ndarray:
    """The EXIF orientation that each mask needs to stand upright, or 0 if it is at fault."""
    entries = files.store.entries
    sizes, own = np.stack([entries["height"], entries["width"]], axis=1), entries["orientation"]
    # A mask with a tag of its own has been turned by that.
    is_tagged, fits = own > 1, (sizes == photos.sizes).all(1)
    if not Rule.EXIF_CHECKS.applies():
        turns, is_doubtful = photos.turns(sizes, exif), np.zeros(len(sizes), bool)
        turns[is_tagged & fits] = 1
    else:
        # They show nothing of how the others were drawn, and nor does a size that fits no photo.
        is_apart = is_tagged | ~sizes.all(1)
        turns = photos.turns(np.where(is_apart[:, None], photos.sizes + 1, sizes), exif)
        is_shown = np.isin(own, QUARTER_TURNS) & (sizes[:, 0] != sizes[:, 1])
        is_sure = (own == photos.orientations) | is_shown | (exif == "upright")
        is_doubtful = is_tagged & fits & ~is_sure
        turns[is_tagged] = (fits & is_sure)[is_tagged]
    for at in files.records:
        pair = files.pairs[at]
        if is_doubtful[at]:
            cause = (
                f"its EXIF tag turns it otherwise than {pair.photo}; remove the tag, or set exif = "
                '"upright" if the two agree as a viewer shows them'
            )
            files.faults.add(pair.mask, cause)
        elif not turns[at] and photos.sizes[at].all():
            has, wanted = (f"{width}x{height}" for height, width in (sizes[at], photos.sizes[at]))
            files.faults.add(pair.mask, f"it is {has} pixels, but {pair.photo} is {wanted}")
    return turns


def _problem(record: MaskRecord, legend: Legend) -> str | None:
    values = legend.values_of(record)
    if record.is_lossy and not legend.is_blurred and not set(values) <= {0, 255}:
        return _IS_JPEG
    if unknown := [legend.shown(value) for value in values if value not in legend.labels]:
        return (
            f"it has the unknown class {first_few(unknown, 5)}; add that to `classes`, or set "
            "`void` to it"
        )
    return None
