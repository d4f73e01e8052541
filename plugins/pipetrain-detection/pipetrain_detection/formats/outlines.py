"""An object's outline, as its label file has it. Nothing here is decoded or checked."""

from collections.abc import Sequence
from typing import NamedTuple


class Polygons(NamedTuple):
    """Each part is x1, y1, x2, y2 and so on, in the units of its box's corners."""

    parts: Sequence[Sequence[float]]


class CocoRle(NamedTuple):
    """Runs down the columns of the whole photo. A text is pycocotools' compressed form."""

    counts: Sequence[int] | str
    height: int
    width: int


class CvatRle(NamedTuple):
    """Runs along the rows of a window of the photo. The first run is of background."""

    counts: Sequence[int]
    left: int
    top: int
    height: int
    width: int


class BrushRle(NamedTuple):
    """Label Studio's brush: the bytes of its own coding of an RGBA picture."""

    data: Sequence[int]
    height: int
    width: int


Outline = Polygons | CocoRle | CvatRle | BrushRle
