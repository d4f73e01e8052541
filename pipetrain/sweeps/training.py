"""Does one job: trains the run as `pipetrain run --resume --until` would, and reads its score."""

import math
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.monitor import Monitor
from pipetrain.api.reading import Rule, reading_as
from pipetrain.api.span import Span
from pipetrain.build.builder import Builder
from pipetrain.build.data import prepare_data
from pipetrain.data import audit
from pipetrain.data.split_digests import split_digests
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.records import run_folder
from pipetrain.records.log import Log
from pipetrain.records.paths import CODE_FOLDER
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.record import Record, columns_of
from pipetrain.records.sweep import paused_at, score_at, weights_step
from pipetrain.sweeps.data import DataChanged, refuse_other_data
from pipetrain.sweeps.jobs import Job, Result
from pipetrain.sweeps.source import PlanLoader
from pipetrain.toolkit.disk_errors import explain_disk_error, find_disk_error
from pipetrain.training.launch import train_plan
from pipetrain.training.loop import NonFiniteLoss
from pipetrain.training.saving.warm_start import inherited_on_resume

_SECONDS_FOR_AN_ORPHAN = 60
_HARMLESS = ("data.", "reporters.", "savers.", "run.device", "run.weights", "loader.workers")
_WATCHER = "reporters.(sweep)"
_SIGNS_OF_A_CRASH = (
    *("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc"),
    *("is killed by signal", "exited unexpectedly", "cuda error"),
)


class _Watcher:
    """A reporter that notes when training starts. Building it has the host check the monitor."""

    every = Span("never")
    has_started = False

    def build(self, monitor: Monitor) -> "_Watcher":
        return self

    def start(self, step: int) -> None:
        self.has_started = True

    def report(self, split: str, rows: Any) -> None:
        pass


def run_job(job: Job) -> Result:
    """Run the job in this process, which should be a new one and do nothing else.

    After a signal the run saves, and KeyboardInterrupt or SystemExit is raised.
    """
    with reading_as({"reading_version": job.reading_version}):
        return _run(job)


def _run(job: Job) -> Result:
    os.chdir(job.source.working_folder)
    loader, watcher = job.source.loader(), _Watcher()
    try:
        job.source.refuse_edits()
        if job.only_check and not job.peers:
            return Result("done", samples=_samples(job, loader))
        if job.only_check:
            _check_data(job, loader.plan(job.options))
            return Result("done")
        _wait_for_the_folder(job.folder)
        has_begun = has_record(job.folder) and len(read_record(job.folder).tables["train"]) > 0
    except InputError as error:
        return Result("halt", error=InputError(str(error)))
    try:
        plan = _for_the_job(loader.plan(job.options), job, watcher)
        train_plan(plan, job.folder, resume=True, until=job.until, quiet=True)
    except Exception as error:
        return _failure(error, watcher.has_started, has_begun)
    return _scored(job, plan)


def _wait_for_the_folder(folder: Path) -> None:
    """A worker of a sweep that was killed a moment ago may still be saving this run."""
    deadline = time.monotonic() + _SECONDS_FOR_AN_ORPHAN
    while folder.is_dir() and time.monotonic() < deadline:
        with suppress(InputError), run_folder.claimed(folder):
            return
        time.sleep(0.1)
    with run_folder.claimed(folder):
        pass


def _check_data(job: Job, plan: Plan) -> None:
    record, builder = (
        read_record(job.folder),
        Builder(plan, job.folder, Log(True), Strategy()),
    )
    with reading_as(record.attributes), builder.switches.applied():
        prepared = prepare_data(builder, None, inherited_on_resume(plan, job.folder, record))
        refuse_other_data(plan, prepared, job.peers)


def _samples(job: Job, loader: PlanLoader) -> dict[str, Any] | None:
    """None where only the run can tell: in a warm start, and after an error that it will report."""
    with suppress(Exception):
        plan = loader.plan(job.options)
        if not plan.run.weights:
            builder = Builder(plan, job.folder, Log(True), Strategy())
            with builder.switches.applied():
                prepared = prepare_data(builder)
            return {
                "data_fingerprint": prepared.fingerprint,
                "split_digests": split_digests(plan, prepared),
                "data": {"task": prepared.info.task},
            }
    return None


def _for_the_job(plan: Plan, job: Job, watcher: _Watcher) -> Plan:
    """Nothing of this is stored, so the run's own pipeline is an ordinary one."""

    def locate(key: str) -> str:
        return plan.locate("sweep.monitor" if key.startswith(_WATCHER) else key)

    options = {"monitor": Monitor(job.monitor)}
    reporter = {_WATCHER.partition(".")[2]: Component(_WATCHER, "sweep", watcher.build, options)}
    watched = plan.with_sections(reporters={**plan.sections["reporters"], **reporter})
    check_data = partial(refuse_other_data, plan, peers=job.peers)
    return replace(watched, check_data=check_data, locate=locate)


def _scored(job: Job, plan: Plan) -> Result:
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
    remarks = list(_remarks(record))
    return Result(
        "done",
        score=score,
        finished=step is None,
        higher_is_better=higher,
        column=name,
        remarks=remarks,
    )


def _remarks(record: Record) -> Iterator[str]:
    for event in record.events:
        if event["kind"] == "note":
            yield event["detail"]["message"]
        elif event["kind"] == "audit":
            yield from audit.describe_audit(event["detail"])


def _was_altered(record: Record, plan: Plan) -> bool:
    """A change with no table in its key is of the environment, such as the version of torch."""
    keys = [event["detail"]["key"] for event in record.events if event["kind"] == "change"]
    in_pipeline = (*(f"{table}." for table in plan.resolved), f"{CODE_FOLDER}/")
    return any(key.startswith(in_pipeline) and not key.startswith(_HARMLESS) for key in keys)


def _failure(error: Exception, has_started: bool, has_begun: bool) -> Result:
    """Whose fault it is: the run's, the machine's, or the user's who changed something."""
    if isinstance(error, NonFiniteLoss):
        return Result("failed", f"it diverged: {str(error).partition('. ')[0]}")
    is_ours = isinstance(error, InputError | RunFailed)
    if not is_ours:
        traceback.print_exception(error)
    cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
    cause = " ".join([cause, *getattr(error, "__notes__", ())])
    if fault := _in_chain(error, find_disk_error):
        advice = " What was written is intact; mend that, and give the same command again."
        return Result(
            "halt", error=RunFailed(str(explain_disk_error(fault, fault.filename, advice)))
        )
    if _in_chain(error, _is_crash):
        return Result("crashed", cause)
    if has_started:
        return Result("failed", cause)
    if isinstance(error, DataChanged) or (has_begun and isinstance(error, InputError)):
        return Result("halt", error=InputError(cause))
    return Result("unstarted", cause, error=InputError(cause) if is_ours else None)


def _is_crash(error: BaseException) -> bool:
    is_passing = isinstance(error, MemoryError | torch.OutOfMemoryError | ConnectionError)
    return is_passing or any(sign in str(error).lower() for sign in _SIGNS_OF_A_CRASH)


def _in_chain(error: BaseException | None, test: Callable[[Any], Any]) -> Any:
    while error is not None and not test(error):
        error = error.__cause__
    return error and test(error)
