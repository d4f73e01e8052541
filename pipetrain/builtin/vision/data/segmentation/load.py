"""Photos beside their masks, as datasets of class numbers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pipetrain import Data, InputError
from pipetrain.builtin.shared.image_decoding import QUARTER_TURNS, DecodedImage
from pipetrain.builtin.vision.data.cache.store import decode_cached
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.options import ImageOptions
from pipetrain.builtin.vision.data.photos import PhotoPreprocess, Photos
from pipetrain.builtin.vision.data.segmentation import classes, records, stray_values
from pipetrain.builtin.vision.data.segmentation.classes import VOID, ClassOptions, LabelMap
from pipetrain.builtin.vision.data.segmentation.layouts.read import MaskLayout
from pipetrain.builtin.vision.data.segmentation.records import Mask, MaskKind, MaskRecord
from pipetrain.builtin.vision.data.segmentation.targets import MaskTargets
from pipetrain.toolkit import Rule, first_few

Exif = Literal["upright", "stored"] | None

_DEFAULT_IGNORE_INDEX = -100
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
        if self.ignore_index is None:  # Otherwise the current data has void pixels, and decides.
            self.ignore_index = state["ignore_index"]


def load(
    root: Path,
    layout: MaskLayout,
    class_options: ClassOptions,
    exif: Exif,
    preprocess: MaskPreprocess,
    options: ImageOptions,
    faults: Faults,
) -> Data:
    pairs, class_options = layout.pairs, replace(class_options, declared=layout.declared)
    photos = Photos(root, [pair.photo for pair in pairs], options.shape, options.cache, faults)
    files = _MaskFiles(root, layout, options.shape[1:], options.cache, faults)
    orientations = _mask_orientations(photos, files, exif or layout.exif)
    files.drop([position for position in files.records if not orientations[position]])
    files.require_train()
    notes = files.repair(class_options)
    train = files.require_train()
    label_map = classes.choose_label_map([*files.records.values()], train, class_options)
    ignore_index = class_options.ignore_index
    void = _DEFAULT_IGNORE_INDEX if ignore_index is None else ignore_index
    labels: dict[int, np.ndarray] = {}
    splits: dict[str, list[int]] = {}
    for position, record in files.records.items():
        values = label_map.reader.values_of(record)
        if fault := _mask_fault(values, record.is_lossy, label_map):
            faults.add(pairs[position].mask, fault)
            continue
        numbers = np.array([label_map.labels[value] for value in values], np.int32)
        labels[position] = np.where(numbers == VOID, void, numbers).astype(np.int16)
        splits.setdefault(pairs[position].split, []).append(position)
        if VOID in numbers:
            preprocess.ignore_index = void

    # Cityscapes withholds its test labels, and ships blank masks instead.
    are_blank = [(labels[position] == void).all() for position in splits.get("test", ())]
    if are_blank and all(are_blank) and Rule.VOID_MASK_CHECKS.applies():
        del splits["test"]
        notes.append("The test split's masks are all void, so it is not used.")

    def targets(positions: np.ndarray) -> MaskTargets:
        store, chosen = files.store, [labels[position] for position in positions]
        return MaskTargets(store.pixels, store.entries[positions], orientations[positions], chosen)

    notes = [label_map.note, *notes, *layout.notes]
    return photos.data(
        splits, targets, preprocess, classes=label_map.names, levels=options.levels, notes=notes
    )


class _MaskFiles:
    """A layout's masks in the cache. `records` has the masks without faults, by position."""

    def __init__(
        self,
        root: Path,
        layout: MaskLayout,
        size: Sequence[int],
        cache: Path | None,
        faults: Faults,
    ) -> None:
        self.pairs, self.faults = layout.pairs, faults
        self._root, self._layout, self._size, self._cache = root, layout, size, cache
        self._read(range(len(self.pairs)), None)

    def _read(self, positions: Iterable[int], repair: stray_values.MaskRepair | None) -> None:
        allow_blends = Rule.MASK_EDGE_REPAIR.applies()
        draw = self._layout.draw

        def decode(content: bytes) -> DecodedImage:
            if draw:
                mask = Mask(MaskKind.GRAY, draw(content))
            else:
                mask = records.read_mask(content, allow_blends)
            return records.encode_mask(repair(mask) if repair else mask, self._size)

        files = [pair.source or pair.mask for pair in self.pairs]
        shape, variant = (1, *self._size), (records.RECORD_FORMAT, allow_blends, repair)
        self.store = store = decode_cached(
            self._root.resolve(), files, shape, self._cache, decode, variant
        )
        self.records: dict[int, MaskRecord] = {}
        for position in positions:
            if position in store.damaged:
                self.drop([position], f"it cannot be read as a mask: {store.damaged[position]}")
            else:
                self.records[position] = MaskRecord(store.pixels.array, store.entries[position])

    def drop(self, positions: Iterable[int], cause: str | None = None) -> None:
        for position in positions:
            self.records.pop(position, None)
            if cause:
                self.faults.add(self.pairs[position].mask, cause)

    def require_train(self) -> list[MaskRecord]:
        """The training split's masks, of which there must be some."""
        items = self.records.items()
        train = [record for position, record in items if self.pairs[position].split == "train"]
        if not train:
            notes = self.faults.notes()
            raise InputError(" ".join(["no photo with a mask is left to train on.", *notes]))
        return train

    def repair(self, options: ClassOptions) -> list[str]:
        """Decodes the masks again if they have smoothed edges or stray pixels. Returns a note."""
        repair = None
        if Rule.MASK_EDGE_REPAIR.applies() and options.edges != "exact" and not self._layout.draw:
            lossy = [position for position, record in self.records.items() if record.is_lossy]
            if lossy and stray_values.jpeg_has_merged_classes([*self.records.values()], options):
                self.drop(lossy, _IS_JPEG)
            self.require_train()
            if repair := stray_values.choose_repair([*self.records.values()], options):
                self._read(list(self.records), repair)
        too_many = [position for position, record in self.records.items() if not record.is_complete]
        self.drop(too_many, f"it has over {records.MAX_VALUES} different values")
        return [repair.describe()] if repair else []


def _mask_orientations(photos: Photos, files: _MaskFiles, exif: Exif) -> np.ndarray:
    """The EXIF orientation that turns each mask upright, or 0 for a mask with a fault."""
    entries = files.store.entries
    sizes, tags = np.stack([entries["height"], entries["width"]], axis=1), entries["orientation"]
    # A mask with an EXIF tag was turned upright when it was decoded.
    is_tagged, fits = tags > 1, (sizes == photos.sizes).all(1)
    if not Rule.EXIF_CHECKS.applies():
        turns, is_ambiguous = photos.turns(sizes, exif), np.zeros(len(sizes), bool)
        turns[is_tagged & fits] = 1
    else:
        # Tagged and unreadable masks must not decide for the others, so they get a size that
        # does not fit their photos.
        is_uninformative = is_tagged | ~sizes.all(1)
        turns = photos.turns(np.where(is_uninformative[:, None], photos.sizes + 1, sizes), exif)
        size_confirms = np.isin(tags, QUARTER_TURNS) & (sizes[:, 0] != sizes[:, 1])
        is_sure = (tags == photos.orientations) | size_confirms | (exif == "upright")
        is_ambiguous = is_tagged & fits & ~is_sure
        turns[is_tagged] = (fits & is_sure)[is_tagged]
    for position in files.records:
        pair = files.pairs[position]
        if is_ambiguous[position]:
            cause = (
                f"its EXIF tag disagrees with that of {pair.photo}; remove the tag, or set exif = "
                '"upright" if the two agree as a viewer shows them'
            )
            files.faults.add(pair.mask, cause)
        elif not turns[position] and photos.sizes[position].all():
            actual = "{1}x{0}".format(*sizes[position])
            expected = "{1}x{0}".format(*photos.sizes[position])
            files.faults.add(pair.mask, f"it is {actual} pixels, but {pair.photo} is {expected}")
    return turns


def _mask_fault(values: Sequence[int], is_lossy: bool, label_map: LabelMap) -> str | None:
    if is_lossy and not label_map.is_thresholded and not set(values) <= {0, 255}:
        return _IS_JPEG
    if unknown := [value for value in values if value not in label_map.labels]:
        listed = first_few(list(map(label_map.reader.format, unknown)), 5)
        return f"it has the unknown class {listed}; add that to `classes`, or set `void` to it"
    return None
