"""Columns as curves that are small enough to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.losses import broken_row
from pipetrain.analysis.scores import is_loss, is_rate
from pipetrain.api.protocols import Rows
from pipetrain.records.record import Record, columns_of, is_timing

Axis = Literal["step", "samples", "time"]
AXIS_TITLES = {"step": "step", "samples": "samples", "time": "time (s)"}
MOST_MARKERS = 60
# Okabe and Ito's colours, which stay distinct to colour-blind eyes.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")

_TABLES = {
    "train": ("train", "summary/train"),
    "valid": ("summary/valid",),
    "test": ("summary/test",),
    "system": ("system",),
}
_SMOOTH_POINTS = 1000

Values = NDArray[Any]


@dataclass(frozen=True)
class Curve:
    """One column of one source: "train", "valid", "test" or "system"."""

    source: str
    x: Values
    y: Values
    smooth: tuple[Values, Values] | None
    band: tuple[Values, Values] | None = None
    """For the mean of several runs, their lowest and highest values."""
    is_tail: bool = False
    """It is the rest of one such run, after another has ended."""


def column_names(record: Record) -> list[str]:
    """Every name that `curves` takes: "loss" for all sources, or "valid.loss" for one."""
    names: dict[str, None] = {}
    for source, tables in _TABLES.items():
        for table in tables:
            for column in columns_of(record.tables[table]):
                names |= dict.fromkeys([column, f"{source}.{column}"])
    return list(names)


def curves(
    record: Record, name: str, axis: Axis, points: int, window: int | None = None
) -> list[Curve]:
    """At most `points` each. Training rows are smoothed over `window` steps, by default 2%."""
    prefix, _, column = name.partition(".")
    sources = [prefix] if column and prefix in _TABLES else list(_TABLES)
    column = column if len(sources) == 1 else name
    found = []
    for source in sources:
        tables = [table for table in _TABLES[source] if column in columns_of(record.tables[table])]
        # A pass's times and sizes are totals, which do not belong on a batch's scale.
        is_total = source in ("valid", "test") and (column == "size" or is_timing(column))
        if not tables or (is_total and len(sources) > 1):
            continue
        rows = record.tables[tables[0]]
        x, y = _positions(record, rows, axis), rows[column]
        if not (finite := np.isfinite(y)).all():
            x, y = x[finite], y[finite]
        is_noisy = tables[0] == "train" and not is_rate(column)
        width = len(y) // 50 if window is None else min(window, len(y))
        if len(y):
            smooth = smoothed(x, y, width) if is_noisy and width > 1 else None
            found.append(Curve(source, *thinned(x, y, points), smooth))
    return found


def colour(run: int, run_count: int, source: str) -> str:
    """Colour tells runs apart, or else the splits of a lone run."""
    index = run if run_count > 1 else {"valid": 1, "test": 2}.get(source, 0)
    return _COLOURS[index % len(_COLOURS)]


def first_bad_loss(record: Record, axis: Axis) -> float | None:
    """Where the training or validation loss first was not finite, which no curve can show."""
    passes, row = record.tables["summary/valid"], broken_row(record)
    places = [*_positions(record, passes[~np.isfinite(passes["loss"])], axis)]
    places += [] if row is None else [row[axis]]
    return float(min(places)) if places else None


def suits_log_scale(name: str, drawn: Sequence[Curve]) -> bool:
    """A loss does, unless it goes below zero. Exact zeros fall off the bottom of the chart."""
    positive = all(curve.y.min() >= 0 and curve.y.max() > 0 for curve in drawn)
    return bool(drawn) and positive and is_loss(name.rpartition(".")[2])


def thinned(x: Values, y: Values, points: int) -> tuple[Values, Values]:
    """The ends, and the lowest and highest point of each stretch, so that every spike stays."""
    if len(y) <= points:
        return x, y
    width = math.ceil(len(y) / (points // 2 - 1))
    stretches = np.pad(y, (0, -len(y) % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, len(y), width)
    extremes = starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1)
    kept = np.unique(np.concatenate([*extremes, [0, len(y) - 1]]))
    return x[kept], y[kept]


def smoothed(x: Values, y: Values, window: int) -> tuple[Values, Values]:
    """A centred mean over about `window` points, narrowing at the start to follow a steep fall."""
    width = math.ceil(len(y) / _SMOOTH_POINTS)
    starts = np.arange(0, len(y), width)
    counts = np.diff(starts, append=len(y))
    x_sums, y_sums = (np.add.reduceat(values, starts, dtype=np.float64) for values in (x, y))
    # Not a running sum, in which one huge spike's rounding error would spoil all later points.
    reaches = np.minimum(np.arange(len(starts)), window // width // 2)
    spans = [slice(middle - reach, middle + reach + 1) for middle, reach in enumerate(reaches)]
    return x_sums / counts, np.array([y_sums[span].sum() / counts[span].sum() for span in spans])


def _positions(record: Record, rows: Rows, axis: Axis) -> Values:
    if axis in columns_of(rows):
        return rows[axis]
    seen = np.append(0, record.tables["train"]["samples"])
    return seen.take(rows["step"], mode="clip")
