"""Decides what to train, by trial number and score alone.

Every command goes through the whole search from its start. A score that the account has is not
trained for again, so the same code begins a sweep, goes on with it and extends it.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pipetrain.analysis.comparison.comparability import sample_keys
from pipetrain.analysis.formatting import join_words, pluralize
from pipetrain.analysis.run.options import differing_values
from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.span import Span
from pipetrain.pipeline.sweep.settings import Sweep
from pipetrain.records.paths import BEST_PIPELINE_FILE, TRIALS_FOLDER
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.sweep import SweepState, Trial, TrialRun, write_sweep
from pipetrain.sweeps.display import Display
from pipetrain.sweeps.jobs import Executor, Job, Result, data_options, sample_options
from pipetrain.sweeps.runs import new_runs, run_options
from pipetrain.sweeps.sampling import Sampler
from pipetrain.sweeps.source import Source

_TRIES_TOGETHER, _TRIES_ALONE = 2, 2
_MOST_PEERS = 3
# Another machine takes a silent account for a killed sweep's.
_MOST_SILENT_SECONDS = 60


class Search:
    """Brings an account to its end, and keeps it written."""

    def __init__(
        self,
        sweep: Sweep,
        source: Source,
        folder: Path,
        sweep_state: SweepState,
        executor: Executor,
        display: Display,
    ) -> None:
        self._sweep, self._source, self._folder = sweep, source, folder
        self._sweep_state, self._executor, self._display = sweep_state, executor, display
        self._sampler = Sampler(sweep)
        self._mistakes: list[InputError | RunFailed | None] = []
        """For each run that could not be built in this command, the user's mistake if it was."""
        self._samples: dict[str, Mapping[str, Any] | None] = {}
        """What the data is like under each choice of its options."""
        self._has_worked = self._is_stale = False
        self._written_at, self._seconds_to_write = 0.0, 0.0

    def run(self) -> None:
        sweep_state = self._sweep_state
        sweep_state.winner, sweep_state.notes, sweep_state.rungs = None, [], []
        for trial in sweep_state.trials:
            trial.status, trial.rung, trial.confirmed, trial.cause = "running", 0, False, None
            for run in trial.runs:
                run.cause, run.crashed = None if run.crashed else run.cause, False
        for wave in self._sampler.waves():
            if len(sweep_state.trials) < wave[-1]:
                self._draw(wave)
            self._refuse_other_samples(sweep_state.trials[: wave.stop - 1])
            self._train_to_rung(sweep_state.trials[wave.start - 1 : wave.stop - 1], 0)
            self._stop_if_none_starts()
        if finalists := self._halve(sweep_state.trials, 0):
            sweep_state.winner = finalists[0].number

    def _draw(self, wave: range) -> None:
        trials = self._sweep_state.trials
        objectives = {it.number: self._objective(it) for it in trials[: wave.start - 1]}
        for options in self._sampler.draw(wave, trials, objectives):
            trials.append(Trial(number=len(trials) + 1, options=options))

    def _refuse_other_samples(self, trials: Sequence[Trial]) -> None:
        """Before any of a wave trains. Data options that keep the scored samples may be swept."""
        if self._sweep_state.ranks_last_weights or all(trial.runs for trial in trials):
            return
        kinds = {repr(sample_options(trial.options)): trial for trial in reversed(trials)}
        if len(kinds) < 2:
            return
        jobs = {}
        for kind, trial in kinds.items():
            if kind not in self._samples:
                first = [*trial.runs, *new_runs(self._sweep, trial, "search")][0]
                jobs[replace(self._job(trial, first, None, []), only_check=True)] = kind
        self._display.begin("Checking that the trials are scored on the same samples", len(jobs))
        for job, result in self._results(list(jobs)):
            self._samples[jobs[job]] = result.samples
        known = {kinds[kind].number: each for kind, each in self._samples.items() if each}
        keys = sample_keys(list(known.values()), self._sweep_state.monitor)
        if len(set(keys)) > 1:
            options = [sample_options(trials[number - 1].options) for number in known]
            raise InputError(_other_samples(self._sweep, self._sweep_state.monitor, options))

    def _stop_if_none_starts(self) -> None:
        """Then the fault is the pipeline's, such as a missing file, and not one of its values."""
        runs = [run for trial in self._sweep_state.trials for run in trial.runs]
        if len(self._mistakes) == len(runs) and len({run.cause for run in runs}) == 1:
            raise self._mistakes[0] or RunFailed(f"No trial could start: {runs[0].cause}")

    def _halve(self, entrants: Sequence[Trial], rung: int) -> list[Trial]:
        """The finalists among trials that have been brought to a rung, best first."""
        ranked, halving = self._ranked(entrants), self._sweep.halving
        confirms = halving is not None and self._sweep.seeds > 1
        if halving is None or all(trial.has_ended for trial in ranked):
            if confirms:
                self._train_to_rung(ranked, rung, "confirm")
            for trial in (ranked := self._ranked(ranked)):
                trial.status = "finished"
            return ranked
        # New seeds can tell whether the winner is better only if it has a rival.
        count = max(len(entrants) // halving.factor, 2 if confirms else 1)
        for trial in ranked:
            trial.status = "cut"
        # If all that are promoted fail, the next best get their turn.
        for start in range(0, len(ranked), count):
            promoted = ranked[start : start + count]
            self._train_to_rung(promoted, rung + 1)
            if finalists := self._halve(promoted, rung + 1):
                return finalists
        return []

    def _ranked(self, trials: Sequence[Trial]) -> list[Trial]:
        return sorted(
            (it for it in trials if it.status != "failed"), key=self._sweep_state.rank_key
        )

    def _objective(self, trial: Trial) -> float:
        """At the first rung and seed, so that more seeds later do not change what was drawn."""
        scores = [run.score(0) for run in trial.runs if run.seed == trial.runs[0].seed]
        if None in scores:
            return math.inf
        mean = fmean(score for score in scores if score is not None)
        return -mean if self._sweep_state.higher_is_better else mean

    def _train_to_rung(
        self, trials: Sequence[Trial], rung: int, role: Literal["search", "confirm"] = "search"
    ) -> None:
        """Have the trials' runs of that role score at a rung, or fail."""
        sweep_state, until = self._sweep_state, self._span(rung) if role == "search" else None
        if until and rung == len(sweep_state.rungs):
            sweep_state.rungs.append(str(until))
        for trial in trials:
            trial.status = "running"
            trial.runs += new_runs(self._sweep, trial, role)
        peers, work = cache(self._peers), {}
        for trial in sorted(trials, key=lambda trial: trial.number):
            for run in trial.runs:
                if run.role == role and run.score(rung) is None and run.cause is None:
                    work[self._job(trial, run, until, peers()(trial, run))] = trial, run
            _settle(trial, rung, role)
        if not work:
            return
        self._begin_work()
        self._display.begin(self._title(trials, until, role), len(work))
        for job, result in self._results(list(work)):
            trial, run = work[job]
            if result.score is not None:
                run.scores.append(result.score)
                run.finished, sweep_state.higher_is_better = (
                    result.finished,
                    result.higher_is_better,
                )
                if result.column == f"{sweep_state.monitor}_total":  # The loss has several terms.
                    sweep_state.monitor = result.column
            else:
                run.cause, run.crashed = result.cause, result.kind != "failed"
            if result.kind == "unstarted":
                self._mistakes.append(result.error)
            if _settle(trial, rung, role):
                self._display.judged(trial)
            self._write(changed=True)
            self._display.remark(result.remarks)
            self._display.ended(trial, run)

    def _begin_work(self) -> None:
        if not self._has_worked:
            self._has_worked = True
            self._check_data()
            (self._folder / BEST_PIPELINE_FILE).unlink(
                missing_ok=True
            )  # It may not be the winner now.
        self._write(changed=True)

    def _check_data(self) -> None:
        """A run compares its data with its kin's, but where a data option is swept it has none."""
        scored = [
            (trial, run) for trial in self._sweep_state.trials for run in trial.runs if run.scores
        ]
        kept = [(trial, run) for trial, run in scored if has_record(self._folder_of(run))]
        if not kept or not data_options(self._sweep.values):
            return
        trial, run = kept[0]
        job = replace(self._job(trial, run, None, [self._folder_of(run)]), only_check=True)
        self._display.begin("Checking that the data is unchanged", 1)
        for _, result in self._results([job]):
            if result.kind != "done":
                raise RunFailed(f"The data could not be checked: {result.cause}")

    def _write(self, changed: bool) -> None:
        """A long account is written less often. What a kill loses of it is in the runs' records."""
        began = time.monotonic()
        self._is_stale |= changed
        pause = 20 * self._seconds_to_write if self._is_stale else _MOST_SILENT_SECONDS
        if began - self._written_at >= pause:
            write_sweep(self._folder, self._sweep_state)
            self._is_stale, self._written_at = False, time.monotonic()
            self._seconds_to_write = self._written_at - began

    def _results(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        """A job that crashes is tried again, and at last alone, in case memory was short."""
        crashes: Counter[Job] = Counter()
        saved: dict[Job, int] = {}
        waiting = list(jobs)
        while waiting:
            batch = [job for job in waiting if crashes[job] < _TRIES_TOGETHER] or waiting[:1]
            taken = set(batch)
            waiting = [job for job in waiting if job not in taken]
            for job, result in self._run(batch):
                if result.kind == "crashed":
                    # A run that gets further each time is being killed, and is not at fault.
                    step = _saved_step(job)
                    crashes[job] = 1 if step > saved.get(job, 0) else crashes[job] + 1
                    saved[job] = max(step, saved.get(job, 0))
                    if crashes[job] < _TRIES_TOGETHER + _TRIES_ALONE:
                        self._display.say(f"  {job.folder.name}: {result.cause}. Trying again.")
                        waiting.append(job)
                        continue
                yield job, result

    def _run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        with closing(self._executor.run(jobs)) as ends:
            for end in ends:
                self._display.refresh()
                self._write(changed=False)
                if end and end[1].kind == "halt" and end[1].error:
                    raise end[1].error
                if end:
                    yield end

    def _span(self, rung: int) -> Span | None:
        if (halving := self._sweep.halving) is None:
            return None
        count = halving.first.count * halving.factor**rung
        return Span(f"{count:.15g} {halving.first.unit}") if rung else halving.first

    def _peers(self) -> Callable[[Trial, TrialRun], list[Path]]:
        """For a run, the first few with the same data options. Its own fold's compare quickest."""

        def keys(trial: Trial, run: TrialRun) -> list[tuple[object, ...]]:
            return [(_kin(trial), *each) for each in [("fold", run.fold), (), ("seed", run.seed)]]

        first: dict[tuple[object, ...], list[Path]] = {}
        for trial in self._sweep_state.trials:
            for run in trial.runs:
                for key in keys(trial, run):
                    if len(folders := first.setdefault(key, [])) < _MOST_PEERS:
                        folders.append(self._folder_of(run))
        return lambda trial, run: [folder for key in keys(trial, run) for folder in first[key]]

    def _job(self, trial: Trial, run: TrialRun, until: Span | None, peers: list[Path]) -> Job:
        monitor, options = self._sweep.monitor, run_options(self._sweep, trial, run)
        direction = {True: "max ", False: "min ", None: ""}[monitor.higher_is_better]
        text, version = (
            f"{direction}{monitor.split}.{monitor.name}",
            self._sweep_state.reading_version,
        )
        folder = self._folder_of(run)
        return Job(self._source, options, folder, text, until, peers, reading_version=version)

    def _folder_of(self, run: TrialRun) -> Path:
        return self._folder / TRIALS_FOLDER / run.name

    def _title(self, trials: Sequence[Trial], until: Span | None, role: str) -> str:
        if role == "confirm":
            return f"{pluralize(len(trials), 'finalist')} on {self._sweep.seeds} new seeds"
        who = pluralize(len(trials), "trial")
        if len(trials) < self._sampler.count and (not until or until == self._span(0)):
            who = f"Trials {trials[0].number} to {trials[-1].number} of {self._sampler.count}"
        length = self._sweep.plan.run.length
        return f"{who}, to {until if until and until.count < length.count else 'the end'}"


def _other_samples(sweep: Sweep, monitor: str, options: Sequence[Mapping[str, Any]]) -> str:
    keys = join_words(list(differing_values(options)))
    return (
        f"{sweep.plan.locate('sweep.values')}: with these values of {keys}, "
        f"{monitor} would be of other samples or in other units in each trial, so none could win. "
        "Give one value outside [sweep], or a validation set that stays the same. To average over "
        "splits, set split.folds. If only the training samples of a regression differ, set "
        'sweep.monitor to a metric such as "mae".'
    )


def _settle(trial: Trial, rung: int, role: str) -> bool:
    """Once all its runs have come that far, a trial is judged there. One failure is the trial's."""
    lacking = []
    # The last is the likeliest to be still to come.
    for run in reversed(trial.runs):
        if run.role == role and run.score(rung) is None:
            if not run.cause:
                return False
            lacking.append(run)
    trial.rung, trial.confirmed = rung, role == "confirm"
    if lacking:
        trial.status, trial.cause = "failed", lacking[-1].cause
    return True


def _saved_step(job: Job) -> int:
    with suppress(InputError):
        steps: dict[str, int] = read_record(job.folder).attributes.get("resume_points", {})
        return max(steps.values(), default=0)
    return 0


def _kin(trial: Trial) -> str:
    """Trials that share it have the same samples."""
    return repr(data_options(trial.options))
