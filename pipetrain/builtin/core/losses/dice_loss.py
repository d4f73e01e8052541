"""The Dice loss, which weighs a small class as much as a large one."""

from typing import Any

import torch
from torch import Tensor

from pipetrain import RunView
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.losses.functions import TaskLoss


class DiceLoss(TaskLoss):
    """Each sample has its own score, so that micro-batches and processes change nothing."""

    def __init__(self, run: RunView, smooth: float) -> None:
        super().__init__(run, torch.mean)
        self._smooth, self._ignored = smooth, run.task.ignore_index

    def __call__(self, output: Any, target: Any) -> Tensor:
        return self._function(self.per_sample(output, target))

    def per_sample(self, output: Any, target: Any) -> Tensor:
        output, target = self._tensors(output, target)
        counted = target >= 0
        if self._ignored is not None and self._ignored >= 0:
            counted &= target != self._ignored
        is_binary = outputs.is_elementwise(output, target)
        if self._decodes_labels:
            counted = self._counted(target)
            target = self._to_unit_range(target).masked_fill(~counted, 0)
        sums = self._label_sums if is_binary else self._class_sums
        overlap, predicted, true = sums(output.float(), target, counted)
        denominator = predicted + true + self._smooth
        losses = 1 - (2 * overlap + self._smooth) / denominator.where(denominator > 0, 1)
        scored = denominator > 0 if is_binary else true > 0
        return (losses * scored).sum(1) / scored.sum(1).clamp(min=1)

    def _label_sums(self, output: Tensor, target: Tensor, counted: Tensor) -> tuple[Tensor, ...]:
        """The overlap, the predicted area and the true area, for each sample and binary label."""
        form = self._stated.outputs
        probabilities = output
        if form != "probabilities":
            probabilities = output.exp() if form == "log_probabilities" else output.sigmoid()
        is_stack = target.ndim == len(self._run.data.input_shape or (0, 0, 0)) + 1
        shape = (len(target), target.shape[1] if is_stack else 1, -1)
        probabilities = (probabilities.reshape(target.shape) * counted).reshape(shape)
        true = target.masked_fill(~counted, 0).reshape(shape).float()
        return (probabilities * true).sum(2), probabilities.sum(2), true.sum(2)

    def _class_sums(self, output: Tensor, target: Tensor, counted: Tensor) -> tuple[Tensor, ...]:
        scores, labels = outputs.classes_first(output, target, self._stated.class_axis)
        probabilities = scores if self._stated.outputs == "probabilities" else scores.softmax(1)
        size, classes = probabilities.shape[:2]
        probabilities = probabilities.reshape(size, classes, -1)
        weights = counted.reshape(size, -1).float()
        labels = labels.reshape(size, -1).long() * counted.reshape(size, -1)
        of_true_class = probabilities.gather(1, labels[:, None])[:, 0] * weights
        empty = weights.new_zeros(size, classes)
        predicted = (probabilities * weights[:, None]).sum(2)
        overlap = empty.scatter_add(1, labels, of_true_class)
        return overlap, predicted, empty.scatter_add(1, labels, weights)
