"""Metrics that give a sum and a count for each sample, so that a pass's mean is exact."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain import InputError, MetricMethods

_MAX_VALUES_AT_ONCE = 2**22


class _SumOverCount(MetricMethods):
    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        sums, counts = self.tally(output, target)
        return sums.sum() / counts.sum()


class Accuracy(_SumOverCount):
    """Top-k accuracy for classes, or the accuracy of each label. A NaN is never right."""

    higher_is_better = True
    takes = "scores"

    def __init__(self, top_k: int, ignore_index: int | None) -> None:
        self._top_k, self._ignore_index = top_k, ignore_index

    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        target = mask_label(target, self._ignore_index)
        if self._top_k == 1 or output.ndim == target.ndim:
            hits = predicted(output, target) == target
        else:
            highest, classes = output.topk(min(self._top_k, output.shape[1]), dim=1)
            hits = (classes == target.unsqueeze(1)).any(1) & ~highest[:, 0].isnan()
        counted = target >= 0
        return _sample_sums(hits & counted), _sample_sums(counted)


class Perplexity(MetricMethods):
    """Tallies the cross-entropy, without smoothing or class weights."""

    higher_is_better = False
    takes = "logits"

    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if output.ndim == target.ndim:
            raise InputError("perplexity needs one class for each target, not several labels")
        counted, known = target >= 0, target < output.shape[1]
        true_logits = output.gather(1, target.clamp(0, output.shape[1] - 1).unsqueeze(1)).squeeze(1)
        # logsumexp makes a copy, which for a vocabulary's scores is large.
        rows = max(1, _MAX_VALUES_AT_ONCE // output[0].numel())
        totals = torch.cat([part.logsumexp(1) for part in output.split(rows)])
        losses = (totals - true_logits).where(known, torch.inf)
        return _sample_sums(losses.where(counted, 0)), _sample_sums(counted)

    def from_mean(self, mean: Any) -> Any:
        with np.errstate(over="ignore"):
            return np.exp(mean)


class MeanError(_SumOverCount):
    """The mean of the absolute error to a power: 1 for MAE and 2 for MSE."""

    higher_is_better = False
    takes = "values"

    def __init__(self, power: int) -> None:
        self._power = power

    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        sums = _sample_sums((output - target).abs() ** self._power)
        return sums, torch.full_like(sums, output.shape[1:].numel())


class RootMeanSquaredError(MeanError):
    """Tallies the squared error. A mean of the batches' roots would be too small."""

    def __init__(self) -> None:
        super().__init__(2)

    def from_mean(self, mean: Any) -> Any:
        return np.sqrt(mean)

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        return super().__call__(output, target).sqrt()


def predicted(scores: Tensor, target: Tensor) -> Tensor:
    """The predicted class, or 0 or 1 for each label. -1 where the scores hold a NaN."""
    if scores.ndim == target.ndim:
        return (scores > 0).long().masked_fill(scores.isnan(), -1)
    highest, classes = scores.max(1)
    return classes.masked_fill(highest.isnan(), -1)


def mask_label(target: Tensor, label: int | None) -> Tensor:
    """Marks a metric's `ignore_index` as ignored, in addition to the task's."""
    return target if label is None or label < 0 else target.masked_fill(target == label, -1)


def _sample_sums(values: Tensor) -> Tensor:
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    return values.reshape(len(values), -1).sum(1, dtype=dtype)
