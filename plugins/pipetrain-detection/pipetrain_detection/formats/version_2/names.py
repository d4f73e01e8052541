"""How these versions read splits and classes from file names."""

import re
from pathlib import PurePosixPath

from pipetrain import InputError
from pipetrain.vision import split_named
from pipetrain_detection.formats.folder import ExportFolder, stem_of


def stems(folder: ExportFolder) -> set[str]:
    return {stem_of(file).casefold() for file in folder.images.files}


def class_list(folder: ExportFolder) -> list[str] | None:
    usual = [
        file for file in folder.files(".txt") if stem_of(file).lower() in ("classes", "labels")
    ]
    files = [*usual, *folder.files(".names", ".labels")]
    lists = {tuple(line for _, line in folder.lines(file)): file for file in files}
    if len(lists) > 1:
        first, second, *_ = lists.values()
        raise InputError(f"{first} and {second} list different classes; make them the same")
    return next(map(list, lists), None)


def split_in(path: str) -> str | None:
    found = map(split_named, reversed(re.findall(r"[A-Za-z]+", path)))
    return next(filter(None, found), None)


def folder_split(file: str) -> str | None:
    found = (split_named(part.rstrip("0123456789_-")) for part in PurePosixPath(file).parent.parts)
    return next(filter(None, found), None)
