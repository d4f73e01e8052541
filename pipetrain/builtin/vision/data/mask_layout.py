"""Finds the photos and masks of each split, and pairs them by name."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pipetrain import InputError
from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.builtin.shared.image_files import entries
from pipetrain.builtin.vision.data.faults import Faults
from pipetrain.builtin.vision.data.image_index import ImageIndex

_PHOTO_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
_MASK_ENDING = re.compile(r"[_. -](masks?|labels?|gt|seg|segmentation|l)$", re.IGNORECASE)


class Pair(NamedTuple):
    """The paths are from the root."""

    split: str
    photo: str
    mask: str


def find_pairs(root: Path, faults: Faults) -> tuple[list[Pair], list[str]]:
    """Also gives notes on what is not used."""
    if not root.is_dir():
        fault = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"{root} {fault}", option="root")
    pairs, notes = [], []
    for split, (photos, masks) in split_folders(root).items():
        if masks is None:
            if split == "train":
                raise _no_layout(root)
            notes.append(f"{photos.relative_to(root).as_posix()}/ has no masks, so it is not used.")
            continue
        indexes = ImageIndex(photos), ImageIndex(masks)
        folders = [each.relative_to(root).as_posix() for each in (photos, masks)]
        pairs += [Pair(split, *pair) for pair in _paired(*indexes, folders, faults)]
        notes += [note for each in indexes for note in each.notes]
    return pairs, notes


def split_folders(root: Path) -> dict[str, tuple[Path, Path | None]]:
    """The splits lie above images/ and masks/, or inside both, or there are none."""
    photos, masks = _child(root, _PHOTO_FOLDERS), _child(root, _MASK_FOLDERS)
    found: dict[str, tuple[Path, Path | None]] = {}
    if photos is None:
        for split, folder in _splits_in(root).items():
            # A split with no images/ of its own is one of unlabelled photos.
            found[split] = _child(folder, _PHOTO_FOLDERS) or folder, _child(folder, _MASK_FOLDERS)
            if found[split][0] == folder and found[split][1] is not None:
                raise _no_layout(root)
    elif "train" in (inner := _splits_in(photos)) and masks is not None:
        found = {split: (folder, _splits_in(masks).get(split)) for split, folder in inner.items()}
    else:
        found = {"train": (photos, masks)}
    if "train" not in found:
        raise _no_layout(root)
    return found


def _child(folder: Path, names: tuple[str, ...]) -> Path | None:
    children = {each.name.lower(): each for each in entries(folder, [])[0]}
    return next((children[name] for name in names if name in children), None)


def _splits_in(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for each in entries(folder, [])[0]:
        split = SPLIT_OF.get(each.name.lower())
        if split is not None and found.setdefault(split, each) != each:
            raise InputError(
                f"{found[split]} and {each} would both be the {split} split; keep one",
                option="root",
            )
    return {split: found[split] for split in ("train", "valid", "test") if split in found}


def _no_layout(root: Path) -> InputError:
    hint = ""
    for manifest in (*root.glob("*/.pipetrain-outputs"), *root.glob("*/*/.pipetrain-outputs")):
        if manifest.parent.name.lower() in _MASK_FOLDERS:
            hint = f". The masks there are predictions; to train on them, delete {manifest}"
    return InputError(
        f"{root} must hold images/ beside masks/, or train/images/ beside train/masks/, or "
        f"images/train/ and masks/train/{hint}",
        option="root",
    )


def _paired(
    photos: ImageIndex, masks: ImageIndex, folders: list[str], faults: Faults
) -> Iterator[tuple[str, str]]:
    mask_of: dict[str, str] = {}
    for mask in masks.files:
        stem = mask.rpartition(".")[0]
        causes = []
        for name in dict.fromkeys([stem, _MASK_ENDING.sub("", stem)]):
            try:
                photo = photos.find(name)
            except LookupError as error:
                causes.append(str(error))
                continue
            if mask_of.setdefault(photo, mask) != mask:
                faults.add(f"{folders[1]}/{mask}", f"{photo} has a mask already, {mask_of[photo]}")
            break
        else:
            is_missing = causes[0].startswith("there is no")
            cause = f"{folders[0]}/ has no image of that name" if is_missing else causes[0]
            faults.add(f"{folders[1]}/{mask}", cause)
    for photo in photos.files:
        if photo in mask_of:
            yield f"{folders[0]}/{photo}", f"{folders[1]}/{mask_of[photo]}"
        else:
            faults.add(f"{folders[0]}/{photo}", f"{folders[1]}/ has no mask of that name")
