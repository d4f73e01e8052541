"""`train` and `resume`: lock a run's folder, then open a `Session` and train."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import FactoryMethods
from pipetrain.api.reading import reading_as
from pipetrain.api.span import Span
from pipetrain.build.progress import Progress
from pipetrain.build.stored_plan import (
    Location,
    Overrides,
    existing_run,
    latest_live_objects,
    stored_plan,
)
from pipetrain.build.units_hook import LiveModelHooks
from pipetrain.checkpoints.files import rename_staged
from pipetrain.distributed.ddp import choose_strategy
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.changes import Change, changes_since
from pipetrain.pipeline.load import dump, load_plan
from pipetrain.pipeline.plan import Plan
from pipetrain.records import run_folder
from pipetrain.records.log import Log
from pipetrain.records.paths import PIPELINE_FILE, REQUEUED_PIPELINE_FILE, staged_path
from pipetrain.records.reader import Unreadable, has_record, read_record
from pipetrain.records.record import Record
from pipetrain.records.run import LastBatch, Run, open_run
from pipetrain.records.writer import publish_journal
from pipetrain.toolkit.disk_errors import local_path, writing
from pipetrain.torch_utils import nested
from pipetrain.training.reporting.record_writer import STATS_IN_USE
from pipetrain.training.saving.changes import moves_the_end, refuse_fixed
from pipetrain.training.session import Session


def train(
    pipeline: Location | Mapping[str, Any],
    *,
    out: Location | None = None,
    overrides: Overrides | None = None,
    resume: bool = False,
    until: Span | str | None = None,
    quiet: bool = False,
) -> Run:
    """Train a pipeline, given as a file or a dict, into the folder `out`.

    `overrides` maps dotted keys to values. With `resume`, a run already in `out` goes on, unless
    it has finished. `until`, such as "2 epochs", pauses it there. After a signal the run saves,
    and KeyboardInterrupt or SystemExit is raised. A `quiet` run prints only warnings.
    """
    source = pipeline if isinstance(pipeline, Mapping) else Path(pipeline)
    folder = None if out is None else local_path(out, "out")
    plan = load_plan(source, overrides or ())
    return _result(*train_plan(plan, folder, resume, pause_span(until), quiet))


def resume(
    folder: Location,
    *,
    overrides: Overrides | None = None,
    until: Span | str | None = None,
    quiet: bool = False,
) -> Run:
    """Go on with a run. Each override is applied and recorded, or refused by name."""
    return _result(*resume_folder(folder, overrides, pause_span(until), quiet))


def pause_span(until: Span | str | None) -> Span | None:
    try:
        return None if until is None else Span(str(until))
    except ValueError as error:
        raise InputError(f"until: {error}") from None


def _result(folder: Path, last_batch: LastBatch | None) -> Run:
    run = open_run(folder)
    run.last_batch = last_batch
    return run


def train_plan(
    plan: Plan, out: Path | None, resume: bool, until: Span | None, quiet: bool = False
) -> tuple[Path, LastBatch | None]:
    """Returns the run's folder, and the last batch if this call trained on any."""
    strategy = choose_strategy()
    log = _log(strategy, quiet)
    with ExitStack() as stack:

        def lock_folder() -> tuple[Path, bool]:
            if resume and out is None:
                raise InputError("--resume needs --out, to know which run to go on with")
            if out is not None:
                run_folder.refuse_to_touch_data(out, plan.resolved)
            folder = run_folder.new_folder(plan.name) if out is None else out.absolute()
            stack.enter_context(run_folder.locked(folder))
            resuming = (
                resume and has_record(folder) and not run_folder.clear_failed_start(plan, folder)
            )
            if not resuming:
                run_folder.refuse_to_overwrite(folder)
                run_folder.refuse_conflicting_files(plan, folder)
            return folder, resuming

        folder, resuming = strategy.on_rank0(lock_folder)
        if resuming:
            load = partial(_with_copied_code, plan, folder, log)
            return folder, _resume(load, folder, log, strategy, until, explicit=False)
        return folder, _train(plan, folder, log, None, strategy, until)


def resume_folder(
    location: Location, overrides: Overrides | None, until: Span | None, quiet: bool = False
) -> tuple[Path, LastBatch | None]:
    strategy = choose_strategy()
    with ExitStack() as stack:

        def lock_folder() -> Path:
            folder = existing_run(location)
            stack.enter_context(run_folder.locked(folder))
            if not (folder / PIPELINE_FILE).exists():
                text = read_record(folder).attributes["pipeline"]
                with writing(folder):
                    run_folder.write(folder / PIPELINE_FILE, text.encode())
            return folder

        folder, log = strategy.on_rank0(lock_folder), _log(strategy, quiet)
        load = partial(stored_plan, folder, overrides)
        return folder, _resume(load, folder, log, strategy, until, explicit=True)


def _log(strategy: Strategy, quiet: bool) -> Log:
    return Log(quiet=quiet or not strategy.is_rank0, warns=strategy.is_rank0)


def _with_copied_code(plan: Plan, folder: Path, log: Log) -> Plan:
    """The plan with the run's copy of the code, so a requeued job ignores later edits."""
    edited = run_folder.edited_since_copied(plan, folder)
    if not edited:
        return plan
    log.say(f"{edited[0]} has changed since the run began. The run goes on with its own copy.")
    # A pipeline file in the run's folder finds the copies by its relative paths.
    file = folder / REQUEUED_PIPELINE_FILE
    with writing(folder):
        run_folder.copy_code(plan, folder)
        run_folder.write(file, dump(plan.resolved).encode())
    try:
        return replace(load_plan(file, plan.live), locate=plan.locate)
    finally:
        with suppress(OSError):
            file.unlink()


def _resume(
    load: Callable[[], Plan],
    folder: Path,
    log: Log,
    strategy: Strategy,
    until: Span | None,
    explicit: bool,
) -> LastBatch | None:
    """On a finished run, `resume` (`explicit`) refuses changes; `run --resume` skips them."""
    with strategy.fail_together():
        plan, record = load(), _record_to_resume(folder)
        with reading_as(record.attributes):
            changes = changes_since(record.attributes["pipeline"], plan)
        keys = ", ".join(change.key for change in changes)
        finished = record.attributes["status"] == "finished"
        finished = finished and not _has_more_to_do(plan, record, changes)
        if explicit or not finished:
            is_new_fork = any(event["kind"] == "fork" for event in record.events[-1:])
            refuse_fixed(plan, changes, forking=is_new_fork)
        if finished and changes and explicit:
            raise InputError(
                f"{folder} has finished, so {keys} would have no effect; set a longer run.length"
            )
    if finished:
        log.say(f"{folder} has finished already." + (f" Not applied: {keys}." if changes else ""))
        strategy.on_rank0(partial(_replace_stale_files, folder, log))
        return None
    return _train(plan, folder, log, record, strategy, until)


def _record_to_resume(folder: Path) -> Record:
    try:
        return read_record(folder)
    except Unreadable as error:
        raise InputError(
            f"{error}. A resume needs it, but predict, export and run.weights do not."
        ) from None


def _replace_stale_files(folder: Path, log: Log) -> None:
    """Replace the files that other programs had open when the run finished."""
    with writing(folder):
        if not publish_journal(folder):
            log.say(STATS_IN_USE.format(folder=folder), "warning")
        for path in rename_staged(folder):
            newer = staged_path(path).name
            log.say(f"{path} is open in another program; {newer} is newer.", "warning")


def _has_more_to_do(plan: Plan, record: Record, changes: Sequence[Change]) -> bool:
    progress = Progress(**record.attributes["progress"])
    if plan.run.length.unit == "tokens" and progress.tokens is None:
        return True  # The run has not counted its tokens yet.
    return moves_the_end(changes) and progress.passed(plan.run.length) < 1


def _train(
    plan: Plan,
    folder: Path,
    log: Log,
    record: Record | None,
    strategy: Strategy,
    until: Span | None,
) -> LastBatch | None:
    if log.quiet and strategy.is_rank0:
        # The stored pipeline keeps its progress reporter, so a resume need not be quiet.
        reporters = plan.sections["reporters"]
        silent = {
            name: reporter
            for name, reporter in reporters.items()
            if not members_of(reporter.factory, FactoryMethods).shows_progress
        }
        plan = plan.with_sections(reporters=silent)
    units_hooks = LiveModelHooks(plan.live.values())
    try:
        with run_folder.explaining_disk_errors(folder):
            session = Session.open(plan, folder, log, record, strategy=strategy)
    except BaseException:
        units_hooks.restore(None)
        raise
    state = session.state
    latest_live_objects.clear()
    latest_live_objects[state.folder] = state.plan.live
    try:
        with run_folder.explaining_disk_errors(folder):
            session.train(until)
    finally:
        units_hooks.restore(state.task.task)
        if session.stopped:
            state.log.say(
                f"Stopped and saved after step {state.progress.step}. "
                f"Go on with: {run_folder.resume_command(folder)}{state.strategy.resume_flags()}"
            )
    if state.parts.batch is None:
        return None
    last_batch = (state.parts.batch.input, state.parts.batch.target, state.parts.output)
    return LastBatch(*nested.map_tensors(Tensor.cpu, last_batch))
