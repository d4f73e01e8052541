"""Metrics of predicted boxes against true boxes. Both are padded with the label -1."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import detection

from pipetrain import MetricMethods
from pipetrain_detection.geometry import area, iou, overlap
from pipetrain_detection.options import COCO_MAX_BOXES

Objects = dict[str, Tensor]
"""A batch's boxes under torchmetrics' keys. Each tensor starts with the axes (photos, boxes)."""

# torchmetrics' default thresholds are rounded to float32, which shifts mAP in the fifth decimal.
_COCO_IOUS, _COCO_RECALLS = np.linspace(0.5, 0.95, 10).tolist(), np.linspace(0, 1, 101).tolist()
_MATCH_IOU = 0.5


def unpadded(objects: Objects) -> list[Objects]:
    """Each photo's boxes without the padding and on the CPU, as torchmetrics takes them."""
    objects = {key: values.cpu() for key, values in objects.items()}
    return [
        {key: values[photo][kept] for key, values in objects.items()}
        for photo, kept in enumerate(objects["labels"] >= 0)
    ]


class MeanAveragePrecision(MetricMethods):
    """Leaves a pass's boxes on their device until `compute`, so that no batch waits."""

    higher_is_better = True
    takes = "boxes"

    def __init__(self, iou: float | None) -> None:
        self._ious = _COCO_IOUS if iou is None else [iou]
        self._batches: list[list[Objects]] = []

    def update(self, predicted: Objects | None, true: Objects | None) -> None:
        if predicted is not None and true is not None:
            self._batches.append([predicted, true])

    def compute(self) -> float | dict[str, float]:
        """No value for a pass without predictions, and NaN for a pass without true boxes."""
        if not self._batches:
            return {}
        widest = max(predicted["labels"].shape[1] for predicted, _ in self._batches)
        metric = detection.MeanAveragePrecision(
            iou_thresholds=self._ious,
            rec_thresholds=_COCO_RECALLS,
            max_detection_thresholds=[1, 10, max(COCO_MAX_BOXES, widest)],
            backend="faster_coco_eval",
            sync_on_compute=False,  # Every rank is given all photos.
        )
        metric.warn_on_many_detections = False
        has_objects = False
        for predicted, true in self._batches:
            targets = unpadded({**true, "iscrowd": true["iscrowd"].long()})
            has_objects |= any((photo["iscrowd"] == 0).any() for photo in targets)
            metric.update(unpadded(predicted), targets)
        # torchmetrics gives -1 both without true boxes and without predictions.
        return max(float(metric.compute()["map"]), 0.0) if has_objects else math.nan

    def reset(self) -> None:
        self._batches = []

    def state_dict(self) -> dict[str, Any]:
        return {"batches": list(self._batches)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches = list(state["batches"])


class CroppedOut(MetricMethods):
    """How many boxes augmentation dropped in a pass. No value if it moved no photo."""

    higher_is_better = False
    takes = "boxes"

    def __init__(self) -> None:
        self._count: Tensor | int | None = None

    def update(self, _: None, counts: Tensor | None) -> None:
        if counts is not None:
            self._count = counts.sum() + (0 if self._count is None else self._count)

    def compute(self) -> float | dict[str, float]:
        return {} if self._count is None else float(self._count)

    def reset(self) -> None:
        self._count = None

    def state_dict(self) -> dict[str, Any]:
        return {"count": None if self._count is None else int(self._count)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._count = state["count"]


def count_matches(predicted: Objects, true: Objects, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each photo and class, the numbers of true, predicted and matched boxes.

    As in COCO, predictions go in order of score, and each takes the unmatched true box that it
    overlaps most. An unmatched prediction inside a crowd is not counted.
    """
    order = predicted["scores"].argsort(dim=1, descending=True, stable=True)
    labels = predicted["labels"].gather(1, order)
    boxes = predicted["boxes"].gather(1, order[..., None].expand(-1, -1, 4))[:, :, None]
    targets, is_crowd = true["boxes"][:, None], true["iscrowd"][:, None]
    same_class = (labels[:, :, None] == true["labels"][:, None]) & (labels[:, :, None] >= 0)
    is_inside = overlap(boxes, targets) >= _MATCH_IOU * area(boxes)
    in_crowd = (same_class & is_crowd & is_inside).any(2)
    is_free, hits = torch.ones_like(true["labels"], dtype=torch.bool), []
    for overlaps in (iou(boxes, targets) * (same_class & ~is_crowd)).unbind(1):
        best, index = (overlaps * is_free).max(1, keepdim=True)
        hits.append(best >= _MATCH_IOU)
        is_free = is_free.scatter(1, index, is_free.gather(1, index) & ~hits[-1])
    is_hit = torch.cat(hits, dim=1)

    def by_class(labels: Tensor, counted: Tensor) -> Tensor:
        counts = labels.new_zeros(len(labels), classes, dtype=torch.int32)
        return counts.scatter_add_(1, labels.clamp(min=0), (counted & (labels >= 0)).int())

    return (
        by_class(true["labels"], ~true["iscrowd"]),
        by_class(labels, is_hit | ~in_crowd),
        by_class(labels, is_hit),
    )
