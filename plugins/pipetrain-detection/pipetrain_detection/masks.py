"""The data component and the starter for masks that are given as outlines. It imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from pipetrain import Data
from pipetrain.toolkit import Finite
from pipetrain_detection.options import (
    Exif,
    Format,
    LabelOptions,
    Namesakes,
    Pixels,
    Places,
    Splits,
    YoloColumns,
)

Overlap = Literal["smaller", "later"]
PlainBoxes = Literal["fill", "skip"]


def masks(
    *,
    root: Path,
    size: Pixels | tuple[Pixels, Pixels] = 256,
    format: Format | None = None,
    classes: Annotated[list[str], Field(min_length=1)] | None = None,
    overlap: Overlap | None = None,
    plain_boxes: PlainBoxes | None = None,
    labels: Places | None = None,
    splits: Splits | None = None,
    yolo_columns: YoloColumns | None = None,
    annotator: int | str | None = None,
    exif: Exif | None = None,
    namesakes: Namesakes | None = None,
    grayscale: bool = False,
    skip_faulty: bool = False,
    cache: Path | None = None,
    levels: tuple[Finite, Finite] | None = None,
) -> Data:
    """Photos with polygons or brush strokes, drawn into a mask of classes for each.

    It trains, scores and predicts as `vision.masks` does. Class 0 is "background", which is where
    nothing is drawn. The other options are those of `detection.boxes`.

    Args:
        classes: The classes after the background, in order. By default they are those that have
            objects, by name.
        overlap: Which of two objects gets the pixels that they share. The default is the later one
            in CVAT's XML, whose layers are in order, and otherwise the smaller one.
        plain_boxes: Whether an object that has only a box fills it, or is left as background.
        grayscale: Whether to give one channel instead of three.
    """
    options = LabelOptions(
        format, classes, labels, splits, yolo_columns, annotator, exif, namesakes
    )

    from pipetrain.vision import Faults
    from pipetrain_detection.formats import read_labels
    from pipetrain_detection.mask_data import load

    faults = Faults(skip_faulty)
    shape = (1 if grayscale else 3, *((size, size) if isinstance(size, int) else size))
    return load(
        read_labels(root, options, faults), overlap, plain_boxes, shape, cache, levels, faults
    )


def starter(
    path: Path | None, target: str | None, options: Mapping[str, Any] | None = None
) -> dict[str, Any] | None:
    """Segments photos, from polygons or brush strokes of COCO, YOLO, CVAT or Label Studio.

    It needs pipetrain's `timm` extra, and fetches the encoder's weights once. Under [data], set
    `size` to about the photos' own shape.
    """
    options, has_valid = dict(options or {}), False
    if path is not None and path.is_file() and path.suffix.lower() in (".yaml", ".yml"):
        path, options = path.parent, {"labels": path.name} | options
    if path is not None and not path.is_dir():
        return None

    from pipetrain.vision import mask_starter
    from pipetrain_detection.formats import survey
    from pipetrain_detection.placing import require_known_turns

    if path is not None:
        if (labels := survey(path, options)) is None:
            return None
        is_plain = {box.outline is None for photo in labels.photos for box in photo.boxes}
        if False not in is_plain and "plain_boxes" not in options:
            return None
        require_known_turns(labels)
        has_valid = any(photo.split == "valid" for photo in labels.photos)
    data = {"use": "detection.masks", "root": path or Path("photos"), **options}
    # Polygons give good boxes too, and masks that are pictures already need no drawing.
    return mask_starter(data, has_valid) | {"priority": -1}
