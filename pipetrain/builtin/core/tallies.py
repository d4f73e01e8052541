"""Metrics that are a sum over a count, for each sample."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipetrain.builtin.core.criteria import class_target, require_tensors, shaped_like


class _Tallied:
    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        sums, counts = self.tally(output, target)
        return sums.sum() / counts.sum()


class Accuracy(_Tallied):
    higher_is_better = True

    def __init__(self, top_k: int, ignore_index: int | None) -> None:
        self._top_k, self._ignore_index = top_k, ignore_index

    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if _one_logit_each(output, target):
            target = shaped_like(output, target)
            hits = (output > 0) == (target > 0.5)
        else:
            target = class_numbers(output, target)
            hits = self._among_highest(output, target)
        counted = target >= 0
        if self._ignore_index is not None:
            counted &= target != self._ignore_index
        return _sum_of_each(hits & counted), _sum_of_each(counted)

    def _among_highest(self, output: Tensor, target: Tensor) -> Tensor:
        if self._top_k == 1:
            return output.argmax(1) == target
        highest = output.topk(min(self._top_k, output.shape[1]), dim=1).indices
        return (highest == target.unsqueeze(1)).any(1)


class MeanError(_Tallied):
    higher_is_better = False

    def __init__(self, power: int, restore: Callable[[Tensor], Tensor] | None) -> None:
        self._power, self._restore = power, restore

    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        target, output = shaped_like(output, target).float(), output.float()
        if self._restore is not None:
            output, target = self._restore(output), self._restore(target)
        sums = _sum_of_each((output - target).abs() ** self._power)
        return sums, torch.full_like(sums, output.shape[1:].numel())


def class_numbers(output: Tensor, target: Tensor) -> Tensor:
    """The targets as integers. Of class probabilities, the likeliest class stands for them."""
    target = class_target(output, target)
    return target.argmax(1) if target.is_floating_point() else target


def _one_logit_each(output: Tensor, target: Tensor) -> bool:
    """Whether each target value is a yes or no with a logit to itself."""
    require_tensors(output, target)
    several_labels = output.shape == target.shape and not target.is_floating_point()
    return output.ndim == 1 or output.shape[1] == 1 or several_labels


def _sum_of_each(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1, dtype=torch.float32)
