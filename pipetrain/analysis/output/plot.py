"""Draws columns of runs with matplotlib, one panel for each column."""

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
_MAX_MARKERS = 60
# Okabe and Ito's colours, which stay distinct to colour-blind eyes.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_MAX_COLOURED, _GREY = 6, "#b8bec4"
_BAND_NOTE = (
    "A line is the mean of a group's runs, and its band goes from the lowest to the highest."
)
_MAX_LABEL_LENGTH = 70
_POINTS = 3000
_MAX_PANELS = 24
_NOTE_WIDTH = 115
_STYLES: dict[str, dict[str, Any]] = {
    "train": {},
    "system": {},
    "valid": {"linestyle": "--", "marker": "o", "markersize": 4},
    "test": {"linestyle": "", "marker": "*", "markersize": 11, "markeredgecolor": "white"},
}


@dataclass(frozen=True)
class _Series:
    """A run or a group of runs, drawn in one colour. It is number `index` of `count` series."""

    label: str
    records: Sequence[Record]
    index: int
    count: int
    is_minor: bool = False
    """A group behind the leaders is grey, and does not set the scale."""

    def colour(self, source: str) -> str:
        """Colour tells series apart, or else the splits of a lone series."""
        slot = self.index if self.count > 1 else {"valid": 1, "test": 2}.get(source, 0)
        return _GREY if self.is_minor else _COLOURS[slot % len(_COLOURS)]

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
    columns = columns or _default_columns(known, ranked)
    for name in columns:
        if name not in known:
            raise InputError(f'--y: no run has the column "{name}"; {suggest(name, known)}')
    if len(columns) > _MAX_PANELS:
        raise InputError(f"--y: a plot holds at most {_MAX_PANELS} columns")

    records = {label: record_of(run) for label, run in zip(run_labels(runs), runs, strict=True)}
    all_series = _group_series(ranked) if ranked else _run_series(records)
    # The names of groups are long, so they go above the panels.
    has_top_legend = ranked is not None and len(all_series) > 1
    height = 1 + 2.6 * len(columns) + has_top_legend
    figure = Figure(figsize=(9, height), dpi=130, layout="constrained")
    panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    legend: dict[str, Any] = {
        series.label: _legend_handle(series.colour("")) for series in all_series if has_top_legend
    }
    for panel, name in zip(panels, columns, strict=True):
        query, drawn = _query(name, axis, window), []
        for series in all_series:
            for curve in series.curves(query):
                line = _draw(panel, curve, series.colour(curve.source), series.is_minor)
                if has_top_legend:
                    legend[curve.source] = _legend_handle("black", **_STYLES[curve.source])
                elif not curve.is_tail:
                    legend[series.legend_label(curve.source)] = line
                if not series.is_minor:
                    drawn.append(curve)
            if series.is_minor:
                continue
            for record in series.records:
                if (bad := first_non_finite_loss(record, axis)) is not None:
                    legend["loss not finite"] = panel.axvline(bad, color="crimson", linestyle=":")
                if (branch := branch_point(record, axis)) is not None:
                    line = panel.axvline(branch, color=series.colour("train"), linestyle="-.")
                    legend[f"{series.label} branches"] = line
        _style_panel(panel, name, _suits_log_scale(name, drawn) if log is None else log)
    panels[-1].set_xlabel(_AXIS_TITLES[axis])
    if len(all_series) == 1:
        panels[0].set_title(_escape(all_series[0].label), loc="left")
    notes = ranked.caveats(columns) if ranked else caveats(records, columns)
    if any(len(series.records) > 1 for series in all_series):
        notes.insert(0, _BAND_NOTE)
    if notes:
        # The notes go in the figure itself, since that is what gets passed around.
        lines = [_escape(line) for note in notes for line in textwrap.wrap(note, _NOTE_WIDTH)]
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", size="small")
    legend_options: dict[str, Any] = {"loc": "outside right upper"}
    if has_top_legend:
        legend_options = {"loc": "outside upper left", "ncols": 2, "fontsize": "small"}
    figure.legend(legend.values(), [*map(_escape, legend)], frameon=False, **legend_options)
    return figure


def _run_series(records: Mapping[str, Record]) -> list[_Series]:
    return [
        _Series(label, [record], index, len(records))
        for index, (label, record) in enumerate(records.items())
    ]


def _group_series(ranked: Leaderboard) -> list[_Series]:
    """The groups, best first. Only the leaders get a colour and a label of their own."""
    groups = [group for group in ranked.groups if group.runs]
    coloured = ([group for group in groups if group.scored] or groups)[:_MAX_COLOURED]
    options, series = option_columns(coloured), []
    for index, group in enumerate(groups):
        if is_minor := index >= len(coloured):
            label = pluralize(len(groups) - len(coloured), "other")
        else:
            status = "" if group.status == "finished" else f" ({group.status})"
            values = ", ".join(f"{key}={column[index]}" for key, column in options.items())
            label = f"{group.name}{status}{': ' if values else ''}{values}"
            if len(label) > _MAX_LABEL_LENGTH:
                label = f"{label[: _MAX_LABEL_LENGTH - 1]}…"
        series.append(_Series(label, [*map(record_of, group.runs)], index, len(groups), is_minor))
    return series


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
    """True for a loss that is never negative. Exact zeros fall off the bottom of the chart."""
    positive = all(curve.y.min() >= 0 and curve.y.max() > 0 for curve in drawn)
    return bool(drawn) and positive and is_loss(name.rpartition(".")[2])


def _default_columns(known: set[str], ranked: Leaderboard | None) -> list[str]:
    """The loss and any accuracy. A sweep has too many curves for all splits at once."""
    names = ["loss", "accuracy"]
    if ranked and ranked.sweep and len(ranked.groups) > 1:
        names = list(dict.fromkeys([ranked.metric, "valid.loss", "train.loss"]))[:2]
    elif ranked and ranked.sweep:
        names = list(dict.fromkeys(["loss", ranked.metric.partition(".")[2], "accuracy"]))
    return [name for name in names if name in known]


def _legend_handle(colour: str, **style: Any) -> Line2D:
    return Line2D([], [], color=colour, **style)


def _draw(panel: Axes, curve: Curve, colour: str, is_minor: bool) -> Any:
    style = {"color": colour, "linewidth": 1.5, **_STYLES[curve.source]}
    if len(curve.x) > _MAX_MARKERS:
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


def _style_panel(panel: Axes, name: str, log: bool) -> None:
    if log:
        panel.set_yscale("log", nonpositive="mask")
        panel.yaxis.set_major_formatter(_PlainLogFormatter())
        panel.yaxis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(2, 0.5)))
    panel.set_ylabel(_escape(name))
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


class _PlainLogFormatter(LogFormatter):
    """Labels the same ticks as matplotlib would, but as 0.3 and not as a power of ten."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def _escape(text: str) -> str:
    """Keep matplotlib from reading text as a formula."""
    return printable(text).replace("$", r"\$")
