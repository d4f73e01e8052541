"""Schedules that watch a metric, and lower the rate or end the run."""

from collections.abc import Mapping
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from pipetrain import Monitor, RunView, ScheduleMethods, Summary
from pipetrain.toolkit import Best, Count, NonNegative, Positive, Whole


class _Patience(ScheduleMethods):
    """The base of schedules that count the passes since a metric last improved."""

    reads_checkpoints = False

    def __init__(self, monitor: Monitor, min_delta: float) -> None:
        self._best = Best(monitor, min_delta)
        self._waited = 0

    def _out_of_patience(self, passes: int, split: str, summary: Summary) -> str | None:
        """Counts a summary. After `passes` without a new best, gives the reason for the log."""
        monitor = self._best.monitor
        if monitor.read(split, summary) is None:
            return None
        self._waited = 0 if self._best.update([(split, summary)]) else self._waited + 1
        waited = "1 pass" if self._waited == 1 else f"{self._waited} passes"
        reason = f"{monitor.split} {monitor.name} has not improved for {waited}"
        return reason if self._waited >= passes else None

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best.state_dict(), "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best.load_state_dict(state["best"])
        self._waited = state["waited"] if self._best.is_in(state["best"]) else 0


class Plateau(_Patience):
    """Multiplies the rate by `factor` once more than `patience` passes bring no improvement."""

    monitor_priority = 1

    def __init__(
        self,
        run: RunView,
        *,
        monitor: Monitor = Monitor("min loss"),
        factor: Annotated[float, Field(gt=0, lt=1)] = 0.1,
        patience: Whole = 10,
        min_delta: NonNegative = 0.0,
        min_lr: NonNegative = 0.0,
    ) -> None:
        self._run, self._factor, self._patience, self._min_lr = run, factor, patience, min_lr
        super().__init__(monitor, min_delta)
        self._scale = 1.0

    def summary(self, split: str, summary: Summary) -> None:
        if reason := self._out_of_patience(self._patience + 1, split, summary):
            self._run.log(f"lowering the rate: {reason}")
            self._scale *= self._factor
            self._waited = 0

    def rate(self, lr: float) -> float:
        return max(lr * self._scale, min(self._min_lr, lr))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "scale": self._scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._scale = state["scale"]


class EarlyStop(_Patience):
    """Ends the run after `patience` passes in a row that bring no improvement."""

    monitor_priority = 2

    def __init__(
        self,
        *,
        monitor: Monitor = Monitor("min loss"),
        patience: Count = 3,
        min_delta: NonNegative = 0.0,
    ) -> None:
        self._patience = patience
        super().__init__(monitor, min_delta)

    def summary(self, split: str, summary: Summary) -> str | None:
        return self._out_of_patience(self._patience, split, summary)


class Converged(ScheduleMethods):
    """Ends the run when a metric's mean over `window` passes changes by `tolerance` or less.

    The change is relative, from one pass to the next.
    """

    reads_checkpoints = False

    def __init__(
        self,
        *,
        monitor: Monitor = Monitor("min train.loss"),
        window: Count = 5,
        tolerance: Positive = 1e-3,
    ) -> None:
        self._monitor, self._window, self._tolerance = monitor, window, tolerance
        self._best = Best(monitor)
        self._recent: list[float] = []

    def summary(self, split: str, summary: Summary) -> str | None:
        value = self._monitor.read(split, summary)
        if value is None:
            return None
        self._recent = [*self._recent[-self._window :], float(value)]
        if len(self._recent) <= self._window:
            return None
        before, now = fmean(self._recent[:-1]), fmean(self._recent[1:])
        if abs(now - before) <= self._tolerance * abs(before):
            return f"the moving average of {split} {self._monitor.name} settled at {now:.4g}"
        return None

    def state_dict(self) -> dict[str, list[float]]:
        return {self._best.key: self._recent}

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._recent = list(state[self._best.key]) if self._best.is_in(state) else []
