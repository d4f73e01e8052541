"""The callables behind the losses. They refuse shapes that torch would broadcast."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import LossMethods, RunView
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks.base import BuiltInTask
from pipetrain.builtin.core.tasks.class_task import ClassTask
from pipetrain.builtin.core.tasks.options import Options
from pipetrain.toolkit import Rule, cross_entropy_denominator

Function = Callable[..., Tensor]

# Probabilities are kept this far from 0 and 1, where their logarithms have no gradient.
_EPSILON = 1e-7


def stated_options(run: RunView) -> Options:
    """The options that `[task]` states. A loss never relies on a guessed form of the output."""
    return run.task.stated if isinstance(run.task, BuiltInTask) else Options()


def needs_label_decoding(run: RunView) -> bool:
    """Whether the targets may hold labels, such as -1, 255 or NaN, that the task has to decode."""
    task = run.task
    if not isinstance(task, ClassTask) or not task.hints.step_applies_losses:
        return False
    if not task.hints.follows(Rule.TASK_DECODES_LABELS):
        return False
    facts = task.hints.facts
    if task.hints.loss_kind == "classes":
        is_decoded = task.options.white or task.ignore_index != task.hints.ignore_index
        return is_decoded or min(task.hints.labels, default=0) < 0
    is_plain = facts.complete and facts.low >= 0 and task.ignore_index not in facts.counts
    return not is_plain or facts.has_nan or bool(task.options.white)


class TaskLoss(LossMethods):
    """The base of the built-in losses. The task picks the output's part and decodes the labels."""

    def __init__(self, run: RunView, function: Function) -> None:
        self._run, self._function, self._stated = run, function, stated_options(run)
        self._decodes_labels = needs_label_decoding(run)

    def _counted(self, target: Tensor) -> Tensor:
        task = self._run.task  # A checkpoint or the first batch may have replaced it.
        if isinstance(task, ClassTask) and self._decodes_labels:
            return task.counted(target)
        if (label := self._stated.ignore_index) is None:
            return torch.ones_like(target, dtype=torch.bool)
        return target.float() != float(label)

    def _to_unit_range(self, target: Tensor) -> Tensor:
        task = self._run.task
        if isinstance(task, ClassTask) and self._decodes_labels:
            return task.to_unit_range(target)
        return target

    def _tensors(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        if type(output) is Tensor and type(target) is Tensor:
            return output, target
        task, target = self._run.task, outputs.tensor_target(target)
        if isinstance(task, BuiltInTask):
            return task.main_output(output, target), target
        return outputs.main_output(output, None, target), target

    def __deepcopy__(self, memo: Any) -> "TaskLoss":
        """A model may hold a loss, and a copy of the model must not copy the run."""
        return self


class ElementwiseLoss(TaskLoss):
    """Compares each number of the output with one of the target."""

    def __call__(self, output: Any, target: Any) -> Tensor:
        output, target = self._tensors(output, target)
        return self._function(*_promoted(output, outputs.reshape_target(output, target)))

    def per_sample(self, output: Any, target: Any) -> Tensor:
        output, target = self._tensors(output, target)
        pair = _promoted(output, outputs.reshape_target(output, target))
        return _sample_means(self._function(*pair, reduction="none"), len(target))


class MaskedElementwiseLoss(ElementwiseLoss):
    """An elementwise loss on binary labels, which leaves out the targets that the task ignores."""

    def __call__(self, output: Any, target: Any) -> Tensor:
        losses, counted = self._losses(output, target)
        return losses.sum() / counted.sum().clamp(min=1)

    def per_sample(self, output: Any, target: Any) -> Tensor:
        losses, counted = self._losses(output, target)
        return _sample_means(losses, len(target), counted)

    def denominator(self, target: Tensor) -> Tensor:
        return self._counted(target).sum()

    def _losses(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        output, target = self._tensors(output, target)
        output, target = _promoted(output, outputs.reshape_target(output, target))
        counted = self._counted(target)
        # The labels -1 and 1 stay as they are, since the task puts their threshold at 0.
        is_signed = isinstance(task := self._run.task, ClassTask) and task.options.signed
        labels = (target if is_signed else self._to_unit_range(target)).masked_fill(~counted, 0)
        return self._function(output, labels, reduction="none").masked_fill(~counted, 0), counted


class BinaryLoss(TaskLoss):
    """Binary cross-entropy of logits, or of the form that `task.outputs` states."""

    def __init__(self, run: RunView, pos_weight: float | None) -> None:
        super().__init__(run, functional.binary_cross_entropy_with_logits)
        # A tensor with no dimensions may stay on the CPU whatever the device.
        self._pos_weight = None if pos_weight is None else torch.tensor(pos_weight)

    def __call__(self, output: Any, target: Any) -> Tensor:
        pair = self._for_positive_class(*self._log_odds(output, target))
        return self._function(*pair, pos_weight=self._pos_weight)

    def per_sample(self, output: Any, target: Any) -> Tensor:
        log_odds, labels, counted = self._masked(output, target)
        # In float32 the last bit would depend on a value's place in the batch.
        pair = map(outputs.to_float64, (log_odds, labels))
        losses = self._function(*pair, counted, pos_weight=self._pos_weight, reduction="none")
        return _sample_means(losses, len(target), counted).float()

    def _masked(self, output: Any, target: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The log-odds, the targets from 0 to 1, and a mask of the targets that count."""
        log_odds, target = self._log_odds(output, target)
        counted = self._counted(target)
        labels = self._to_unit_range(target).masked_fill(~counted, 0)
        return *self._for_positive_class(log_odds, labels), counted

    def _for_positive_class(self, log_odds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        weighs_first_class = self._pos_weight is not None and self._run.task.positive == 0
        return (-log_odds, 1 - target) if weighs_first_class else (log_odds, target)

    def _log_odds(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        output, target = self._tensors(output, target)
        if self._stated.outputs not in (None, "logits"):
            is_logarithm = self._stated.outputs == "log_probabilities"
            output = (output.exp() if is_logarithm else output).float().logit(_EPSILON)
        wide = torch.float64 if output.dtype is torch.float64 else torch.float32
        return output, outputs.reshape_target(output, target).to(wide)


class MaskedBinaryLoss(BinaryLoss):
    """Binary cross-entropy that leaves out the targets that the task ignores."""

    def __call__(self, output: Any, target: Any) -> Tensor:
        log_odds, labels, counted = self._masked(output, target)
        weight = self._pos_weight
        total = self._function(log_odds, labels, counted, pos_weight=weight, reduction="sum")
        return total / counted.sum().clamp(min=1)

    def denominator(self, target: Tensor) -> Tensor:
        return self._counted(target).sum()


class ClassLoss(TaskLoss):
    """Cross-entropy or NLL where no target is weighted or ignored."""

    def __call__(self, output: Any, target: Any) -> Tensor:
        return self._function(*_deterministic_layout(*self._aligned(output, target)))

    def per_sample(self, output: Any, target: Any) -> Tensor:
        losses = self._function(*self._aligned(output, target), reduction="none")
        return _sample_means(losses, len(target))

    def _aligned(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        """Scores with their classes in dimension 1, and int64 classes or class probabilities."""
        output, target = self._tensors(output, target)
        if self._stated.outputs == "probabilities":
            output = output.float().clamp(min=_EPSILON**2).log()
        is_usual = output.ndim == 2 and target.ndim == 1 and target.dtype is torch.int64
        if is_usual and output.shape[1] > 1:
            return output, target
        if target.is_floating_point():
            return self._with_probabilities(output, target)
        axes = outputs.class_axes(output, target)
        if not axes and output.ndim == target.ndim == 2 and target.shape[1] > 1:
            advice = 'for several labels, set loss.use = "bce"; one-hot rows must be floats'
            raise outputs.mismatch(output, target, advice)
        if not axes and outputs.is_elementwise(output, target):
            advice = 'a score is needed for each class; for one logit, set loss.use = "bce"'
            raise outputs.mismatch(output, target, advice)
        axis = self._run.task.class_axis(output) if len(axes) > 1 else 1
        if axes[:1] == [axis] and target.ndim == output.ndim - 1 and not self._stated.shift:
            return output, target.long()
        scores, target = outputs.align(output, target, axis, self._stated.shift)
        if scores.stride(1) == 1 and axes[:1] != [axis]:  # Rows of scores are quicker to reduce.
            return scores.movedim(1, -1).flatten(0, -2), target.flatten().long()
        return scores, target.long()

    def _with_probabilities(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if not outputs.is_elementwise(output, target):
            advice = 'class numbers must be integers; for a regression, set loss.use = "mse"'
            raise outputs.mismatch(output, target, advice)
        if target.ndim < 2 or target.shape[1] == 1:
            advice = 'set loss.use to "bce" for one logit, or to "mse" for a regression'
            raise outputs.mismatch(output, target, f"a score is needed for each class; {advice}")
        output = output.reshape(target.shape)
        if self._stated.class_axis in (None, 1):
            return output, target
        return output.movedim(-1, 1), target.movedim(-1, 1)


def _deterministic_layout(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """CUDA has a deterministic kernel for rows of scores, and none for maps or sequences."""
    is_map = scores.ndim > 2 and scores.is_cuda and not target.is_floating_point()
    if is_map and torch.are_deterministic_algorithms_enabled():
        return scores.movedim(1, -1).flatten(0, -2), target.flatten()
    return scores, target


class WeightedClassLoss(ClassLoss):
    """A class loss whose targets may be weighted or ignored, so that it has a `denominator`."""

    def __init__(
        self, run: RunView, function: Function, weights: Sequence[float] | None, ignore_index: int
    ) -> None:
        super().__init__(run, function)
        self._weights = None if weights is None else torch.tensor(weights, dtype=torch.float32)
        self.ignore_index: int = ignore_index

    def __call__(self, output: Any, target: Any) -> Tensor:
        scores, labels = _deterministic_layout(*self._aligned(output, self._decoded(target)))
        scores, weights = self._with_weights(scores)
        if labels.is_floating_point():
            return self._function(scores, labels, weight=weights)
        total = self._function(
            scores, labels, weight=weights, ignore_index=self.ignore_index, reduction="sum"
        )
        # With every target ignored the loss is 0, where torch's own mean is NaN.
        denominator = self.denominator(target)
        return total / denominator.where(denominator > 0, 1)

    def per_sample(self, output: Any, target: Any) -> Tensor:
        scores, labels = self._aligned(output, self._decoded(target))
        scores, weights = self._with_weights(scores)
        function = partial(self._function, scores, labels, weight=weights, reduction="none")
        if labels.is_floating_point():
            return _sample_means(function(), len(target))
        counted = labels != self.ignore_index
        by_target = counted if weights is None else weights[labels * counted] * counted
        return _sample_means(function(ignore_index=self.ignore_index), len(target), by_target)

    def denominator(self, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return target.new_full((), len(target))
        target = self._decoded(target)
        counted = target[:, 1:] if self._stated.shift and target.ndim > 1 else target
        weights = self._weights_on(target.device)
        return torch.as_tensor(
            cross_entropy_denominator(counted.long(), weights, self.ignore_index)
        )

    def _decoded(self, target: Any) -> Any:
        """The target with two classes as 0 and 1, and `ignore_index` for ignored targets."""
        if not self._decodes_labels or outputs.tensor_target(target).is_floating_point():
            return target
        labels = self._to_unit_range(target.long()).long()
        return labels.masked_fill(~self._counted(target), self.ignore_index)

    def _with_weights(self, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        weights = self._weights_on(scores.device)
        return (scores, None) if weights is None else _promoted(scores, weights)

    def _weights_on(self, device: torch.device) -> Tensor | None:
        if self._weights is not None:
            self._weights = self._weights.to(device)
        return self._weights


def _sample_means(losses: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """Each sample's mean, which is 0 if all of its targets are ignored."""
    if weights is None:
        return losses.reshape(size, -1).mean(1)
    total = weights.reshape(size, -1).sum(1)
    return losses.reshape(size, -1).sum(1) / total.where(total > 0, 1)


def _promoted(output: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Both in float32, or in the output's dtype if that is wider. Some losses need one dtype."""
    if output.dtype is torch.float32:
        return output, other.float()
    dtype = torch.promote_types(output.dtype, torch.float32)
    return output.to(dtype), other.to(dtype)
