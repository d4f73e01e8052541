"""Turns a record's columns into curves that are small enough to draw, for `plot` and the web."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.run.audit import HELD_OUT
from pipetrain.analysis.run.loss import first_non_finite_row
from pipetrain.analysis.run.scores import is_learning_rate
from pipetrain.api.protocols import Rows
from pipetrain.records.record import SPLITS, Record, columns_of, is_timing

Axis = Literal["step", "samples", "time"]

SOURCE_TABLES = {
    "train": ("train", "summary/train"),
    "valid": ("summary/valid",),
    "test": ("summary/test",),
    "system": ("system",),
}
"""For each source, the tables in which to look for a column. The first that has it is drawn."""
MIN_LENGTH_TO_SMOOTH = 100
_SMOOTH_POINTS = 1000

Values = NDArray[Any]


@dataclass(frozen=True)
class Curve:
    """One column of one source: "train", "valid", "test" or "system"."""

    source: str
    x: Values
    y: Values
    smooth: tuple[Values, Values] | None
    """The x and y of the moving average, for a noisy curve."""
    band: tuple[Values, Values] | None = None
    """For the mean of several runs, their lowest and highest values."""
    is_tail: bool = False
    """Whether this is the rest of one run, past the end of a mean of several."""


@dataclass(frozen=True)
class CurveQuery:
    """What to draw of a run: a column from `low` to `high` on the axis, in at most `points`."""

    column: str
    sources: tuple[str, ...] = SPLITS
    axis: Axis = "step"
    low: float = -math.inf
    high: float = math.inf
    points: int = 2000
    window: int | None = None
    """The number of steps to smooth training batches over. By default, 2% of the curve."""

    def row_range(self, rows: Any, key: Callable[[Any], Any] | None = None) -> tuple[int, int]:
        """The start and stop of the rows in range, and one more at each end to reach the edges."""
        start, stop = 0, len(rows)
        if self.low > -math.inf:
            start = max(bisect.bisect_left(rows, self.low, key=key) - 1, 0)
        if self.high < math.inf:
            stop = min(bisect.bisect_right(rows, self.high, key=key) + 1, stop)
        return start, stop


def run_curves(
    record: Record, query: CurveQuery, batch_curve: Callable[[], Curve | None] | None = None
) -> list[Curve]:
    """A curve for each source that has finite values in the column.

    `batch_curve` gives the curve of the training batches, if `record` does not hold them all.
    """
    curves = []
    for source in query.sources:
        # A pass's times and sizes are totals, which do not belong on a batch's scale.
        is_total = source in HELD_OUT and (query.column == "size" or is_timing(query.column))
        if is_total and len(query.sources) > 1:
            continue
        for table in SOURCE_TABLES[source]:
            if query.column in columns_of(record.tables[table]):
                if table == "train" and batch_curve:
                    curves.append(batch_curve())
                else:
                    curves.append(_table_curve(record, source, table, query))
                break
    return [curve for curve in curves if curve]


def mean_curves(runs: Sequence[Sequence[Curve]], points: int) -> list[Curve]:
    """For each source, the mean and band of the runs' curves. A lone run's are unchanged."""
    if len(runs) == 1:
        return list(runs[0])
    by_source: dict[str, list[Curve]] = {}
    for curve in chain(*runs):
        by_source.setdefault(curve.source, []).append(curve)
    return [mean for curves in by_source.values() for mean in _mean_and_tails(curves, points)]


def smooth_batches(
    query: CurveQuery, x: Values, y: Values, min_length: int = MIN_LENGTH_TO_SMOOTH
) -> tuple[Values, Values] | None:
    """The line to draw over noisy batches. None for a short curve, or a learning rate."""
    if query.window is None:
        window, is_long = len(y) // 50, len(y) >= min_length
    else:
        window = min(query.window, len(y))
        is_long = window > 1
    return moving_average(x, y, window) if is_long and not is_learning_rate(query.column) else None


def first_non_finite_loss(record: Record, axis: Axis) -> float | None:
    """Where on the axis the training or validation loss first was not finite."""
    passes, row = record.tables["summary/valid"], first_non_finite_row(record)
    positions = [*_positions(record, passes[~np.isfinite(passes["loss"])], axis)]
    positions += [] if row is None else [row[axis]]
    return float(min(positions)) if positions else None


def branch_point(record: Record, axis: Axis) -> float | None:
    """Where on the axis the last step lies that a fork shares with its parent."""
    if not (origin := record.attributes.get("forked_from")):
        return None
    return float(record.tables["train"][axis][origin["step"] - 1]) if origin["step"] else 0.0


def downsample(x: Values, y: Values, points: int) -> tuple[Values, Values]:
    """Keeps the ends and each block's lowest and highest point, so that no spike is lost."""
    if len(y) <= points:
        return x, y
    width = math.ceil(len(y) / (points // 2 - 1))
    blocks = np.pad(y, (0, -len(y) % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, len(y), width)
    extremes = starts + blocks.argmin(axis=1), starts + blocks.argmax(axis=1)
    kept = np.unique(np.concatenate([*extremes, [0, len(y) - 1]]))
    return x[kept], y[kept]


def moving_average(x: Values, y: Values, window: int) -> tuple[Values, Values]:
    """A centred mean over about `window` points, narrowing at the start to follow a steep fall."""
    width = math.ceil(len(y) / _SMOOTH_POINTS)
    starts = np.arange(0, len(y), width)
    counts = np.diff(starts, append=len(y))
    x_sums, y_sums = (np.add.reduceat(values, starts, dtype=np.float64) for values in (x, y))
    # Not a running sum, in which one huge spike's rounding error would spoil all later points.
    radii = np.minimum(np.arange(len(starts)), window // width // 2)
    spans = [slice(middle - radius, middle + radius + 1) for middle, radius in enumerate(radii)]
    return x_sums / counts, np.array([y_sums[span].sum() / counts[span].sum() for span in spans])


def _table_curve(record: Record, source: str, table: str, query: CurveQuery) -> Curve | None:
    rows = record.tables[table]
    x, y = _positions(record, rows, query.axis), rows[query.column]
    if not (finite := np.isfinite(y)).all():
        x, y = x[finite], y[finite]
    in_range = slice(*query.row_range(x))
    x, y = x[in_range], y[in_range]
    if not len(y):
        return None
    smooth = smooth_batches(query, x, y) if table == "train" else None
    return Curve(source, *downsample(x, y, query.points), smooth)


def _positions(record: Record, rows: Rows, axis: Axis) -> Values:
    if axis in columns_of(rows):
        return rows[axis]
    seen = np.append(0, record.tables["train"]["samples"])
    return seen.take(rows["step"], mode="clip")


def _mean_and_tails(runs: Sequence[Curve], points: int) -> list[Curve]:
    """The mean ends with the shortest run, where it would jump. Longer runs continue as tails."""
    source, lines = runs[0].source, [run.smooth or (run.x, run.y) for run in runs]
    tails = []
    if len({len(x) for x, _ in lines}) == 1:
        # Folds differ in size, so the same pass may fall on slightly different steps.
        x, ys = np.mean([x for x, _ in lines], axis=0), np.array([y for _, y in lines], np.float64)
    else:
        start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
        x = min((x for x, _ in lines), key=lambda x: x[-1])
        x = x[x >= start]
        ys = np.array([np.interp(x, *line) for line in lines])
        for run_x, run_y in lines:
            if run_x[-1] > end:
                rest = slice(max(np.searchsorted(run_x, end, "right") - 1, 0), None)
                tail = downsample(run_x[rest], run_y[rest], points)
                tails.append(Curve(source, *tail, None, is_tail=True))
    if not len(x):
        return tails
    kept, mean = downsample(np.arange(len(x)), ys.mean(axis=0), points)
    band = ys.min(axis=0)[kept], ys.max(axis=0)[kept]
    return [Curve(source, x[kept], mean, None, band), *tails]
