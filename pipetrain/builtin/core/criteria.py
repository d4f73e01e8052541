"""The callables behind the losses. They refuse shapes that torch would broadcast."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipetrain import InputError

Function = Callable[..., Tensor]


class Elementwise:
    """Compares each number of the output with one of the target."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        return self._function(output, shaped_like(output, target).float())


class ClassLoss:
    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        return self._function(output, class_target(output, target))


class UnevenClassLoss:
    """For targets that may be weighted or ignored, so that the mean is not over the samples."""

    def __init__(
        self, function: Function, weights: Sequence[float] | None, ignore_index: int
    ) -> None:
        self._function = function
        self._weights = None if weights is None else torch.tensor(weights, dtype=torch.float32)
        self._ignore_index = ignore_index

    def __call__(self, output: Tensor, target: Tensor) -> Tensor:
        target = class_target(output, target)
        weights = self._weights_on(target.device)
        if target.is_floating_point():
            return self._function(output, target, weight=weights)
        total = self._function(
            output, target, weight=weights, ignore_index=self._ignore_index, reduction="sum"
        )
        # With every target ignored the loss is 0, where torch's own mean is NaN.
        denominator = self.denominator(target)
        return total / denominator.where(denominator > 0, 1)

    def denominator(self, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return target.new_full((), len(target))
        counted = target != self._ignore_index
        weights = self._weights_on(target.device)
        if weights is None:
            return counted.sum()
        return (weights[target.long() * counted] * counted).sum()

    def _weights_on(self, device: torch.device) -> Tensor | None:
        if self._weights is not None:
            self._weights = self._weights.to(device)
        return self._weights


def shaped_like(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's shape, from which only dimensions of size 1 may set it apart."""
    require_tensors(output, target)
    if output.shape == target.shape:
        return target
    if output.squeeze().shape != target.squeeze().shape:
        advice = "one output is needed for each target value"
        if not target.is_floating_point():
            advice += '; for classes, the loss is "cross_entropy"'
        raise _mismatch(output, target, advice)
    return target.reshape(output.shape)


def class_target(output: Tensor, target: Tensor) -> Tensor:
    """Class probabilities in the output's shape, or else int64 classes without its dimension 1."""
    require_tensors(output, target)
    if output.ndim < 2 or output.shape[1] == 1:
        advice = 'a score is needed for each class; "bce" takes one logit'
        if target.is_floating_point():
            advice += ', and "mse" suits a regression'
        raise _mismatch(output, target, advice)
    if target.is_floating_point():
        if target.shape != output.shape:
            raise _mismatch(output, target, "class numbers must be integers, and these are floats")
        return target
    if target.ndim == output.ndim and target.shape[1] == 1:
        target = target.squeeze(1)
    if target.shape[1:] != output.shape[2:] or target.ndim != output.ndim - 1:
        raise _mismatch(output, target, "the output needs its classes in dimension 1")
    return target.long()


def require_tensors(output: Any, target: Any) -> None:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        raise InputError(
            f"the model's output ({type(output).__name__}) and the data's target "
            f"({type(target).__name__}) must both be tensors for a built-in loss or metric"
        )


def _mismatch(output: Tensor, target: Tensor, advice: str) -> InputError:
    return InputError(
        f"the model's output has shape {tuple(output.shape)} and the data's target "
        f"{tuple(target.shape)}: {advice}"
    )
