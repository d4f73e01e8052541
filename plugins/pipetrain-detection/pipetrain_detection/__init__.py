"""Object detection: labelled boxes, their task, two kinds of detector, and mAP.

The factories import torch only when they are called, which keeps `pipetrain check` quick.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

import pipetrain
from pipetrain import Data, DataInfo, InputError, Loss, Metric, RunView, Step, Task
from pipetrain.toolkit import Count, Finite, NonNegative
from pipetrain_detection.options import (
    DEFAULT_THRESHOLD,
    MAX_DETECTIONS,
    Counted,
    Exif,
    Format,
    LabelOptions,
    Namesakes,
    Pixels,
    Places,
    Splits,
    YoloColumns,
)
from pipetrain_detection.starters import Starters

if TYPE_CHECKING:
    from torch import nn

_Fraction = Annotated[float, Field(gt=0, lt=1)]
_MaxBoxes = Annotated[int, Field(gt=0, le=MAX_DETECTIONS)]
_TorchvisionName = Literal[
    "fasterrcnn_mobilenet_v3_large_320_fpn", "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_resnet50_fpn", "fasterrcnn_resnet50_fpn_v2", "fcos_resnet50_fpn",
    "retinanet_resnet50_fpn", "retinanet_resnet50_fpn_v2", "ssd300_vgg16",
    "ssdlite320_mobilenet_v3_large",
]  # fmt: skip


def boxes(
    *,
    root: Path,
    size: Pixels | tuple[Pixels, Pixels] = 512,
    format: Format | None = None,
    classes: Annotated[list[str], Field(min_length=1)] | None = None,
    labels: Places | None = None,
    splits: Splits | None = None,
    yolo_columns: YoloColumns | None = None,
    annotator: int | str | None = None,
    exif: Exif | None = None,
    namesakes: Namesakes | None = None,
    crowds: Counted | None = None,
    difficult: Counted = "count",
    skip_faulty: bool = False,
    cache: Path | None = None,
    levels: tuple[Finite, Finite] | None = None,
) -> Data:
    """Photos with boxes, in the formats of YOLO, COCO, Pascal VOC, CVAT or Label Studio.

    Each photo is kept whole, and stretched to `size`. `cache` and `levels` are those of
    `vision.folder`. Where the files could mean two things, the run stops and names the key to set.

    Args:
        root: The folder that has the photos and their labels.
        size: The pixels on each side, or [height, width].
        format: By default it is detected from the files.
        classes: All the classes, in order. The default is the classes with boxes, sorted.
        labels: The files or folders to read, by their paths from `root`, if it has several sets.
        splits: For `train`, `valid` and `test`: folders, lists of photos or label files, by their
            paths from `root`, or the names of subsets. By default the data's own splits are used.
        yolo_columns: What follows the class on a line, as in `["box", "confidence"]`.
        annotator: Whose labels count where Label Studio has several: an id, an email or "latest".
        exif: Whether photos that EXIF rotates were labelled as a viewer shows them, or as stored.
        namesakes: Whether classes with one name and different ids are one class.
        crowds: Whether COCO's crowds count as objects. By default they are ignored, as in COCO,
            but count in CVAT's exports, where they are its painted masks.
        difficult: Whether "difficult" boxes count, or are ignored as in VOC's own scoring.
        skip_faulty: Whether to leave out faulty labels with a note, instead of stopping.
    """
    options = LabelOptions(
        format, classes, labels, splits, yolo_columns, annotator, exif, namesakes, crowds, difficult
    )

    from pipetrain.vision import Faults
    from pipetrain_detection.box_data import load
    from pipetrain_detection.formats import read_labels

    faults = Faults(skip_faulty)
    return load(read_labels(root, options, faults), _shape(3, size), cache, levels, faults)


def masks(
    *,
    root: Path,
    size: Pixels | tuple[Pixels, Pixels] = 256,
    format: Format | None = None,
    classes: Annotated[list[str], Field(min_length=1)] | None = None,
    overlap: Literal["smaller", "later"] | None = None,
    plain_boxes: Literal["fill", "skip"] | None = None,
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
        classes: The classes after the background, in order. The default is the classes with
            objects, sorted.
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

    faults, shape = Faults(skip_faulty), _shape(1 if grayscale else 3, size)
    found = read_labels(root, options, faults)
    return load(found, overlap, plain_boxes, shape, cache, levels, faults)


def _shape(channels: int, size: int | tuple[int, int]) -> tuple[int, ...]:
    return (channels, size, size) if isinstance(size, int) else (channels, *size)


def task(run: RunView, *, threshold: _Fraction = DEFAULT_THRESHOLD) -> Task:
    """Boxes with classes. A box with a confidence below `threshold` is not scored or predicted."""
    from pipetrain_detection.box_task import Detection

    return Detection(run.data.classes, threshold, run.log)


def centers(
    data: DataInfo,
    *,
    encoder: str = "resnet18.a1_in1k",
    pretrained: bool = True,
    weights: Path | None = None,
    stages: Annotated[int, Field(ge=2, le=6)] | None = None,
    stride: Literal[4, 8, 16] = 8,
    width: Count = 64,
    max_boxes: _MaxBoxes | None = None,
) -> nn.Module:
    """A small, fast detector on one of timm's encoders, which finds the centre of each object.

    Args:
        encoder: The name of one of timm's models.
        pretrained: Whether the encoder starts from its weights on the Hugging Face hub.
        weights: A local file to take the encoder's weights from instead.
        stages: How many of the encoder's first stages to keep. The default is all.
        stride: The side, in pixels, of each cell that can hold one object's centre.
        width: The channels of the head.
        max_boxes: The most boxes that it gives for one photo. By default 100, or twice the objects
            of the fullest photo if that has more.
    """
    from pipetrain.vision import timm_encoder
    from pipetrain_detection.center_model import CenterDetector
    from pipetrain_detection.preprocess import default_max_boxes

    options = {} if stages is None else {"out_indices": tuple(range(stages))}
    features = timm_encoder(data, encoder, pretrained, weights, **options)
    limit = max_boxes or default_max_boxes(data)
    return CenterDetector(features, data.num_classes, stride, width, limit)


def center_loss(*, box_weight: NonNegative = 5.0) -> Loss:
    """For `detection.centers`: a focal loss on the centres, plus `box_weight` times 1 - GIoU."""
    from pipetrain_detection.center_targets import CenterLoss

    return CenterLoss(box_weight)


def torchvision(
    run: RunView,
    *,
    name: _TorchvisionName = "fasterrcnn_mobilenet_v3_large_fpn",
    pretrained: bool = True,
    weights: Path | None = None,
    freeze_first_blocks: bool = True,
    max_boxes: _MaxBoxes | None = None,
) -> nn.Module:
    """One of torchvision's detectors, with its COCO weights and a new head for the classes.

    It needs the step `detection.own_losses`.

    Args:
        weights: A local file to take the weights from, instead of downloading them.
        freeze_first_blocks: Whether to freeze a pretrained backbone's start, as torchvision does.
        max_boxes: The most boxes that it gives for one photo. By default 100, or twice the objects
            of the fullest photo if that has more.
    """
    if run.pipeline["step"]["use"] == "supervised":
        raise InputError(
            "this detector computes its own losses; remove [loss], and add [step] with use = "
            '"detection.own_losses"',
            option="use",
        )

    from pipetrain_detection.preprocess import default_max_boxes
    from pipetrain_detection.torchvision_models import build

    limit = max_boxes or default_max_boxes(run.data)
    return build(run, name, pretrained, weights, freeze_first_blocks, limit)


def own_losses(run: RunView) -> Step:
    """For a model that gives its losses in training, and only its boxes in evaluation."""
    if len(run.models) != 1 or run.losses:
        raise InputError("this step takes one model, and no [loss]")

    from pipetrain_detection.torchvision_models import OwnLosses

    return OwnLosses(*run.models.values())


def mean_average_precision(*, iou: _Fraction | None = None) -> Metric:
    """COCO's mAP at one IoU, or by default averaged over those from 0.5 to 0.95."""
    from pipetrain_detection.metrics import MeanAveragePrecision

    return MeanAveragePrecision(iou)


@pipetrain.hookimpl
def pipetrain_starters() -> pipetrain.Factories[dict[str, Any] | None]:
    starters = Starters()
    return {"boxes": starters.boxes, "masks": starters.masks}


@pipetrain.hookimpl
def pipetrain_data() -> pipetrain.Factories[Data]:
    return {"boxes": boxes, "masks": masks}


@pipetrain.hookimpl
def pipetrain_preprocessors() -> dict[str, str]:
    return {"boxed_photos": "pipetrain_detection.preprocess:BoxPreprocess"}


@pipetrain.hookimpl
def pipetrain_tasks() -> pipetrain.Factories[Task]:
    return {"boxes": task}


@pipetrain.hookimpl
def pipetrain_models() -> pipetrain.Factories[nn.Module]:
    return {"centers": centers, "torchvision": torchvision}


@pipetrain.hookimpl
def pipetrain_losses() -> pipetrain.Factories[Loss]:
    return {"centers": center_loss}


@pipetrain.hookimpl
def pipetrain_steps() -> pipetrain.Factories[Step]:
    return {"own_losses": own_losses}


@pipetrain.hookimpl
def pipetrain_metrics() -> pipetrain.Factories[Metric]:
    return {"map": mean_average_precision}
