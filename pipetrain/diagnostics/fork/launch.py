"""`pipetrain.fork`. It makes a paused run with an edited pipeline, and then resumes that."""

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
from pipetrain.diagnostics.fork import overrides as fork_overrides
from pipetrain.diagnostics.fork.inherit import add_event, inherit
from pipetrain.diagnostics.fork.rebuild import state_after
from pipetrain.diagnostics.replay.run_copy import RunCopy, copy_code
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
from pipetrain.records.segments import Segment, segment_of, training_segments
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
    parents_objects = latest_live_objects.get(parent)
    try:
        paused = make_fork(parent, step, out, overrides, pause_span(until), quiet)
        run = resume(out, overrides=paused.live, until=until, quiet=quiet)
    finally:
        if parents_objects is not None:  # The parent's next fork needs them.
            latest_live_objects[parent] = parents_objects
    paused.warn_if_no_effect()
    return run


@dataclass(frozen=True)
class PausedFork:
    """A new fork, which has not yet trained past the step that it shares with its parent."""

    folder: Path
    parent: Record
    changes: Sequence[Change]
    live: Mapping[str, Any]
    """The live objects that its resume needs."""

    def warn_if_no_effect(self) -> None:
        """Call this after the fork has trained."""
        if warning := fork_overrides.no_effect_warning(
            self.parent, read_record(self.folder), self.changes
        ):
            Log().say(warning, "warning")


def make_fork(
    location: Location,
    step: int,
    out: Path,
    overrides: Overrides | None,
    until: Span | None,
    quiet: bool = False,
) -> PausedFork:
    if choose_strategy().world_size > 1:
        raise InputError("a fork is made in one process; pause it, and then resume it in several")
    source, log = existing_run(location), Log(quiet, warns=True)
    parent = read_record(source)
    last = len(parent.tables["train"])
    if not 0 <= step <= last:
        raise InputError(f"--step {step}: {location} has steps 0 to {last}")
    history, live, out = training_segments(parent), _live_objects(source), out.absolute()
    with _staged(out, source) as staging:
        copy_code(source, staging)
        plan, changes = _plan(history, step, overrides, live, staging)
        later, rebuilt_step = list(_later_changes(history, step)), step
        if later and until is None and not any(map(fork_overrides.changes_training, changes)):
            # A fork without changes must equal its parent, whose later changes a resume would not
            # make. So the fork is rebuilt up to the last of those changes.
            rebuilt_step, later = later[-1][0], []
            plan, changes = _plan(history, last, overrides, live, staging)
        fork_overrides.refuse_paths_into(plan, source)
        run_folder.refuse_to_touch_data(out, plan.resolved)

        locations = _overrides_for_rebuild(plan, changes) | live
        with RunCopy.of(source, parent) as run_copy:
            state = state_after(run_copy, rebuilt_step, step, locations, log)
            record, notes = inherit(run_copy, state, staging, out.name)
        del state  # It is as large as the model, which is about to be built again.
        fork_overrides.check_effective(
            plan, stored_plan(staging, locations), changes, staging, record
        )

        notes += [
            f"At step {changed_at} the parent changed {change}, and the fork does not."
            for changed_at, change in later
        ]
        for note in notes:
            log.say(note, "warning")
            add_event(record, "note", message=note)
        identity = {key: parent.attributes[key] for key in ("name", "run_id")}
        record.attributes["forked_from"] = origin = identity | {"path": str(source), "step": step}
        add_event(record, "fork", **origin)
        run_folder.copy_code(plan, staging)
        pipeline = dump(without_loader_defaults(plan))
        run_folder.write(staging / PIPELINE_FILE, pipeline.encode())
        Writer(staging, record).close("paused")
    return PausedFork(out, parent, changes, plan.live)


@contextmanager
def _staged(out: Path, source: Path) -> Iterator[Path]:
    """A folder for the fork's files, which move into `out` once they are all there."""
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{out} is in the parent's folder, which a fork leaves alone")
    run_folder.refuse_to_touch_data(out, source)
    staging = out / FORK_STAGING_FOLDER
    with run_folder.locked(out), writing(out, CHOOSE_OTHER_OUT):
        if (out / PIPELINE_FILE).exists() and (staging / STATS_FILE).exists():
            _move_in(staging, out)  # An earlier fork was killed while it moved them.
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
    """The pipeline goes first, to mark the move as begun. The record, which makes a run, last."""
    order = {PIPELINE_FILE: -1, STATS_FILE: 1}
    for path in sorted(staging.iterdir(), key=lambda file: order.get(file.name, 0)):
        rename(path, out / path.name)
    staging.rmdir()


def _live_objects(source: Path) -> dict[str, Any]:
    """The parent's live objects, if this process trained it. Any that train are copied."""
    objects = dict(latest_live_objects.get(source, {}))
    trained = {key: value for key, value in objects.items() if key.startswith(_CHANGED_BY_TRAINING)}
    return objects | copy.deepcopy(trained)


def _plan(
    history: Sequence[Segment],
    step: int,
    overrides: Overrides | None,
    live: Mapping[str, Any],
    staging: Path,
) -> tuple[Plan, list[Change]]:
    """The parent's options for the step after `step`, with the changes that `overrides` make."""
    latest = {name: history[-1].pipeline.get(name) for name in ("data", "reporters")}
    tables = segment_of(history, step + 1).pipeline | latest
    pipeline = dump({name: table for name, table in tables.items() if table})
    run_folder.write(staging / PIPELINE_FILE, pipeline.encode())
    plan = stored_plan(staging, overrides, live)
    changes = changes_since(pipeline, plan)
    refuse_fixed(plan, changes, forking=True)
    return plan, changes


def _later_changes(history: Sequence[Segment], step: int) -> Iterator[tuple[int, Change]]:
    for before, segment in pairwise(history):
        for change in differences("", before.pipeline, segment.pipeline):
            if segment.after > step and fork_overrides.changes_training(change):
                yield segment.after, change


def _overrides_for_rebuild(plan: Plan, changes: Sequence[Change]) -> dict[str, Any]:
    """The overrides that only say where the parent's data and live objects are."""
    replaced = tuple(f"{change.key}." for change in changes)
    live = {key: value for key, value in plan.live.items() if not f"{key}.".startswith(replaced)}
    return live | {change.key: change.new for change in changes if change.key.startswith("data.")}
