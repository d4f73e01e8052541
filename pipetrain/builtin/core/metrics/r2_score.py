"""The coefficient of determination, over a whole pass."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain import MetricMethods
from pipetrain.builtin.core.outputs import to_float64


class R2(MetricMethods):
    """Each column of the target is scored by itself. An image's values are all one column."""

    higher_is_better = True
    takes = "values"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._count = 0
        self._sums = torch.zeros(3, 1)
        """Each column's mean, squared deviations from it, and squared errors."""

    def update(self, output: Tensor, target: Tensor) -> None:
        columns = target.shape[1] if target.ndim == 2 else 1
        output, target = (to_float64(values).reshape(-1, columns) for values in (output, target))
        mean, spread, errors = self._sums.to(target, non_blocking=target.is_cuda)
        # Merging means and deviations (Chan et al.) keeps digits that a sum of squares would lose.
        batch_mean, count = target.mean(0), self._count + len(target)
        step = batch_mean - mean
        spread = spread + (target - batch_mean).square().sum(0)
        spread = spread + step.square() * (self._count * len(target) / count)
        errors = errors + (output - target).square().sum(0)
        self._sums = torch.stack([mean + step * (len(target) / count), spread, errors])
        self._count = count

    def compute(self) -> float:
        mean, spread, errors = self._sums.cpu()
        # A constant column has nothing to explain. Rounding alone gives it this much spread.
        rounding = self._count * (4 * torch.finfo(mean.dtype).eps * mean).square()
        varies = ~(spread <= rounding)
        return float((1 - errors / spread)[varies].mean()) if varies.any() else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "sums": self._sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._count, self._sums = state["count"], state["sums"]
