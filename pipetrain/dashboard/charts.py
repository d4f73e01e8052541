"""The data of the page's charts: one column of a run or a group, with its markers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from pipetrain.analysis.curves import (
    MIN_LENGTH_TO_SMOOTH,
    Curve,
    CurveQuery,
    Values,
    downsample,
    first_non_finite_loss,
    mean_curves,
    run_curves,
    smooth_batches,
)
from pipetrain.analysis.run.scores import is_learning_rate, is_loss, is_metric
from pipetrain.api.protocols import Rows
from pipetrain.dashboard import envelope
from pipetrain.dashboard.entry import Entry
from pipetrain.records.record import SPLITS, Record, columns_of, is_timing
from pipetrain.records.run import record_of

SYSTEM_PREFIX = "system."


def column_names(record: Record) -> dict[str, list[str]]:
    tables = ("train", "summary/train", "summary/valid", "summary/test")
    names = dict.fromkeys(name for table in tables for name in columns_of(record.tables[table]))
    system = [name for name in columns_of(record.tables["system"]) if name not in ("step", "time")]
    return {
        "learning": [name for name in names if is_metric(name) or is_learning_rate(name)],
        "timing": list(filter(is_timing, names)),
        "system": [SYSTEM_PREFIX + name for name in system],
    }


def chart_query(name: str, **options: Any) -> CurveQuery:
    """For a name from `column_names`. The options are those of `CurveQuery`."""
    sources = ("system",) if name.startswith(SYSTEM_PREFIX) else SPLITS
    return CurveQuery(name.removeprefix(SYSTEM_PREFIX), sources, **options)


def chart_data(entries: Sequence[Entry], query: CurveQuery) -> dict[str, Any]:
    """The curves of one run, or the mean and band of several."""
    curves = mean_curves([_curves(entry, query) for entry in entries], query.points)
    return {
        "curves": [_as_json(curve, query.points) for curve in curves],
        "marks": [marker for entry in entries for marker in _marks(entry, query)],
    }


def _curves(entry: Entry, query: CurveQuery) -> list[Curve]:
    record = record_of(entry.run)
    if "system" in query.sources:
        system = _latest_attempt(record.tables["system"], query.axis)
        record = replace(record, tables=record.tables | {"system": system})
    return run_curves(record, query, partial(_batch_curve, entry, query))


def _latest_attempt(system: Rows, axis: str) -> Rows:
    """Without the samples of steps that a resume went back over, which would draw a zigzag."""
    kept = np.ones(len(system), bool)
    for name in {"time", axis}:
        kept &= system[name] <= np.minimum.accumulate(system[name][::-1])[::-1]
    return system[kept]


def _batch_curve(entry: Entry, query: CurveQuery) -> Curve | None:
    """The dashboard keeps no batches in memory, so it draws them from block summaries."""
    with entry.rows() as read:

        def position(row: int) -> Any:
            return row + 1 if query.axis == "step" else read(row, row + 1)[query.axis][0]

        steps = entry.followed.steps
        start, stop = query.row_range(range(steps), position)
        summary = _envelope(entry, entry.followed.generation, query.column, query.axis)
        max_blocks = query.points if stop - start <= query.points else query.points // 2
        blocks = summary.between(read, steps, start, stop, max_blocks)
    if not len(blocks := blocks[blocks[:, envelope.COUNT] > 0]):
        return None
    x, y = (blocks[:, sums] / blocks[:, envelope.COUNT] for sums in (envelope.X_SUM, envelope.SUM))
    smooth = smooth_batches(query, x, y, min(MIN_LENGTH_TO_SMOOTH, query.points // 4))
    return Curve("train", *envelope.extremes(blocks), smooth)


@lru_cache(maxsize=128)
def _envelope(entry: Entry, generation: int, column: str, axis: str) -> envelope.Envelope:
    return envelope.Envelope(column, axis)


def _marks(entry: Entry, query: CurveQuery) -> list[dict[str, Any]]:
    record, marks = record_of(entry.run), []
    has_broken = any(it.kind in ("divergence", "non_finite") for it in entry.overview.findings)
    if is_loss(query.column) and (has_broken or entry.run.status == "failed"):
        place = first_non_finite_loss(record, query.axis)
        marks.append({"x": place, "text": "not finite", "is_broken": True})
    for event in [each for each in record.events if each["kind"] == "fork"][-1:]:
        marks.append({"x": event[query.axis], "text": f"{entry.key} branches"})
    return [mark for mark in marks if mark["x"] is not None]


def _as_json(curve: Curve, points: int) -> dict[str, Any]:
    found = {"source": curve.source, "x": _places_of(curve.x), "y": _rounded(curve.y)}
    found |= {"tail": curve.is_tail}
    if curve.smooth is not None:
        x, y = downsample(*curve.smooth, max(points // 4, 8))
        found["smooth"] = {"x": _places_of(x), "y": _rounded(y)}
    if curve.band is not None:
        found["band"] = list(map(_rounded, curve.band))
    return found


def _places_of(x: Values) -> Any:
    return x.astype(np.int64).tolist() if (x % 1 == 0).all() else x.round(6).tolist()


def _rounded(values: Values) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
