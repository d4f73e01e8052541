"""Many runs from best to worst, each judged by the weights that it stands for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from pipetrain.analysis.checkpoints import Weights, default_metric, weights_notes
from pipetrain.analysis.comparability import caveats
from pipetrain.analysis.credit import change_notes
from pipetrain.analysis.doubts import doubts
from pipetrain.analysis.findings import Finding
from pipetrain.analysis.overview import Overview, metric_names, overviews
from pipetrain.analysis.scores import chosen_metric
from pipetrain.analysis.wording import listed
from pipetrain.records.record import Record
from pipetrain.records.run import Run, record_of

# Such a run may have scored well on the way, but its settings are no winner's.
_BROKEN = ("divergence", "collapse", "mismatch")


@dataclass(frozen=True)
class Entry:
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
    entries: list[Entry]
    notes: list[str]


def rank(runs: Sequence[Run], wanted: str | None, known: Sequence[Overview] = ()) -> Ranking:
    """Finished runs come first, then unfinished, then broken, and last those without the metric."""
    summaries = known or overviews(runs)
    metric, higher = chosen_metric(
        wanted or default_metric([*map(record_of, runs)]), [each.metrics for each in summaries]
    )
    entries = list(map(Entry, runs, summaries))
    if metric is None:
        return Ranking(None, None, entries, [])

    def place(entry: Entry) -> tuple[bool, bool, bool, float]:
        sort_key = _sort_key(entry.weights.metrics.get(metric, math.nan), higher)
        is_broken = _breakage(entry.overview) is not None
        return sort_key == math.inf, is_broken, entry.overview.status != "finished", sort_key

    entries.sort(key=place)
    return Ranking(metric, higher, entries, _notes(entries, metric) if len(entries) > 1 else [])


def is_sound(run: Overview) -> bool:
    return run.status == "finished" and _breakage(run) is None


def breakages(runs: Sequence[Overview], consequence: str = "") -> list[str]:
    """A sentence for each way in which some of these runs went wrong."""
    names: dict[str, list[str]] = {}
    for run in runs:
        if finding := _breakage(run):
            names.setdefault(finding.title, []).append(run.name)
    return [f"{listed(each)}: {title}.{consequence}" for title, each in names.items()]


def own_notes(records: Mapping[str, Record], summaries: Sequence[Overview]) -> list[str]:
    """What `show` says of each run's scores, once for all the runs that it is true of."""
    said: dict[str, list[str]] = {}
    for (name, record), weights in zip(
        records.items(), (it.weights for it in summaries), strict=True
    ):
        about = (weights_notes(record, weights), change_notes(record, weights.step), doubts(record))
        for note in chain(*about):
            said.setdefault(note, []).append(name)
    return [f"{listed(names)}: {note}" for note, names in said.items()]


def _sort_key(value: float, higher: bool | None) -> float:
    if not math.isfinite(value):
        return math.inf
    return -value if higher else value


def _breakage(run: Overview) -> Finding | None:
    last = [run.metrics[name].final for name in ("valid.loss", "test.loss") if name in run.metrics]
    kinds = _BROKEN if all(map(math.isfinite, last)) else (*_BROKEN, "non_finite")
    return next((finding for finding in run.findings if finding.kind in kinds), None)


def _notes(entries: Sequence[Entry], metric: str) -> list[str]:
    summaries = [entry.overview for entry in entries]
    records = {entry.overview.name: record_of(entry.run) for entry in entries}
    notes = caveats(records, [metric, *metric_names(summaries)])
    notes += breakages(summaries, " Such a run is ranked after the sound ones.")
    unfinished = [each for each in summaries if each.status != "finished" and not _breakage(each)]
    if unfinished and len({each.steps for each in summaries}) > 1:
        notes.append(
            f"{listed([each.name for each in unfinished])}: The run has not finished, so its "
            "score is from less training. Such a run is ranked after the finished ones."
        )
    if lacking := [each.name for each in summaries if metric not in each.metrics]:
        notes.append(f"{listed(lacking)}: There is no {metric} to rank by.")
    return [*notes, *own_notes(records, summaries)]
