"""`pipetrain.fork`. It makes a paused run with an edited pipeline, and a plain resume follows."""

import copy
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.api.span import Span
from pipetrain.build.stored_plan import (
    Location,
    Overrides,
    existing_run,
    latest_live_objects,
    stored_plan,
)
from pipetrain.data.loading.data_loaders import without_loader_defaults
from pipetrain.diagnostics.fork import overrides as changed
from pipetrain.diagnostics.fork.inherit import add_event, inherit
from pipetrain.diagnostics.fork.rebuild import state_after
from pipetrain.diagnostics.replay.scratch import Scratch, copy_code
from pipetrain.distributed.ddp import choose_strategy
from pipetrain.pipeline.changes import Change, changes_since, differences
from pipetrain.pipeline.load import dump
from pipetrain.pipeline.plan import Plan
from pipetrain.records import run_folder
from pipetrain.records.log import Log
from pipetrain.records.paths import CODE_FOLDER, FORK_STAGING_FOLDER, PIPELINE_FILE, STATS_FILE
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.record import Record
from pipetrain.records.run import Run
from pipetrain.records.stretches import Stretch, stretch_of, stretches
from pipetrain.records.writer import Writer
from pipetrain.toolkit.disk_errors import CHOOSE_OTHER_OUT, local_path, writing
from pipetrain.toolkit.files import rename
from pipetrain.training.launch import pause_span, resume
from pipetrain.training.saving.changes import refuse_fixed

_CHANGED_BY_TRAINING = ("models", "losses", "optimizers", "schedules", "step")


def fork(
    folder: Location,
    *,
    step: int,
    out: Location,
    overrides: Overrides | None = None,
    until: Span | str | None = None,
    quiet: bool = False,
) -> Run:
    """Make a new run in `out`, with the rows and state of `folder` up to `step`, and train it on.

    Each override is applied from the next step and recorded, or refused by name. The other
    arguments are as for `resume`. The run in `folder` is only read.
    """
    out, parent = local_path(out, "out"), existing_run(folder)
    kept = latest_live_objects.get(parent)
    try:
        made = branch(parent, step, out, overrides, pause_span(until), quiet)
        run = resume(out, overrides=made.live, until=until, quiet=quiet)
    finally:
        if kept is not None:  # For its next fork.
            latest_live_objects[parent] = kept
    made.warn_if_in_vain()
    return run


@dataclass(frozen=True)
class Branch:
    """A fork that is paused where it leaves its parent."""

    folder: Path
    parent: Record
    changes: Sequence[Change]
    live: Mapping[str, Any]
    """The live objects that its resume needs."""

    def warn_if_in_vain(self) -> None:
        """To be called once it has trained."""
        if said := changed.without_effect(self.parent, read_record(self.folder), self.changes):
            Log().say(said, "warning")


def branch(
    location: Location,
    step: int,
    out: Path,
    overrides: Overrides | None,
    until: Span | None,
    quiet: bool = False,
) -> Branch:
    if choose_strategy().world_size > 1:
        raise InputError("a fork is made in one process; pause it, and then resume it in several")
    source, log = existing_run(location), Log(quiet, warns=True)
    parent = read_record(source)
    last = len(parent.tables["train"])
    if not 0 <= step <= last:
        raise InputError(f"--step {step}: {location} has steps 0 to {last}")
    history, live, out = stretches(parent), _live_objects(source), out.absolute()
    with _staged(out, source) as staging:
        copy_code(source, staging)
        plan, changes = _plan(history, step, overrides, live, staging)
        later, at = list(_later_changes(history, step)), step
        if later and until is None and not any(map(changed.changes_training, changes)):
            # To equal its parent it makes the same changes, and a resume would know nothing of
            # those that are still to come. So it is rebuilt as far as the last of them.
            at, later = later[-1][0], []
            plan, changes = _plan(history, last, overrides, live, staging)
        changed.refuse_paths_into(plan, source)
        run_folder.refuse_to_touch_data(out, plan.resolved)

        needed = _for_the_rebuild(plan, changes) | live
        with Scratch.of(source, parent) as scratch:
            state = state_after(scratch, at, step, needed, log)
            record, notes = inherit(scratch, state, staging, out.name)
        del state  # It is as large as the model, which is about to be built again.
        changed.try_out(plan, stored_plan(staging, needed), changes, staging, record)

        notes += [f"At step {n} the parent changed {c}, and the fork does not." for n, c in later]
        for note in notes:
            log.say(note, "warning")
            add_event(record, "note", message=note)
        known = {key: parent.attributes[key] for key in ("name", "run_id")}
        record.attributes["forked_from"] = origin = known | {"path": str(source), "step": step}
        add_event(record, "fork", **origin)
        run_folder.copy_code(plan, staging)
        pipeline = dump(without_loader_defaults(plan))
        run_folder.write(staging / PIPELINE_FILE, pipeline.encode())
        Writer(staging, record).close("paused")
    return Branch(out, parent, changes, plan.live)


@contextmanager
def _staged(out: Path, source: Path) -> Iterator[Path]:
    """A folder for the fork's files, which move into `out` once they are all there."""
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{out} is in the parent's folder, which a fork leaves alone")
    run_folder.refuse_to_touch_data(out, source)
    staging = out / FORK_STAGING_FOLDER
    with run_folder.claimed(out), writing(out, CHOOSE_OTHER_OUT):
        if (out / PIPELINE_FILE).exists() and (staging / STATS_FILE).exists():
            _move_in(staging, out)  # A kill came in the middle of that.
        if has_record(out):
            advice = f"choose another folder, or go on with: {run_folder.resume_command(out)}"
            raise InputError(f"{out} already holds a run; {advice}")
        run_folder.refuse_to_overwrite(out)
        if (out / CODE_FOLDER).exists():
            raise InputError(f"a fork would overwrite {out / CODE_FOLDER}; choose another folder")
        shutil.rmtree(staging, ignore_errors=True)
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        _move_in(staging, out)


def _move_in(staging: Path, out: Path) -> None:
    """The pipeline goes first, to show that this has begun. The record, which makes a run, last."""
    order = {PIPELINE_FILE: -1, STATS_FILE: 1}
    for path in sorted(staging.iterdir(), key=lambda each: order.get(each.name, 0)):
        rename(path, out / path.name)
    staging.rmdir()


def _live_objects(source: Path) -> dict[str, Any]:
    """The parent's, if this process trained it. Those that training changes are copied."""
    objects = dict(latest_live_objects.get(source, {}))
    trained = {key: each for key, each in objects.items() if key.startswith(_CHANGED_BY_TRAINING)}
    return objects | copy.deepcopy(trained)


def _plan(
    history: Sequence[Stretch],
    step: int,
    overrides: Overrides | None,
    live: Mapping[str, Any],
    staging: Path,
) -> tuple[Plan, list[Change]]:
    """The parent's options for the step after `step`, with the changes that `overrides` make."""
    latest = {name: history[-1].pipeline.get(name) for name in ("data", "reporters")}
    tables = stretch_of(history, step + 1).pipeline | latest
    pipeline = dump({name: table for name, table in tables.items() if table})
    run_folder.write(staging / PIPELINE_FILE, pipeline.encode())
    plan = stored_plan(staging, overrides, live)
    changes = changes_since(pipeline, plan)
    refuse_fixed(plan, changes, forking=True)
    return plan, changes


def _later_changes(history: Sequence[Stretch], step: int) -> Iterator[tuple[int, Change]]:
    for before, stretch in pairwise(history):
        for change in differences("", before.pipeline, stretch.pipeline):
            if stretch.after > step and changed.changes_training(change):
                yield stretch.after, change


def _for_the_rebuild(plan: Plan, changes: Sequence[Change]) -> dict[str, Any]:
    """Of the overrides, those that only say where the parent's data and objects are now."""
    replaced = tuple(f"{change.key}." for change in changes)
    live = {key: each for key, each in plan.live.items() if not f"{key}.".startswith(replaced)}
    return live | {change.key: change.new for change in changes if change.key.startswith("data.")}
