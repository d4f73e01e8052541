"""The report's charts, as the JSON that plotly.js draws."""

import base64
import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipetrain.analysis import curves
from pipetrain.analysis.curves import Curve, Values
from pipetrain.analysis.overview import Overview, is_metric, is_rate
from pipetrain.analysis.timing import ACTIVITIES
from pipetrain.stats.record import Record, columns_of

Chart = dict[str, Any]

# These keep the page under 10 MB, half of which is plotly.js.
_POINTS_IN_ALL, _MOST_POINTS, _LEAST_POINTS = 80_000, 8000, 100
_MOST_COLUMNS = 24
_MOST_CLASSES, _MOST_CLASSES_NUMBERED = 40, 12
_MOST_MARKERS = 60


def curve_charts(records: Mapping[str, Record]) -> tuple[dict[str, list[Chart]], list[str]]:
    """Charts by section, and the names of the columns for which there was no room."""
    trained = _columns(records, "train", "summary/train", "summary/valid", "summary/test")
    learning = [name for name in trained if is_metric(name) or is_rate(name)]
    timings = [name for name in trained if name.startswith("t_")]
    sections = {
        "Learning": learning[:_MOST_COLUMNS],
        "Seconds a batch": timings[:_MOST_COLUMNS],
        "System": [name for name in _columns(records, "system") if name not in ("step", "time")],
    }
    share = _POINTS_IN_ALL // (len(records) * (len(sections["Learning"]) + len(timings)))
    points = min(max(share, _LEAST_POINTS), _MOST_POINTS)
    charts = {}
    for title, names in sections.items():
        axis: curves.Axis = "time" if title == "System" else "step"
        most = max(points // 8, _LEAST_POINTS) if title == "System" else points
        drawn = (_curve_chart(records, name, axis, most) for name in names)
        charts[title] = [chart for chart in drawn if chart["data"]]
    return charts, learning[_MOST_COLUMNS:] + timings[_MOST_COLUMNS:]


def time_chart(runs: Sequence[Overview]) -> Chart:
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": title,
            "x": [run.time_spent[activity] for run in runs],
            "y": [_literal(run.name) for run in runs],
            "marker": {"color": curves.colour(index, len(ACTIVITIES), "")},
            "hovertemplate": "%{x:.3~f} s",
        }
        for index, (activity, title) in enumerate(ACTIVITIES.items())
    ]
    layout = {
        "barmode": "stack",
        "height": 150 + 30 * len(runs),
        "legend": {"traceorder": "normal"},
        "xaxis": {"title": {"text": "seconds"}},
        "yaxis": {"type": "category", "autorange": "reversed"},
    }
    return {"title": "", "wide": True, "data": bars, "layout": layout}


def confusion_charts(records: Mapping[str, Record]) -> list[Chart]:
    return [
        _confusion_chart(f"{label}: {key} at step {step}", counts, record)
        for label, record in records.items()
        for key, (step, counts) in record.arrays.items()
        if counts.ndim == 2 and counts.shape[0] == counts.shape[1]
        if "confusion" in key or len(counts) == len(_classes(record))
    ]


def _columns(records: Mapping[str, Record], *tables: str) -> list[str]:
    rows = [record.tables[table] for table in tables for record in records.values()]
    return list(dict.fromkeys(name for table in rows for name in columns_of(table)))


def _curve_chart(records: Mapping[str, Record], name: str, axis: curves.Axis, points: int) -> Chart:
    traces, drawn, marks = [], [], []
    for index, (label, record) in enumerate(records.items()):
        for curve in curves.curves(record, name, axis, points):
            entry = f"{label} {curve.source}" if len(records) > 1 else curve.source
            colour = curves.colour(index, len(records), curve.source)
            traces += _traces(curve, _literal(entry), colour, points)
            drawn.append(curve)
        if name == "loss" and (bad := curves.first_bad_loss(record, axis)) is not None:
            marks.append(_not_finite_mark(bad))
    layout = {
        "height": 420 if name == "loss" else 300,
        "xaxis": {"title": {"text": curves.AXIS_TITLES[axis]}},
        "yaxis": {
            "type": "log" if curves.suits_log_scale(name, drawn) else "linear",
            "rangemode": "normal" if axis == "step" and not is_rate(name) else "tozero",
        },
        "shapes": marks,
    }
    return {"title": name, "wide": name == "loss", "data": traces, "layout": layout}


def _traces(curve: Curve, name: str, colour: str, points: int) -> list[dict[str, Any]]:
    is_pass = curve.source in ("valid", "test")
    has_markers = len(curve.x) == 1 or (is_pass and len(curve.x) <= _MOST_MARKERS)
    trace = {
        "name": name,
        "legendgroup": name,
        "mode": "lines+markers" if has_markers else "lines",
        "line": {"color": colour, "width": 2, "dash": "dash" if is_pass else "solid"},
        "marker": {"symbol": "star", "size": 11} if curve.source == "test" else {"size": 6},
        "hovertemplate": "%{x:,.9~r}: %{y:.5~g}",
        "x": _packed(curve.x, "f8"),
        "y": _packed(curve.y, "f4"),
    }
    if curve.smooth is None:
        return [trace]
    x, y = curves.thinned(*curve.smooth, points // 2)
    smooth = {"x": _packed(x.round(), "f8"), "y": _packed(y, "f4")}
    faint = {"opacity": 0.3, "showlegend": False, "line": {"color": colour, "width": 1}}
    return [trace | faint, trace | smooth | {"hovertemplate": "%{x:,}: %{y:.5~g}, smoothed"}]


def _not_finite_mark(step: float) -> dict[str, Any]:
    return {
        **{"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1},
        "line": {"color": "crimson", "dash": "dot"},
        "label": {"text": "not finite"},
    }


def _confusion_chart(title: str, counts: Values, record: Record) -> Chart:
    classes = _classes(record)
    names = classes if len(classes) == len(counts) else range(len(counts))
    mistakes = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    kept = np.sort(np.argsort(mistakes)[-_MOST_CLASSES:])
    if len(kept) < len(counts):
        title += f", the {len(kept)} most confused of {len(counts)} classes"
    ticks = [_literal(str(names[index])) for index in kept]
    heatmap = {
        "type": "heatmap",
        "x": ticks,
        "y": ticks,
        "z": np.nan_to_num(counts[np.ix_(kept, kept)]).tolist(),
        "colorscale": [[0, "#ffffff"], [0.1, "#c6e0f0"], [1, "#00507d"]],
        "texttemplate": "%{z:.6~g}" if len(kept) <= _MOST_CLASSES_NUMBERED else "",
        "hovertemplate": "%{y} taken for %{x}: %{z}<extra></extra>",
    }
    layout = {
        "height": 480,
        "xaxis": {"title": {"text": "predicted"}, "type": "category"},
        "yaxis": {"title": {"text": "true"}, "type": "category", "autorange": "reversed"},
    }
    return {"title": title, "wide": False, "data": [heatmap], "layout": layout}


def _classes(record: Record) -> list[str]:
    return list(record.attributes.get("data", {}).get("classes") or [])


def _packed(values: Values, dtype: str) -> dict[str, str]:
    data = values.astype(f"<{dtype}").tobytes()
    return {"dtype": dtype, "bdata": base64.b64encode(data).decode()}


def _literal(text: str) -> str:
    """plotly.js reads links and other tags in its labels."""
    return html.escape(text, quote=False)
