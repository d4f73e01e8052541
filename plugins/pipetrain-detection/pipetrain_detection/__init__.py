"""Object detection: labelled boxes, their task, two kinds of detector, and mAP.

The factories import torch only when they are called, which keeps `pipetrain check` quick.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

import pipetrain
from pipetrain import Data, DataInfo, InputError, Loss, Metric, RunView, Step, Task
from pipetrain.toolkit import Count, Finite, NonNegative
from pipetrain_detection import masks
from pipetrain_detection.options import (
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

if TYPE_CHECKING:
    from torch import nn

MOST_FOUND_BOXES = 3000

_Share = Annotated[float, Field(gt=0, lt=1)]
_MostBoxes = Annotated[int, Field(gt=0, le=MOST_FOUND_BOXES)]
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
        format: By default it is told from the files.
        classes: All the classes, in order. By default they are those that have boxes, by name.
        labels: The files or folders to read, by their paths from `root`, if it has several sets.
        splits: For `train`, `valid` and `test`: folders, lists of photos or label files, by their
            paths from `root`, or the names of subsets. By default the data's own splits are used.
        yolo_columns: What follows the class on a line, as in `["box", "confidence"]`.
        annotator: Whose labels count where Label Studio has several: an id, an address or "latest".
        exif: Whether photos that EXIF turns were labelled as a viewer shows them, or as stored.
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
    from pipetrain_detection.data import load
    from pipetrain_detection.formats import read_labels

    faults = Faults(skip_faulty)
    shape = (3, size, size) if isinstance(size, int) else (3, *size)
    return load(read_labels(root, options, faults), shape, cache, levels, faults)


def task(run: RunView, *, threshold: _Share = 0.05) -> Task:
    """Boxes with classes. One with a confidence below `threshold` is not scored or predicted."""
    from pipetrain_detection.detection import Detection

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
    max_boxes: _MostBoxes | None = None,
) -> nn.Module:
    """A small, fast detector on one of timm's encoders, which finds the centre of each object.

    Args:
        encoder: The name of one of timm's models.
        pretrained: Whether the encoder starts from its weights on the Hugging Face hub.
        weights: A local file to take the encoder's weights from instead.
        stages: Keeps only so many of the encoder's first stages.
        stride: It looks for a centre in every so many pixels.
        width: The channels of the head.
        max_boxes: The most boxes that it gives for one photo. By default 100, or twice the objects
            of the fullest photo if that has more.
    """
    from pipetrain.vision import timm_encoder
    from pipetrain_detection.center_model import CenterDetector
    from pipetrain_detection.preprocess import default_max_boxes

    options = {} if stages is None else {"out_indices": tuple(range(stages))}
    features = timm_encoder(data, encoder, pretrained, weights, **options)
    most = max_boxes or default_max_boxes(data)
    return CenterDetector(features, data.num_classes, stride, width, most)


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
    max_boxes: _MostBoxes | None = None,
) -> nn.Module:
    """One of torchvision's detectors, with its COCO weights and a new head for the classes.

    It needs the step `detection.own_losses`.

    Args:
        weights: A local file to take the weights from, instead of downloading them.
        freeze_first_blocks: Whether those of a pretrained backbone stay fixed, as in torchvision.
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

    most = max_boxes or default_max_boxes(run.data)
    return build(run, name, pretrained, weights, freeze_first_blocks, most)


def own_losses(run: RunView) -> Step:
    """For a model that gives its losses in training, and only its boxes in evaluation."""
    if len(run.models) != 1 or run.losses:
        raise InputError("this step takes one model, and no [loss]")

    from pipetrain_detection.torchvision_models import OwnLosses

    return OwnLosses(*run.models.values())


def mean_average_precision(*, iou: _Share | None = None) -> Metric:
    """COCO's mAP at one IoU, or by default averaged over those from 0.5 to 0.95."""
    from pipetrain_detection.scores import MeanAveragePrecision

    return MeanAveragePrecision(iou)


def starter(
    path: Path | None, target: str | None, options: Mapping[str, Any] | None = None
) -> dict[str, Any] | None:
    """Finds objects in photos, from the labels of YOLO, COCO, Pascal VOC, CVAT or Label Studio.

    It fetches the encoder's weights once. Under [data], set `size` to about the photos' own shape.
    """
    options = dict(options or {})
    if path is not None and path.is_file() and path.suffix.lower() in (".yaml", ".yml", ".data"):
        path, options = path.parent, {"labels": path.name} | options
    data = {"use": "detection.boxes", "root": path or Path("photos"), "size": [288, 384]}
    # A folder of photos with boxes may also look like one of classes, or have a table in it.
    priority, has_valid = 1, False
    if path is not None:
        from pipetrain_detection.formats import survey
        from pipetrain_detection.placing import require_known_turns

        if (labels := survey(path, options)) is None:
            return None
        has_valid = any(photo.split == "valid" for photo in labels.photos)
        require_known_turns(labels)
        if labels.are_painted():
            priority = -2
    augment = [{"use": "vision.resized_crop", "scale": [0.6, 1.0]}, {"use": "vision.flip"}]
    return {
        "priority": priority,
        "run": {"length": "24 epochs", "validate_every": "4 epochs"},
        "data": data | options,
        **({} if has_valid else {"split": {"valid": 0.2}}),
        "loader": {
            "#": "A crop drops a box of which less than a quarter stays in view.",
            "batch_size": 8,
            "augment": augment,
        },
        "model": {"use": "detection.centers", "encoder": "mobilenetv4_conv_small.e2400_r224_in1k"},
        "loss": {"use": "detection.centers"},
        "optimizer": {"use": "muon", "lr": 0.005},
        "schedule": {"use": "one_cycle"},
        "metrics": {"map50": {"use": "detection.map", "iou": 0.5}},
        "savers": {"checkpoint": {"monitor": "map50"}},
        "reporters": {"pictures": {"use": "vision.grid", "show": "outputs", "split": "valid"}},
    }


@pipetrain.hookimpl
def pipetrain_starters() -> pipetrain.Factories[dict[str, Any] | None]:
    return {"boxes": starter, "masks": masks.starter}


@pipetrain.hookimpl
def pipetrain_data() -> pipetrain.Factories[Data]:
    return {"boxes": boxes, "masks": masks.masks}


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
