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
from pipetrain.dashboard.run_entry import RunEntry
from pipetrain.records.record import SPLITS, Record, columns_of, is_timing
from pipetrain.records.run import record_of

SYSTEM_PREFIX = "system."


def column_names(record: Record) -> dict[str, list[str]]:
    """The columns that can be drawn, by the section of the page that shows them."""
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


def chart_data(entries: Sequence[RunEntry], query: CurveQuery) -> dict[str, Any]:
    """The curves of one run, or the mean and band of several."""
    curves = mean_curves([_curves(entry, query) for entry in entries], query.points)
    return {
        "curves": [_as_json(curve, query.points) for curve in curves],
        "markers": [marker for entry in entries for marker in _markers(entry, query)],
    }


def _curves(entry: RunEntry, query: CurveQuery) -> list[Curve]:
    record = record_of(entry.run)
    if "system" in query.sources:
        system = _latest_attempt(record.tables["system"], query.axis)
        record = replace(record, tables=record.tables | {"system": system})
    return run_curves(record, query, partial(_batch_curve, entry, query))


def _latest_attempt(system: Rows, axis: str) -> Rows:
    """Drops the samples of steps that a resume trained again, which would draw a zigzag."""
    kept = np.ones(len(system), bool)
    for name in {"time", axis}:
        kept &= system[name] <= np.minimum.accumulate(system[name][::-1])[::-1]
    return system[kept]


def _batch_curve(entry: RunEntry, query: CurveQuery) -> Curve | None:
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
def _envelope(entry: RunEntry, generation: int, column: str, axis: str) -> envelope.Envelope:
    return envelope.Envelope(column, axis)


def _markers(entry: RunEntry, query: CurveQuery) -> list[dict[str, Any]]:
    record, markers = record_of(entry.run), []
    has_diverged = any(
        finding.kind in ("divergence", "non_finite") for finding in entry.overview.findings
    )
    if is_loss(query.column) and (has_diverged or entry.run.status == "failed"):
        position = first_non_finite_loss(record, query.axis)
        markers.append({"x": position, "text": "not finite", "is_divergence": True})
    if forks := record.events_of("fork"):
        markers.append({"x": forks[-1][query.axis], "text": f"{entry.key} branches"})
    return [marker for marker in markers if marker["x"] is not None]


def _as_json(curve: Curve, points: int) -> dict[str, Any]:
    data = {"source": curve.source, "x": _rounded_positions(curve.x), "y": _rounded(curve.y)}
    data |= {"tail": curve.is_tail}
    if curve.smooth is not None:
        x, y = downsample(*curve.smooth, max(points // 4, 8))
        data["smooth"] = {"x": _rounded_positions(x), "y": _rounded(y)}
    if curve.band is not None:
        data["band"] = list(map(_rounded, curve.band))
    return data


def _rounded_positions(x: Values) -> Any:
    return x.astype(np.int64).tolist() if (x % 1 == 0).all() else x.round(6).tolist()


def _rounded(values: Values) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
