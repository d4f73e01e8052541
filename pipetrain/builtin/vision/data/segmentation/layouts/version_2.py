"""Pairs photos and masks as reading versions 1 and 2 did. Stored runs depend on its results."""

from pathlib import Path

from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.builtin.shared.image_files import list_folder
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex
from pipetrain.builtin.vision.data.segmentation.layouts.pairs import (
    MASK_FOLDERS,
    PHOTO_FOLDERS,
    MaskPair,
    named_images,
    pair_by_name,
)


def stored_pairs(root: Path, faults: Faults) -> tuple[list[MaskPair], list[str]] | None:
    """The pairs, and notes on unused files. None if those versions did not know the layout."""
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
            named_images(folder.relative_to(root).as_posix(), index.files)
            for folder, index in indexes.items()
        )
        mask_of = pair_by_name(photos, masks, faults)
        for photo in photos.paths.values():
            if photo in mask_of:
                pairs.append(MaskPair(split, photo, mask_of[photo]))
            else:
                faults.add(photo, f"{masks.display_name} has no mask of that name")
        notes += [note for index in indexes.values() for note in index.notes]
    return pairs, notes


def _split_folders(root: Path) -> dict[str, tuple[Path, Path | None]]:
    """Each split's photo and mask folders: SPLIT/images, images/SPLIT, or just images."""
    photos, masks = _child(root, PHOTO_FOLDERS), _child(root, MASK_FOLDERS)
    if photos is None:
        # A split without an images/ folder holds unlabelled photos.
        return {
            split: (images, _child(folder, MASK_FOLDERS))
            if (images := _child(folder, PHOTO_FOLDERS))
            else (folder, None)
            for split, folder in _splits_in(root).items()
        }
    if "train" in (inner := _splits_in(photos)) and masks is not None:
        return {split: (folder, _splits_in(masks).get(split)) for split, folder in inner.items()}
    return {"train": (photos, masks)}


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    children = {child.name.lower(): child for child in list_folder(folder, [])[0]}
    return next((children[name] for name in names if name in children), None)


def _splits_in(folder: Path) -> dict[str, Path]:
    found = {SPLIT_OF.get(child.name.lower()): child for child in list_folder(folder, [])[0]}
    return {split: found[split] for split in ("train", "valid", "test") if split in found}
