"""The dashboard's page as one file, with the responses that a server would give it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pipetrain.analysis.run.options import run_labels
from pipetrain.analysis.selection import Selection
from pipetrain.dashboard import listing
from pipetrain.dashboard.charts import SYSTEM_PREFIX, chart_data, chart_query, column_names
from pipetrain.dashboard.images import file_url
from pipetrain.dashboard.page import page
from pipetrain.dashboard.registry import Registry, SweepEntry
from pipetrain.dashboard.run_entry import RunEntry
from pipetrain.dashboard.run_page import errors_page, run_page
from pipetrain.records.paths import IMAGES_FOLDER
from pipetrain.records.run import path_of, record_of

# These keep the page near 10 MB at most, half of which is plotly.js.
_TOTAL_POINTS, _MAX_POINTS, _MIN_POINTS = 80_000, 8000, 100
_MAX_DETAILED, _MAX_COLUMNS, _IMAGE_BYTES = 24, 24, 4_000_000


def render(selection: Selection, separate: bool) -> str:
    registry, sweep = _registry_of(selection)
    entries = registry.refresh(sweep.key if sweep else None)
    table = listing.sweep_table(sweep) if sweep else listing.runs_table(registry, entries, None)
    table["damaged"] += [
        {"key": key, "problem": problem} for key, problem in selection.unreadable.items()
    ]
    groups = [group["drawn"] for group in table["groups"][:_MAX_DETAILED] if group["drawn"]]
    ranked = [key for group in groups for key in group] if sweep else _keys(table["rows"])
    detailed = [registry.runs[key] for key in ranked[:_MAX_DETAILED]]
    pages = {entry.key: run_page(registry, entry) for entry in detailed}
    for entry in detailed:
        _embed_images(entry, pages[entry.key], _IMAGE_BYTES // len(detailed))
    saved = {
        "sweep": sweep and sweep.key,
        "separate": separate,
        "table": table,
        "runs": pages,
        "errors": {entry.key: errors_page(entry) for entry in detailed},
        "curves": _curves(registry, [*([key] for key in pages), *groups]),
    }
    keys = _keys(table.get("rows", ()))
    return page(
        sweep.key if sweep else ", ".join(keys) if len(keys) <= 4 else f"{len(keys)} runs", saved
    )


def _registry_of(selection: Selection) -> tuple[Registry, SweepEntry | None]:
    registry = Registry(None)
    for key, run in zip(run_labels(selection.runs), selection.runs, strict=True):
        entry = registry.runs[key] = RunEntry(key, path_of(run), follows_links=True)
        entry.hides_test = not len(record_of(run).tables["summary/test"])
        entry.analyses_any_length = True
    if selection.sweep is None:
        return registry, None
    folder = selection.runs[0].folder.parents[1]
    sweep = registry.sweeps[folder.name] = SweepEntry(folder.name, folder)
    sweep.runs = list(registry.runs.values())
    return registry, sweep


def _keys(rows: Sequence[dict[str, Any]]) -> list[str]:
    return [row["key"] for row in rows]


def _embed_images(entry: RunEntry, details: dict[str, Any], budget: int) -> None:
    kept = []
    for image in details["images"]:
        with suppress(OSError):
            url = file_url(entry.path / IMAGES_FOLDER / image["name"])
            if len(url) <= budget:
                budget -= len(url)
                kept.append(image | {"url": url})
    details["more_images"] += len(details["images"]) - len(kept)
    details["images"] = kept


def _curves(registry: Registry, series: Sequence[list[str]]) -> dict[str, dict[str, Any]]:
    """Each series' charts by column. A series is keyed by its runs' keys, as compact JSON."""
    columns_by_series = {}
    for keys in series:
        names = column_names(record_of(registry.runs[keys[0]].run))
        kinds = ["learning"] if len(keys) > 1 else list(names)
        columns_by_series[tuple(keys)] = [
            name for kind in kinds for name in names[kind][:_MAX_COLUMNS]
        ]
    share = _TOTAL_POINTS // max(sum(map(len, columns_by_series.values())), 1)
    points, charts = min(max(share, _MIN_POINTS), _MAX_POINTS), {}
    for members, columns in columns_by_series.items():
        entries = [registry.runs[key] for key in members]
        charts[json.dumps(members, ensure_ascii=False, separators=(",", ":"))] = {
            name: chart_data(entries, chart_query(name, axis=_axis(name), points=points))
            for name in columns
        }
    return charts


def _axis(column: str) -> Any:
    return "time" if column.startswith(SYSTEM_PREFIX) else "step"
