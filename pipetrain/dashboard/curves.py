"""One column of a run or a group, within a range, in few enough points to draw."""

import bisect
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from pipetrain.analysis.curves import Curve, Values, first_bad_loss, smoothed, thinned
from pipetrain.analysis.scores import is_loss, is_metric, is_rate
from pipetrain.analysis.series import mean_curves
from pipetrain.api.protocols import Rows
from pipetrain.dashboard import envelope
from pipetrain.dashboard.entry import Entry
from pipetrain.records.record import Record, columns_of, is_timing
from pipetrain.records.run import record_of

_SYSTEM = "system."
_LEAST_POINTS_TO_SMOOTH = 100


class Wanted(NamedTuple):
    """A column of /system has the prefix "system."."""

    column: str
    axis: Literal["step", "time"] = "step"
    low: float = -math.inf
    high: float = math.inf
    points: int = 2000


def column_names(record: Record) -> dict[str, list[str]]:
    tables = ("train", "summary/train", "summary/valid", "summary/test")
    names = dict.fromkeys(name for table in tables for name in columns_of(record.tables[table]))
    system = [name for name in columns_of(record.tables["system"]) if name not in ("step", "time")]
    return {
        "learning": [name for name in names if is_metric(name) or is_rate(name)],
        "timing": list(filter(is_timing, names)),
        "system": [_SYSTEM + name for name in system],
    }


def drawing(entries: Sequence[Entry], wanted: Wanted) -> dict[str, Any]:
    """Of one run, or the mean and band of several."""
    by_source: dict[str, list[Curve]] = {}
    marks = []
    for entry in entries:
        for curve in _curves(entry, wanted):
            by_source.setdefault(curve.source, []).append(curve)
        marks += _marks(entry, wanted)
    found = [
        each
        for alike in by_source.values()
        for each in (alike if len(entries) == 1 else mean_curves(alike, wanted.points))
    ]
    return {"curves": [_as_json(each, wanted.points) for each in found], "marks": marks}


def _curves(entry: Entry, wanted: Wanted) -> Iterator[Curve]:
    tables, column = record_of(entry.run).tables, wanted.column
    if column.startswith(_SYSTEM):
        rows = _latest_attempt(tables["system"], wanted.axis)
        yield from _of_rows("system", rows, wanted._replace(column=column.removeprefix(_SYSTEM)))
        return
    if column in columns_of(tables["train"]):
        yield from _of_batches(entry, wanted)
    else:
        yield from _of_rows("train", tables["summary/train"], wanted)
    # A pass's times are totals, which do not belong on a batch's scale.
    for split in () if is_timing(column) else ("valid", "test"):
        yield from _of_rows(split, tables[f"summary/{split}"], wanted)


def _latest_attempt(system: Rows, axis: str) -> Rows:
    """Without the samples of steps that a resume went back over, which would draw a zigzag."""
    kept = np.ones(len(system), bool)
    for name in {"time", axis}:
        kept &= system[name] <= np.minimum.accumulate(system[name][::-1])[::-1]
    return system[kept]


def _of_rows(source: str, rows: Rows, wanted: Wanted) -> Iterator[Curve]:
    if wanted.column in columns_of(rows):
        rows = rows[np.isfinite(rows[wanted.column])]
        start, stop = _places(rows[wanted.axis], len(rows), wanted)
        if len(rows := rows[start:stop]):
            yield Curve(
                source, *thinned(rows[wanted.axis], rows[wanted.column], wanted.points), None
            )


def _places(positions: Any, count: int, wanted: Wanted, **by: Any) -> tuple[int, int]:
    """With one more row at each end, so that the line reaches the chart's edges."""
    start = bisect.bisect_left(positions, wanted.low, **by) if wanted.low > -math.inf else 0
    stop = bisect.bisect_right(positions, wanted.high, **by) if wanted.high < math.inf else count
    return max(start - 1, 0), min(stop + 1, count)


def _of_batches(entry: Entry, wanted: Wanted) -> Iterator[Curve]:
    with entry.rows() as read:
        steps, axis = entry.followed.steps, wanted.axis
        key = (lambda at: at + 1) if axis == "step" else (lambda at: read(at, at + 1)[axis][0])
        start, stop = _places(range(steps), steps, wanted, key=key)
        summary = _envelope(entry, entry.followed.generation, wanted.column, axis)
        most = wanted.points if stop - start <= wanted.points else wanted.points // 2
        blocks = summary.between(read, steps, start, stop, most)
    if not len(blocks := blocks[blocks[:, envelope.COUNT] > 0]):
        return
    smooth = None
    if len(blocks) >= min(_LEAST_POINTS_TO_SMOOTH, wanted.points // 4) and not is_rate(
        wanted.column
    ):
        x, y = (blocks[:, at] / blocks[:, envelope.COUNT] for at in (envelope.X_SUM, envelope.SUM))
        smooth = smoothed(x, y, len(blocks) // 50)
    yield Curve("train", *envelope.extremes(blocks), smooth)


@lru_cache(maxsize=128)
def _envelope(entry: Entry, generation: int, column: str, axis: str) -> envelope.Envelope:
    return envelope.Envelope(column, axis)


def _marks(entry: Entry, wanted: Wanted) -> list[dict[str, Any]]:
    record, marks = record_of(entry.run), []
    has_broken = any(it.kind in ("divergence", "non_finite") for it in entry.overview.findings)
    if is_loss(wanted.column) and (has_broken or entry.run.status == "failed"):
        place = first_bad_loss(record, wanted.axis)
        marks.append({"x": place, "text": "not finite", "is_broken": True})
    for event in [each for each in record.events if each["kind"] == "fork"][-1:]:
        marks.append({"x": event[wanted.axis], "text": f"{entry.key} branches"})
    return [mark for mark in marks if mark["x"] is not None]


def _as_json(curve: Curve, points: int) -> dict[str, Any]:
    found = {"source": curve.source, "x": _places_of(curve.x), "y": _rounded(curve.y)}
    found |= {"tail": curve.is_tail}
    if curve.smooth is not None:
        x, y = thinned(*curve.smooth, max(points // 4, 8))
        found["smooth"] = {"x": _places_of(x), "y": _rounded(y)}
    if curve.band is not None:
        found["band"] = list(map(_rounded, curve.band))
    return found


def _places_of(x: Values) -> Any:
    return x.astype(np.int64).tolist() if (x % 1 == 0).all() else x.round(6).tolist()


def _rounded(values: Values) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
