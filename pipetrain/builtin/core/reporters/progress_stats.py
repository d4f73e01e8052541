"""The statistics that `progress` shows, and their formatting."""

from collections import deque

import numpy as np

from pipetrain import Rows, RunView, Summary
from pipetrain.toolkit import escape_controls

_SMOOTHED_BATCHES = 50
_NOT_METRICS = {"step", "epoch", "batch", "size", "samples", "time", "lr", "tokens_per_second"}
_RECENT_COLUMNS = ("size", "loss", "accuracy")


class ProgressStats:
    """Means over the latest batches, and the time left."""

    def __init__(self, run: RunView) -> None:
        self._run = run
        self._recent: deque[list[float]] = deque(maxlen=_SMOOTHED_BATCHES)
        self._speed = self._waiting = 0.0
        self._unit = "samples"
        self._first: tuple[float, float] | None = None

    def add(self, rows: Rows) -> None:
        latest, names = rows[-_SMOOTHED_BATCHES:], rows.dtype.names or ()
        columns = [
            latest[name] if name in names else np.full(len(latest), np.nan)
            for name in _RECENT_COLUMNS
        ]
        self._recent.extend(np.column_stack(columns).tolist())
        if seconds := rows["t_batch"].sum():
            self._unit = "tokens" if "tokens_per_second" in names else "samples"
            self._speed = rows["size" if self._unit == "samples" else "tokens"].sum() / seconds
            self._waiting = rows["t_data"].sum() / seconds
        self._first = self._first or (self._run.time, self.done)

    @property
    def done(self) -> float:
        return min(self._run.passed(self._run.length), 1.0)

    def describe(self) -> str:
        if not self._recent:
            return ""
        sizes, *columns = np.array(self._recent).T
        parts = [
            f"{name} {_number(np.average(values[known], weights=sizes[known]))}"
            for name, values in zip(_RECENT_COLUMNS[1:], columns, strict=True)
            if (known := ~np.isnan(values)).any()
        ]
        speed = f"{self._speed:,.0f}" if self._speed >= 10 else f"{self._speed:.2g}"
        return "  ".join([*parts, f"{speed} {self._unit}/s", f"data wait {self._waiting:.0%}"])

    def time_left(self) -> str:
        # The first report includes the warm-up, so it is left out once there is a second.
        since, done_then = self._first or (0.0, 0.0)
        if self.done <= done_then:
            since, done_then = 0.0, 0.0
        if self.done == 0:
            return "-:--:-- left"
        seconds = round((self._run.time - since) * (1 - self.done) / (self.done - done_then))
        return f"{seconds // 3600}:{seconds // 60 % 60:02d}:{seconds % 60:02d} left"


def summary_line(split: str, summary: Summary) -> str:
    values = [
        f"{escape_controls(name)} {_number(value)}"
        for name, value in sorted(summary.items(), key=lambda item: not item[0].startswith("loss"))
        if name not in _NOT_METRICS and not name.startswith(("t_", "lr_")) and np.ndim(value) == 0
    ]
    return "  ".join([f"{split:<5}", position(summary["epoch"], summary["step"]), *values])


def position(epoch: float, step: float) -> str:
    return f"epoch {epoch:.0f}  step {step:.0f}"


def _number(value: float) -> str:
    is_count = value > 1 and float(value).is_integer()
    if (is_count or abs(value) >= 1e4) and abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e4 or value == 0 else f"{value:.3e}"
