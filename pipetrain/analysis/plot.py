"""A picture of some columns of some runs, one panel a column."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from pipetrain.analysis import curves
from pipetrain.analysis.curves import AXIS_TITLES, Axis, Curve
from pipetrain.analysis.options import labels
from pipetrain.analysis.wording import printable
from pipetrain.api.errors import InputError, suggest
from pipetrain.stats.run import Run, record_of

_POINTS = 3000
_MOST_PANELS = 24
_MOST_MARKERS = 60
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
) -> Figure:
    """By default the loss, on a log scale, and the accuracy if there is one."""
    known = {name for run in runs for name in curves.column_names(record_of(run))}
    columns = columns or [name for name in ("loss", "accuracy") if name in known]
    for name in columns:
        if name not in known:
            raise InputError(f'--y: no run has the column "{name}"; {suggest(name, known)}')
    if len(columns) > _MOST_PANELS:
        raise InputError(f"--y: a plot holds at most {_MOST_PANELS} columns")

    figure = Figure(figsize=(9, 1 + 2.6 * len(columns)), dpi=130, layout="constrained")
    panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    legend: dict[str, Any] = {}
    for panel, name in zip(panels, columns, strict=True):
        drawn = []
        for index, (run, label) in enumerate(zip(runs, labels(runs), strict=True)):
            record = record_of(run)
            for curve in curves.curves(record, name, axis, _POINTS, window):
                entry = f"{label} {curve.source}" if len(runs) > 1 else curve.source
                legend[entry] = _draw(panel, curve, curves.colour(index, len(runs), curve.source))
                drawn.append(curve)
            if (bad := curves.first_bad_loss(record, axis)) is not None:
                legend["loss not finite"] = panel.axvline(bad, color="crimson", linestyle=":")
        _finish(panel, name, curves.suits_log_scale(name, drawn) if log is None else log)
    panels[-1].set_xlabel(AXIS_TITLES[axis])
    if len(runs) == 1:
        panels[0].set_title(_literal(runs[0].name), loc="left")
    entries = [_literal(entry) for entry in legend]
    figure.legend(legend.values(), entries, loc="outside right upper", frameon=False)
    return figure


def _draw(panel: Axes, curve: Curve, colour: str) -> Any:
    style = {"color": colour, "linewidth": 1.5, **_STYLES[curve.source]}
    if len(curve.x) > _MOST_MARKERS:
        style["marker"] = ""
    elif len(curve.x) == 1:
        style.setdefault("marker", "o")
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
