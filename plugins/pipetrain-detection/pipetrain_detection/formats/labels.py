"""What every format is read into, and the folder that it is read from."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pipetrain import InputError
from pipetrain.vision import Faults, ImageIndex, split_named
from pipetrain_detection.formats.outlines import Outline

Place = str | Callable[[], str]
"""A file and a line. It is a function where the line is costly to find."""

_MOST_LABEL_BYTES = 2**31


class Box(NamedTuple):
    """`corners` are x1, y1, x2 and y2."""

    name: str
    corners: tuple[float, ...]
    place: Place
    is_crowd: bool = False
    outline: Outline | None = None
    """None for an object that was drawn as an upright box."""


@dataclass
class Labelled:
    """One photo, by its path from the root. `size` is the height and width in its labels."""

    file: str
    split: str | None
    boxes: list[Box] = field(default_factory=list)
    size: tuple[int, int] = (0, 0)
    place: Place = ""


@dataclass
class Labels:
    """`declared` are the classes that the files list, if they do."""

    root: Path
    photos: list[Labelled]
    declared: Collection[str] | None
    are_shares: bool = False
    """Whether corners are shares of a photo's sides, and not pixels."""
    notes: Sequence[str] = ()


class Folder:
    """The images and the other files under the root, by their paths from it."""

    def __init__(self, root: Path, faults: Faults) -> None:
        self.root, self.faults, self.images = root, faults, ImageIndex(root)

    @cached_property
    def stems(self) -> set[str]:
        return {stem_of(file).casefold() for file in self.images.files}

    def files(self, *suffixes: str) -> list[str]:
        return [file for file in self.images.others if file.lower().endswith(suffixes)]

    def read(self, file: str) -> bytes:
        path = self.root / file
        try:
            if path.stat().st_size > _MOST_LABEL_BYTES:
                raise InputError(f"{path} is over the limit of 2 GB for a file of labels")
            return path.read_bytes()
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from error

    def lines(self, file: str) -> list[tuple[str, str]]:
        """The place and text of each line that is not blank."""
        try:
            text = self.read(file).decode("utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise InputError(f"{self.root / file} is not UTF-8 text; save it in that encoding")
        numbered = enumerate(map(str.strip, text.splitlines()), 1)
        return [(f"{file}, line {number}", line) for number, line in numbered if line]

    def class_list(self) -> list[str] | None:
        """From a file with a name on each line, as labelImg and Darknet write."""
        usual = [it for it in self.files(".txt") if stem_of(it).lower() in ("classes", "labels")]
        files = [*usual, *self.files(".names", ".labels")]
        lists = {tuple(line for _, line in self.lines(file)): file for file in files}
        if len(lists) > 1:
            first, second, *_ = lists.values()
            raise InputError(f"{first} and {second} list different classes; make them the same")
        return next(map(list, lists), None)


def stem_of(file: str) -> str:
    return PurePosixPath(file).stem


def split_in(path: str) -> str | None:
    """That of the last part that names one, as "train2017" and "instances_val.json" do."""
    found = map(split_named, reversed(re.findall(r"[A-Za-z]+", path)))
    return next(filter(None, found), None)


def folder_split(file: str) -> str | None:
    """The split that one of a file's folders is named after."""
    found = (split_named(part.rstrip("0123456789_-")) for part in PurePosixPath(file).parent.parts)
    return next(filter(None, found), None)


def shown(place: Place) -> str:
    return place() if callable(place) else place


def side(value: object) -> int:
    """A stated height or width, or 0 if there is none."""
    text = str(value).strip()
    return int(float(text)) if re.fullmatch(r"[0-9]{1,9}(\.0*)?", text) else 0
