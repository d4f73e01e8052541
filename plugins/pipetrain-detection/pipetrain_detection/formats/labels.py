"""What every format is read into."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipetrain.vision import Subset, splits_in
from pipetrain_detection.formats.outlines import BrushRle, CvatRle, Outline, Polygons
from pipetrain_detection.options import LabelOptions

Place = str | Callable[[], str]
"""A file and a line. It is a function where the line is costly to find."""

MOST_BOXES_IN_A_PHOTO = 10_000
TOO_MANY_BOXES = f"it has over {MOST_BOXES_IN_A_PHOTO:,} boxes; cut it into tiles"
NO_AREA = "Points, lines and other shapes that enclose nothing are left out"

_POINTS_OF_AN_ELLIPSE = 128


class Box(NamedTuple):
    """`corners` are x1, y1, x2 and y2."""

    name: str
    corners: tuple[float, ...]
    place: Place
    is_crowd: bool = False
    outline: Outline | None = None
    """None for an object that was drawn as an upright box."""
    is_difficult: bool = False


@dataclass
class Labelled:
    """One photo, by its path from the root. `size` is the height and width in its labels."""

    file: str
    split: str | None
    boxes: list[Box] = field(default_factory=list)
    size: tuple[int, int] = (0, 0)
    place: Place = ""
    source: str = ""
    """The file that has its labels, if one does."""
    annotator: Collection[str] | None = None
    """Their id and address, from a tool in which several people may label one photo."""
    subset: str = ""
    """The name of the group that its labels put it in, if they do."""


@dataclass
class Labels:
    """`declared` are the classes that the files list, if they do."""

    root: Path
    photos: list[Labelled]
    declared: Collection[str] | None
    are_shares: bool = False
    """Whether corners are shares of a photo's sides, and not pixels."""
    notes: Sequence[str] = ()
    subsets: Sequence[Subset] = ()
    tool: str | None = None
    """One of cvat, label_studio and ultralytics, if the files show it. All obey EXIF."""
    options: LabelOptions = field(default_factory=LabelOptions)

    def are_painted(self) -> bool:
        """Whether every object was drawn with a brush. CVAT's COCO export calls those crowds."""
        return {
            isinstance(box.outline, BrushRle | CvatRle) or (self.tool == "cvat" and box.is_crowd)
            for photo in self.photos
            for box in photo.boxes
        } == {True}


def subset_of(name: str, photos: Sequence[Labelled], source: str) -> Subset:
    return Subset(name, [photo.file for photo in photos], source)


def subsets_of(photos: Iterable[Labelled]) -> list[Subset]:
    """By the subset that each states, or else by the file that has its labels."""
    found: dict[tuple[str, str], list[Labelled]] = {}
    for photo in photos:
        # "training/val.json" is for validation.
        own = photo.source.rpartition("/")[2]
        name = photo.subset or (own if splits_in(own) else photo.source)
        found.setdefault((name, photo.source), []).append(photo)
    return [subset_of(name, each, source) for (name, source), each in found.items()]


def subset_in(fields: Mapping[str, object]) -> str:
    """People keep the split among the fields of a photo."""
    stated = (fields.get(key) for key in ("split", "subset"))
    return next((it for it in stated if isinstance(it, str)), "")


def shown(place: Place) -> str:
    return place() if callable(place) else place


def side(value: object) -> int:
    """A stated height or width, or 0 if there is none."""
    text = str(value).strip()
    return int(float(text)) if re.fullmatch(r"[0-9]{1,9}(\.0*)?", text) else 0


def number(value: object) -> float:
    """Raises ValueError for anything but a finite number. A comma is a decimal mark."""
    try:
        found = float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        raise ValueError from None
    if not math.isfinite(found):
        raise ValueError
    return found


def around(*parts: Sequence[float]) -> tuple[float, ...]:
    """The corners of the upright box around these points, each part x1, y1, x2, y2 and so on."""
    across, down = ([it for part in parts for it in part[axis::2]] for axis in (0, 1))
    return min(across), min(down), max(across), max(down)


def polygon(name: str, points: Sequence[float], place: Place) -> Box:
    if len(points) % 2:
        raise ValueError
    return Box(name, around(points), place, outline=Polygons([points]))


def rotated(box: Box, degrees: float, pivot: Sequence[float] | None = None) -> Box:
    """Turned clockwise, by default about its centre. It must be in pixels."""
    if not degrees % 360:
        return box
    x1, y1, x2, y2 = box.corners
    corners = (x1, y1, x2, y1, x2, y2, x1, y2)
    points = box.outline.parts[0] if isinstance(box.outline, Polygons) else corners
    centre = complex(*pivot) if pivot else complex(x1 + x2, y1 + y2) / 2
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    moved = (centre + (it - centre) * turn for it in map(complex, points[::2], points[1::2]))
    points = [axis for it in moved for axis in (it.real, it.imag)]
    return box._replace(corners=around(points), outline=Polygons([points]))


def ellipse(name: str, x: float, y: float, across: float, down: float, place: Place) -> Box:
    """From its centre and its two radii."""
    angles = (math.tau * at / _POINTS_OF_AN_ELLIPSE for at in range(_POINTS_OF_AN_ELLIPSE))
    points = [it for at in angles for it in (x + across * math.cos(at), y + down * math.sin(at))]
    return polygon(name, points, place)
