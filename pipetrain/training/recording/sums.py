"""The arithmetic of a flush: from recorded values to each row's sum and divisor, over all ranks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.api.columns import Kind

Floats = NDArray[np.float64]
Key = TypeVar("Key")

WHOLE_BATCH = -1
"""The weight of a value that stands for all of a batch, whose size may not be known yet."""


class Sums(NamedTuple):
    """One column. A row's mean is its total over its divisor."""

    totals: Floats
    divisors: Floats
    kind: Kind

    @classmethod
    def by_row(cls, rows: Any, totals: Floats, divisors: Floats, kind: Kind, count: int) -> "Sums":
        # A step that raised leaves entries for a row that never ended.
        parts = (np.bincount(rows, values, count)[:count] for values in (totals, divisors))
        totals, divisors = (part.astype(np.float64, copy=False) for part in parts)
        return cls(totals, divisors, kind)

    def values(self) -> Floats:
        if self.kind in ("sum", "time"):
            return np.where((self.divisors > 0) | (self.totals != 0), self.totals, np.nan)
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.totals / self.divisors


@dataclass(slots=True)
class Column:
    """Values that wait for a flush. A row may have none, or one for each micro-batch."""

    kind: Kind
    rows: list[int] = field(default_factory=list)
    values: list[Tensor | float] = field(default_factory=list)
    weights: list[Tensor | float] = field(default_factory=list)

    def sums(self, batch_sizes: Floats) -> Sums:
        rows, totals, weights = np.array(self.rows), floats(self.values), floats(self.weights)
        if (whole := weights == WHOLE_BATCH).any():
            # Several in one row, as from a dataset that publishes for each item, share its weight.
            values_in_row = np.bincount(rows[whole])[rows[whole]]
            weights[whole] = batch_sizes.take(rows[whole], mode="clip") / values_in_row
        if self.kind not in ("sum", "time"):
            totals = totals * weights
        return Sums.by_row(rows, totals, weights, self.kind, len(batch_sizes))


def merged(ranks: Iterable[Mapping[Key, Sums]]) -> dict[Key, Sums]:
    result: dict[Key, Sums] = {}
    for columns in ranks:
        for name, sums in columns.items():
            known = result.setdefault(name, sums)
            # The ranks run in parallel, so their times are not added up.
            if known is not sums and sums.kind != "time":
                with np.errstate(invalid="ignore"):
                    result[name] = Sums(known[0] + sums[0], known[1] + sums[1], sums.kind)
    return result


def loss_total(terms: Mapping[str | None, Sums], rows: Sequence[int], sizes: Floats) -> Sums:
    """The weighted sum of the losses in `rows`, which needs the denominators of all ranks.

    The terms under the key None are means over the samples. Each other key has its own denominator.
    """
    wanted = np.isin(np.arange(len(sizes)), rows)
    total = np.zeros(len(sizes))
    for denominator_key, (totals, divisors, _) in terms.items():
        scale = 1 if denominator_key is None else sizes / np.where(divisors > 0, divisors, 1)
        with np.errstate(invalid="ignore"):
            total = total + np.where(wanted, totals * scale, 0)
    return Sums(total, sizes * wanted, "loss")


def floats(values: Sequence[Any]) -> Floats:
    if isinstance(values[0], Tensor):
        try:
            # The device sync: one transfer for the whole column.
            return torch.stack(list(values)).cpu().double().numpy()
        except (TypeError, RuntimeError):
            pass  # Tensors mixed with numbers, or on several devices.
    return np.fromiter(map(float, values), np.float64, len(values))


def add_in_order(start: float, values: Floats) -> float:
    """A sequential sum, so that the result does not depend on when the flushes came."""
    with np.errstate(invalid="ignore"):
        return float(np.concatenate(([start], values)).cumsum()[-1])
