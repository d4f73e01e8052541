"""Gathers one split's values batch by batch, and turns them into rows and exact summaries.

Noting a value only appends to a list. Tensors leave their device in `own_sums`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.api.columns import Kind
from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows
from pipetrain.stats.record import FIXED_COLUMNS, make_rows
from pipetrain.training.cuda import DeviceClock
from pipetrain.training.metrics import Metrics
from pipetrain.training.processes.world import World

Floats = NDArray[np.float64]
Sums = dict[str, tuple[Floats, Floats, Kind]]

_ROW = ("step", "epoch", "batch", "size", "samples", "t_data", "t_batch", "time")
_NAME = re.compile(r"[\w./-]{1,100}")
_MOST_COLUMNS = 500
# No published name has a space, and these columns never reach the record.
_TERM, _HAS_TOTAL = "term of the total ", "has a total"


@dataclass(slots=True)
class _Column:
    """A row may have several entries, one for each micro-batch, or none."""

    kind: Kind
    rows: list[int] = field(default_factory=list)
    values: list[Tensor | float] = field(default_factory=list)
    weights: list[Tensor | float] = field(default_factory=list)


class BadLoss(NamedTuple):
    step: int
    column: str
    value: float


class Recorder:
    def __init__(
        self,
        split: str,
        losses: Sequence[str],
        optimizers: Sequence[str],
        metrics: Metrics,
        world: World,
        device_clock: DeviceClock | None,
    ) -> None:
        self.split = split
        self.training = split == "train"
        self.metrics = metrics
        self.batches = 0
        """Batches of the pass under way."""
        self.muted = False
        """This process only stands in, so what it measures is left out."""
        self._world = world
        self._device_clock = device_clock
        self.now = perf_counter if device_clock is None else device_clock.mark
        """Read three times a batch: at its start, when it has been fetched, and at its end."""
        self.bad_loss: BadLoss | None = None
        self._losses = [f"loss_{name}" for name in losses]
        self._rate_names = ["lr"] + [f"lr_{name}" for name in optimizers if len(optimizers) > 1]
        self._first_loss: str | None = None
        self._rows: list[tuple[float, ...]] = []
        self._rates: list[Sequence[float]] = []
        self._columns: dict[str, _Column] = {}
        self._totals: dict[str, tuple[float, float, Kind]] = {}
        self._published: set[str] = set()

    def note(self, name: str, value: Tensor | float, weight: Tensor | float, kind: Kind) -> None:
        if self.muted and kind != "time":
            return
        column = self._columns.get(name)
        if column is None:
            column = self._columns[name] = _Column(kind)
        column.rows.append(len(self._rows))
        column.values.append(value)
        column.weights.append(weight)

    def note_term(self, value: Tensor, weight: Tensor | float, mean: str | None) -> None:
        """A part of `loss_total`: of the mean over the samples, or of a loss's own `mean`."""
        self.note(_TERM + (mean or ""), value, weight, "loss")

    def ask_for_total(self) -> None:
        """This row's terms are added up if any process asks."""
        self.note(_HAS_TOTAL, 1, 1, "sum")

    def note_own_time(self, seconds: float) -> None:
        """What this process spends by itself, as opposed to waiting for the others."""
        self.note(f"t_rank{self._world.rank}", seconds, 1, "time")

    def publish(self, name: str, value: Tensor | float, weight: int, kind: Kind) -> None:
        """Note a value from a component, which has to be checked."""
        if name not in self._published:
            self._admit(name, kind)
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f'"{name}" must be one number, not of shape {list(value.shape)}')
            # A copy, since a parameter or a counter may change in place before the flush.
            value = value.detach().reshape(()).clone()
        self.note(name, value, weight, kind)

    def _admit(self, name: str, kind: Kind) -> None:
        taken = name in FIXED_COLUMNS or name in self.metrics.names or name == "grad_norm"
        if taken or (kind != "time" and name.startswith(("t_", "loss_", "lr_"))):
            raise InputError(f'a component published "{name}", a reserved name; choose another')
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name a column; use letters, digits and _ - . /")
        self._published.add(name)
        if len(self._published) > _MOST_COLUMNS:
            raise InputError(f'"{name}" is past the limit of {_MOST_COLUMNS} published columns')

    def measure(self, output: Any, target: Any, size: int) -> None:
        if self.muted:
            return
        for name, value, weight in self.metrics.observe(output, target, size, len(self._rows)):
            self.note(name, value, weight, "mean")

    def end_row(self, row: tuple[float, ...], rates: Sequence[float] = ()) -> None:
        """`row` holds step, epoch, batch, size, samples, t_data, t_batch and time."""
        if self._world.size > 1:
            self.note_own_time(row[_ROW.index("t_data")])
        self._rows.append(row)
        self._rates.append(rates)
        self.batches += 1

    def own_sums(self) -> Sums:
        """For each column and finished row, the sum and its divisor over the micro-batches."""
        count = len(self._rows)
        if not count:
            return {}
        entries = {
            name: (np.array(column.rows), _weighted(column), _floats(column.weights), column.kind)
            for name, column in self._columns.items()
        }
        entries |= {name: (*tally, "mean") for name, tally in self.metrics.take_tallies().items()}
        self._columns = {}

        def by_row(rows: NDArray[Any], values: Floats) -> Floats:
            # A step that raised leaves entries for a row that never ended.
            return np.bincount(rows, values, count)[:count].astype(np.float64, copy=False)

        return {
            name: (by_row(rows, amounts), by_row(rows, weights), kind)
            for name, (rows, amounts, weights, kind) in entries.items()
        }

    def take(self, everyones: Sequence[Sums]) -> Rows | None:
        """The finished rows, from each process's sums. In train, none after a non-finite loss."""
        count = len(self._rows)
        if not count:
            return None
        table: dict[str, Any] = dict(zip(_ROW, np.array(self._rows).T, strict=True))
        if self._device_clock is not None:
            table["t_data"], table["t_batch"] = self._device_clock.take(count)
        if self.training:
            rates = np.array(self._rates).T
            table |= zip(self._rate_names, [rates[0], *rates], strict=False)
        else:
            del table["samples"]
        self._rows, self._rates = [], []
        self._accumulate("size", table["size"], table["size"], "sum")
        for name in ("t_data", "t_batch"):
            self._accumulate(name, table[name], table[name], "time")

        bad: list[tuple[int, str, float]] = []
        columns = _with_total(_merged(everyones), table["size"])
        for name, (sums, divisors, kind) in columns.items():
            self._accumulate(name, sums, divisors, kind)
            table[name] = _values(sums, divisors, kind)
            if kind == "loss":
                bad += [(row, name, sums[row]) for row in np.flatnonzero(~np.isfinite(sums))[:1]]

        table = self._with_loss_names(table)
        if bad and self.bad_loss is None:
            row, name, value = min(bad, key=lambda found: found[0])
            self.bad_loss = BadLoss(
                int(table["step"][row]), name if name in table else "loss", value
            )
            if self.training:
                count = row + 1
        return make_rows(table)[:count]

    def _accumulate(self, name: str, sums: Floats, divisors: Floats, kind: Kind) -> None:
        total, weight, _ = self._totals.get(name, (0.0, 0.0, kind))
        self._totals[name] = (_add_in_order(total, sums), _add_in_order(weight, divisors), kind)

    def _with_loss_names(self, values: dict[str, Any]) -> dict[str, Any]:
        """`loss` is the first loss. When the pipeline has only that one, it is not repeated."""
        if self._first_loss is None:
            seen = (name for name in values if name.startswith("loss_"))
            stated = self._losses[0] if self._losses else None
            self._first_loss = stated if stated in values else next(seen, None)
        first = self._first_loss
        if first is not None and first in values:
            values["loss"] = values.pop(first) if self._losses == [first] else values[first]
        return values

    def summary(self) -> tuple[dict[str, float], dict[str, NDArray[Any]]]:
        """The numbers, and any arrays, of the pass so far. Call `take` first."""
        numbers = {
            name: float(_values(np.array(total), np.array(weight), kind))
            for name, (total, weight, kind) in self._totals.items()
        }
        computed, arrays = self.metrics.compute()
        return self._with_loss_names(numbers) | {"size": int(numbers["size"])} | computed, arrays

    def new_pass(self) -> None:
        self.batches = 0
        self._totals = {}
        self.metrics.reset()
        self.bad_loss = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "first_loss": self._first_loss,
            "totals": self._totals,
            # What a schedule published between two steps belongs to the next row.
            "waiting": [
                (name, float(value), float(weight), column.kind)
                for name, column in self._columns.items()
                for value, weight in zip(column.values, column.weights, strict=True)
            ],
            "metrics": self.metrics.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches, self._first_loss = state["batches"], state["first_loss"]
        self._totals = dict(state["totals"])
        for entry in state["waiting"] if self._world.leads else ():
            self.note(*entry)
        self.metrics.load_state_dict(state["metrics"])


def _merged(everyones: Sequence[Sums]) -> Sums:
    merged: Sums = {}
    for theirs in everyones:
        for name, (sums, divisors, kind) in theirs.items():
            if name not in merged:
                merged[name] = sums, divisors, kind
            elif kind != "time":  # Processes spend their seconds side by side.
                with np.errstate(invalid="ignore"):
                    merged[name] = merged[name][0] + sums, merged[name][1] + divisors, kind
    return merged


def _with_total(columns: Sums, sizes: Floats) -> Sums:
    """Adds up the terms only now, since no process knew the whole batch's denominators before."""
    asked = columns.pop(_HAS_TOTAL)[0] > 0 if _HAS_TOTAL in columns else None
    result: Sums = {}
    for name, (sums, divisors, kind) in columns.items():
        if not name.startswith(_TERM):
            result[name] = sums, divisors, kind
        elif asked is not None:
            total = result["loss_total"][0] if "loss_total" in result else 0
            scale = 1 if name == _TERM else sizes / np.where(divisors > 0, divisors, 1)
            with np.errstate(invalid="ignore"):
                result["loss_total"] = total + np.where(asked, sums * scale, 0), sizes * asked, kind
    return result


def _floats(values: Sequence[Any]) -> Floats:
    if isinstance(values[0], Tensor):
        try:
            # The device sync: one transfer for the whole column.
            return torch.stack(list(values)).cpu().double().numpy()
        except (TypeError, RuntimeError):
            pass  # Tensors mixed with numbers, or on several devices.
    return np.fromiter(map(float, values), np.float64, len(values))


def _weighted(column: _Column) -> Floats:
    values = _floats(column.values)
    return values if column.kind in ("sum", "time") else values * _floats(column.weights)


def _values(sums: Floats, divisors: Floats, kind: Kind) -> Floats:
    if kind in ("sum", "time"):
        return np.where((divisors > 0) | (sums != 0), sums, np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        return sums / divisors


def _add_in_order(start: float, values: Floats) -> float:
    """One by one, so that the result does not depend on when the flushes came."""
    with np.errstate(invalid="ignore"):
        return float(np.concatenate(([start], values)).cumsum()[-1])
