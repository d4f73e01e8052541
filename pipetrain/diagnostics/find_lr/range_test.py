"""Trains a pipeline in a temporary folder while the rate rises, and keeps only its losses."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.members import members_of
from pipetrain.api.protocols import FactoryMethods, Rows
from pipetrain.api.span import Span
from pipetrain.api.view import RunView
from pipetrain.diagnostics.short_plan import probe_table, quiet_session
from pipetrain.pipeline.plan import Plan
from pipetrain.records.reader import read_record
from pipetrain.records.record import columns_of
from pipetrain.torch_utils import nested, rng
from pipetrain.training.loop import NonFiniteLoss
from pipetrain.training.step.optimizer_set import parameters_of

_STEPS_AVERAGED = 5
# The test ends once the loss has risen by this many times its first values.
_MAX_RISE = 3


@dataclass(frozen=True)
class RangeTest:
    """Each step's rate, which is the first optimizer's, and its loss before the update."""

    rates: NDArray[np.float64]
    losses: NDArray[np.float64]
    column: str
    """The record's column that `losses` is from: "loss" or "loss_total"."""
    stated: float
    """The pipeline's own rate."""
    diverged: bool
    has_several_optimizers: bool


def range_test(plan: Plan, rates: Sequence[float]) -> RangeTest:
    ramp = _Ramp(rates)
    with tempfile.TemporaryDirectory(prefix="pipetrain-find-lr-") as scratch, rng.fork_rng():
        folder, diverged = Path(scratch, "find-lr"), True
        session = quiet_session(_with_ramp(plan, ramp, len(rates)), folder)
        try:
            with suppress(_Diverged, NonFiniteLoss):
                # This stops short of the closing validation and the test.
                session.train(until=Span(f"{len(rates)} steps"), save=False)
                diverged = False
        except Exception:
            # Some losses raise an error for an output that is not a number.
            if not ramp.has_non_finite_weights():
                raise
        rows = read_record(folder).tables["train"]
    column, losses = _losses(rows)
    used = np.array(rates[: len(rows)])
    return RangeTest(
        used, losses, column, ramp.stated, diverged, len(session.state.parts.optimizers) > 1
    )


def _with_ramp(plan: Plan, ramp: "_Ramp", steps: int) -> Plan:
    # The best rate depends on which layers train. Other schedules would blur the rate's effect.
    kept = {
        name: schedule
        for name, schedule in plan.sections["schedules"].items()
        if members_of(schedule.factory, FactoryMethods).freezes_parameters
    }
    run = replace(plan.run, length=Span(f"{steps} steps"), validate_every=Span("never"))
    return replace(plan, run=run).with_sections(
        schedules=kept | probe_table("schedules", "find-lr", ramp.attach),
        reporters=probe_table("reporters", "find-lr", ramp.attach),
        savers={},
    )


def _losses(rows: Rows) -> tuple[str, NDArray[np.float64]]:
    column = "loss_total" if "loss_total" in columns_of(rows) else "loss"
    return column, rows[column].astype(np.float64)


class _Diverged(RunFailed):
    """The loss is far above where it began."""


class _Ramp:
    """A schedule that sets the rates, and a reporter that watches the loss."""

    every = Span("1 step")

    def __init__(self, rates: Sequence[float]) -> None:
        self._rates = rates
        self._losses: list[float] = []

    def attach(self, run: RunView) -> "_Ramp":
        self._run = run
        for name, optimizer in run.optimizers.items():
            if any(group.get("lr") is None for group in optimizer.param_groups):
                raise InputError(f"optimizers.{name} has no learning rate to find")
        # A step may have schedulers of its own, which keep the stated rate as initial_lr.
        groups = [
            group for optimizer in run.optimizers.values() for group in optimizer.param_groups
        ]
        self._stated = [(group, float(group.get("initial_lr", group["lr"]))) for group in groups]
        self.stated = self._stated[0][1] if groups else 0.0
        if not self.stated:
            raise InputError("find-lr scales the first optimizer's rate, so it must be above 0")
        return self

    def rate(self, lr: float) -> float:
        """Every parameter group keeps its ratio to the first group's rate."""
        return self._rates[self._run.step] * (lr / self.stated)

    def report(self, split: str, rows: Rows) -> None:
        self._losses += _losses(rows)[1].tolist()

    def before_step(self) -> None:
        for group, rate in self._stated:
            group["lr"] = rate
        if len(self._losses) < 2 * _STEPS_AVERAGED:
            return
        first = self._losses[:_STEPS_AVERAGED]
        # Measured from the start, since a loss may be negative, or come close to zero.
        limit = fmean(first) + _MAX_RISE * max(map(abs, first))
        if min(self._losses[-_STEPS_AVERAGED:]) > limit:
            raise _Diverged

    def has_non_finite_weights(self) -> bool:
        optimizers = self._run.optimizers.values()
        weights = (
            nested.stored_values(parameter)
            for optimizer in optimizers
            for parameter in parameters_of(optimizer)
        )
        return self._run.step > 0 and not all(values.isfinite().all() for values in weights)
