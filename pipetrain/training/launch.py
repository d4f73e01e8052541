"""`pipetrain.train` and `pipetrain.resume`."""

import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.api.span import Span
from pipetrain.pipeline.load import dump, load_plan
from pipetrain.pipeline.plan import Plan
from pipetrain.stats.reader import has_record, read_record
from pipetrain.stats.record import Record
from pipetrain.stats.run import Run, open_run
from pipetrain.training import folder as files
from pipetrain.training.attempt import Attempt
from pipetrain.training.changes import Change, changes_between, refuse_fixed
from pipetrain.training.log import Log
from pipetrain.training.stops import Interrupted

Location = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]

# The latest run's live objects, so that a notebook can go on without passing them again.
_live: dict[Path, Mapping[str, Any]] = {}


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
    return train_plan(load_plan(source, overrides or ()), out, resume)


def train_plan(plan: Plan, out: Location | None, resume: bool = False) -> Run:
    if resume and out is None:
        raise InputError("--resume needs --out, to know which run to go on with")
    folder = files.new_folder(plan.name) if out is None else Path(out).expanduser().absolute()
    log = Log()
    with files.claimed(folder):
        if resume and has_record(folder):
            _go_on(_with_copied_code(plan, folder, log), folder, log, insist=False)
        else:
            files.refuse_to_overwrite(folder)
            _train(Attempt(plan, folder, log))
    return open_run(folder)


def resume(folder: Location, *, overrides: Overrides | None = None) -> Run:
    """Go on with a run. Each override is applied and recorded, or refused by name."""
    folder = existing_run(folder)
    with files.claimed(folder):
        if not (folder / files.PIPELINE_FILE).exists():
            text = read_record(folder).attributes["pipeline"]
            files.write(folder / files.PIPELINE_FILE, text.encode())
        _go_on(stored_plan(folder, overrides), folder, Log(), insist=True)
    return open_run(folder)


def existing_run(location: Location) -> Path:
    folder = Path(location).expanduser().absolute()
    if not has_record(folder):
        raise InputError(f"{location} is not a run's folder: it has no stats.h5")
    return folder


def stored_plan(folder: Path, overrides: Overrides | None) -> Plan:
    overrides = overrides or {}
    if isinstance(overrides, Mapping):
        overrides = {**_live.get(folder, {}), **overrides}
    return load_plan(folder / files.PIPELINE_FILE, overrides)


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
        return load_plan(file.name, plan.live)


def _go_on(plan: Plan, folder: Path, log: Log, insist: bool) -> None:
    record = read_record(folder)
    changes = changes_between(record.attributes["pipeline"], dump(plan.resolved))
    finished = record.attributes["status"] == "finished"
    if finished and not _has_more_to_do(plan, record, changes):
        keys = ", ".join(change.key for change in changes)
        if changes and insist:
            raise InputError(
                f"{folder} has finished, so {keys} would have no effect; set a longer run.length"
            )
        log.say(f"{folder} has finished already." + (f" Not applied: {keys}." if changes else ""))
        return
    refuse_fixed(plan, changes)
    _train(Attempt(plan, folder, log, record))


def _has_more_to_do(plan: Plan, record: Record, changes: Sequence[Change]) -> bool:
    if not any(change.key.startswith(("run.length", "schedules.")) for change in changes):
        return False
    rows, length = record.tables["train"], plan.run.length
    return not len(rows) or _done(record, length) < length.count


def _done(record: Record, length: Span) -> float:
    rows = record.tables["train"]
    if length.unit != "epochs":
        return float(rows[{"steps": "step", "seconds": "time"}.get(length.unit, "samples")][-1])
    size = record.attributes["data"]["sizes"]["train"]
    return float(rows["samples"][-1] / size if size else rows["epoch"][-1] - 1)


def _train(attempt: Attempt) -> None:
    run = attempt.run
    _live.clear()
    _live[run.facts.folder] = run.plan.live
    try:
        attempt.train()
    except Interrupted as stop:
        run.facts.log.say(
            f"Stopped and saved after step {run.view.step}. "
            f"Go on with: pipetrain resume {run.facts.folder}"
        )
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stop.number) from None
