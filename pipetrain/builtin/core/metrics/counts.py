"""Metrics of each class's true positives, false positives and false negatives, over a whole pass.

`condense` leaves only what they need of a batch, which is what several processes exchange.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import MetricMethods, RunView
from pipetrain.builtin.core.metrics.sample_means import mask_label, predicted
from pipetrain.toolkit import Rule

# Each score's numerator and denominator, from true positives, false positives and false negatives.
_RATIOS: dict[str, Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "precision": lambda tp, fp, fn: (tp, tp + fp),
    "recall": lambda tp, fp, fn: (tp, tp + fn),
    "f1": lambda tp, fp, fn: (2 * tp, 2 * tp + fp + fn),
    "iou": lambda tp, fp, fn: (tp, tp + fp + fn),
}
# The counts have one more place than there are classes.
_TWO_CLASSES = 3


class Predictions(NamedTuple):
    """The predicted class among `width` classes, or 0 or 1 for each of `width` labels."""

    classes: Tensor
    width: int
    is_multilabel: bool


class _CountMetric(MetricMethods):
    takes = "scores"

    def __init__(self, ignore_index: int) -> None:
        self._ignore_index = ignore_index

    def condense(self, scores: Tensor, target: Tensor) -> tuple[Predictions, Tensor]:
        is_multilabel = scores.ndim == target.ndim
        predictions = Predictions(predicted(scores, target), scores.shape[1], is_multilabel)
        return predictions, mask_label(target, self._ignore_index)


class ClassScore(_CountMetric):
    """Precision, recall, F1 or IoU. An average is over the labels, or the classes that occur."""

    higher_is_better = True

    def __init__(self, run: RunView, score: str, average: str | None, ignore_index: int) -> None:
        super().__init__(ignore_index)
        self._run, self._ratio, self._average = run, _RATIOS[score], average
        self._follows_sklearn = Rule.SKLEARN_CLASS_SCORES.applies()
        self.reset()

    def reset(self) -> None:
        self._counts = torch.zeros(3, 0, dtype=torch.int64)

    def update(self, predictions: Predictions, target: Tensor) -> None:
        chosen, counted = predictions.classes, target >= 0
        right = counted & (chosen == target)
        if predictions.is_multilabel:
            masks = (right & (target == 1), (chosen == 1) & (target == 0), (target == 1) & ~right)
            counts = torch.stack([mask.transpose(0, 1).flatten(1).sum(1) for mask in masks])
        else:
            # The last place is for any true class that the model has no output for.
            true, wrong = target.clamp(0, predictions.width), counted & ~right
            masks = (right, wrong & (chosen >= 0), wrong)
            counts = target.new_zeros(3, predictions.width + 1)
            for row, classes, mask in zip(counts, (true, chosen, true), masks, strict=True):
                row.scatter_add_(0, classes.clamp(min=0).flatten(), mask.flatten().long())
        width = max(counts.shape[1], self._counts.shape[1])
        before, added = (
            functional.pad(part, (0, width - part.shape[1]))
            for part in (self._counts.to(counts.device, non_blocking=counts.is_cuda), counts)
        )
        self._counts = before + added

    def compute(self) -> float:
        counts, task = self._counts.cpu().double(), self._run.task
        if self._average == "micro":
            counts = counts.sum(1, keepdim=True)
        weights, positive = (counts.sum(0) > 0).double(), task.positive
        if self._follows_sklearn and task.name == "multilabel":
            weights = torch.ones_like(weights)
        elif self._follows_sklearn and positive is None and len(weights) == _TWO_CLASSES:
            positive = 1
        if self._average == "weighted":
            weights = counts[0] + counts[2]
        elif self._average is None and positive is not None:
            is_positive = torch.arange(len(weights)) == positive
            weights = is_positive * (weights + self._follows_sklearn).clamp(max=1)
        if self._average != "micro" and task.name != "multilabel":
            # An ignored class is never the right answer, so it has no score of its own.
            for label in (self._ignore_index, task.ignore_index):
                weights *= torch.arange(len(weights)) != label
        numerator, denominator = self._ratio(*counts)
        scores = numerator / denominator.clamp(min=1)
        if not weights.any():
            return 0.0 if self._follows_sklearn and task.name == "multilabel" else math.nan
        return float((scores * weights).sum() / weights.sum())

    def state_dict(self) -> dict[str, Tensor]:
        return dict(zip(("tp", "fp", "fn"), self._counts.clone(), strict=True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counts = torch.stack([state[key].flatten().long() for key in ("tp", "fp", "fn")])


class ConfusionMatrix(_CountMetric):
    """With several labels, it gives a 2 by 2 matrix for each. A NaN is in no column."""

    higher_is_better = None
    _matrix: Tensor | None = None

    def reset(self) -> None:
        self._matrix = None

    def update(self, predictions: Predictions, target: Tensor) -> None:
        count, chosen = predictions.width, predictions.classes
        counted = (target >= 0) & (chosen >= 0)
        if predictions.is_multilabel:
            labels = torch.arange(count, device=target.device).view(-1, *[1] * (target.ndim - 2))
            shape, cells = (count, 2, 2), labels * 4 + target * 2 + chosen
        else:
            shape, cells = (count, count), target * count + chosen  # type: ignore[assignment]
            counted &= target < count
        if self._matrix is None or not self._matrix.numel():
            self._matrix = target.new_zeros(shape)
        elif self._matrix.shape != shape and not predictions.is_multilabel:
            # A checkpoint's matrix may have a row for a label that is no class.
            grow = count - len(self._matrix)
            self._matrix = functional.pad(self._matrix, (0, grow, 0, grow))
        self._matrix = self._matrix.to(target.device, non_blocking=target.is_cuda)
        self._matrix.view(-1).scatter_add_(0, (cells * counted).flatten(), counted.flatten().long())

    def compute(self) -> Tensor:
        return self.state_dict()["confmat"]

    def state_dict(self) -> dict[str, Tensor]:
        empty = torch.zeros(0, 0, dtype=torch.int64)
        return {"confmat": empty if self._matrix is None else self._matrix.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._matrix = state["confmat"].long().clone()
