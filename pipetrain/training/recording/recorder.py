"""Gathers one split's values batch by batch, and turns them into rows and exact summaries.

Recording a value only appends to a list. Tensors leave their device at a flush, in `local_sums`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.api.columns import Kind, is_reserved
from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows
from pipetrain.data.token_counts import TokenCounts
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Plan
from pipetrain.records.record import FIXED_COLUMNS, TOKEN_RATE, make_rows
from pipetrain.torch_utils.cuda import DeviceClock
from pipetrain.training.recording import sums
from pipetrain.training.recording.full_size import FullSizeTargets
from pipetrain.training.recording.metrics import Metrics
from pipetrain.training.recording.samples import LocalSamples, SampleRecorder
from pipetrain.training.recording.sums import WHOLE_BATCH, Column, Sums

_NAME = re.compile(r"[\w./-]{1,100}")
_MAX_COLUMNS = 500


class Row(NamedTuple):
    """The columns that the loop itself fills. `local_size` counts only this rank's samples."""

    step: int
    epoch: int
    batch: int
    size: int
    samples: int
    t_data: float
    t_batch: float
    time: float
    local_size: int


class LossTerm(NamedTuple):
    """One loss of one micro-batch, as a part of `loss_total`."""

    value: Tensor
    factor: float | None  # The loss's entry in the step's `weights`.
    denominator: Tensor | int
    denominator_key: str | None
    """Groups the terms that share a denominator. None for a plain mean over the samples."""


class LocalSums(NamedTuple):
    """What one rank contributes to a flush."""

    columns: dict[str, Sums]
    terms: dict[str | None, Sums]
    rows_with_total: list[int]
    samples: LocalSamples | None = None


class BadLoss(NamedTuple):
    """The first loss of a pass that was not finite."""

    step: int
    column: str
    value: float


class Recorder:
    """Buffers the values of one split's batches, and keeps the running totals of its pass."""

    def __init__(
        self,
        split: str,
        training: bool,
        plan: Plan,
        metrics: Metrics,
        samples: SampleRecorder | str,
        strategy: Strategy,
        device: torch.device,
        always_total: bool,
        full_size: FullSizeTargets | None = None,
        tokens: TokenCounts | None = None,
    ) -> None:
        """A `training` row has learning rates. `always_total` gives a single loss a total too."""
        self.split, self.training, self.metrics = split, training, metrics
        self.samples = samples
        """The recorder of each sample, or a message on why the samples are not recorded."""
        self._samples = samples if isinstance(samples, SampleRecorder) else None
        self._full_size, self.tokens = full_size, tokens
        self.batches = 0
        """The number of batches done in the current pass."""
        self.bad_loss: BadLoss | None = None
        self._device_clock = DeviceClock() if device.type == "cuda" else None
        self.now = perf_counter if self._device_clock is None else self._device_clock.mark
        """Read three times a batch: at its start, when it has been fetched, and at its end."""
        self._strategy, self._always_total = strategy, always_total
        self._losses = [f"loss_{name}" for name in plan.sections["losses"]]
        optimizers = plan.sections["optimizers"]
        self._rate_names = ["lr"] + [f"lr_{name}" for name in optimizers if len(optimizers) > 1]
        self._first_loss: str | None = None
        self._rows: list[Row] = []
        self._rates: list[Sequence[float]] = []
        self._columns: dict[str, Column] = {}
        self._terms: dict[str | None, Column] = {}
        self._rows_with_total: list[int] = []
        self._totals: dict[str, tuple[float, float, Kind]] = {}
        self._published: set[str] = set()

    def record(self, name: str, value: Tensor | float, weight: Tensor | float, kind: Kind) -> None:
        self._append(self._columns, name, value, weight, kind)

    def record_terms(self, terms: Sequence[LossTerm], has_total: bool) -> None:
        """A row gets a `loss_total` if any rank has several terms, so all ranks keep terms."""
        if has_total := has_total or self._always_total:
            self._rows_with_total.append(len(self._rows))
        if has_total or self._strategy.world_size > 1:
            for value, factor, denominator, denominator_key in terms:
                weighted = value if factor is None else (value * factor).detach()
                self._append(self._terms, denominator_key, weighted, denominator, "loss")

    def record_metrics(self, output: Any, target: Any, size: int) -> None:
        row = len(self._rows)
        if self._full_size is not None and output is not None:
            target = self._full_size.pair(target, self.batches, size)
        for name, value, weight in self.metrics.observe(output, target, size, row):
            self.record(name, value, weight, "mean")
        if self._samples and self._samples.disabled_reason is None and output is not None:
            self._samples.buffer.add(output, target, size, row)

    def publish(self, name: str, value: Tensor | float, size: int | None, kind: Kind) -> None:
        """Records a component's value for `size` samples, or with None for the whole batch."""
        if name not in self._published:
            self._check_published_name(name, kind)
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f'"{name}" must be one number, not of shape {list(value.shape)}')
            # A copy, since a parameter or a counter may change in place before the flush.
            value = value.detach().reshape(()).clone()
        self.record(name, value, WHOLE_BATCH if size is None else size, kind)

    def count_tokens(self, epoch: int) -> int:
        """Records and returns the current batch's tokens, over all ranks. `epoch` is from 0."""
        assert self.tokens is not None
        count = self.tokens.in_batch(epoch, self.batches)
        self.record("tokens", count * self._strategy.is_rank0, 1, "sum")
        return count

    def end_row(self, row: Row, rates: Sequence[float]) -> None:
        self._rows.append(row)
        self._rates.append(rates)
        self.batches += 1
        if self._full_size is not None:
            self._full_size.end_batch()

    def _append(
        self, columns: dict[Any, Column], key: Any, value: Any, weight: Any, kind: Kind
    ) -> None:
        column = columns.get(key)
        if column is None:
            column = columns[key] = Column(kind)
        column.rows.append(len(self._rows))
        column.values.append(value)
        column.weights.append(weight)

    def _check_published_name(self, name: str, kind: Kind) -> None:
        is_taken = name in FIXED_COLUMNS or name in self.metrics.by_name
        is_taken = is_taken or (self.tokens is not None and name in ("tokens", TOKEN_RATE))
        if is_taken or (kind != "time" and is_reserved(name)):
            raise InputError(f'a component published "{name}", a reserved name; choose another')
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name a column; use letters, digits and _ - . /")
        self._published.add(name)
        if len(self._published) > _MAX_COLUMNS:
            raise InputError(f'"{name}" is past the limit of {_MAX_COLUMNS} published columns')

    def local_sums(self) -> LocalSums:
        """Empties the buffers into this rank's sums for each finished row."""
        if not self._rows:
            return LocalSums({}, {}, [])
        sizes = np.array([row.local_size for row in self._rows], np.float64)
        columns = {name: column.sums(sizes) for name, column in self._columns.items()}
        first_rows = {name: column.rows[0] for name, column in self._columns.items()}
        for name, tally in self.metrics.take_tallies().items():
            columns[name] = Sums.by_row(*tally, "mean", len(sizes))
            first_rows[name] = tally[0].min(initial=len(sizes))
        # In order of appearance, so that the record's columns do not depend on when flushes came.
        columns = {name: columns[name] for name in sorted(first_rows, key=first_rows.__getitem__)}
        terms = {key: column.sums(sizes) for key, column in self._terms.items()}
        samples = None if self._samples is None else self._samples.local_part()
        local = LocalSums(columns, terms, self._rows_with_total, samples)
        self._columns, self._terms, self._rows_with_total = {}, {}, []
        return local

    def take_rows(self, ranks: Sequence[LocalSums]) -> Rows | None:
        """The finished rows, from every rank's sums. In training they stop at a non-finite loss."""
        if not self._rows:
            return None
        count, table = len(self._rows), self._take_fixed_columns()
        columns = sums.merged(rank.columns for rank in ranks)
        if with_total := [row for rank in ranks for row in rank.rows_with_total]:
            terms = sums.merged(rank.terms for rank in ranks)
            losses = {name: column for name, column in columns.items() if column.kind == "loss"}
            total = sums.loss_total(terms, with_total, table["size"])
            columns = losses | {"loss_total": total} | columns if terms else columns

        non_finite: list[tuple[int, str, float]] = []
        for name, column in columns.items():
            self._accumulate(name, column)
            table[name] = self.metrics.from_mean(name, column.values())
            if column.kind == "loss":
                rows = np.flatnonzero(~np.isfinite(column.totals))
                non_finite += [(row, name, column.totals[row]) for row in rows[:1]]

        table = self._with_token_rate(self._with_loss_names(table))
        if non_finite and self.bad_loss is None:
            row, name, value = min(non_finite, key=lambda cell: cell[0])
            self.bad_loss = BadLoss(
                int(table["step"][row]), name if name in table else "loss", value
            )
            if self.training:
                count = row + 1
        finished = make_rows(table)[:count]
        if self._samples is not None:
            self._samples.add([rank.samples for rank in ranks if rank.samples], finished)
        return finished

    def _take_fixed_columns(self) -> dict[str, Any]:
        table: dict[str, Any] = dict(zip(Row._fields, np.array(self._rows).T, strict=True))
        del table["local_size"]
        if self._device_clock is not None:
            table["t_data"], table["t_batch"] = self._device_clock.take(len(self._rows))
        if self.training:
            rates = np.array(self._rates).T
            table |= zip(self._rate_names, [rates[0], *rates], strict=False)
        else:
            del table["samples"]
        self._rows, self._rates = [], []
        for name in ("size", "t_data", "t_batch"):
            self._accumulate(
                name, Sums(table[name], table[name], "sum" if name == "size" else "time")
            )
        return table

    def _accumulate(self, name: str, column: Sums) -> None:
        total, divisor, _ = self._totals.get(name, (0.0, 0.0, column.kind))
        total, divisor = map(sums.add_in_order, (total, divisor), column[:2])
        self._totals[name] = (total, divisor, column.kind)

    def _with_loss_names(self, values: dict[str, Any]) -> dict[str, Any]:
        """Names the first loss `loss`. If it is the only one, it gets no second column."""
        if self._first_loss is None:
            seen = (name for name in values if name.startswith("loss_"))
            configured = self._losses[0] if self._losses else None
            self._first_loss = configured if configured in values else next(seen, None)
        first = self._first_loss
        if first is not None and first in values:
            values["loss"] = values.pop(first) if self._losses == [first] else values[first]
        return values

    def _with_token_rate(self, values: dict[str, Any]) -> dict[str, Any]:
        if self.tokens is None or "tokens" not in values:
            return values
        with np.errstate(divide="ignore", invalid="ignore"):
            return values | {TOKEN_RATE: np.divide(values["tokens"], values["t_batch"])}

    def summary(self) -> tuple[dict[str, float], dict[str, NDArray[Any]]]:
        """The scalars and the arrays that sum up the pass so far. Flush first."""
        numbers = {
            name: float(
                self.metrics.from_mean(name, Sums(np.array(total), np.array(weight), kind).values())
            )
            for name, (total, weight, kind) in self._totals.items()
        }
        computed, arrays = self.metrics.compute()
        numbers = self._with_token_rate(self._with_loss_names(numbers))
        return numbers | {"size": int(numbers["size"])} | computed, arrays

    def new_pass(self) -> None:
        self.batches = 0
        self._totals = {}
        self.metrics.reset()
        self.bad_loss = None
        if self._samples is not None:
            self._samples.new_pass()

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
            "samples": self._samples and self._samples.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches, self._first_loss = state["batches"], state["first_loss"]
        self._totals = dict(state["totals"])
        if self._strategy.is_rank0:
            for entry in state["waiting"]:
                self.record(*entry)
        self.metrics.load_state_dict(state["metrics"])
        if self._samples is not None and state.get("samples"):
            self._samples.load_state_dict(state["samples"])


@dataclass(eq=False)
class PublishSink:
    """Receives `pipetrain.publish`, `add_loss` and `timed` during one pass over a split.

    Those functions are not told which micro-batch is running, so that is kept here.
    """

    recorder: Recorder
    counted: bool = True
    """False while a rank runs padding, whose values are dropped."""
    size: int | None = None
    """The current micro-batch's size. None outside an objective."""
    added_losses: list[tuple[str, Tensor]] | None = None

    def __call__(self, name: str, value: Tensor | float, kind: Kind) -> None:
        if kind != "loss":
            if self.counted or kind == "time":
                self.recorder.publish(name, value, self.size, kind)
        elif self.added_losses is not None:
            if name == "total" or not isinstance(value, Tensor):
                raise ValueError('add_loss takes a tensor, under any name but "total"')
            self.added_losses.append((name, value))
