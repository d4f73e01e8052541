"""What the page of one run shows, apart from its curves."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.analysis.errors import analyse_errors
from pipetrain.analysis.errors.classes import confusion
from pipetrain.analysis.errors.lookup import SamplesOfPass, default_checkpoint, find_in_record
from pipetrain.analysis.formatting import duration, join_words
from pipetrain.analysis.output.errors import errors_headline, figure_sections, sample_sections
from pipetrain.analysis.run.options import flatten, option_text
from pipetrain.analysis.run.timing import ACTIVITIES
from pipetrain.api.errors import InputError
from pipetrain.dashboard.charts import column_names
from pipetrain.dashboard.entry import Entry
from pipetrain.dashboard.images import latest_images, latest_texts, thumbnail_url
from pipetrain.dashboard.library import Library
from pipetrain.records import builtin_names
from pipetrain.records.paths import IMAGES_FOLDER, TEXTS_FOLDER
from pipetrain.records.record import SPLITS, Record
from pipetrain.records.run import record_of
from pipetrain.toolkit.disk_errors import quoted

_MOST_EVENTS, _MOST_CLASSES, _SAMPLES_LISTED, _LONGEST_TEXT = 100, 40, 16, 500
_PROVENANCE = {
    "started": "started",
    "checkpoint": "evaluates",
    "git_commit": "git commit",
    "python_version": "Python",
    "torch_version": "torch",
    "pipetrain_version": "pipetrain",
    "plugins": "plugins",
    "device": "device",
    "processes": "processes",
    "threads": "threads",
    "parameters": "parameters",
    "code": "local code",
    "data_fingerprint": "data fingerprint",
    "warm_start": "warm start from",
    "forked_from": "forked from",
}

Json = dict[str, Any]


def run_page(library: Library, entry: Entry) -> Json:
    overview, record, sweep = entry.overview, record_of(entry.run), library.sweep_of(entry)
    events = [event for event in record.events if event["kind"] != "checkpoint"][-_MOST_EVENTS:]
    images, more_images = latest_images(entry.path / IMAGES_FOLDER)
    facts = {key: it for key, it in overview.facts().items() if key not in ("tags", "note")}
    return {
        **{name: getattr(overview, name) for name in ("status", "tags", "note", "notes", "steps")},
        "key": entry.key,
        "sweep": sweep and sweep.key,
        "facts": facts,
        "metrics": overview.score_table(),
        "baselines": overview.baseline_table(),
        "findings": list(map(asdict, overview.findings)),
        "verdict": overview.verdict() if entry.is_examined else None,
        "time": [
            [ACTIVITIES[activity], seconds / sum(overview.time_spent.values()), duration(seconds)]
            for activity, seconds in overview.time_spent.items()
            if seconds
        ],
        "columns": column_names(record),
        "passes": sum(len(record.tables[f"summary/{split}"]) for split in SPLITS),
        "replay": f"pipetrain replay {quoted(Path(entry.path))} --step",
        "images": [{"name": name} for name in images],
        "more_images": more_images,
        "texts": latest_texts(entry.path / TEXTS_FOLDER),
        "pipeline": record.attributes.get("pipeline", ""),
        "provenance": list(_provenance(record.attributes)),
        "events": [[f"{it['step']:,}", it["kind"], _describe(it["detail"])] for it in events],
    }


def errors_page(entry: Entry) -> Json:
    """A view for each split and checkpoint that has records, or one of training's alone."""
    record = entry.whole(with_batches=False)
    own = default_checkpoint(record)
    checkpoints = [own, "last", *(key.rpartition("/")[0] for key in record.samples if "/" in key)]
    tables = {
        (found.split, found.step): found
        for checkpoint in reversed(checkpoints)
        for split in SPLITS
        if (found := find_in_record(record, split, checkpoint))
    }
    chosen: list[SamplesOfPass | None] = [
        *sorted(tables.values(), key=lambda it: (SPLITS.index(it.split), it.checkpoint != own))
    ]
    try:
        views, why_none = [_view(record, found) for found in chosen or [None]], None
    except InputError as error:
        views, why_none = [], f"{str(error)[0].upper()}{str(error)[1:]}."
    has_matrix = any(view["confusion"] for view in views)
    return {
        "views": views,
        "why_none": why_none,
        "matrices": [] if has_matrix else _matrices(record),
    }


def _view(record: Record, found: SamplesOfPass | None) -> Json:
    errors = analyse_errors(record, found, _SAMPLES_LISTED)
    matrix = None
    if found and found.table.kind == "classes":
        names, counts, count = confusion(found.table, _MOST_CLASSES)
        matrix = _matrix("Confusion", names, counts, count)
    lists = {"worst": (errors.split, errors.worst), "suspects": ("train", errors.suspects)}
    return {
        "label": f"{errors.split}, {errors.checkpoint} weights" if found else "training",
        "headline": errors_headline(errors),
        "figures": [each._asdict() for each in figure_sections(errors)],
        "samples": [
            section._asdict()
            | {"pictures": [thumbnail_url(record, split, it["index"]) for it in each]}
            for name, section in sample_sections(errors).items()
            for split, each in [lists[name]]
        ],
        "confusion": matrix,
        "notes": errors.notes,
    }


def _matrices(record: Record) -> list[Json]:
    """Those of a metric, where the samples' records give none."""
    found = []
    for key, (step, counts) in record.arrays.items():
        is_square = counts.ndim == 2 and counts.shape[0] == counts.shape[1]
        is_named = is_square and len(counts) == len(record.classes)
        if is_named or (is_square and builtin_names.CONFUSION_METRIC in key):
            mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
            kept = np.sort(np.argsort(mistakes)[-_MOST_CLASSES:])
            names = [record.classes[at] if is_named else str(at) for at in kept]
            title = f"{key} at step {step:,}"
            found.append(_matrix(title, names, counts[np.ix_(kept, kept)], len(counts)))
    return found


def _matrix(title: str, names: list[str], counts: Any, count: int) -> Json:
    if len(names) < count:
        title += f", the {len(names)} most confused of {count:,} classes"
    return {"title": title, "names": names, "counts": np.nan_to_num(counts).tolist()}


def _provenance(attributes: Mapping[str, Any]) -> Iterator[list[str]]:
    data = attributes.get("data", {})
    found = {title: attributes.get(key) for key, title in _PROVENANCE.items()}
    found |= {"samples": data.get("sizes"), "classes": join_words(data.get("classes") or [])}
    found["input shape"] = " by ".join(map(str, data.get("input_shape") or ()))
    yield from ([title, _describe(value)] for title, value in found.items() if value)


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        parts = flatten(value).items()
        value = "; ".join(f"{key}: {_describe(each)}" for key, each in parts if each is not None)
    elif isinstance(value, list):
        value = join_words(list(map(_describe, value)))
    words = f"{value:,}" if type(value) is int else option_text(value)
    return words if len(words) <= _LONGEST_TEXT else f"{words[:_LONGEST_TEXT]}…"
