"""Many runs from best to worst, each judged by the weights that it stands for."""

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
from pipetrain.analysis.run.scores import resolve_metric
from pipetrain.analysis.run.weights import Weights, default_metric, weights_notes
from pipetrain.records.record import Record
from pipetrain.records.run import Run, record_of

# Such a run may have scored well on the way, but its settings are no winner's.
_BROKEN = ("divergence", "collapse", "mismatch")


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
    entries: list[RankedRun]
    notes: list[str]

    def shown_metrics(self) -> list[str]:
        """The sort metric, then the held-out metrics, or the training ones of a run with none."""
        names = [self.metric] if self.metric else []
        for entry in self.entries:
            held_out = [name for name in entry.weights.metrics if not name.startswith("train.")]
            names += held_out or entry.weights.metrics
        splits = ("valid", "test", "train")
        names.sort(key=lambda name: (name != self.metric, splits.index(name.partition(".")[0])))
        return list(dict.fromkeys(names))

    def options(self) -> list[dict[str, Any]]:
        """For each row, the options that earned its scores."""
        return [option_history(record_of(row.run), row.weights.step) for row in self.entries]

    def describe_order(self) -> str:
        order = "highest first" if self.higher_is_better else "lowest first"
        if self.higher_is_better is None:
            order += ", since nothing says which way is better"
        return (
            f"Sorted by {self.metric}, {order}. A row's scores are all of the run's best "
            "weights, or of its last if it has no best."
        )


def rank(runs: Sequence[Run], wanted: str | None, known: Sequence[Overview] = ()) -> Ranking:
    """Finished runs come first, then unfinished, then broken, and last those without the metric."""
    summaries = known or overviews(runs)
    metric, higher = resolve_metric(
        wanted or default_metric([*map(record_of, runs)]), [each.metrics for each in summaries]
    )
    entries = list(map(RankedRun, runs, summaries))
    if metric is None:
        return Ranking(None, None, entries, [])

    def place(entry: RankedRun) -> tuple[bool, bool, bool, float]:
        sort_key = _sort_key(entry.weights.metrics.get(metric, math.nan), higher)
        is_broken = _breakage(entry.overview) is not None
        return sort_key == math.inf, is_broken, entry.overview.status != "finished", sort_key

    entries.sort(key=place)
    return Ranking(metric, higher, entries, _notes(entries, metric) if len(entries) > 1 else [])


def is_healthy(run: Overview) -> bool:
    return run.status == "finished" and _breakage(run) is None


def failure_notes(runs: Sequence[Overview], consequence: str = "") -> list[str]:
    """A sentence for each way in which some of these runs went wrong."""
    names: dict[str, list[str]] = {}
    for run in runs:
        if finding := _breakage(run):
            names.setdefault(finding.title, []).append(run.name)
    return [f"{join_words(each)}: {title}.{consequence}" for title, each in names.items()]


def per_run_notes(records: Mapping[str, Record], summaries: Sequence[Overview]) -> list[str]:
    """What `show` says of each run's scores, once for all the runs that it is true of."""
    said: dict[str, list[str]] = {}
    for (name, record), weights in zip(
        records.items(), (it.weights for it in summaries), strict=True
    ):
        about = (
            weights_notes(record, weights),
            option_change_notes(record, weights.step),
            held_out_warnings(record),
        )
        for note in chain(*about):
            said.setdefault(note, []).append(name)
    return [f"{join_words(names)}: {note}" for note, names in said.items()]


def _sort_key(value: float, higher: bool | None) -> float:
    if not math.isfinite(value):
        return math.inf
    return -value if higher else value


def _breakage(run: Overview) -> Finding | None:
    last = [run.metrics[name].final for name in ("valid.loss", "test.loss") if name in run.metrics]
    kinds = _BROKEN if all(map(math.isfinite, last)) else (*_BROKEN, "non_finite")
    return next((finding for finding in run.findings if finding.kind in kinds), None)


def _notes(entries: Sequence[RankedRun], metric: str) -> list[str]:
    summaries = [entry.overview for entry in entries]
    records = {entry.overview.name: record_of(entry.run) for entry in entries}
    notes = caveats(records, [metric, *metric_names(summaries)])
    notes += failure_notes(summaries, " Such a run is ranked after the sound ones.")
    unfinished = [each for each in summaries if each.status != "finished" and not _breakage(each)]
    if unfinished and len({each.steps for each in summaries}) > 1:
        notes.append(
            f"{join_words([each.name for each in unfinished])}: The run has not finished, so its "
            "score is from less training. Such a run is ranked after the finished ones."
        )
    if lacking := [each.name for each in summaries if metric not in each.metrics]:
        notes.append(f"{join_words(lacking)}: There is no {metric} to rank by.")
    return [*notes, *per_run_notes(records, summaries)]
