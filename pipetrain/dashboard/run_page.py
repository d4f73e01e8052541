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
from pipetrain.dashboard.images import latest_images, latest_texts, thumbnail_url
from pipetrain.dashboard.registry import Registry
from pipetrain.dashboard.run_entry import RunEntry
from pipetrain.records import builtin_names
from pipetrain.records.paths import IMAGES_FOLDER, TEXTS_FOLDER
from pipetrain.records.record import SPLITS, Record
from pipetrain.records.run import record_of
from pipetrain.toolkit.disk_errors import quoted

_MAX_EVENTS, _MAX_CLASSES, _MAX_SAMPLES, _MAX_TEXT_LENGTH = 100, 40, 16, 500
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


def run_page(registry: Registry, entry: RunEntry) -> Json:
    overview, record, sweep = entry.overview, record_of(entry.run), registry.sweep_of(entry)
    events = [event for event in record.events if event["kind"] != "checkpoint"][-_MAX_EVENTS:]
    images, more_images = latest_images(entry.path / IMAGES_FOLDER)
    facts = {key: fact for key, fact in overview.facts().items() if key not in ("tags", "note")}
    return {
        **{name: getattr(overview, name) for name in ("status", "tags", "note", "notes", "steps")},
        "key": entry.key,
        "sweep": sweep and sweep.key,
        "facts": facts,
        "metrics": overview.score_table(),
        "baselines": overview.baseline_table(),
        "findings": list(map(asdict, overview.findings)),
        "verdict": overview.verdict() if entry.is_analysed else None,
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
        "events": [
            [f"{event['step']:,}", event["kind"], _describe(event["detail"])] for event in events
        ],
    }


def errors_page(entry: RunEntry) -> Json:
    """A view for each split and checkpoint with a per-sample table, or else one of training."""
    record = entry.read_anew(with_batches=False)
    default = default_checkpoint(record)
    checkpoints = [
        default,
        "last",
        *(key.rpartition("/")[0] for key in record.samples if "/" in key),
    ]
    tables = {
        (samples.split, samples.step): samples
        for checkpoint in reversed(checkpoints)
        for split in SPLITS
        if (samples := find_in_record(record, split, checkpoint))
    }
    chosen: list[SamplesOfPass | None] = [
        *sorted(
            tables.values(),
            key=lambda samples: (SPLITS.index(samples.split), samples.checkpoint != default),
        )
    ]
    try:
        views, why_none = [_errors_view(record, samples) for samples in chosen or [None]], None
    except InputError as error:
        views, why_none = [], f"{str(error)[0].upper()}{str(error)[1:]}."
    has_matrix = any(view["confusion"] for view in views)
    return {
        "views": views,
        "why_none": why_none,
        "matrices": [] if has_matrix else _metric_matrices(record),
    }


def _errors_view(record: Record, samples: SamplesOfPass | None) -> Json:
    errors = analyse_errors(record, samples, _MAX_SAMPLES)
    matrix = None
    if samples and samples.table.kind == "classes":
        matrix = _matrix("Confusion", *confusion(samples.table, _MAX_CLASSES))
    lists = {"worst": (errors.split, errors.worst), "suspects": ("train", errors.suspects)}
    sections = []
    for name, section in sample_sections(errors).items():
        split, listed = lists[name]
        thumbnails = [thumbnail_url(record, split, sample["index"]) for sample in listed]
        sections.append(section._asdict() | {"thumbnails": thumbnails})
    return {
        "label": f"{errors.split}, {errors.checkpoint} weights" if samples else "training",
        "headline": errors_headline(errors),
        "figures": [section._asdict() for section in figure_sections(errors)],
        "samples": sections,
        "confusion": matrix,
        "notes": errors.notes,
    }


def _metric_matrices(record: Record) -> list[Json]:
    """The confusion matrices that metrics recorded, for when no per-sample table gives one."""
    matrices = []
    for key, (step, counts) in record.arrays.items():
        is_square = counts.ndim == 2 and counts.shape[0] == counts.shape[1]
        is_named = is_square and len(counts) == len(record.classes)
        if is_named or (is_square and builtin_names.CONFUSION_KEYWORD in key):
            mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
            kept = np.sort(np.argsort(mistakes)[-_MAX_CLASSES:])
            names = [record.classes[index] if is_named else str(index) for index in kept]
            title = f"{key} at step {step:,}"
            matrices.append(_matrix(title, names, counts[np.ix_(kept, kept)], len(counts)))
    return matrices


def _matrix(title: str, names: list[str], counts: Any, count: int) -> Json:
    if len(names) < count:
        title += f", the {len(names)} most confused of {count:,} classes"
    return {"title": title, "names": names, "counts": np.nan_to_num(counts).tolist()}


def _provenance(attributes: Mapping[str, Any]) -> Iterator[list[str]]:
    data = attributes.get("data", {})
    values = {title: attributes.get(key) for key, title in _PROVENANCE.items()}
    values |= {"samples": data.get("sizes"), "classes": join_words(data.get("classes") or [])}
    values["input shape"] = " by ".join(map(str, data.get("input_shape") or ()))
    yield from ([title, _describe(value)] for title, value in values.items() if value)


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        parts = flatten(value).items()
        value = "; ".join(f"{key}: {_describe(item)}" for key, item in parts if item is not None)
    elif isinstance(value, list):
        value = join_words(list(map(_describe, value)))
    words = f"{value:,}" if type(value) is int else option_text(value)
    return words if len(words) <= _MAX_TEXT_LENGTH else f"{words[:_MAX_TEXT_LENGTH]}…"
