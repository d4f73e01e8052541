"""The photos and masks of a run that began with reading version 1 or 2, in its splits."""

from pathlib import Path

from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.builtin.shared.image_files import entries
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex
from pipetrain.builtin.vision.data.segmentation.layouts.pairs import (
    MASK_FOLDERS,
    PHOTO_FOLDERS,
    Pair,
    files_of,
    paired,
)


def stored_pairs(root: Path, faults: Faults) -> tuple[list[Pair], list[str]] | None:
    """Also gives notes on what is not used. None if the folder has no layout of those versions."""
    pairs, notes, folders = [], [], _split_folders(root)
    if folders.get("train", (root, None))[1] is None:
        return None
    for split, (photo_folder, mask_folder) in folders.items():
        if mask_folder is None:
            name = photo_folder.relative_to(root).as_posix()
            notes.append(f"{name}/ has no masks, so it is not used.")
            continue
        indexes = {folder: ImageIndex(folder) for folder in (photo_folder, mask_folder)}
        photos, masks = (
            files_of(folder.relative_to(root).as_posix(), index.files)
            for folder, index in indexes.items()
        )
        mask_of = paired(photos, masks, faults)
        for photo in photos.paths.values():
            if photo in mask_of:
                pairs.append(Pair(split, photo, mask_of[photo]))
            else:
                faults.add(photo, f"{masks.shown} has no mask of that name")
        notes += [note for index in indexes.values() for note in index.notes]
    return pairs, notes


def _split_folders(root: Path) -> dict[str, tuple[Path, Path | None]]:
    """The splits lie above images/ and masks/, or inside both, or there are none."""
    photos, masks = _child(root, PHOTO_FOLDERS), _child(root, MASK_FOLDERS)
    if photos is None:
        # A split with no images/ of its own is one of unlabelled photos.
        return {
            split: (own, _child(folder, MASK_FOLDERS))
            if (own := _child(folder, PHOTO_FOLDERS))
            else (folder, None)
            for split, folder in _splits_in(root).items()
        }
    if "train" in (inner := _splits_in(photos)) and masks is not None:
        return {split: (folder, _splits_in(masks).get(split)) for split, folder in inner.items()}
    return {"train": (photos, masks)}


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    children = {each.name.lower(): each for each in entries(folder, [])[0]}
    return next((children[name] for name in names if name in children), None)


def _splits_in(folder: Path) -> dict[str, Path]:
    found = {SPLIT_OF.get(each.name.lower()): each for each in entries(folder, [])[0]}
    return {split: found[split] for split in ("train", "valid", "test") if split in found}
