"""Scores of found boxes against true ones, both padded with the label -1."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import detection

from pipetrain import MetricMethods
from pipetrain_detection.geometry import area, iou, overlap
from pipetrain_detection.preprocess import COCO_MAX_BOXES

Objects = dict[str, Tensor]
"""Under torchmetrics' keys, each with axes for the photos and their boxes."""

# torchmetrics' own are rounded to float32, which shifts a score in the fifth decimal or so.
_COCO_IOUS, _COCO_RECALLS = np.linspace(0.5, 0.95, 10).tolist(), np.linspace(0, 1, 101).tolist()
_LEAST_IOU = 0.5


def each_photo(objects: Objects) -> list[Objects]:
    """Without the padding and on the CPU, as torchmetrics takes them."""
    objects = {key: each.cpu() for key, each in objects.items()}
    return [
        {key: each[at][kept] for key, each in objects.items()}
        for at, kept in enumerate(objects["labels"] >= 0)
    ]


class MeanAveragePrecision(MetricMethods):
    """Keeps a pass's boxes where they are, so that no batch waits for the device."""

    higher_is_better = True
    takes = "boxes"

    def __init__(self, iou: float | None) -> None:
        self._ious = _COCO_IOUS if iou is None else [iou]
        self._batches: list[list[Objects]] = []

    def update(self, found: Objects | None, true: Objects | None) -> None:
        if found is not None and true is not None:
            self._batches.append([found, true])

    def compute(self) -> float | dict[str, float]:
        """No value at all for a pass without found boxes, and NaN for one without true boxes."""
        if not self._batches:
            return {}
        most = max(COCO_MAX_BOXES, *(found["labels"].shape[1] for found, _ in self._batches))
        metric = detection.MeanAveragePrecision(
            iou_thresholds=self._ious,
            rec_thresholds=_COCO_RECALLS,
            max_detection_thresholds=[1, 10, most],
            backend="faster_coco_eval",
            sync_on_compute=False,  # Every process has been shown every photo.
        )
        metric.warn_on_many_detections = False
        has_objects = False
        for found, true in self._batches:
            wanted = each_photo({**true, "iscrowd": true["iscrowd"].long()})
            has_objects |= any((photo["iscrowd"] == 0).any() for photo in wanted)
            metric.update(each_photo(found), wanted)
        # torchmetrics gives -1 both without true boxes and without found ones.
        return max(float(metric.compute()["map"]), 0.0) if has_objects else math.nan

    def reset(self) -> None:
        self._batches = []

    def state_dict(self) -> dict[str, Any]:
        return {"batches": list(self._batches)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches = list(state["batches"])


class CroppedOut(MetricMethods):
    """How many boxes augmentation has dropped in a pass. No value for one that moved no photo."""

    higher_is_better = False
    takes = "boxes"

    def __init__(self) -> None:
        self._count: Tensor | int | None = None

    def update(self, _: None, each_photo: Tensor | None) -> None:
        if each_photo is not None:
            self._count = each_photo.sum() + (0 if self._count is None else self._count)

    def compute(self) -> float | dict[str, float]:
        return {} if self._count is None else float(self._count)

    def reset(self) -> None:
        self._count = None

    def state_dict(self) -> dict[str, Any]:
        return {"count": None if self._count is None else int(self._count)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._count = state["count"]


def count_matches(found: Objects, true: Objects, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each photo and class: the true boxes, the found ones, and the pairs that they make.

    As in COCO, the surest box takes the free one that it overlaps best, and one in a crowd that
    finds none is not counted.
    """
    order = found["scores"].argsort(dim=1, descending=True, stable=True)
    labels = found["labels"].gather(1, order)
    boxes = found["boxes"].gather(1, order[..., None].expand(-1, -1, 4))[:, :, None]
    wanted, is_crowd = true["boxes"][:, None], true["iscrowd"][:, None]
    alike = (labels[:, :, None] == true["labels"][:, None]) & (labels[:, :, None] >= 0)
    in_crowd = (alike & is_crowd & (overlap(boxes, wanted) >= _LEAST_IOU * area(boxes))).any(2)
    is_free, hits = torch.ones_like(true["labels"], dtype=torch.bool), []
    for overlaps in (iou(boxes, wanted) * (alike & ~is_crowd)).unbind(1):
        best, at = (overlaps * is_free).max(1, keepdim=True)
        hits.append(best >= _LEAST_IOU)
        is_free = is_free.scatter(1, at, is_free.gather(1, at) & ~hits[-1])
    is_hit = torch.cat(hits, dim=1)

    def by_class(labels: Tensor, counted: Tensor) -> Tensor:
        counts = labels.new_zeros(len(labels), classes, dtype=torch.int32)
        return counts.scatter_add_(1, labels.clamp(min=0), (counted & (labels >= 0)).int())

    return (
        by_class(true["labels"], ~true["iscrowd"]),
        by_class(labels, is_hit | ~in_crowd),
        by_class(labels, is_hit),
    )
