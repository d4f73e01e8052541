"""An object's outline, as its label file has it. Nothing here is decoded or checked.

The names of these classes and the order of their fields are part of the masks' fingerprints.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Polygons(NamedTuple):
    """Each part is x1, y1, x2, y2 and so on, in the units of its box's corners."""

    parts: Sequence[Sequence[float]]


class CocoRle(NamedTuple):
    """Run lengths down the columns of the photo. A string is pycocotools' compressed form."""

    counts: Sequence[int] | str
    height: int
    width: int


class CvatRle(NamedTuple):
    """Run lengths along the rows of a window of the photo, starting with the background."""

    counts: Sequence[int]
    left: int
    top: int
    height: int
    width: int


class BrushRle(NamedTuple):
    """Label Studio's brush: an RGBA picture in that tool's run-length encoding."""

    data: Sequence[int]
    height: int
    width: int


Outline = Polygons | CocoRle | CvatRle | BrushRle
