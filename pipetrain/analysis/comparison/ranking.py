"""Ranks runs from best to worst, each by the scores of its selected weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pipetrain.analysis.comparison.comparability import caveats
from pipetrain.analysis.findings import Finding
from pipetrain.analysis.formatting import join_words
from pipetrain.analysis.overview import Overview, metric_names, overviews
from pipetrain.analysis.run.audit import held_out_warnings
from pipetrain.analysis.run.option_changes import option_change_notes, option_history
from pipetrain.analysis.run.scores import describe_direction, resolve_metric
from pipetrain.analysis.run.weights import Weights, default_metric, weights_notes
from pipetrain.records.record import Record
from pipetrain.records.run import Run, record_of

# A run with such a finding may have scored well earlier, but its settings should not win.
_DISQUALIFYING_KINDS = ("divergence", "collapse", "mismatch")


@dataclass(frozen=True)
class RankedRun:
    """One row of a ranking."""

    run: Run
    overview: Overview

    @property
    def weights(self) -> Weights:
        return self.overview.weights


@dataclass(frozen=True)
class Ranking:
    """The rows, best first. `metric` is None if no run has a score yet."""

    metric: str | None
    higher_is_better: bool | None
    rows: list[RankedRun]
    notes: list[str]

    def shown_metrics(self) -> list[str]:
        """The sort metric, then the held-out metrics, or the training ones of a run with none."""
        names = [self.metric] if self.metric else []
        for row in self.rows:
            held_out = [name for name in row.weights.metrics if not name.startswith("train.")]
            names += held_out or row.weights.metrics
        splits = ("valid", "test", "train")
        names.sort(key=lambda name: (name != self.metric, splits.index(name.partition(".")[0])))
        return list(dict.fromkeys(names))

    def options(self) -> list[dict[str, Any]]:
        """For each row, the options that its scores were trained under."""
        return [option_history(record_of(row.run), row.weights.step) for row in self.rows]

    def describe_order(self) -> str:
        return (
            f"Sorted by {self.metric}, {describe_direction(self.higher_is_better)}. A row's scores "
            "are all of the run's best weights, or of its last if it has no best."
        )


def rank(
    runs: Sequence[Run], wanted: str | None, known_overviews: Sequence[Overview] = ()
) -> Ranking:
    """Finished runs come first, then unfinished, then unhealthy, then any without the metric."""
    summaries = known_overviews or overviews(runs)
    metric, higher = resolve_metric(
        wanted or default_metric([*map(record_of, runs)]),
        [summary.metrics for summary in summaries],
    )
    rows = list(map(RankedRun, runs, summaries))
    if metric is None:
        return Ranking(None, None, rows, [])

    def sort_key(row: RankedRun) -> tuple[bool, bool, bool, float]:
        value = _ascending(row.weights.metrics.get(metric, math.nan), higher)
        is_disqualified = _disqualifier(row.overview) is not None
        return value == math.inf, is_disqualified, row.overview.status != "finished", value

    rows.sort(key=sort_key)
    return Ranking(metric, higher, rows, _notes(rows, metric) if len(rows) > 1 else [])


def is_healthy(run: Overview) -> bool:
    return run.status == "finished" and _disqualifier(run) is None


def unhealthy_notes(runs: Sequence[Overview], consequence: str = "") -> list[str]:
    """A sentence for each way in which some of these runs went wrong."""
    names: dict[str, list[str]] = {}
    for run in runs:
        if finding := _disqualifier(run):
            names.setdefault(finding.title, []).append(run.name)
    return [f"{join_words(run_names)}: {title}.{consequence}" for title, run_names in names.items()]


def per_run_notes(records: Mapping[str, Record], summaries: Sequence[Overview]) -> list[str]:
    """The notes of `show` on each run's scores. Runs with the same note share one sentence."""
    names_by_note: dict[str, list[str]] = {}
    for (name, record), summary in zip(records.items(), summaries, strict=True):
        for note in chain(
            weights_notes(record, summary.weights),
            option_change_notes(record, summary.weights.step),
            held_out_warnings(record),
        ):
            names_by_note.setdefault(note, []).append(name)
    return [f"{join_words(names)}: {note}" for note, names in names_by_note.items()]


def _ascending(value: float, higher: bool | None) -> float:
    if not math.isfinite(value):
        return math.inf
    return -value if higher else value


def _disqualifier(run: Overview) -> Finding | None:
    last = [run.metrics[name].final for name in ("valid.loss", "test.loss") if name in run.metrics]
    kinds = (
        _DISQUALIFYING_KINDS
        if all(map(math.isfinite, last))
        else (*_DISQUALIFYING_KINDS, "non_finite")
    )
    return next((finding for finding in run.findings if finding.kind in kinds), None)


def _notes(rows: Sequence[RankedRun], metric: str) -> list[str]:
    summaries = [row.overview for row in rows]
    records = {row.overview.name: record_of(row.run) for row in rows}
    notes = caveats(records, [metric, *metric_names(summaries)])
    notes += unhealthy_notes(summaries, " Such a run is ranked after the healthy ones.")
    unfinished = [run for run in summaries if run.status != "finished" and not _disqualifier(run)]
    if unfinished and len({run.steps for run in summaries}) > 1:
        notes.append(
            f"{join_words([run.name for run in unfinished])}: The run has not finished, so its "
            "score is from less training. Such a run is ranked after the finished ones."
        )
    if lacking := [run.name for run in summaries if metric not in run.metrics]:
        notes.append(f"{join_words(lacking)}: There is no {metric} to rank by.")
    return [*notes, *per_run_notes(records, summaries)]
