"""Runs one job: trains the run as `pipetrain run --resume --until` would, and reads its score."""

import math
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli
import torch

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.monitor import Monitor
from pipetrain.api.reading import Rule, reading_as
from pipetrain.api.span import Span
from pipetrain.build.builder import Builder
from pipetrain.build.data import prepare_data
from pipetrain.data import audit
from pipetrain.data.prepare import PreparedData
from pipetrain.data.split_digests import split_digests
from pipetrain.data.splits.history import History
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.merge import DEFAULT_TASK
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.records import run_folder
from pipetrain.records.log import Log
from pipetrain.records.milestones import paused_at, score_at, weights_step
from pipetrain.records.origin import read_attributes
from pipetrain.records.paths import CODE_FOLDER
from pipetrain.records.reader import Unreadable, has_record, read_record
from pipetrain.records.record import Record, columns_of
from pipetrain.sweeps.jobs import Job, Result
from pipetrain.sweeps.shared_data import SharedData
from pipetrain.sweeps.source import PlanLoader
from pipetrain.toolkit.disk_errors import explain_disk_error, find_disk_error
from pipetrain.training.launch import train_plan
from pipetrain.training.loop import NonFiniteLoss
from pipetrain.training.saving.warm_start import inherited_on_resume

_LOCK_TIMEOUT = 60
_HARMLESS_CHANGES = (
    "data.",
    "reporters.",
    "savers.",
    "run.device",
    "run.weights",
    "loader.workers",
)
_REPORTER_KEY = "reporters.(sweep)"
_CRASH_MESSAGES = (
    *("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc"),
    *("is killed by signal", "exited unexpectedly", "cuda error"),
)


class _StartReporter:
    """Records whether training started. Its `monitor` option makes the host check the monitor."""

    every = Span("never")
    has_started = False

    def build(self, monitor: Monitor) -> "_StartReporter":
        return self

    def start(self, step: int) -> None:
        self.has_started = True

    def report(self, split: str, rows: Any) -> None:
        pass


def run_job(job: Job, shared_data: SharedData | None = None) -> Result:
    """Run the job in this process, which should be a new one and do nothing else.

    After a signal the run saves, and KeyboardInterrupt or SystemExit is raised.
    """
    with reading_as({"reading_version": job.reading_version}):
        return _run(job, shared_data)


def _run(job: Job, shared_data: SharedData | None) -> Result:
    os.chdir(job.source.working_folder)
    loader = shared_data.loader if shared_data else job.source.loader()
    start_reporter = _StartReporter()
    try:
        job.source.refuse_edits()
        if job.only_check and not job.peers:
            return Result("done", samples=_describe_samples(job, loader))
        if job.only_check:
            _check_data(job, loader.plan(job.options))
            return Result("done")
        _wait_for_lock(job.folder)
        has_trained = has_record(job.folder) and len(read_record(job.folder).tables["train"]) > 0
    except InputError as error:
        return Result("halt", error=InputError(str(error)))
    try:
        plan = _job_plan(loader.plan(job.options), job, shared_data, start_reporter)
        train_plan(plan, job.folder, resume=True, until=job.until, quiet=True)
    except Exception as error:
        return _classify_error(error, start_reporter.has_started, has_trained)
    return _read_score(job, plan)


def _wait_for_lock(folder: Path) -> None:
    """A worker of a sweep that was killed a moment ago may still be saving this run."""
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while folder.is_dir() and time.monotonic() < deadline:
        with suppress(InputError), run_folder.locked(folder):
            return
        time.sleep(0.1)
    with run_folder.locked(folder):
        pass


def _check_data(job: Job, plan: Plan) -> None:
    record = read_record(job.folder)
    builder = Builder(plan, job.folder, Log(quiet=True), Strategy())
    with reading_as(record.attributes), builder.switches.applied():
        prepared = prepare_data(builder, None, inherited_on_resume(plan, job.folder, record))
        _check_same_data(plan, prepared, job.peers)


def _describe_samples(job: Job, loader: PlanLoader) -> dict[str, Any] | None:
    """None for a warm start, and after an error, which the run itself will meet and report."""
    with suppress(Exception):
        plan = loader.plan(job.options)
        if not plan.run.weights:
            builder = Builder(plan, job.folder, Log(quiet=True), Strategy())
            with builder.switches.applied():
                prepared = prepare_data(builder)
            return {
                "data_fingerprint": prepared.fingerprint,
                "split_digests": split_digests(plan, prepared),
                "data": {"task": prepared.info.task},
            }
    return None


def _job_plan(
    plan: Plan, job: Job, shared_data: SharedData | None, start_reporter: _StartReporter
) -> Plan:
    """Add the sweep's checks. They are not stored, so the run's pipeline is an ordinary one."""

    def prepare(builder: Builder, classes: Sequence[str] | None, inherited: Any) -> PreparedData:
        prepared = shared_data.adopt(builder) if shared_data else None
        prepared = prepared or prepare_data(builder, classes, inherited)
        _check_same_data(plan, prepared, job.peers)
        return prepared

    def locate(key: str) -> str:
        return plan.locate("sweep.monitor" if key.startswith(_REPORTER_KEY) else key)

    monitor = {"monitor": Monitor(job.monitor)}
    reporter = Component(_REPORTER_KEY, "sweep", start_reporter.build, monitor)
    reporters = {**plan.sections["reporters"], reporter.name: reporter}
    return replace(plan.with_sections(reporters=reporters), prepare_data=prepare, locate=locate)


def _read_score(job: Job, plan: Plan) -> Result:
    record, monitor = read_record(job.folder), Monitor(job.monitor)
    if _was_altered(record, plan):
        problem = (
            f"{job.folder} was resumed with other options than the sweep gave it; move it "
            "elsewhere, and the sweep will train that run again"
        )
        return Result("halt", error=InputError(problem))
    columns = columns_of(record.tables[f"summary/{monitor.split}"])
    name = f"{monitor.split}.{monitor.column(columns)}"
    step = paused_at(record, str(job.until)) if job.until else None
    ranks_best = Rule.BEST_WEIGHTS.applies(job.reading_version)
    score = score_at(record, name, weights_step(record, step) if ranks_best else step)
    if not math.isfinite(score):
        step = step or len(record.tables["train"])
        return Result("failed", f"{name} is {score} at step {step}")
    higher = monitor.higher_is_better
    if higher is None:
        higher = record.attributes["directions"][monitor.name]
    notes = list(_notes(record))
    return Result(
        "done",
        score=score,
        finished=step is None,
        higher_is_better=higher,
        column=name,
        notes=notes,
    )


def _notes(record: Record) -> Iterator[str]:
    for event in record.events:
        if event["kind"] == "note":
            yield event["detail"]["message"]
        elif event["kind"] == "audit":
            yield from audit.describe_audit(event["detail"])


def _was_altered(record: Record, plan: Plan) -> bool:
    """Whether a user resumed the run with other options. A new version of torch does not count."""
    keys = [event["detail"]["key"] for event in record.events if event["kind"] == "change"]
    in_pipeline = (*(f"{table}." for table in plan.resolved), f"{CODE_FOLDER}/")
    return any(
        key.startswith(in_pipeline) and not key.startswith(_HARMLESS_CHANGES) for key in keys
    )


def _classify_error(error: Exception, has_started: bool, has_trained: bool) -> Result:
    """Blame the error on the run, on the machine, or on a change that the user made."""
    if isinstance(error, NonFiniteLoss):
        return Result("failed", f"it diverged: {str(error).partition('. ')[0]}")
    is_expected = isinstance(error, InputError | RunFailed)
    if not is_expected:
        traceback.print_exception(error)
    cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
    cause = " ".join([cause, *getattr(error, "__notes__", ())])
    if fault := _find_cause(error, find_disk_error):
        advice = " What was written is intact; fix that, and give the same command again."
        return Result(
            "halt", error=RunFailed(str(explain_disk_error(fault, fault.filename, advice)))
        )
    if _find_cause(error, _is_crash):
        return Result("crashed", cause)
    if has_started:
        return Result("failed", cause)
    if isinstance(error, DataChanged) or (has_trained and isinstance(error, InputError)):
        return Result("halt", error=InputError(cause))
    return Result("unstarted", cause, error=InputError(cause) if is_expected else None)


def _is_crash(error: BaseException) -> bool:
    is_transient = isinstance(error, MemoryError | torch.OutOfMemoryError | ConnectionError)
    return is_transient or any(sign in str(error).lower() for sign in _CRASH_MESSAGES)


def _find_cause(error: BaseException | None, test: Callable[[Any], Any]) -> Any:
    """The first true result of `test` along the error's chain of causes."""
    while error is not None and not test(error):
        error = error.__cause__
    return error and test(error)


class DataChanged(InputError):
    """A run would get different samples from the runs that it is compared with."""


def _target_users(pipeline: Mapping[str, Any]) -> list[str]:
    """The `use` of the task, the step and the losses, which decide how targets are read."""
    tables = [pipeline.get("task", {}), pipeline["step"], *pipeline.get("losses", {}).values()]
    return [table.get("use", DEFAULT_TASK) for table in tables]


def _check_same_data(plan: Plan, prepared: PreparedData, peers: Sequence[Path]) -> None:
    """Compare the samples, whatever their splits, with the first peer that read them alike."""
    paths = [str(option) for option in plan.data.options.values() if isinstance(option, Path)]
    # Generated data, or data from the user's code, may depend on the seed. A plugin's files do not.
    may_depend_on_seed = not paths or any(
        isinstance(part, Component) and (":" in part.use or "<" in part.use or part.injected)
        for part in plan.data_parts
    )
    for peer in filter(has_record, peers):
        try:
            attributes = read_attributes(peer)
        except Unreadable:
            continue
        peer_pipeline = tomli.loads(attributes["pipeline"])
        if may_depend_on_seed and peer_pipeline["run"]["seed"] != plan.run.seed:
            continue
        if _target_users(peer_pipeline) != _target_users(plan.resolved):
            continue
        if attributes["data_fingerprint"] == prepared.fingerprint:
            return
        match = History.read(peer, attributes).match_samples(prepared.assignment.sample_hashes)
        if changes := match.changes:
            where = ", ".join(paths) or "the data"
            raise DataChanged(
                f"The data has changed since {peer.name} began. In {where}: "
                f"{'; '.join(changes)}. Put it back to go on, or start a new sweep in another "
                "folder."
            )
        return
