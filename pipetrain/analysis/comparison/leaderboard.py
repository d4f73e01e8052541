"""Ranks groups of runs from best to worst, with notes on how far to trust the leader."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pipetrain.analysis.comparison.comparability import caveats
from pipetrain.analysis.comparison.groups import Group, group_runs
from pipetrain.analysis.comparison.intervals import Estimate, RunScore, estimate, significance_notes
from pipetrain.analysis.findings.poor_scores import at_chance
from pipetrain.analysis.formatting import join_words
from pipetrain.analysis.run.audit import describe_leaks, held_out_warnings
from pipetrain.analysis.run.options import flat_options
from pipetrain.analysis.run.scores import resolve_metric, scores
from pipetrain.analysis.run.weights import default_metric, selected_weights, weights_notes
from pipetrain.analysis.selection import Selection, with_samples
from pipetrain.api.errors import InputError
from pipetrain.records.milestones import score_at
from pipetrain.records.record import Record
from pipetrain.records.run import record_of
from pipetrain.records.sweep import SweepState

_MAX_CAUSES = 5


@dataclass(frozen=True)
class Leaderboard:
    """The groups, best first."""

    metric: str
    higher_is_better: bool | None
    groups: list[Group]
    sweep: SweepState | None

    @property
    def has_repeats(self) -> bool:
        """Whether this is a sweep, or some group has several seeds or folds."""
        sizes = (
            len({(member.seed, member.fold) for member in group.members}) for group in self.groups
        )
        return self.sweep is not None or any(size > 1 for size in sizes)

    def caveats(self, metrics: Sequence[str]) -> list[str]:
        """Why these metrics cannot be compared between groups, fold for fold."""
        records_by_fold: dict[int | None, dict[str, Record]] = {}
        folds_by_group: dict[str, set[int | None]] = {}
        for group in self.groups:
            for member in group.scored:
                folds_by_group.setdefault(group.name, set()).add(member.fold)
            # The data may depend on the seed, so compare the lowest seed, which all trials have.
            for member in sorted(group.members, key=lambda member: -member.seed):
                if member.run and member.fold in folds_by_group.get(group.name, ()):
                    records_by_fold.setdefault(member.fold, {})[group.name] = record_of(member.run)
        notes = [note for records in records_by_fold.values() for note in caveats(records, metrics)]
        leader = next(iter(folds_by_group), "")
        if others := [
            name for name in folds_by_group if folds_by_group[name] != folds_by_group[leader]
        ]:
            notes.append(
                f"{join_words(others)}: The folds are not those of {leader}, so the scores cannot "
                "be compared."
            )
        return list(dict.fromkeys(notes))

    def notes(self) -> list[str]:
        notes = _sweep_notes(self.sweep) if self.sweep else _group_notes(self.groups)
        if self.groups and self.groups[0].runs:
            notes += self._leader_notes(self.groups[0])
        caveats = self.caveats([self.metric])
        if self.metric.startswith("test.") and len(self.groups) > 1:
            caveats.append("A group that is chosen by its test score has no unbiased test score.")
        return notes + (caveats or self._significance_notes())

    def _leader_notes(self, leader: Group) -> Iterator[str]:
        record = record_of(leader.runs[0])
        yield from describe_leaks(record)
        yield from held_out_warnings(record)
        if not self.sweep:
            yield from weights_notes(record, selected_weights(record))
        elif self.sweep.winner and (finding := at_chance(with_samples(leader.runs[0]))):
            yield f"{leader.name}: {finding.title}. {finding.evidence}"

    def _significance_notes(self) -> list[str]:
        scored = [group for group in self.groups if group.scored]
        if not scored or scored[0].status != "finished" or self.higher_is_better is None:
            return []
        if self.sweep and self.sweep.winner is None:
            return []
        leader = scored[0]
        same_tier = {group.name: group.run_scores for group in scored if group.tier == leader.tier}
        fresh = leader.trial is not None and leader.trial.confirmed
        return significance_notes(same_tier, fresh, tried=len(scored))


def leaderboard(selection: Selection, wanted: str | None = None) -> Leaderboard:
    """Sorts the groups by how far they have trained, and then by their mean score."""
    sweep_state = selection.sweep
    if sweep_state and wanted is None:
        metric, higher = sweep_state.monitor, sweep_state.higher_is_better
    else:
        records = list(map(record_of, selection.runs))
        name, higher = resolve_metric(wanted or default_metric(records), list(map(scores, records)))
        metric = name or "valid.loss"
    if sweep_state and metric.startswith("test."):
        raise InputError(f"--sort {wanted}: the test split plays no part in choosing among trials")
    if sweep_state and metric == sweep_state.monitor:
        higher = sweep_state.higher_is_better

    def sort_key(group: Group) -> tuple[Any, ...]:
        if not group.scored:
            return (True, group.status == "failed")
        mean = estimate(group.run_scores).mean
        return (False, *group.tier, -mean if higher else mean)

    return Leaderboard(
        metric, higher, sorted(group_runs(selection, metric), key=sort_key), sweep_state
    )


def estimates(group: Group) -> dict[str, Estimate]:
    """The group's estimate of each metric that is finite in all the runs of its mean."""
    records = [record_of(member.run) for member in group.scored if member.run]
    if not records or len(records) < len(group.scored):
        return {}
    by_metric = {}
    for name in scores(records[0]):
        run_scores = [
            RunScore(score_at(record, name, member.weights_step), member.seed, member.fold)
            for member, record in zip(group.scored, records, strict=True)
        ]
        if all(math.isfinite(run.score) for run in run_scores):
            by_metric[name] = estimate(run_scores)
    return by_metric


def group_as_json(group: Group) -> dict[str, Any]:
    """A group as `show --json` prints it, so the keys are public."""
    counted = group.scored or group.members
    figures = asdict(estimate(group.run_scores)) if group.scored else {}
    return {
        "name": group.name,
        "status": group.status,
        "options": group.options,
        "runs": [member.name for member in counted],
        "left_out": [member.name for member in group.members if member not in counted],
        "scores": [member.score for member in counted],
        "steps": [member.weights_step for member in counted],
        **{key: figures.get(key) for key in ("mean", "sd", "interval")},
        "metrics": {
            name: asdict(metric_estimate) for name, metric_estimate in estimates(group).items()
        },
        "trial": group.trial and group.trial.number,
        "cause": group.trial and group.trial.cause,
    }


def _sweep_notes(sweep_state: SweepState) -> list[str]:
    notes = []
    failed: dict[str | None, list[int]] = {}
    if sweep_state.status == "running":
        notes.append("The sweep is still running, so the ranking may change.")
    elif sweep_state.status in ("paused", "killed"):
        notes.append(
            f"The sweep was {sweep_state.status} before its end. The same `pipetrain sweep` "
            "command continues it."
        )
    elif sweep_state.is_incomparable:
        notes.append("The sweep names no winner, since its trials' scores cannot be compared.")
    if any(trial.status == "cut" for trial in sweep_state.trials):
        notes.append(
            "A trial that was cut has its score from up to that step, and comes after all that "
            "went further."
        )
    if any(trial.confirmed for trial in sweep_state.trials):
        notes.append("The finalists' scores are from new seeds, which did not help to choose them.")
    if any("run.seed" in trial.options for trial in sweep_state.trials):
        notes.append(
            "run.seed is swept, so a trial may lead by a lucky seed. Set seeds in [sweep] "
            "instead, and each trial is judged by its mean over them."
        )
    for trial in sweep_state.trials:
        if trial.status == "failed":
            failed.setdefault(trial.cause, []).append(trial.number)
    for cause, numbers in list(failed.items())[:_MAX_CAUSES]:
        notes.append(f"trial{'s' * (len(numbers) > 1)} {join_words(numbers)} failed: {cause}")
    if len(failed) > _MAX_CAUSES:
        notes.append("`pipetrain show --json` has the cause of every failure.")
    return [*notes, *sweep_state.notes]


def _group_notes(groups: Sequence[Group]) -> list[str]:
    """Sentences on the runs that the means leave out, and on groups that are not comparable."""
    notes = []
    for group in groups:
        if unscored := [member.name for member in group.members if member.score is None]:
            if group.scored:
                bias = (
                    " The mean of the rest is too optimistic." if group.status == "failed" else ""
                )
                notes.append(
                    f"{group.name}: {join_words(unscored)} did not finish with a score.{bias}"
                )
            else:
                notes.append(f"{group.name}: There is no score that all its runs have reached.")
        folds = {member.fold for member in group.scored}
        if folds and len(folds) < (
            count := flat_options(record_of(group.runs[0])).get("split.folds", 0)
        ):
            notes.append(f"{group.name}: The mean is of {len(folds)} of the {count} folds.")
    scored = [group for group in groups if group.scored]
    if behind := [group.name for group in scored if group.tier != scored[0].tier]:
        notes.append(
            f"{join_words(behind)}: A group that failed, or has trained less far, is ranked after "
            "the others."
        )
    if len({flat_options(record_of(group.runs[0])).get("run.length") for group in scored}) > 1:
        notes.append("The groups differ in run.length, so a lead may come from training longer.")
    return notes
