"""What values a run's targets have, for its task to go by."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

_MOST_LABELS = 2**20


@dataclass(frozen=True)
class TargetFacts:
    """Of the targets as the loss gets them. A NaN is in no count and no range."""

    counts: Counter[int] = field(default_factory=Counter)
    """Of each label. It is empty unless all are whole numbers."""
    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    has_nan: bool = False
    sums_to_one: bool = True
    """Whether every target is a row of probabilities."""
    largest_sum: float = 0
    """Of a row of values from 0 to 1, along the first or the last axis, whichever gives less."""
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
        whole = self.whole and max(-low, high) < _MOST_LABELS
        whole = whole and (not values.is_floating_point() or values.equal(values.round()))
        counts: Counter[int] = Counter()
        if whole:
            found = (values.long() - int(low)).bincount()
            at = found.nonzero()[:, 0]
            counts.update(dict(zip((at + int(low)).tolist(), found[at].tolist(), strict=True)))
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
        """Of all of them where that is cheap, and otherwise of a sample."""
