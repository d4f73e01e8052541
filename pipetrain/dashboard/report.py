"""The dashboard's page saved as one file, with the answers that a server would give it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pipetrain.analysis.run.options import run_labels
from pipetrain.analysis.selection import Selection
from pipetrain.dashboard import listing
from pipetrain.dashboard.charts import SYSTEM_PREFIX, chart_data, chart_query, column_names
from pipetrain.dashboard.entry import Entry
from pipetrain.dashboard.images import file_url
from pipetrain.dashboard.library import Library, SweepEntry
from pipetrain.dashboard.page import page
from pipetrain.dashboard.run_page import errors_page, run_page
from pipetrain.records.paths import IMAGES_FOLDER
from pipetrain.records.run import path_of, record_of

# These keep the page near 10 MB at most, half of which is plotly.js.
_POINTS_IN_ALL, _MOST_POINTS, _LEAST_POINTS = 80_000, 8000, 100
_MOST_DETAILED, _MOST_COLUMNS, _IMAGE_BYTES = 24, 24, 4_000_000


def render(selection: Selection, separate: bool) -> str:
    library, sweep = _library(selection)
    entries = library.refresh(sweep.key if sweep else None)
    table = listing.of_sweep(sweep) if sweep else listing.of_runs(library, entries, None)
    table["damaged"] += [{"key": key, "problem": it} for key, it in selection.unreadable.items()]
    groups = [group["drawn"] for group in table["groups"][:_MOST_DETAILED] if group["drawn"]]
    ranked = [key for group in groups for key in group] if sweep else _keys(table["rows"])
    detailed = [library.runs[key] for key in ranked[:_MOST_DETAILED]]
    pages = {entry.key: run_page(library, entry) for entry in detailed}
    for entry in detailed:
        _embed_images(entry, pages[entry.key], _IMAGE_BYTES // len(detailed))
    saved = {
        "sweep": sweep and sweep.key,
        "separate": separate,
        "table": table,
        "runs": pages,
        "errors": {entry.key: errors_page(entry) for entry in detailed},
        "curves": _curves(library, [*([key] for key in pages), *groups]),
    }
    keys = _keys(table.get("rows", ()))
    return page(
        sweep.key if sweep else ", ".join(keys) if len(keys) <= 4 else f"{len(keys)} runs", saved
    )


def _library(selection: Selection) -> tuple[Library, SweepEntry | None]:
    library = Library(None)
    for key, run in zip(run_labels(selection.runs), selection.runs, strict=True):
        entry = library.runs[key] = Entry(key, path_of(run), follows_links=True)
        entry.hides_test = not len(record_of(run).tables["summary/test"])
        entry.examines_any_length = True
    if selection.sweep is None:
        return library, None
    folder = selection.runs[0].folder.parents[1]
    sweep = library.sweeps[folder.name] = SweepEntry(folder.name, folder)
    sweep.runs = list(library.runs.values())
    return library, sweep


def _keys(rows: Sequence[dict[str, Any]]) -> list[str]:
    return [row["key"] for row in rows]


def _embed_images(entry: Entry, details: dict[str, Any], budget: int) -> None:
    kept = []
    for image in details["images"]:
        with suppress(OSError):
            url = file_url(entry.path / IMAGES_FOLDER / image["name"])
            if len(url) <= budget:
                budget -= len(url)
                kept.append(image | {"url": url})
    details["more_images"] += len(details["images"]) - len(kept)
    details["images"] = kept


def _curves(library: Library, every: Sequence[list[str]]) -> dict[str, dict[str, Any]]:
    """By the keys of their runs, as the page writes that list, and then by column."""
    wanted = {}
    for keys in every:
        names = column_names(record_of(library.runs[keys[0]].run))
        kinds = ["learning"] if len(keys) > 1 else list(names)
        wanted[tuple(keys)] = [name for kind in kinds for name in names[kind][:_MOST_COLUMNS]]
    share = _POINTS_IN_ALL // max(sum(map(len, wanted.values())), 1)
    points, found = min(max(share, _LEAST_POINTS), _MOST_POINTS), {}
    for members, columns in wanted.items():
        entries = [library.runs[key] for key in members]
        found[json.dumps(members, ensure_ascii=False, separators=(",", ":"))] = {
            name: chart_data(entries, chart_query(name, axis=_axis(name), points=points))
            for name in columns
        }
    return found


def _axis(column: str) -> Any:
    return "time" if column.startswith(SYSTEM_PREFIX) else "step"
