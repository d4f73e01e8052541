"""A picture of some columns of some runs, one panel a column."""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from pipetrain.analysis import curves, series
from pipetrain.analysis.comparability import caveats
from pipetrain.analysis.curves import AXIS_TITLES, Axis, Curve
from pipetrain.analysis.forks import branch_point
from pipetrain.analysis.leaderboard import Leaderboard
from pipetrain.analysis.options import labels
from pipetrain.analysis.wording import printable
from pipetrain.api.errors import InputError, suggest
from pipetrain.records.run import Run, record_of

_POINTS = 3000
_MOST_PANELS = 24
_NOTE_WIDTH = 115
_STYLES: dict[str, dict[str, Any]] = {
    "train": {},
    "system": {},
    "valid": {"linestyle": "--", "marker": "o", "markersize": 4},
    "test": {"linestyle": "", "marker": "*", "markersize": 11, "markeredgecolor": "white"},
}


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
    known = {name for run in runs for name in curves.column_names(record_of(run))}
    columns = columns or _usual_columns(known, ranked)
    for name in columns:
        if name not in known:
            raise InputError(f'--y: no run has the column "{name}"; {suggest(name, known)}')
    if len(columns) > _MOST_PANELS:
        raise InputError(f"--y: a plot holds at most {_MOST_PANELS} columns")

    records = {label: record_of(run) for label, run in zip(labels(runs), runs, strict=True)}
    everything = series.of_groups(ranked) if ranked else series.of_runs(records)
    # The names of groups are long, so they go above the panels.
    is_keyed = ranked is not None and len(everything) > 1
    height = 1 + 2.6 * len(columns) + is_keyed
    figure = Figure(figsize=(9, height), dpi=130, layout="constrained")
    panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    legend: dict[str, Any] = {each.label: _key(each.colour("")) for each in everything if is_keyed}
    for panel, name in zip(panels, columns, strict=True):
        drawn = []
        for each in everything:
            for curve in each.curves(name, axis, _POINTS, window):
                line = _draw(panel, curve, each.colour(curve.source), each.is_minor)
                if is_keyed:
                    legend[curve.source] = _key("black", **_STYLES[curve.source])
                elif not curve.is_tail:
                    legend[each.entry(curve.source)] = line
                drawn += [] if each.is_minor else [curve]
            for record in () if each.is_minor else each.records:
                if (bad := curves.first_bad_loss(record, axis)) is not None:
                    legend["loss not finite"] = panel.axvline(bad, color="crimson", linestyle=":")
                if (branch := branch_point(record, axis)) is not None:
                    mark = panel.axvline(branch, color=each.colour("train"), linestyle="-.")
                    legend[f"{each.label} branches"] = mark
        _finish(panel, name, curves.suits_log_scale(name, drawn) if log is None else log)
    panels[-1].set_xlabel(AXIS_TITLES[axis])
    if len(everything) == 1:
        panels[0].set_title(_literal(everything[0].label), loc="left")
    notes = ranked.caveats(columns) if ranked else caveats(records, columns)
    if any(len(each.records) > 1 for each in everything):
        notes.insert(0, series.BAND_NOTE)
    if notes:
        # In the picture itself, since that is what gets passed around.
        lines = [_literal(line) for note in notes for line in textwrap.wrap(note, _NOTE_WIDTH)]
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", size="small")
    place: dict[str, Any] = {"loc": "outside right upper"}
    if is_keyed:
        place = {"loc": "outside upper left", "ncols": 2, "fontsize": "small"}
    figure.legend(legend.values(), [*map(_literal, legend)], frameon=False, **place)
    return figure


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
    if len(curve.x) > curves.MOST_MARKERS:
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
