"""Groups runs that differ only in seed or fold, and picks those that count in each mean."""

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
from pipetrain.records.milestones import paused_at, score_at, weights_step
from pipetrain.records.run import Run, record_of
from pipetrain.records.splits import read_splits
from pipetrain.records.sweep import SweepState, Trial, TrialRun

# A group's runs may differ in these. The last two change only a run's last bits.
_REPEAT_KEYS = ("run.seed", "split.fold", "run.threads", "loader.workers")


@dataclass(frozen=True)
class Member:
    """One run of a group."""

    name: str
    seed: int
    fold: int | None
    run: Run | None
    """None if a sweep's run has not begun, or cannot be read."""
    step: int | None = None
    """The step that the run had reached when it was scored, if that is known."""
    score: float | None = None
    """None if the run is not in the group's mean."""
    weights_step: int | None = None
    """The step of the weights that have this score."""


@dataclass(frozen=True)
class Group:
    """Runs that differ only in seed or fold. In a sweep, that is a trial."""

    name: str
    options: dict[str, Any]
    status: str
    members: list[Member]
    tier: tuple[float, ...]
    """A sort key for how far the group has trained. Only groups of one tier are compared."""
    trial: Trial | None = None

    @property
    def scored(self) -> list[Member]:
        return [member for member in self.members if member.score is not None]

    @property
    def run_scores(self) -> list[RunScore]:
        return [
            RunScore(run.score, run.seed, run.fold) for run in self.members if run.score is not None
        ]

    @property
    def runs(self) -> list[Run]:
        """The runs in the mean, or all the runs if there is no mean yet."""
        return [member.run for member in self.scored or self.members if member.run]


def group_runs(selection: Selection, metric: str) -> list[Group]:
    """The groups in the order of their runs, scored by a metric such as "valid.loss"."""
    named = dict(zip(run_labels(selection.runs), selection.runs, strict=True))
    if sweep_state := selection.sweep:
        by_folder = {run.folder.name: (name, run) for name, run in named.items()}
        return [_trial_group(sweep_state, trial, by_folder, metric) for trial in sweep_state.trials]
    runs_by_key: dict[str, dict[str, Run]] = {}
    for name, run in named.items():
        runs_by_key.setdefault(_group_key(run), {})[name] = run
    firsts = (record_of(next(iter(runs.values()))) for runs in runs_by_key.values())
    differences = informative_differences(
        [_shared_options(option_history(record)) for record in firsts]
    )
    return [
        _plain_group(
            _group_name(list(runs), list(named)),
            {key: values[index] for key, values in differences.items()},
            runs,
            metric,
        )
        for index, runs in enumerate(runs_by_key.values())
    ]


def option_columns(groups: Sequence[Group]) -> dict[str, list[str]]:
    """For each option of the groups, every group's value as short text."""
    keys = dict.fromkeys(key for group in groups for key in group.options)
    return {key: _rounded_texts([group.options.get(key) for group in groups]) for key in keys}


def _rounded_texts(values: Sequence[Any]) -> list[str]:
    """Rounds floats to four digits if that still tells them apart. A sampled value has 17."""
    full = short_option_texts(values)
    short = [
        f"{value:.4g}" if isinstance(value, float) else text
        for value, text in zip(values, full, strict=True)
    ]
    return short if len(set(short)) == len(set(full)) else full


def _trial_group(
    sweep_state: SweepState, trial: Trial, opened: dict[str, tuple[str, Run]], metric: str
) -> Group:
    members = []
    judged = trial.judged_by if trial.scores and trial.status != "failed" else []
    for trial_run in trial.runs:
        name, run = opened.get(trial_run.name, (trial_run.name, None))
        step = score = scored_step = None
        if trial_run in judged:
            scored_step = step = _judged_step(sweep_state, trial, trial_run, run)
            if run and step is not None and not sweep_state.ranks_last_weights:
                scored_step = weights_step(record_of(run), step)
            score = trial_run.score(trial.rung) if metric == sweep_state.monitor else None
            if score is None and run and step is not None:
                score = score_at(record_of(run), metric, scored_step)
        members.append(Member(name, trial_run.seed, trial_run.fold, run, step, score, scored_step))
    scores = [member.score for member in members if member.score is not None]
    if len(scores) < len(judged) or not all(map(math.isfinite, scores)):
        members = [Member(member.name, member.seed, member.fold, member.run) for member in members]
    # The state of a sweep that was stopped still calls its undecided trials "running".
    status = "waiting" if trial.status == "running" != sweep_state.status else trial.status
    tier = (status == "failed", not trial.confirmed, -trial.rung)
    return Group(f"trial {trial.number}", trial.options, status, members, tier, trial)


def _judged_step(
    sweep_state: SweepState, trial: Trial, trial_run: TrialRun, run: Run | None
) -> int | None:
    """The step of the trial's rung. A promoted run may already have trained past it."""
    if run is None:
        return None
    if trial_run.finished and len(trial_run.scores) <= trial.rung + 1:
        return record_of(run).last_step
    return paused_at(record_of(run), sweep_state.rungs[trial.rung]) if sweep_state.rungs else None


def _plain_group(
    name: str, differences: dict[str, Any], runs: dict[str, Run], metric: str
) -> Group:
    """The mean is of the finished runs, or if none has finished, of runs of equal length."""
    passes = {label: history(record_of(run), metric) for label, run in runs.items()}
    weights = {label: selected_weights(record_of(run)) for label, run in runs.items()}
    scores = {
        label: selected.metrics[metric]
        for label, selected in weights.items()
        if metric in selected.metrics
    }
    latest = {label: values[max(values)] for label, values in passes.items() if values}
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


def _group_name(names: Sequence[str], all_names: Sequence[str]) -> str:
    """As in "adam-*", or "first +2" where no such pattern would pick out just these runs."""
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names)  # noqa: RUF071 (these are not paths)
    if start and sum(name.startswith(start) for name in all_names) == len(names):
        return f"{start}*"
    return f"{names[0]} +{len(names) - 1}"


def _seed_and_fold(run: Run) -> tuple[int, int | None]:
    options = flat_options(record_of(run))
    return options.get("run.seed", 0), options.get(
        "split.fold", 1
    ) if "split.folds" in options else None


def _shared_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _REPEAT_KEYS}


def _group_key(run: Run) -> str:
    """What a group's runs must share. Equal options are not enough, as code and data change."""
    fixed, attributes = _shared_options(flat_options(record_of(run))), run.attributes
    changes = [
        (event["step"], event["detail"])
        for event in record_of(run).events_of("change")
        if event["step"] and event["detail"].get("key") not in _REPEAT_KEYS
    ]
    data = _samples_digest(run) if "split.folds" in fixed else attributes.get("data_fingerprint")
    # A model that was passed from Python has no options on record.
    is_live = any(key.startswith("model") and "<live>" in str(fixed[key]) for key in fixed)
    sizes = attributes.get("parameters") if is_live else None
    shared = [fixed, changes, attributes.get("code"), data, sizes]
    return json.dumps(shared, sort_keys=True, default=str)


def _samples_digest(run: Run) -> str | None:
    """A digest of the data that, unlike its fingerprint, is the same for every fold."""
    try:
        samples = read_splits(run.folder, run.attributes.get("run_id", "")).samples
    except InputError:
        return None
    columns = [
        column for column in (samples.index, samples.input, samples.target) if column is not None
    ]
    return hashlib.sha256(b"".join(column.tobytes() for column in columns)).hexdigest()
