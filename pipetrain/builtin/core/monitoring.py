"""Schedules that watch a metric, and lower the rate or end the run."""

from collections.abc import Mapping
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from pipetrain import InputError, Monitor, RunView, Summary
from pipetrain.builtin.core.best import Best, label
from pipetrain.builtin.options import Count, NonNegative, Positive, Whole


class Plateau:
    """Multiplies the rate by `factor` once more than `patience` passes bring no improvement."""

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
        self._wait = _Wait(_with_data(run, monitor), min_delta)
        self._scale = 1.0

    def summary(self, split: str, summary: Summary) -> None:
        if self._wait.counts(split, summary) and self._wait.passes > self._patience:
            self._run.log(f"lowering the rate: {self._wait}")
            self._scale *= self._factor
            self._wait.passes = 0

    def rate(self, lr: float) -> float:
        return max(lr * self._scale, min(self._min_lr, lr))

    def state_dict(self) -> dict[str, Any]:
        return {**self._wait.state_dict(), "scale": self._scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._wait.load_state_dict(state)
        self._scale = state["scale"]


class EarlyStop:
    """Ends the run after `patience` passes in a row that bring no improvement."""

    def __init__(
        self,
        run: RunView,
        *,
        monitor: Monitor = Monitor("min loss"),
        patience: Count = 3,
        min_delta: NonNegative = 0.0,
    ) -> None:
        self._patience = patience
        self._wait = _Wait(_with_data(run, monitor), min_delta)

    def summary(self, split: str, summary: Summary) -> str | None:
        if self._wait.counts(split, summary) and self._wait.passes >= self._patience:
            return str(self._wait)
        return None

    def state_dict(self) -> dict[str, Any]:
        return self._wait.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._wait.load_state_dict(state)


class Converged:
    """Ends the run when a metric's mean over `window` passes changes by `tolerance` or less.

    The change is relative, from one pass to the next.
    """

    def __init__(
        self,
        run: RunView,
        *,
        monitor: Monitor = Monitor("min train.loss"),
        window: Count = 5,
        tolerance: Positive = 1e-3,
    ) -> None:
        self._monitor, self._window, self._tolerance = _with_data(run, monitor), window, tolerance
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
        return {label(self._monitor): self._recent}

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._recent = list(state.get(label(self._monitor), []))


class _Wait:
    """Counts the passes since a metric last improved."""

    def __init__(self, monitor: Monitor, min_delta: float) -> None:
        self._best = Best(monitor, min_delta)
        self.passes = 0

    def counts(self, split: str, summary: Summary) -> bool:
        """Take in a summary, and say whether it held the metric."""
        value = self._best.monitor.read(split, summary)
        if value is not None:
            self.passes = 0 if self._best.beaten_by(value) else self.passes + 1
        return value is not None

    def __str__(self) -> str:
        monitor = self._best.monitor
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        return f"{monitor.split} {monitor.name} has not improved for {passes}"

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best.state_dict(), "waited": self.passes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best.load_state_dict(state["best"])
        self.passes = state["waited"] if label(self._best.monitor) in state["best"] else 0


def _with_data(run: RunView, monitor: Monitor) -> Monitor:
    if monitor.split not in run.data.sizes:
        raise InputError(
            "there is no validation data to watch; set [split] valid, "
            f'or monitor = "train.{monitor.name}"',
            option="monitor",
        )
    return monitor
