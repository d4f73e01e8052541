"""Statistics of a run's targets, from which its task is chosen."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LABELS = 2**20


@dataclass(frozen=True)
class TargetFacts:
    """Statistics of the targets as the loss gets them. NaNs are left out of counts and ranges."""

    counts: Counter[int] = field(default_factory=Counter)
    """The count of each label. It is empty unless all targets are whole numbers."""
    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    has_nan: bool = False
    sums_to_one: bool = True
    """Whether every target is a row of probabilities."""
    largest_sum: float = 0
    """For targets from 0 to 1, the largest sum of a row, along the first or the last axis,
    whichever is less."""
    complete: bool = False
    """False for a stream, and where only a sample of the data was read."""

    def with_batch(self, target: Tensor) -> TargetFacts:
        if not target.numel() or target.is_complex():
            return self
        target = target.detach().cpu()
        values = target.flatten()
        has_nan = values.is_floating_point() and bool(values.isnan().any())
        values = values[~values.isnan()] if has_nan else values
        if not len(values):
            return replace(self, has_nan=True)
        low, high = map(float, values.aminmax())
        whole = self.whole and max(-low, high) < _MAX_LABELS
        whole = whole and (not values.is_floating_point() or values.equal(values.round()))
        counts: Counter[int] = Counter()
        if whole:
            histogram = (values.long() - int(low)).bincount()
            present = histogram.nonzero()[:, 0]
            counts.update(
                dict(zip((present + int(low)).tolist(), histogram[present].tolist(), strict=True))
            )
            counts.update(self.counts)
        sums_to_one, largest_sum = False, 0.0
        if target.ndim > 1 and target.shape[1] > 1 and low >= 0 and high <= 1:
            sums = target.sum(1).float()
            sums_to_one = bool(((sums - 1).abs() < 1e-3).all())
            largest_sum = min(float(sums.max()), float(target.sum(-1).max()))
        return TargetFacts(
            counts,
            min(low, self.low),
            max(high, self.high),
            whole,
            has_nan or self.has_nan,
            sums_to_one and self.sums_to_one,
            max(largest_sum, self.largest_sum),
        )


class Targets(Protocol):
    """The targets of every split."""

    def facts(self) -> TargetFacts:
        """The statistics of all targets if that is cheap, and otherwise of a sample."""
