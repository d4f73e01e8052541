"""Finds how runs differ: in options, versions, data, scores and training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipetrain.analysis.comparison.comparability import caveats
from pipetrain.analysis.comparison.ranking import per_run_notes, unhealthy_notes
from pipetrain.analysis.formatting import pluralize
from pipetrain.analysis.overview import metric_names, overviews
from pipetrain.analysis.run.option_changes import option_history
from pipetrain.analysis.run.options import differing_values, flatten, run_labels
from pipetrain.analysis.run.scores import Score
from pipetrain.analysis.run.weights import Weights
from pipetrain.api.protocols import Rows
from pipetrain.records.record import Record, columns_of, is_timing
from pipetrain.records.run import Run, record_of

_VERSION_ATTRIBUTES = (
    *("python_version", "torch_version", "pipetrain_version"),
    *("plugins", "device", "processes", "threads", "git_commit", "code"),
)
_DATA_ATTRIBUTES = ("data_fingerprint", "data", "task")


@dataclass(frozen=True)
class Fork:
    """`run` has the rows and state of `parent` up to `step`."""

    run: str
    parent: str
    step: int

    def sentence(self) -> str:
        return f"{self.run} branched from {self.parent} after step {self.step}."


@dataclass(frozen=True)
class FirstDifference:
    """Where a run's training rows first differ from the first run's. `step` is None if nowhere."""

    run: str
    shared_steps: int
    step: int | None
    values: dict[str, list[float]]

    def sentence(self, first: str) -> str:
        if self.step is None:
            shared = pluralize(self.shared_steps, "step")
            return f"{first} and {self.run} are identical, timings aside, for {shared}."
        values = [f"{name} {ours} against {theirs}" for name, (ours, theirs) in self.values.items()]
        return f"{first} and {self.run} first differ at step {self.step}: {'; '.join(values)}."


@dataclass(frozen=True)
class Comparison:
    """What `compare --json` prints. Each list of values has one for each run."""

    runs: list[str]
    options: dict[str, list[Any]]
    versions: dict[str, list[Any]]
    data: dict[str, list[Any]]
    metrics: dict[str, list[Score | None]]
    weights: list[Weights]
    forks: list[Fork]
    partings: list[FirstDifference]
    notes: list[str]


def compare(runs: Sequence[Run]) -> Comparison:
    names, summaries = run_labels(runs), overviews(runs)
    records = {name: record_of(run) for name, run in zip(names, runs, strict=True)}
    first, *others = (record.tables["train"] for record in records.values())
    return Comparison(
        runs=names,
        options=differing_values(
            [
                option_history(record_of(run), summary.weights.step)
                for run, summary in zip(runs, summaries, strict=True)
            ]
        ),
        versions=_differing_attributes(runs, _VERSION_ATTRIBUTES),
        data=_differing_attributes(runs, _DATA_ATTRIBUTES),
        metrics={
            name: [summary.metrics.get(name) for summary in summaries]
            for name in metric_names(summaries)
        },
        weights=[summary.weights for summary in summaries],
        forks=_forks(records),
        partings=[
            _first_difference(name, first, other)
            for name, other in zip(names[1:], others, strict=True)
        ],
        notes=[
            *caveats(records, metric_names(summaries)),
            *unhealthy_notes(summaries),
            *per_run_notes(records, summaries),
        ],
    )


def _forks(records: Mapping[str, Record]) -> list[Fork]:
    """A parent is named by its label if it is among the runs, and otherwise by its path."""
    labels = {record.attributes.get("run_id"): label for label, record in records.items()}
    return [
        Fork(label, labels.get(origin["run_id"], origin["path"]), origin["step"])
        for label, record in records.items()
        if (origin := record.attributes.get("forked_from"))
    ]


def _differing_attributes(runs: Sequence[Run], names: Sequence[str]) -> dict[str, list[Any]]:
    return differing_values(
        [flatten({key: run.attributes.get(key) for key in names}) for run in runs]
    )


def _first_difference(name: str, first: Rows, other: Rows) -> FirstDifference:
    shared = min(len(first), len(other))
    first_differences = {}
    for column in columns_of(first):
        if column in columns_of(other) and column != "time" and not is_timing(column):
            ours, theirs = first[column][:shared], other[column][:shared]
            differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
            if differs.any():
                first_differences[column] = int(differs.argmax())
    if not first_differences:
        return FirstDifference(name, shared, None, {})
    row = min(first_differences.values())
    values = {
        column: [_shortest(first[column][row]), _shortest(other[column][row])]
        for column, index in first_differences.items()
        if index == row
    }
    return FirstDifference(name, shared, int(first["step"][row]), values)


def _shortest(value: np.number[Any]) -> float:
    """The value with just enough digits to tell it from the next float32."""
    return int(value) if isinstance(value, np.integer) else float(str(value))
