"""The option types and limits that the factories share with the torch code. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from pipetrain import InputError

DEFAULT_THRESHOLD = 0.05
MAX_DETECTIONS = 3000
COCO_MAX_BOXES = 100
"""How many boxes of each class pycocotools scores in a photo, unless its `maxDets` is set."""

Pixels = Annotated[int, Field(gt=0, le=16_384)]
Format = Literal["yolo", "coco", "voc", "cvat", "label_studio", "yolo_keras"]
Places = str | Annotated[list[str], Field(min_length=1)]
"""Paths from the root, or the names of subsets."""
Splits = dict[Literal["train", "valid", "test"], Places]
YoloColumns = list[Literal["box", "polygon", "keypoints", "confidence", "track"]]
Exif = Literal["upright", "stored"]
Namesakes = Literal["merge", "apart"]
Counted = Literal["count", "ignore"]


@dataclass(frozen=True)
class LabelOptions:
    """The options that say how to read labels. The docstring of `boxes` explains them."""

    format: Format | None = None
    classes: Sequence[str] | None = None
    labels: Places | None = None
    splits: Splits | None = None
    yolo_columns: YoloColumns | None = None
    annotator: int | str | None = None
    exif: Exif | None = None
    namesakes: Namesakes | None = None
    crowds: Counted | None = None
    difficult: Counted = "count"

    def __post_init__(self) -> None:
        if self.classes is not None and len(set(self.classes)) < len(self.classes):
            raise InputError("give each class a name of its own", option="classes")
        if (columns := self.yolo_columns) is not None:
            shapes = [column for column in columns if column not in ("confidence", "track")]
            is_known = shapes in (["box"], ["polygon"], ["box", "keypoints"])
            if not is_known or len(set(columns)) < len(columns):
                raise InputError(
                    'it must have "box", "polygon", or "box" and "keypoints", and nothing twice',
                    option="yolo_columns",
                )


def as_list(places: Places | None) -> list[str]:
    return [places] if isinstance(places, str) else list(places or ())
