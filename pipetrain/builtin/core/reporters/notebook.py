"""`progress` in a notebook: curves that are redrawn in place."""

import io
from time import perf_counter
from typing import Any

import numpy as np
from IPython.display import DisplayHandle
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import pipetrain
from pipetrain import ReporterMethods, Rows, RunView, Span, Summary
from pipetrain.builtin.core.reporters.progress_stats import ProgressStats, position, summary_line

_MAX_POINTS = 400
_MAX_DRAWING_TIME_FRACTION = 0.04
_MAX_SECONDS_BETWEEN_DRAWINGS = 5.0
_AVERAGED = ("step", "loss", "t_data", "t_batch")


class Buckets:
    """Means over equal numbers of steps, and the loss's extremes, in constant memory."""

    def __init__(self) -> None:
        self._width = 1
        self._sums = np.zeros((1 + len(_AVERAGED), _MAX_POINTS))
        self._lows, self._highs = np.full((2, _MAX_POINTS), np.nan)

    def add(self, rows: Rows) -> None:
        rows = rows[np.isfinite(rows["loss"])]
        if not len(rows):
            return
        while rows["step"][-1] > self._width * _MAX_POINTS:
            self._merge_pairs()
        places = (rows["step"] - 1) // self._width
        for sums, name in zip(self._sums, (None, *_AVERAGED), strict=True):
            sums += np.bincount(places, rows[name] if name else None, _MAX_POINTS)
        np.fmin.at(self._lows, places, rows["loss"])
        np.fmax.at(self._highs, places, rows["loss"])

    def points(self) -> dict[str, Any]:
        counts, *sums = self._sums
        used = counts > 0
        means = {
            name: total[used] / counts[used] for name, total in zip(_AVERAGED, sums, strict=True)
        }
        return means | {"low": self._lows[used], "high": self._highs[used]}

    def _merge_pairs(self) -> None:
        self._width *= 2
        half = _MAX_POINTS // 2
        merges = (
            (self._sums, np.add, 0),
            (self._lows, np.fmin, np.nan),
            (self._highs, np.fmax, np.nan),
        )
        for values, merge, empty in merges:
            values[..., :half] = merge(values[..., ::2], values[..., 1::2])
            values[..., half:] = empty


class Curves(ReporterMethods):
    """Redraws the loss and the time of a batch in a notebook's cell."""

    reads_checkpoints = False

    def __init__(self, run: RunView, every: Span | None) -> None:
        self.every = every or Span("1 second")
        self._run, self._stats, self._buckets = run, ProgressStats(run), Buckets()
        self._time_fraction = _MAX_DRAWING_TIME_FRACTION if every is None else 1.0
        self._valid: dict[float, float] = {}
        self._summaries: dict[str, str] = {}
        self._handle: Any = None
        self._next_drawing = 0.0

    def start(self, step: int) -> None:
        if step:
            record = pipetrain.open_run(self._run.folder)
            self._buckets.add(record.train.to_records(index=False))
            valid = record.summary["valid"]
            self._valid = dict(zip(valid["step"], valid["loss"], strict=True))

    def report(self, split: str, rows: Rows) -> None:
        if split != "train" or not len(rows):
            return
        self._stats.add(rows)
        self._buckets.add(rows)
        if (started := perf_counter()) >= self._next_drawing:
            self._show(f"{self._stats.done:.0%}  {self._stats.time_left()}")
            gap = (perf_counter() - started) / self._time_fraction
            self._next_drawing = started + min(gap, _MAX_SECONDS_BETWEEN_DRAWINGS)

    def summary(self, split: str, summary: Summary) -> None:
        if split == "valid":
            self._valid[summary["step"]] = summary["loss"]
        if split != "train":
            self._summaries[split] = summary_line(split, summary)

    def end(self, status: str) -> None:
        self._show(status)

    def _show(self, state: str) -> None:
        run = self._run
        heading = f"{run.name}  {position(run.epoch, run.step)}  {state}"
        text = "\n".join(filter(None, [heading, self._stats.describe(), *self._summaries.values()]))
        bundle = {"image/png": self._picture(text), "text/plain": text}
        if self._handle is None:
            self._handle = DisplayHandle()  # type: ignore[no-untyped-call]
            self._handle.display(bundle, raw=True)
        else:
            self._handle.update(bundle, raw=True)

    def _picture(self, text: str) -> bytes:
        # Not through pyplot, which would show the figure again when the cell ends.
        figure = Figure(figsize=(9, 3.9), dpi=100)
        figure.subplots_adjust(left=0.08, right=0.98, bottom=0.12, top=0.79, wspace=0.25)
        figure.text(0.01, 0.98, text, va="top", family="monospace", size=9, parse_math=False)
        losses, times = figure.subplots(1, 2, width_ratios=(3, 2))
        points = self._buckets.points()
        self._draw_losses(losses, points)
        _draw_times(times, points)
        for axes in (losses, times):
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.spines[["top", "right"]].set_visible(False)
            axes.legend(loc="upper right", frameon=False)
        file = io.BytesIO()
        figure.savefig(file, format="png")
        return file.getvalue()

    def _draw_losses(self, axes: Axes, points: dict[str, Any]) -> None:
        axes.fill_between(points["step"], points["low"], points["high"], alpha=0.2, linewidth=0)
        axes.plot(points["step"], points["loss"], linewidth=1, label="train")
        if self._valid:
            axes.plot(list(self._valid), list(self._valid.values()), ".-", label="valid")
        means = points["loss"]
        if len(means) and means.max() > 20 * means.min() > 0:
            axes.set_yscale("log")
        axes.set_ylabel("loss")


def _draw_times(axes: Axes, points: dict[str, Any]) -> None:
    loading, whole = points["t_data"] * 1000, points["t_batch"] * 1000
    axes.plot(points["step"], whole - loading, "C2", linewidth=1, label="training")
    axes.plot(points["step"], loading, "C3", linewidth=1, label="loading")
    if len(whole):
        # The first step, which warms up, would flatten all the others.
        axes.set_ylim(0, 1.6 * float(np.percentile(whole, 95)))
    axes.set_ylabel("ms a batch")
