"""`pipetrain.train` and `pipetrain.resume`."""

import os
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.host import unmet
from pipetrain.pipeline.load import PipelineError, dump, load_plan
from pipetrain.pipeline.merge import plural_key
from pipetrain.pipeline.overrides import dropped_by
from pipetrain.pipeline.plan import Plan
from pipetrain.stats.reader import has_record, read_record
from pipetrain.stats.record import Record
from pipetrain.stats.run import LastBatch, Run, open_run
from pipetrain.training import folder as files
from pipetrain.training import nested
from pipetrain.training.attempt import Attempt
from pipetrain.training.log import Log
from pipetrain.training.processes.world import World
from pipetrain.training.progress import Progress
from pipetrain.training.resuming import live
from pipetrain.training.resuming.changes import Change, changes_between, moves_the_end, refuse_fixed
from pipetrain.training.stops import Interrupted

Location = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]

_last_batch: dict[Path, LastBatch] = {}


def train(
    pipeline: Location | Mapping[str, Any],
    *,
    out: Location | None = None,
    overrides: Overrides | None = None,
    resume: bool = False,
) -> Run:
    """Train a pipeline, given as a file or a dict, into the folder `out`.

    `overrides` maps dotted keys to values. With `resume`, a run already in `out` goes on, unless
    it has finished. After a signal the run saves, and KeyboardInterrupt or SystemExit is raised.
    """
    source = pipeline if isinstance(pipeline, Mapping) else Path(pipeline)
    return _result(train_plan(load_plan(source, overrides or ()), out, resume))


def resume(folder: Location, *, overrides: Overrides | None = None) -> Run:
    """Go on with a run. Each override is applied and recorded, or refused by name."""
    return _result(resume_folder(folder, overrides))


def _result(folder: Path) -> Run:
    run = open_run(folder)
    run.last_batch = _last_batch.pop(folder, None)
    return run


def train_plan(plan: Plan, out: Location | None, resume: bool = False) -> Path:
    world = World.join()
    log = Log(quiet=not world.leads)
    with ExitStack() as stack:

        def claim() -> tuple[Path, bool]:
            if resume and out is None:
                raise InputError("--resume needs --out, to know which run to go on with")
            folder = (
                files.new_folder(plan.name) if out is None else Path(out).expanduser().absolute()
            )
            stack.enter_context(files.claimed(folder))
            going_on = resume and has_record(folder) and not files.clear_false_start(plan, folder)
            if not going_on:
                files.refuse_to_overwrite(folder)
                files.refuse_to_mix(plan, folder)
            return folder, going_on

        folder, going_on = world.by_leader(claim)
        if going_on:
            _go_on(lambda: _with_copied_code(plan, folder, log), folder, log, world, insist=False)
        else:
            _train(Attempt(plan, folder, log, None, world))
    return folder


def resume_folder(location: Location, overrides: Overrides | None) -> Path:
    world = World.join()
    with ExitStack() as stack:

        def claim() -> Path:
            folder = existing_run(location)
            stack.enter_context(files.claimed(folder))
            if not (folder / files.PIPELINE_FILE).exists():
                text = read_record(folder).attributes["pipeline"]
                files.write(folder / files.PIPELINE_FILE, text.encode())
            return folder

        folder, log = world.by_leader(claim), Log(quiet=not world.leads)
        _go_on(lambda: stored_plan(folder, overrides), folder, log, world, insist=True)
    return folder


def existing_run(location: Location) -> Path:
    folder = Path(location).expanduser().absolute()
    if not has_record(folder):
        raise InputError(f"{location} is not a run's folder: it has no stats.h5")
    return folder


def stored_plan(
    folder: Path, overrides: Overrides | None, stand_ins: Mapping[str, Any] | None = None
) -> Plan:
    """`stand_ins` take the place of live objects that are no longer at hand."""
    overrides = overrides or {}
    dropped = tuple(f"{'.'.join(plural_key(key))}." for key in dropped_by(overrides))
    objects = live.latest.get(folder, stand_ins or {})
    kept = {key: each for key, each in objects.items() if not f"{key}.".startswith(dropped)}
    settings = [overrides] if isinstance(overrides, str) else overrides
    try:
        return load_plan(
            folder / files.PIPELINE_FILE,
            {**kept, **settings} if isinstance(settings, Mapping) else [kept, *settings],
        )
    except PipelineError as error:
        used = read_record(folder).attributes.get("plugins", {})
        raise PipelineError(*error.mistakes, *unmet(used.values())) from None


def _with_copied_code(plan: Plan, folder: Path, log: Log) -> Plan:
    """A job that is requeued must not pick up edits that were meant for the next experiment."""
    edited = files.edited_since_copied(plan, folder)
    if not edited:
        return plan
    log.say(f"{edited[0]} has changed since the run began. The run goes on with its own copy.")
    files.copy_code(plan, folder)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=".toml") as file:
        file.write(dump(plan.resolved).encode())
        file.flush()
        return replace(load_plan(file.name, plan.live), locate=plan.locate)


def _go_on(load: Callable[[], Plan], folder: Path, log: Log, world: World, insist: bool) -> None:
    with world.together():
        plan, record = load(), read_record(folder)
        changes = changes_between(record.attributes["pipeline"], dump(plan.resolved))
        keys = ", ".join(change.key for change in changes)
        finished = record.attributes["status"] == "finished"
        finished = finished and not _has_more_to_do(plan, record, changes)
        if insist or not finished:
            refuse_fixed(plan, changes)
        if finished and changes and insist:
            raise InputError(
                f"{folder} has finished, so {keys} would have no effect; set a longer run.length"
            )
    if finished:
        log.say(f"{folder} has finished already." + (f" Not applied: {keys}." if changes else ""))
    else:
        _train(Attempt(plan, folder, log, record, world))


def _has_more_to_do(plan: Plan, record: Record, changes: Sequence[Change]) -> bool:
    progress = Progress(**record.attributes["progress"])
    return moves_the_end(changes) and progress.passed(plan.run.length) < 1


def _train(attempt: Attempt) -> None:
    run = attempt.run
    live.latest.clear()
    _last_batch.clear()
    live.latest[run.facts.folder] = run.plan.live
    try:
        attempt.train()
    except Interrupted as stop:
        size = run.facts.world.size
        same_count = f" --nproc {size}" if size > 1 else ""
        if size > int(os.environ.get("LOCAL_WORLD_SIZE", size)):
            same_count = ", under torchrun as before"
        run.facts.log.say(
            f"Stopped and saved after step {run.view.step}. "
            f"Go on with: pipetrain resume {run.facts.folder}{same_count}"
        )
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stop.number) from None
    if (batch := run.view.batch) is not None:
        parts = LastBatch(batch.input, batch.target, run.view.output)
        _last_batch[run.facts.folder] = nested.map_tensors(lambda each: each.cpu(), parts)
