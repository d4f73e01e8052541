"""Works out a folder's splits and classes from the names in it."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from pipetrain import InputError
from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.builtin.shared.image_files import (
    SUFFIXES,
    images_under,
    list_folder,
    printable,
    require_folder,
)
from pipetrain.toolkit import expected_task


@dataclass
class ClassLayout:
    """The splits, classes and images of a folder, and the paths that were skipped."""

    splits: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """By split and then by class, the paths of the images, relative to the root."""
    skipped: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_layout(root: Path) -> ClassLayout:
    require_folder(root)
    layout = ClassLayout()
    for split, folder in _split_folders(root, layout.skipped).items():
        classes = _class_files(root, folder, layout.skipped)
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
    folders, images = list_folder(root, strays)
    by_split: dict[str, list[Path]] = {}
    for folder in folders:
        by_split.setdefault(SPLIT_OF.get(folder.name.lower(), ""), []).append(folder)
    others = by_split.pop("", [])
    # Beside "bus" and "car", a folder "train" that holds images itself is a class.
    if not by_split or (others and not any(map(_has_class_folders, by_split.get("train", ())))):
        return {"train": root}
    if "train" not in by_split:
        raise InputError(f"{root} has {folders[0].name}/ but no train/ folder", option="root")
    for split, (first, *more) in by_split.items():
        if more:
            raise InputError(
                f"{first} and {more[0]} would both be the {split} split; keep one", option="root"
            )
    skipped += strays + images + others
    return {split: by_split[split][0] for split in ("train", "valid", "test") if split in by_split}


def _has_class_folders(folder: Path) -> bool:
    folders, images = list_folder(folder, skipped=[])
    return len(folders) > len(images)


def _class_files(root: Path, folder: Path, skipped: list[Path]) -> dict[str, list[str]]:
    folders, loose = list_folder(folder, skipped)
    skipped += loose
    classes: dict[str, list[str]] = {}
    for class_folder in folders:
        if files := [
            file.relative_to(root).as_posix() for file in images_under(class_folder, skipped)
        ]:
            # macOS writes "é" as two characters, and other systems as one.
            name = unicodedata.normalize("NFC", printable(class_folder.name))
            classes.setdefault(name, []).extend(files)
        else:
            skipped.append(class_folder)
    return dict(sorted(classes.items()))


def _require_train_classes(root: Path, layout: ClassLayout) -> None:
    train = layout.splits["train"]
    for classes in layout.splits.values():
        for name, files in classes.items():
            if name not in train:
                folder = root.joinpath(*Path(files[0]).parts[:2])
                close = [known for known in train if known.casefold() == name.casefold()]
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
