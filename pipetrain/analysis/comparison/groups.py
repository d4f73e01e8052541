"""Which runs differ only in seed or fold, and which of them may share a mean."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipetrain.analysis.comparison.intervals import RunScore
from pipetrain.analysis.run.option_changes import option_history
from pipetrain.analysis.run.options import (
    flat_options,
    informative_differences,
    run_labels,
    short_option_texts,
)
from pipetrain.analysis.run.scores import history
from pipetrain.analysis.run.weights import selected_weights
from pipetrain.analysis.selection import Selection
from pipetrain.api.errors import InputError
from pipetrain.records.run import Run, record_of
from pipetrain.records.splits import read_splits
from pipetrain.records.sweep import SweepState, Trial, TrialRun, paused_at, score_at, weights_step

# The last two can change a run's last bits at most.
_FREE_KEYS = ("run.seed", "split.fold", "run.threads", "loader.workers")


@dataclass(frozen=True)
class Member:
    """One run of a group."""

    name: str
    seed: int
    fold: int | None
    run: Run | None
    """None if a sweep's run has not begun, or cannot be read."""
    step: int | None = None
    """How far it had trained when it was judged, if that is known."""
    score: float | None = None
    """None if it is not in the group's mean."""
    weights_step: int | None = None
    """That of the weights that have the score."""


@dataclass(frozen=True)
class Group:
    """Runs that differ only in seed or fold. In a sweep, that is a trial."""

    name: str
    options: dict[str, Any]
    status: str
    members: list[Member]
    tier: tuple[float, ...]
    """Lowest first. Only groups of one tier have come equally far, and may be compared."""
    trial: Trial | None = None

    @property
    def scored(self) -> list[Member]:
        return [member for member in self.members if member.score is not None]

    @property
    def run_scores(self) -> list[RunScore]:
        return [RunScore(m.score, m.seed, m.fold) for m in self.members if m.score is not None]

    @property
    def runs(self) -> list[Run]:
        """Those in the mean, or all if there is none yet."""
        return [member.run for member in self.scored or self.members if member.run]


def group_runs(selection: Selection, metric: str) -> list[Group]:
    """In the order given, and scored by a metric such as "valid.loss"."""
    named = dict(zip(run_labels(selection.runs), selection.runs, strict=True))
    if sweep_state := selection.sweep:
        by_folder = {run.folder.name: (name, run) for name, run in named.items()}
        return [_trial(sweep_state, trial, by_folder, metric) for trial in sweep_state.trials]
    alike: dict[str, dict[str, Run]] = {}
    for name, run in named.items():
        alike.setdefault(_identity(run), {})[name] = run
    firsts = (record_of(next(iter(each.values()))) for each in alike.values())
    differences = informative_differences([_fixed(option_history(record)) for record in firsts])
    return [
        _group(
            _name(list(runs), list(named)),
            {key: values[index] for key, values in differences.items()},
            runs,
            metric,
        )
        for index, runs in enumerate(alike.values())
    ]


def option_columns(groups: Sequence[Group]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for group in groups for key in group.options)
    return {key: _rounded([group.options.get(key) for group in groups]) for key in keys}


def _rounded(values: Sequence[Any]) -> list[str]:
    """A drawn number has 17 digits, of which a few are enough if they tell the groups apart."""
    whole = short_option_texts(values)
    short = [
        f"{value:.4g}" if isinstance(value, float) else text
        for value, text in zip(values, whole, strict=True)
    ]
    return short if len(set(short)) == len(set(whole)) else whole


def _trial(
    sweep_state: SweepState, trial: Trial, opened: dict[str, tuple[str, Run]], metric: str
) -> Group:
    members = []
    judged = trial.judged_by if trial.scores and trial.status != "failed" else []
    for entry in trial.runs:
        name, run = opened.get(entry.name, (entry.name, None))
        step = score = at = None
        if entry in judged:
            at = step = _judged_step(sweep_state, trial, entry, run)
            if run and step is not None and not sweep_state.ranks_last_weights:
                at = weights_step(record_of(run), step)
            score = entry.score(trial.rung) if metric == sweep_state.monitor else None
            if score is None and run and step is not None:
                score = score_at(record_of(run), metric, at)
        members.append(Member(name, entry.seed, entry.fold, run, step, score, at))
    scores = [member.score for member in members if member.score is not None]
    if len(scores) < len(judged) or not all(map(math.isfinite, scores)):
        members = [Member(each.name, each.seed, each.fold, each.run) for each in members]
    # The account of a sweep that was stopped still calls its undecided trials "running".
    status = "waiting" if trial.status == "running" != sweep_state.status else trial.status
    tier = (status == "failed", not trial.confirmed, -trial.rung)
    return Group(f"trial {trial.number}", trial.options, status, members, tier, trial)


def _judged_step(
    sweep_state: SweepState, trial: Trial, entry: TrialRun, run: Run | None
) -> int | None:
    """A promoted run may already be past the rung at which its trial stands."""
    if run is None:
        return None
    if entry.finished and len(entry.scores) <= trial.rung + 1:
        return _length(run)
    return paused_at(record_of(run), sweep_state.rungs[trial.rung]) if sweep_state.rungs else None


def _group(name: str, differences: dict[str, Any], runs: dict[str, Run], metric: str) -> Group:
    """The finished runs make the mean. With none, the others do if they are equally far."""
    passes = {label: history(record_of(run), metric) for label, run in runs.items()}
    weights = {label: selected_weights(record_of(run)) for label, run in runs.items()}
    scores = {label: it.metrics[metric] for label, it in weights.items() if metric in it.metrics}
    latest = {label: each[max(each)] for label, each in passes.items() if each}
    statuses = {
        label: run.status
        if math.isfinite(scores.get(label, 0) + latest.get(label, 0))
        else "failed"
        for label, run in runs.items()
    }
    counted = [label for label in scores if statuses[label] == "finished"]
    has_failed, has_finished = "failed" in statuses.values(), bool(counted)
    if not has_finished and not has_failed and len(set(map(len, passes.values()))) == 1:
        counted = list(scores)
    members = [
        Member(
            label,
            *_seed_and_fold(run),
            run,
            max(passes[label], default=0),
            scores[label],
            weights[label].step,
        )
        if label in counted
        else Member(label, *_seed_and_fold(run), run)
        for label, run in runs.items()
    ]
    folds = {member.fold for member in members if member.score is not None}
    reached = math.inf if has_finished else min(member.step or 0 for member in members)
    unfinished = [status for status in statuses.values() if status != "finished"]
    status = "failed" if has_failed else next(iter(unfinished), "finished")
    return Group(name, differences, status, members, (has_failed, -reached, -len(folds)))


def _name(names: Sequence[str], every: Sequence[str]) -> str:
    """As in "adam-*", or "first +2" where no such pattern would pick out just these runs."""
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names)  # noqa: RUF071 (these are not paths)
    if start and sum(name.startswith(start) for name in every) == len(names):
        return f"{start}*"
    return f"{names[0]} +{len(names) - 1}"


def _length(run: Run) -> int:
    return int(record_of(run).tables["train"]["step"].max(initial=0))


def _seed_and_fold(run: Run) -> tuple[int, int | None]:
    given = flat_options(record_of(run))
    return given.get("run.seed", 0), given.get("split.fold", 1) if "split.folds" in given else None


def _fixed(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key not in _FREE_KEYS}


def _identity(run: Run) -> str:
    """All that a group's runs share. Equal options are not enough, as code and data get edited."""
    fixed, attributes = _fixed(flat_options(record_of(run))), run.attributes
    changes = [
        (event["step"], event["detail"])
        for event in record_of(run).events
        if event["kind"] == "change" and event["step"]
        if event["detail"].get("key") not in _FREE_KEYS
    ]
    data = _all_samples(run) if "split.folds" in fixed else attributes.get("data_fingerprint")
    # A model that was passed from Python has no options on record.
    is_live = any(key.startswith("model") and "<live>" in str(fixed[key]) for key in fixed)
    sizes = attributes.get("parameters") if is_live else None
    shared = [fixed, changes, attributes.get("code"), data, sizes]
    return json.dumps(shared, sort_keys=True, default=str)


def _all_samples(run: Run) -> str | None:
    """A digest of the data that is the same for every fold, as its fingerprint is not."""
    try:
        samples = read_splits(run.folder, run.attributes.get("run_id", "")).samples
    except InputError:
        return None
    columns = [each for each in (samples.index, samples.input, samples.target) if each is not None]
    return hashlib.sha256(b"".join(each.tobytes() for each in columns)).hexdigest()
