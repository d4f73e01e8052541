"""Many runs from best to worst, each judged by one checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.analysis.checkpoints import kept_checkpoints
from pipetrain.analysis.findings import Finding
from pipetrain.analysis.overview import Overview, metric_names, overviews
from pipetrain.analysis.rivals import caveats
from pipetrain.analysis.scores import chosen_metric, history, scores_at
from pipetrain.analysis.wording import listed
from pipetrain.stats.record import Record
from pipetrain.stats.run import Run, record_of

# Such a run may have scored well on the way, but its settings are no winner's.
_BROKEN = ("divergence", "collapse", "mismatch")


@dataclass(frozen=True)
class Weights:
    """A run's weights at one step, and their scores. `checkpoint` is None if they were not kept."""

    checkpoint: str | None
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Entry:
    """One row of a ranking."""

    run: Run
    overview: Overview
    weights: Weights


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
    metric, higher = chosen_metric(wanted, [each.metrics for each in summaries])
    entries = [
        Entry(run, summary, _weights(record_of(run), metric, higher))
        for run, summary in zip(runs, summaries, strict=True)
    ]
    if metric is None:
        return Ranking(None, None, entries, [])

    def place(entry: Entry) -> tuple[bool, bool, bool, float]:
        badness = _badness(entry.weights.metrics.get(metric, math.nan), higher)
        is_broken = _breakage(entry.overview) is not None
        return badness == math.inf, is_broken, entry.overview.status != "finished", badness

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


def _weights(record: Record, metric: str | None, higher: bool | None) -> Weights:
    """The best of the checkpoints that were scored, or with none the best pass."""
    values = history(record, metric) if metric else {}
    kept = kept_checkpoints(record)
    # Where two files hold one step, "last" is the name to give, since it is the default.
    names = {kept[name]: name for name in sorted(kept, key=lambda name: name == "last")}
    if not values:
        step = int(record.tables["train"]["step"].max(initial=0))
    elif higher is None:
        step = max(values)
    else:
        steps = [step for step in values if step in names] or list(values)
        step = min(reversed(steps), key=lambda step: _badness(values[step], higher))
    return Weights(names.get(step), step, scores_at(record, step))


def _badness(value: float, higher: bool | None) -> float:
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
    untested = [
        entry.overview.name
        for entry in entries
        if "test.loss" in entry.overview.metrics and "test.loss" not in entry.weights.metrics
    ]
    if untested:
        notes.append(
            f"{listed(untested)}: The test was of the last weights, so it is not in the row. "
            "`pipetrain evaluate RUN --checkpoint NAME` tests others."
        )
    return notes
