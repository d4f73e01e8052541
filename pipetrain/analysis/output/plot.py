"""A picture of some columns of some runs, one panel a column."""

import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from pipetrain.analysis.comparison.comparability import caveats
from pipetrain.analysis.comparison.groups import option_columns
from pipetrain.analysis.comparison.leaderboard import Leaderboard
from pipetrain.analysis.curves import (
    SOURCE_TABLES,
    Axis,
    Curve,
    CurveQuery,
    branch_point,
    first_non_finite_loss,
    mean_curves,
    run_curves,
)
from pipetrain.analysis.formatting import pluralize, printable
from pipetrain.analysis.run.options import run_labels
from pipetrain.analysis.run.scores import is_loss
from pipetrain.api.errors import InputError, suggest
from pipetrain.records.record import Record, columns_of
from pipetrain.records.run import Run, record_of

_AXIS_TITLES = {"step": "step", "samples": "samples", "time": "time (s)"}
_MOST_MARKERS = 60
# Okabe and Ito's colours, which stay distinct to colour-blind eyes.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MOST_COLOURED, _GREY = 6, "#b8bec4"
_BAND_NOTE = (
    "A line is the mean of a group's runs, and its band goes from the lowest to the highest."
)
_LONGEST_LABEL = 70
_POINTS = 3000
_MOST_PANELS = 24
_NOTE_WIDTH = 115
_STYLES: dict[str, dict[str, Any]] = {
    "train": {},
    "system": {},
    "valid": {"linestyle": "--", "marker": "o", "markersize": 4},
    "test": {"linestyle": "", "marker": "*", "markersize": 11, "markeredgecolor": "white"},
}


@dataclass(frozen=True)
class _Series:
    """What is drawn in one colour: a run, or a group of runs. It is number `place` of `count`."""

    label: str
    records: Sequence[Record]
    place: int
    count: int
    is_minor: bool = False
    """A group behind the leaders is grey, and does not set the scale."""

    def colour(self, source: str) -> str:
        """Colour tells series apart, or else the splits of a lone series."""
        index = self.place if self.count > 1 else {"valid": 1, "test": 2}.get(source, 0)
        return _GREY if self.is_minor else _COLOURS[index % len(_COLOURS)]

    def legend_label(self, source: str) -> str:
        return f"{self.label} {source}" if self.count > 1 else source

    def curves(self, query: CurveQuery) -> list[Curve]:
        # Downsampling keeps the extremes, so it must come after the mean.
        per_run = replace(query, points=sys.maxsize) if len(self.records) > 1 else query
        return mean_curves([run_curves(record, per_run) for record in self.records], query.points)


def plot(
    runs: Sequence[Run],
    columns: Sequence[str] = (),
    *,
    axis: Axis = "step",
    window: int | None = None,
    log: bool | None = None,
    ranked: Leaderboard | None = None,
) -> Figure:
    """With `ranked`, its groups are drawn in place of their runs."""
    known = {name for run in runs for name in _column_names(record_of(run))}
    columns = columns or _usual_columns(known, ranked)
    for name in columns:
        if name not in known:
            raise InputError(f'--y: no run has the column "{name}"; {suggest(name, known)}')
    if len(columns) > _MOST_PANELS:
        raise InputError(f"--y: a plot holds at most {_MOST_PANELS} columns")

    records = {label: record_of(run) for label, run in zip(run_labels(runs), runs, strict=True)}
    everything = _group_series(ranked) if ranked else _run_series(records)
    # The names of groups are long, so they go above the panels.
    is_keyed = ranked is not None and len(everything) > 1
    height = 1 + 2.6 * len(columns) + is_keyed
    figure = Figure(figsize=(9, height), dpi=130, layout="constrained")
    panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    legend: dict[str, Any] = {each.label: _key(each.colour("")) for each in everything if is_keyed}
    for panel, name in zip(panels, columns, strict=True):
        query, drawn = _query(name, axis, window), []
        for each in everything:
            for curve in each.curves(query):
                line = _draw(panel, curve, each.colour(curve.source), each.is_minor)
                if is_keyed:
                    legend[curve.source] = _key("black", **_STYLES[curve.source])
                elif not curve.is_tail:
                    legend[each.legend_label(curve.source)] = line
                drawn += [] if each.is_minor else [curve]
            for record in () if each.is_minor else each.records:
                if (bad := first_non_finite_loss(record, axis)) is not None:
                    legend["loss not finite"] = panel.axvline(bad, color="crimson", linestyle=":")
                if (branch := branch_point(record, axis)) is not None:
                    mark = panel.axvline(branch, color=each.colour("train"), linestyle="-.")
                    legend[f"{each.label} branches"] = mark
        _finish(panel, name, _suits_log_scale(name, drawn) if log is None else log)
    panels[-1].set_xlabel(_AXIS_TITLES[axis])
    if len(everything) == 1:
        panels[0].set_title(_literal(everything[0].label), loc="left")
    notes = ranked.caveats(columns) if ranked else caveats(records, columns)
    if any(len(each.records) > 1 for each in everything):
        notes.insert(0, _BAND_NOTE)
    if notes:
        # In the picture itself, since that is what gets passed around.
        lines = [_literal(line) for note in notes for line in textwrap.wrap(note, _NOTE_WIDTH)]
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", size="small")
    place: dict[str, Any] = {"loc": "outside right upper"}
    if is_keyed:
        place = {"loc": "outside upper left", "ncols": 2, "fontsize": "small"}
    figure.legend(legend.values(), [*map(_literal, legend)], frameon=False, **place)
    return figure


def _run_series(records: Mapping[str, Record]) -> list[_Series]:
    return [
        _Series(label, [record], place, len(records))
        for place, (label, record) in enumerate(records.items())
    ]


def _group_series(ranked: Leaderboard) -> list[_Series]:
    """Best first."""
    groups = [group for group in ranked.groups if group.runs]
    coloured = ([group for group in groups if group.scored] or groups)[:_MOST_COLOURED]
    options, found = option_columns(coloured), []
    for place, group in enumerate(groups):
        if is_minor := place >= len(coloured):
            label = pluralize(len(groups) - len(coloured), "other")
        else:
            status = "" if group.status == "finished" else f" ({group.status})"
            values = ", ".join(f"{key}={column[place]}" for key, column in options.items())
            label = f"{group.name}{status}{': ' if values else ''}{values}"
            label = label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"
        found.append(_Series(label, [*map(record_of, group.runs)], place, len(groups), is_minor))
    return found


def _column_names(record: Record) -> set[str]:
    """Every name that `--y` takes: "loss" for all sources, or "valid.loss" for one."""
    return {
        name
        for source, tables in SOURCE_TABLES.items()
        for table in tables
        for column in columns_of(record.tables[table])
        for name in (column, f"{source}.{column}")
    }


def _query(name: str, axis: Axis, window: int | None) -> CurveQuery:
    source, _, column = name.partition(".")
    if column and source in SOURCE_TABLES:
        return CurveQuery(column, (source,), axis, points=_POINTS, window=window)
    return CurveQuery(name, tuple(SOURCE_TABLES), axis, points=_POINTS, window=window)


def _suits_log_scale(name: str, drawn: Sequence[Curve]) -> bool:
    """A loss does, unless it goes below zero. Exact zeros fall off the bottom of the chart."""
    positive = all(curve.y.min() >= 0 and curve.y.max() > 0 for curve in drawn)
    return bool(drawn) and positive and is_loss(name.rpartition(".")[2])


def _usual_columns(known: set[str], ranked: Leaderboard | None) -> list[str]:
    """The loss and any accuracy. A sweep has too many curves for all splits at once."""
    names = ["loss", "accuracy"]
    if ranked and ranked.sweep and len(ranked.groups) > 1:
        names = list(dict.fromkeys([ranked.metric, "valid.loss", "train.loss"]))[:2]
    elif ranked and ranked.sweep:
        names = list(dict.fromkeys(["loss", ranked.metric.partition(".")[2], "accuracy"]))
    return [name for name in names if name in known]


def _key(colour: str, **style: Any) -> Line2D:
    return Line2D([], [], color=colour, **style)


def _draw(panel: Axes, curve: Curve, colour: str, is_minor: bool) -> Any:
    style = {"color": colour, "linewidth": 1.5, **_STYLES[curve.source]}
    if len(curve.x) > _MOST_MARKERS:
        style["marker"] = ""
    elif len(curve.x) == 1:
        style.setdefault("marker", "o")
    if is_minor or curve.is_tail:
        style |= {"linewidth": 0.8, "markersize": 2.5, "zorder": 0.5}
        line = Line2D(*curve.smooth or (curve.x, curve.y), **style)
        # A plain artist leaves the scale alone, which one trial that diverged would ruin.
        return panel.add_artist(line) if is_minor else panel.add_line(line)
    if curve.band and len(curve.x) == 1:
        panel.vlines(curve.x, *curve.band, color=colour, linewidth=4, alpha=0.3)
    elif curve.band:
        panel.fill_between(curve.x, *curve.band, color=colour, linewidth=0, alpha=0.18)
    if curve.smooth is None:
        return panel.plot(curve.x, curve.y, zorder=3, **style)[0]
    panel.plot(curve.x, curve.y, color=colour, linewidth=0.6, alpha=0.25, zorder=1)
    return panel.plot(*curve.smooth, **style)[0]


def _finish(panel: Axes, name: str, log: bool) -> None:
    if log:
        panel.set_yscale("log", nonpositive="mask")
        panel.yaxis.set_major_formatter(_PlainLog())
        panel.yaxis.set_minor_formatter(_PlainLog(minor_thresholds=(2, 0.5)))
    panel.set_ylabel(_literal(name))
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


class _PlainLog(LogFormatter):
    """Labels the same ticks as matplotlib would, but as 0.3 and not as a power of ten."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def _literal(text: str) -> str:
    """Keep matplotlib from reading text as a formula."""
    return printable(text).replace("$", r"\$")
