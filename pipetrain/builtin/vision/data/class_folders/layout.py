"""Works out a folder's splits and classes from the names in it."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from pipetrain import InputError
from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.builtin.shared.image_files import SUFFIXES, entries, images_under, printable
from pipetrain.toolkit import expected_task


@dataclass
class Layout:
    """The splits, classes and images that were found in a folder, and what was skipped."""

    splits: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """For each split and class, the paths of its images from the root."""
    skipped: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_layout(root: Path) -> Layout:
    if not root.is_dir():
        fault = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"{root} {fault}", option="root")
    layout = Layout()
    for split, folder in _split_folders(root, layout.skipped).items():
        classes = _classes(root, folder, layout.skipped)
        if classes:
            layout.splits[split] = classes
        elif split == "train":
            raise InputError(
                f"{folder} must hold a folder of images for each class, as in "
                f"{folder / 'cat' / '1.jpg'}, but has none ({', '.join(SUFFIXES)})",
                option="root",
            )
        else:
            layout.notes.append(
                f"{folder.name}/ has no class folders of images, so it is not used."
            )
    if expected_task() != "regression":  # Folders named by numbers may differ between splits.
        _require_train_classes(root, layout)
    return layout


def _split_folders(root: Path, skipped: list[Path]) -> dict[str, Path]:
    strays: list[Path] = []
    folders, images = entries(root, strays)
    named: dict[str, list[Path]] = {}
    for folder in folders:
        named.setdefault(SPLIT_OF.get(folder.name.lower(), ""), []).append(folder)
    others = named.pop("", [])
    # Beside "bus" and "car", a folder "train" that holds images itself is a class.
    if not named or (others and not any(map(_holds_classes, named.get("train", ())))):
        return {"train": root}
    if "train" not in named:
        raise InputError(f"{root} has {folders[0].name}/ but no train/ folder", option="root")
    for split, (first, *more) in named.items():
        if more:
            raise InputError(
                f"{first} and {more[0]} would both be the {split} split; keep one", option="root"
            )
    skipped += strays + images + others
    return {split: named[split][0] for split in ("train", "valid", "test") if split in named}


def _holds_classes(folder: Path) -> bool:
    folders, images = entries(folder, skipped=[])
    return len(folders) > len(images)


def _classes(root: Path, folder: Path, skipped: list[Path]) -> dict[str, list[str]]:
    folders, loose = entries(folder, skipped)
    skipped += loose
    classes: dict[str, list[str]] = {}
    for each in folders:
        if files := [file.relative_to(root).as_posix() for file in images_under(each, skipped)]:
            # macOS writes "é" as two characters, and other systems as one.
            name = unicodedata.normalize("NFC", printable(each.name))
            classes.setdefault(name, []).extend(files)
        else:
            skipped.append(each)
    return dict(sorted(classes.items()))


def _require_train_classes(root: Path, layout: Layout) -> None:
    train = layout.splits["train"]
    for classes in layout.splits.values():
        for name, files in classes.items():
            if name not in train:
                folder = root.joinpath(*Path(files[0]).parts[:2])
                close = [each for each in train if each.casefold() == name.casefold()]
                advice = f'rename it "{close[0]}"' if close else "add some, or remove this folder"
                raise InputError(
                    f"{folder} is a class that train has no images of; {advice}", option="root"
                )
    if len(train) == 1:
        (files,) = train.values()
        parents = {Path(file).parent for file in files}
        if len(parents) > 1:
            inner = root / os.path.commonpath(list(parents))
            layout.notes.append(
                f"All images are of one class. If the folders in {printable(str(inner))} are the "
                "classes or the splits, make that the root."
            )
