"""Decides whether runs' scores measure the same thing, and so can be compared."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pipetrain.analysis.formatting import join_words
from pipetrain.analysis.run.loss import loss_change_notes
from pipetrain.analysis.run.options import (
    components,
    flatten,
    informative_differences,
    pipeline_tables,
)
from pipetrain.analysis.run.scores import is_loss
from pipetrain.records import builtin_names
from pipetrain.records.record import Record, columns_of


def caveats(records: Mapping[str, Record], metrics: Sequence[str]) -> list[str]:
    """A sentence for each reason why `metrics`, as in "valid.loss", cannot be compared."""
    keys = _data_keys(list(records.values()), metrics[0] if metrics else "valid.loss")
    record_by_key = dict(zip(keys, records.values(), strict=True))
    data = {
        name: _data_description(record_by_key[key]) for name, key in zip(records, keys, strict=True)
    }
    notes = [
        _caveat("The data", "no score can", data),
        _caveat(
            "The task",
            "no score can",
            {name: _task_description(record) for name, record in records.items()},
        ),
    ]
    for column in dict.fromkeys(re.sub(r"^(train|valid|test)\.", "", name) for name in metrics):
        definitions = {name: _metric_definition(record, column) for name, record in records.items()}
        notes.append(_caveat(f"The definition of {column}", "it cannot", definitions))
    if any(is_loss(name.rpartition(".")[2]) for name in metrics):
        notes += [
            f"{name}: {note}"
            for name, record in records.items()
            for note in loss_change_notes(record)
        ]
    return list(filter(None, notes))


def comparability_keys(records: Sequence[Record], metric: str) -> list[str]:
    """A key for each run. Runs with equal keys can be compared by this metric."""
    column = metric.partition(".")[2]
    return [
        repr(
            [
                data,
                _task_description(record),
                _metric_definition(record, column),
                is_loss(column) and loss_change_notes(record),
            ]
        )
        for record, data in zip(records, _data_keys(records, metric), strict=True)
    ]


def sample_keys(runs: Sequence[Mapping[str, Any]], metric: str) -> list[str]:
    """A key for each run's attributes. Equal keys mean that `metric` is of the same samples.

    A match in any one kind of digest proves that, so the kind with the fewest distinct keys is
    used.
    """
    split, _, column = metric.partition(".")
    # Regression targets are standardised by the training samples, which sets the loss's units.
    is_scaled = is_loss(column) and any(
        run.get("data", {}).get("task") == "regression" for run in runs
    )
    splits = [split, "train"] if is_scaled else [split]
    kinds = [[repr(run.get("data_fingerprint")) for run in runs]]
    for kind in ("content", "origin"):
        with suppress(KeyError):
            kinds.append(
                [repr([run["split_digests"][name][kind] for name in splits]) for run in runs]
            )
    return min(kinds, key=lambda keys: len(set(keys)))


def _caveat(
    subject: str, consequence: str, descriptions: Mapping[str, dict[str, Any] | None]
) -> str | None:
    """A sentence on which keys differ and which runs agree. A run described by None is skipped."""
    known = {
        name: description for name, description in descriptions.items() if description is not None
    }
    groups: dict[str, list[str]] = {}
    for name, description in known.items():
        groups.setdefault(repr(sorted(description.items())), []).append(name)
    keys = list(informative_differences(list(known.values())))
    if not keys:
        return None
    sides = join_words([f"({join_words(names)})" for names in groups.values()])
    return f"{subject} differs in {join_words(keys)}, so {consequence} be compared between {sides}."


def _data_keys(records: Sequence[Record], metric: str) -> list[str]:
    samples = sample_keys([record.attributes for record in records], metric)
    return [
        repr(_data_description(record, metric.partition(".")[0]) | {"data_fingerprint": key})
        for record, key in zip(records, samples, strict=True)
    ]


def _data_description(record: Record, split: str | None = None) -> dict[str, Any]:
    pipeline = pipeline_tables(record)
    data, loader = pipeline.get("data", {}), pipeline.get("loader", {})
    described = {
        "data_fingerprint": record.attributes.get("data_fingerprint"),
        # These choose the targets, which a fingerprint of whole tensors does not show.
        "loader": {key: loader[key] for key in ("target", "adapter") if key in loader},
    }
    has_stream = None in record.attributes.get("data", {}).get("sizes", {}).values()
    if has_stream and split not in record.attributes.get("split_digests", {}):
        described["data"] = data  # A stream's fingerprint says nothing of its content.
    return flatten(described)


def _task_description(record: Record) -> dict[str, Any] | None:
    task, stated = record.attributes.get("task"), pipeline_tables(record).get("task", {})
    if not task:
        return None  # The record is from before tasks were stored.
    # -100 is torch's default, which only some losses state. No class has that index.
    ignored = None if task.get("ignore_index") == -100 else task.get("ignore_index")
    described = {"use": task.get("use"), "ignore_index": ignored}
    return flatten(described | {"positive": stated.get("positive")}, "task.")


def _metric_definition(record: Record, column: str) -> dict[str, Any] | None:
    """The options that decide what a column measures, or None if the run has no such metric."""
    if is_loss(column):
        parts = components(record, "losses")
        step = pipeline_tables(record).get("step", {})
        if column == "loss_total":
            # A model may add terms of its own, which have columns but no tables.
            terms = sorted(filter(is_loss, columns_of(record.tables["summary/train"])))
            parts |= {"step": step, "losses": {"terms": terms}}
        elif column == "loss":
            # A loss's name does not matter. Without a loss, the step or the model computes it.
            parts = {"loss": next(iter(parts.values()))} if parts else {"step": step}
        else:
            wanted = f"losses.{column.removeprefix('loss_')}"
            parts = {key: table for key, table in parts.items() if key == wanted}
        if (standardize := pipeline_tables(record).get("data", {}).get("standardize")) is not None:
            parts["data"] = {"standardize": standardize}
        if any(table.get("reduction") == "sum" for table in parts.values()):
            parts["loader"] = {
                "batch_size": pipeline_tables(record).get("loader", {}).get("batch_size")
            }
    else:
        key = f"metrics.{column}"
        table = components(record, "metrics").get(key, builtin_names.DEFAULT_METRICS.get(column))
        parts = {key: table} if table else {}
    return flatten(parts) | _code_hashes(record, parts.values()) if parts else None


def _code_hashes(record: Record, parts: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """The hashes of the local files that these components come from."""
    files = [str(table.get("use")).rpartition(":")[0] for table in parts]
    hashes = record.attributes.get("code", {})
    return {
        name: hashes[name] for name in hashes if any(file.endswith(f"/{name}") for file in files)
    }
