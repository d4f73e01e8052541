"""Decides what to train, by trial number and score alone.

Every command replays the whole search from its start, and trains only for the scores that the
`SweepState` lacks. So the same code starts a sweep, resumes it and extends it.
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
_MAX_PEERS = 3
# If sweep.json is not rewritten for long, another machine takes the sweep for killed.
_HEARTBEAT_SECONDS = 60


class Search:
    """Runs a sweep to its end, updating the `SweepState` and writing it to sweep.json."""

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
        self._build_errors: list[InputError | RunFailed | None] = []
        """For each run that this command could not build, the error if it is the user's."""
        self._samples: dict[str, Mapping[str, Any] | None] = {}
        """The description of the samples, for each choice of the data's options."""
        self._has_submitted = self._is_stale = False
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
            self._check_same_samples(sweep_state.trials[: wave.stop - 1])
            self._train_to_rung(sweep_state.trials[wave.start - 1 : wave.stop - 1], 0)
            self._stop_if_no_run_started()
        if finalists := self._halve(sweep_state.trials, 0):
            sweep_state.winner = finalists[0].number

    def _draw(self, wave: range) -> None:
        trials = self._sweep_state.trials
        objectives = {trial.number: self._objective(trial) for trial in trials[: wave.start - 1]}
        for options in self._sampler.draw(wave, trials, objectives):
            trials.append(Trial(number=len(trials) + 1, options=options))

    def _check_same_samples(self, trials: Sequence[Trial]) -> None:
        """Before a wave trains, refuse swept data options that change the scored samples."""
        if self._sweep_state.ranks_last_weights or all(trial.runs for trial in trials):
            return
        by_data = {repr(sample_options(trial.options)): trial for trial in reversed(trials)}
        if len(by_data) < 2:
            return
        jobs = {}
        for data_key, trial in by_data.items():
            if data_key not in self._samples:
                first = [*trial.runs, *new_runs(self._sweep, trial, "search")][0]
                jobs[replace(self._job(trial, first, None, []), only_check=True)] = data_key
        self._display.start_stage(
            "Checking that the trials are scored on the same samples", len(jobs)
        )
        for job, result in self._run_with_retries(list(jobs)):
            self._samples[jobs[job]] = result.samples
        known = {
            by_data[data_key].number: samples
            for data_key, samples in self._samples.items()
            if samples
        }
        if len(set(sample_keys(list(known.values()), monitor := self._sweep_state.monitor))) > 1:
            options = [sample_options(trials[number - 1].options) for number in known]
            keys = join_words(list(differing_values(options)))
            raise InputError(
                f"{self._sweep.plan.locate('sweep.values')}: with these values of {keys}, "
                f"{monitor} would be of other samples or in other units in each trial, so none "
                "could win. Give one value outside [sweep], or a validation set that stays the "
                "same. To average over splits, set split.folds. If only the training samples of a "
                'regression differ, set sweep.monitor to a metric such as "mae".'
            )

    def _stop_if_no_run_started(self) -> None:
        """If all runs fail alike, the pipeline is at fault, such as with a missing file."""
        runs = [run for trial in self._sweep_state.trials for run in trial.runs]
        if len(self._build_errors) == len(runs) and len({run.cause for run in runs}) == 1:
            raise self._build_errors[0] or RunFailed(f"No trial could start: {runs[0].cause}")

    def _halve(self, trials: Sequence[Trial], rung: int) -> list[Trial]:
        """Promote trials from this rung to the end, and return the finalists, best first."""
        ranked, halving = self._ranked(trials), self._sweep.halving
        confirms = halving is not None and self._sweep.seeds > 1
        if halving is None or all(trial.has_ended for trial in ranked):
            if confirms:
                self._train_to_rung(ranked, rung, "confirm")
            for trial in (ranked := self._ranked(ranked)):
                trial.status = "finished"
            return ranked
        # Confirming on new seeds needs at least two finalists to compare.
        count = max(len(trials) // halving.factor, 2 if confirms else 1)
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
            (trial for trial in trials if trial.status != "failed"), key=self._sweep_state.rank_key
        )

    def _objective(self, trial: Trial) -> float:
        """TPE's value to minimise. It uses only the first seed, so seeds can be added later."""
        scores = [run.score(0) for run in trial.runs if run.seed == trial.runs[0].seed]
        if None in scores:
            return math.inf
        mean = fmean(score for score in scores if score is not None)
        return -mean if self._sweep_state.higher_is_better else mean

    def _train_to_rung(
        self, trials: Sequence[Trial], rung: int, role: Literal["search", "confirm"] = "search"
    ) -> None:
        """Train the trials' runs of this role until each has a score at the rung, or has failed."""
        sweep_state, until = self._sweep_state, self._rung_span(rung) if role == "search" else None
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
            _update_trial(trial, rung, role)
        if not work:
            return
        self._before_submitting()
        self._display.start_stage(self._title(trials, until, role), len(work))
        for job, result in self._run_with_retries(list(work)):
            trial, run = work[job]
            if result.score is not None:
                run.scores.append(result.score)
                run.finished = result.finished
                sweep_state.higher_is_better = result.higher_is_better
                if result.column == f"{sweep_state.monitor}_total":  # The loss has several terms.
                    sweep_state.monitor = result.column
            else:
                run.cause, run.crashed = result.cause, result.kind != "failed"
            if result.kind == "unstarted":
                self._build_errors.append(result.error)
            if _update_trial(trial, rung, role):
                self._display.trial_ended(trial)
            self._write(changed=True)
            self._display.show_notes(result.notes)
            self._display.run_ended(trial, run)

    def _before_submitting(self) -> None:
        if not self._has_submitted:
            self._has_submitted = True
            self._check_data()
            # It may not be the winner now.
            (self._folder / BEST_PIPELINE_FILE).unlink(missing_ok=True)
        self._write(changed=True)

    def _check_data(self) -> None:
        """If a data option is swept, a run may have no peer to compare with. So check one here."""
        scored = [
            (trial, run) for trial in self._sweep_state.trials for run in trial.runs if run.scores
        ]
        on_disk = [(trial, run) for trial, run in scored if has_record(self._folder_of(run))]
        if not on_disk or not data_options(self._sweep.values):
            return
        trial, run = on_disk[0]
        job = replace(self._job(trial, run, None, [self._folder_of(run)]), only_check=True)
        self._display.start_stage("Checking that the data is unchanged", 1)
        for _, result in self._run_with_retries([job]):
            if result.kind != "done":
                raise RunFailed(f"The data could not be checked: {result.cause}")

    def _write(self, changed: bool) -> None:
        """A large state is written less often. What a kill loses is recovered from the runs."""
        began = time.monotonic()
        self._is_stale |= changed
        pause = 20 * self._seconds_to_write if self._is_stale else _HEARTBEAT_SECONDS
        if began - self._written_at >= pause:
            write_sweep(self._folder, self._sweep_state)
            self._is_stale, self._written_at = False, time.monotonic()
            self._seconds_to_write = self._written_at - began

    def _run_with_retries(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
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
                    # A run that gets further each time is not at fault, so its count starts again.
                    step = _saved_step(job)
                    crashes[job] = 1 if step > saved.get(job, 0) else crashes[job] + 1
                    saved[job] = max(step, saved.get(job, 0))
                    if crashes[job] < _TRIES_TOGETHER + _TRIES_ALONE:
                        self._display.say(f"  {job.folder.name}: {result.cause}. Trying again.")
                        waiting.append(job)
                        continue
                yield job, result

    def _run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        with closing(self._executor.run(jobs)) as events:
            for event in events:
                self._display.refresh()
                self._write(changed=False)
                if event and event[1].kind == "halt" and event[1].error:
                    raise event[1].error
                if event:
                    yield event

    def _rung_span(self, rung: int) -> Span | None:
        if (halving := self._sweep.halving) is None:
            return None
        count = halving.first.count * halving.factor**rung
        return Span(f"{count:.15g} {halving.first.unit}") if rung else halving.first

    def _peers(self) -> Callable[[Trial, TrialRun], list[Path]]:
        """A function that gives a run's peers: the first few runs with the same data options.

        Runs of the same fold come first, since they are the quickest to compare.
        """

        def keys(trial: Trial, run: TrialRun) -> list[tuple[object, ...]]:
            data = repr(data_options(trial.options))
            return [(data, "fold", run.fold), (data,), (data, "seed", run.seed)]

        first: dict[tuple[object, ...], list[Path]] = {}
        for trial in self._sweep_state.trials:
            for run in trial.runs:
                for key in keys(trial, run):
                    if len(folders := first.setdefault(key, [])) < _MAX_PEERS:
                        folders.append(self._folder_of(run))
        return lambda trial, run: [folder for key in keys(trial, run) for folder in first[key]]

    def _job(self, trial: Trial, run: TrialRun, until: Span | None, peers: list[Path]) -> Job:
        monitor, options = self._sweep.monitor, run_options(self._sweep, trial, run)
        direction = {True: "max ", False: "min ", None: ""}[monitor.higher_is_better]
        text = f"{direction}{monitor.split}.{monitor.name}"
        folder, version = self._folder_of(run), self._sweep_state.reading_version
        return Job(self._source, options, folder, text, until, peers, reading_version=version)

    def _folder_of(self, run: TrialRun) -> Path:
        return self._folder / TRIALS_FOLDER / run.name

    def _title(self, trials: Sequence[Trial], until: Span | None, role: str) -> str:
        if role == "confirm":
            return f"{pluralize(len(trials), 'finalist')} on {self._sweep.seeds} new seeds"
        who = pluralize(len(trials), "trial")
        if len(trials) < self._sampler.count and (not until or until == self._rung_span(0)):
            who = f"Trials {trials[0].number} to {trials[-1].number} of {self._sampler.count}"
        length = self._sweep.plan.run.length
        return f"{who}, to {until if until and until.count < length.count else 'the end'}"


def _update_trial(trial: Trial, rung: int, role: str) -> bool:
    """Move the trial to the rung if all its runs have ended there, and return whether they have.

    One failed run fails the trial.
    """
    failed = []
    # The last run is the likeliest to be unfinished, which ends the loop early.
    for run in reversed(trial.runs):
        if run.role == role and run.score(rung) is None:
            if not run.cause:
                return False
            failed.append(run)
    trial.rung, trial.confirmed = rung, role == "confirm"
    if failed:
        trial.status, trial.cause = "failed", failed[-1].cause
    return True


def _saved_step(job: Job) -> int:
    with suppress(InputError):
        steps: dict[str, int] = read_record(job.folder).attributes.get("resume_points", {})
        return max(steps.values(), default=0)
    return 0
