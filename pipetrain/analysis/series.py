"""What is drawn in one colour: a run, or a group's mean with a band around it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipetrain.analysis.curves import Axis, Curve, colour, curves, thinned
from pipetrain.analysis.leaderboard import Leaderboard
from pipetrain.analysis.leaderboard_text import option_columns
from pipetrain.analysis.wording import counted
from pipetrain.records.record import Record
from pipetrain.records.run import record_of

BAND_NOTE = (
    "A line is the mean of a group's runs, and its band goes from the lowest to the highest."
)
_MOST_COLOURED, _GREY = 6, "#b8bec4"
_LONGEST_LABEL = 70


@dataclass(frozen=True)
class Series:
    """`place` counts from 0, among `count` of them."""

    label: str
    records: Sequence[Record]
    place: int
    count: int
    is_minor: bool = False
    """It is behind the leaders, so it is grey, and the scale need not hold it."""

    def colour(self, source: str) -> str:
        return _GREY if self.is_minor else colour(self.place, self.count, source)

    def entry(self, source: str) -> str:
        """Its name in a legend."""
        return f"{self.label} {source}" if self.count > 1 else source

    def curves(self, name: str, axis: Axis, points: int, window: int | None = None) -> list[Curve]:
        if len(self.records) == 1:
            return curves(self.records[0], name, axis, points, window)
        # Thinning keeps the extremes, so it must come after the mean.
        by_source: dict[str, list[Curve]] = {}
        for record in self.records:
            for curve in curves(record, name, axis, sys.maxsize, window):
                by_source.setdefault(curve.source, []).append(curve)
        return [each for alike in by_source.values() for each in mean_curves(alike, points)]


def of_runs(records: Mapping[str, Record]) -> list[Series]:
    return [
        Series(label, [record], place, len(records))
        for place, (label, record) in enumerate(records.items())
    ]


def of_groups(ranked: Leaderboard) -> list[Series]:
    """Best first."""
    groups = [group for group in ranked.groups if group.runs]
    coloured = ([group for group in groups if group.scored] or groups)[:_MOST_COLOURED]
    options, found = option_columns(coloured), []
    for place, group in enumerate(groups):
        if is_minor := place >= len(coloured):
            label = counted(len(groups) - len(coloured), "other")
        else:
            status = "" if group.status == "finished" else f" ({group.status})"
            values = ", ".join(f"{key}={column[place]}" for key, column in options.items())
            label = f"{group.name}{status}{': ' if values else ''}{values}"
            label = label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
        found.append(Series(label, [*map(record_of, group.runs)], place, len(groups), is_minor))
    return found


def mean_curves(runs: Sequence[Curve], points: int) -> list[Curve]:
    """The mean stops where the shortest run does, since that of the rest would jump."""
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
        for own_x, own_y in lines:
            if own_x[-1] > end:
                rest = slice(max(np.searchsorted(own_x, end, "right") - 1, 0), None)
                tail = thinned(own_x[rest], own_y[rest], points)
                tails.append(Curve(source, *tail, None, is_tail=True))
    if not len(x):
        return tails
    kept, mean = thinned(np.arange(len(x)), ys.mean(axis=0), points)
    band = ys.min(axis=0)[kept], ys.max(axis=0)[kept]
    return [Curve(source, x[kept], mean, None, band), *tails]
