"""The types that every format is read into, and the parsing of numbers that the readers share."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipetrain.vision import Subset, splits_in
from pipetrain_detection.formats.outlines import BrushRle, CvatRle, Outline
from pipetrain_detection.options import LabelOptions


class LazyLocation:
    """A file and a line that are costly to find, and so are found only for a message."""

    def __init__(self, find: Callable[..., str], *arguments: object) -> None:
        self._find, self._arguments = find, arguments

    def __str__(self) -> str:
        return self._find(*self._arguments)


Location = str | LazyLocation

MAX_BOXES_PER_PHOTO = 10_000
TOO_MANY_BOXES = f"it has over {MAX_BOXES_PER_PHOTO:,} boxes; cut it into tiles"


class Box(NamedTuple):
    """One labelled object. `name` is its class, and `corners` are x1, y1, x2 and y2."""

    name: str
    corners: tuple[float, ...]
    location: Location
    is_crowd: bool = False
    outline: Outline | None = None
    """None for an object that was drawn as an upright box."""
    is_difficult: bool = False


@dataclass
class LabelledPhoto:
    """A photo's path and objects. `size` is the height and width that its labels state."""

    file: str
    boxes: list[Box] = field(default_factory=list)
    size: tuple[int, int] = (0, 0)
    location: Location = ""
    source: str = ""
    """The photo's label file, if it has one."""
    annotator: Collection[str] | None = None
    """The annotator's id and email, from a tool in which several people may label one photo."""
    subset: str = ""
    """The subset that the labels put the photo in, if any."""
    split: str | None = None


@dataclass
class Labels:
    """All labels of a folder. `declared` are the classes that the files list, if they do."""

    root: Path
    photos: list[LabelledPhoto]
    declared: Collection[str] | None
    is_normalized: bool = False
    """Whether coordinates run from 0 to 1 across a photo, instead of being pixels."""
    notes: Sequence[str] = ()
    subsets: Sequence[Subset] = ()
    tool: str | None = None
    """Which of cvat, label_studio and ultralytics wrote the labels, if known. All obey EXIF."""
    options: LabelOptions = field(default_factory=LabelOptions)

    def has_valid_split(self) -> bool:
        return any(photo.split == "valid" for photo in self.photos)

    def trained_classes(self, boxes: Mapping[int, Sequence[Box]]) -> set[str]:
        """The classes in the training split, given each photo's `boxes` by its position."""
        train = (position for position in boxes if self.photos[position].split == "train")
        return {box.name for position in train for box in boxes[position]}

    def has_outlines(self) -> bool:
        return any(box.outline is not None for photo in self.photos for box in photo.boxes)

    def are_painted(self) -> bool:
        """Whether every object was drawn with a brush. CVAT's COCO export calls those crowds."""
        return {
            isinstance(box.outline, BrushRle | CvatRle) or (self.tool == "cvat" and box.is_crowd)
            for photo in self.photos
            for box in photo.boxes
        } == {True}


def subsets_of(photos: Iterable[LabelledPhoto]) -> list[Subset]:
    """Groups photos by their stated subset, or else by their label file."""
    groups: dict[tuple[str, str], list[str]] = {}
    for photo in photos:
        # "training/val.json" is for validation.
        file_name = photo.source.rpartition("/")[2]
        name = photo.subset or (file_name if splits_in(file_name) else photo.source)
        groups.setdefault((name, photo.source), []).append(photo.file)
    return [Subset(name, images, source) for (name, source), images in groups.items()]


def stated_subset(fields: Mapping[str, object]) -> str:
    """The split that a photo's own fields name, as users often record it there."""
    stated = (fields.get(key) for key in ("split", "subset"))
    return next((value for value in stated if isinstance(value, str)), "")


def parse_length(value: object) -> int:
    """A stated height or width, or 0 if there is none."""
    text = str(value).strip()
    return int(float(text)) if re.fullmatch(r"[0-9]{1,9}(\.0*)?", text) else 0


def parse_size(get: Callable[[str], object], prefix: str = "") -> tuple[int, int]:
    """The "height" and "width" that `get` finds under a `prefix`."""
    return parse_length(get(f"{prefix}height")), parse_length(get(f"{prefix}width"))


def parse_number(value: object) -> float:
    """Raises ValueError for anything but a finite number. A comma is a decimal mark."""
    try:
        found = float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        raise ValueError from None
    if not math.isfinite(found):
        raise ValueError
    return found
