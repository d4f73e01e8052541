"""Adapts torchvision's detectors to the task's padded targets and outputs, and trains them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection import FasterRCNN
from torchvision.ops import FrozenBatchNorm2d

from pipetrain import Batch, InputError, Outcome, RunView, StepMethods, Update
from pipetrain.toolkit import adopt_normalization, weights_from_checkpoint
from pipetrain.vision import torchvision_weights
from pipetrain_detection.rules import DetectionRule

_CLASS_LAYERS = ("roi_heads.box_predictor.", "head.classification_head.")
# The first layer of the backbone that torchvision fine-tunes, by a part of the model's name.
_FIRST_TRAINED = {
    "resnet50": "body.layer2.",
    "fasterrcnn_mobilenet": "body.7.",
    "vgg16": "features.5.",
}
# These models' published weights were trained with no epsilon in the frozen BatchNorm layers.
_WITHOUT_EPS = ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn")


@runtime_checkable
class _HasThreshold(Protocol):
    """A task that drops the boxes below a score, as `detection.boxes` does."""

    threshold: float


class Detector(nn.Module):
    """Returns the losses if it is given targets, and otherwise the predicted boxes."""

    def __init__(self, model: nn.Module, max_boxes: int) -> None:
        super().__init__()
        self.model, self._max_boxes = model, max_boxes

    def forward(
        self, images: Tensor, target: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        sides = images.new_tensor([images.shape[3], images.shape[2]] * 2)
        if target is not None:
            is_object = (target["labels"] >= 0) & ~target["is_crowd"]
            # torchvision keeps the label 0 for the background.
            targets = [
                {"boxes": boxes[kept] * sides, "labels": labels[kept] + 1}
                for boxes, labels, kept in zip(
                    target["boxes"], target["labels"], is_object, strict=True
                )
            ]
            losses = self.model(list(images), targets)
            return {name.removeprefix("loss_"): loss for name, loss in losses.items()}
        predictions = self.model(list(images))
        boxes, scores, labels = (
            torch.stack([self._padded(photo[key]) for photo in predictions])
            for key in ("boxes", "scores", "labels")
        )
        return {
            "boxes": boxes / sides,
            "scores": scores * (labels > 0),
            "labels": (labels - 1).clamp(min=0),
        }

    def _padded(self, values: Tensor) -> Tensor:
        return functional.pad(
            values, [0, 0] * (values.ndim - 1) + [0, self._max_boxes - len(values)]
        )


class OwnLosses(StepMethods):
    """Trains a model that is called as `Detector` is."""

    returns_update = 1

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __call__(self, batch: Batch, update: Update) -> Any:
        return update(self._objective)

    def _objective(self, batch: Batch) -> Outcome:
        if self._model.training:
            return Outcome(self._model(batch.input, batch.target))
        return Outcome({}, self._model(batch.input))


def build(
    run: RunView, name: str, pretrained: bool, file: Path | None, freezes: bool, max_boxes: int
) -> Detector:
    data, is_pretrained = run.data, pretrained or file is not None
    model: Any = torchvision.models.get_model(
        name, weights=None, weights_backbone=None, num_classes=data.num_classes + 1
    )
    # The photos arrive normalised and resized. Only an SSD resizes them again, to its fixed size.
    transform, sides = model.transform, (data.input_shape or (0, 0))[-2:]
    detector = Detector(model, max_boxes)
    if is_pretrained:
        adopt_normalization(detector, data, transform.image_mean, transform.image_std)
    transform.image_mean, transform.image_std = [0.0] * 3, [1.0] * 3
    transform.min_size, transform.max_size = (min(sides),), max(sides)
    head = getattr(model, "roi_heads", model)
    head.score_thresh = run.task.threshold if isinstance(run.task, _HasThreshold) else 0.0
    head.detections_per_img = max_boxes
    if is_pretrained and not (name.startswith("ssd") or name.endswith("_v2")):
        _freeze_norms(model.backbone)
    if DetectionRule.TORCHVISION_SETUP.applies():
        _allow_candidates(model, max_boxes)
        if is_pretrained and freezes:
            _freeze_first_blocks(model.backbone, name)
        if is_pretrained and name in _WITHOUT_EPS:
            for norm in model.modules():
                if isinstance(norm, FrozenBatchNorm2d):
                    norm.eps = 0.0
    if is_pretrained and not weights_from_checkpoint():
        _load(model, torchvision_weights(name, file), file or name)
    return detector


def _allow_candidates(model: Any, count: int) -> None:
    """Raises the limits of earlier stages, which can be 150 and would undercut `max_boxes`."""
    if isinstance(model, FasterRCNN):
        for limits in (model.rpn._pre_nms_top_n, model.rpn._post_nms_top_n):
            limits["testing"] = max(limits["testing"], count)
    else:
        model.topk_candidates = max(model.topk_candidates, count)


def _freeze_first_blocks(backbone: nn.Module, name: str) -> None:
    first = next((part for word, part in _FIRST_TRAINED.items() if word in name), "")
    for path, parameter in backbone.named_parameters():
        if path.startswith(first):
            return
        if "." in path:  # SSD's backbone also has a learnt scale, which is in no block.
            parameter.requires_grad_(False)


def _freeze_norms(module: nn.Module) -> None:
    """As torchvision does for these weights, since a detector's batches are small."""
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm2d(child.num_features, child.eps))
        else:
            _freeze_norms(child)


def _load(model: nn.Module, state: Any, source: object) -> None:
    """Every weight must fit, except in the layers whose size depends on the classes."""
    initial = model.state_dict()
    for key, value in list(state.items()):
        if key.startswith(_CLASS_LAYERS) and key in initial and initial[key].shape != value.shape:
            state[key] = initial[key]
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{source} does not fit this model: {cause}", option="weights") from None
