"""Puts a built run at its starting point: step 0, or its latest valid checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.api.restoring import with_new_loss
from pipetrain.build.builder import Builder
from pipetrain.build.error_context import error_context
from pipetrain.checkpoints import files as checkpoints
from pipetrain.checkpoints.encoding import decode, whole_models
from pipetrain.data.audit import audit, describe_audit
from pipetrain.data.prepare import PreparedData
from pipetrain.data.splits.fingerprint import fingerprint
from pipetrain.data.splits.history import History
from pipetrain.pipeline.changes import changes_since
from pipetrain.records import run_folder
from pipetrain.records.paths import JOURNAL_FILE, LAST_CHECKPOINT, STATS_FILE
from pipetrain.records.record import Record
from pipetrain.records.splits import StoredSplits
from pipetrain.training.reporting import provenance
from pipetrain.training.saving import best, live_objects, pending, set_aside
from pipetrain.training.saving.changes import moves_the_end, restore_with
from pipetrain.training.saving.warm_start import Parent
from pipetrain.training.state import RunState


@dataclass
class StartingPoint:
    """The record that a session continues, and what it must write before its first step."""

    record: Record
    events: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    rows_before_end: dict[str, int] | None = None
    damaged: list[Path] = field(default_factory=list)
    to_set_aside: list[Path] = field(default_factory=list)
    """Valid checkpoints that the run would overwrite."""
    ahead: tuple[Path, int] | None = None
    """The latest resume point whose rows the record lacks, with its step."""
    saved: dict[str, Any] | None = None
    """The checkpoint to resume from, until it is restored."""
    splits: StoredSplits | None = None
    """A new run's splits, until they are written."""
    best_file: best.StartingBest = field(default_factory=best.StartingBest)
    in_scratch: bool = False
    """Whether the folder is a temporary copy of the run's, for a replay or a fork."""


def from_scratch(state: RunState, parent: Parent | None) -> StartingPoint:
    weight_notes = _load_initial_weights(state, parent)
    with state.data.inspecting():
        attributes = provenance.origin(state) | provenance.environment(state)
    notes = [*state.data.inherited_notes, *weight_notes, *state.data.notes]
    events = [("start", {}), *(("note", {"message": note}) for note in notes)]
    start, assignment = StartingPoint(Record(attributes), events), state.data.assignment
    if Rule.BEST_WEIGHTS.applies(state.data.reading_version):
        best.set_in(start.record, {})
    if not state.strategy.is_rank0:
        return start
    with error_context(state.plan, state.plan.data):
        start.splits = assignment.to_store(attributes["run_id"])
        found = audit(state.data, state.plan.split)
    if parent is not None and assignment.sample_match is not None:
        start.splits = replace(start.splits, parent=parent.schema)
        attributes["warm_start"] = {
            "run_id": parent.saved.get("run_id"),
            "step": parent.saved.get("step"),
            "doubt": assignment.sample_match.warning,
        }
    events.append(("audit", found))
    for line in (*state.data.notes, *describe_audit(found)):
        state.log.say(line)
    return start


def find_checkpoint(builder: Builder, record: Record) -> StartingPoint:
    """Called before the models are built, so that they can skip loading pretrained weights."""
    start = StartingPoint(pending.with_finished_writes(builder.folder, record))
    start.saved = _latest_checkpoint(builder, start)
    builder.restored_models = whole_models(start.saved) if start.saved else ()
    return start


def from_record(state: RunState, start: StartingPoint) -> StartingPoint:
    record, saved, start.saved = start.record, start.saved, None
    say, attributes = state.log.say, record.attributes
    if attributes["data_fingerprint"] != state.data.fingerprint:
        state.parts.data = _with_original_attributes(state, saved)
    if attributes["data_fingerprint"] != state.data.fingerprint:
        raise _data_has_changed(state, record)
    changes = changes_since(saved["pipeline"] if saved else attributes["pipeline"], state.plan)
    changes += live_objects.edits(state, attributes)
    counts: dict[str, int] = {}
    new_loss = saved is not None and best.has_new_loss(state, saved, changes)
    if saved is None:
        _refuse_to_start_again(state, record, start)
        _load_initial_weights(state, Parent.open(state.plan))
    else:
        with with_new_loss(new_loss):
            restore_with(state, saved, changes)
        counts, start.rows_before_end = saved["rows"], saved["rows_before_end"]
        if moves_the_end(changes) or attributes.get("reopened_at") == saved["step"]:
            counts = _reopen(state, start) or counts

    step = state.progress.step
    if state.strategy.is_rank0:
        start.damaged = set_aside.with_hard_links(state.folder, start.damaged)
        start.to_set_aside = set_aside.checkpoints_to_set_aside(
            state.folder, record, step, start.damaged
        )
    say(f"Resuming {state.view.name} " + (f"after step {step}." if step else "from the beginning."))
    start.record = record.rewound(counts, step)
    start.events.append(("resume", {"previous_status": attributes["status"]}))
    for change in changes:
        say(f"Changed {change}.")
        start.events.append(("change", change._asdict()))
    if Rule.BEST_WEIGHTS.applies(state.data.reading_version) and state.strategy.is_rank0:
        start.best_file = best.starting_best(state, record, saved or {}, new_loss, start.in_scratch)
        best.set_in(start.record, start.best_file.best)
    environment = provenance.environment(state)
    for key, new in environment.items():
        if (old := attributes.get(key)) != new:
            say(f"{key} was {old} and is now {new}, so results may differ in their last bits.")
            start.events.append(("change", {"key": key, "old": old, "new": new}))
    points = attributes.get("resume_points", {})
    start.record.attributes |= environment
    start.record.attributes["resume_points"] = {
        name: saved_step for name, saved_step in points.items() if saved_step <= step
    }
    return start


def with_current_code(state: RunState, start: StartingPoint) -> Record:
    """Copies the local code into the run's folder, and notes its hashes in the record."""
    attributes, code = start.record.attributes, run_folder.copy_code(state.plan, state.folder)
    for name, old in attributes.get("code", {}).items():
        if code.get(name, old) != old:
            state.log.say(f"{name} has been edited since the last attempt.")
            start.events.append(("change", {"key": name, "old": old, "new": code[name]}))
    options = live_objects.recorded_options(state, attributes)
    attributes |= {"pipeline": state.pipeline, "code": code, "live_optimizers": options}
    if "resume_points" in attributes:  # A resume has had the warning below.
        return start.record
    for source in state.plan.code.files.values():
        if b"__file__" in source.read_bytes():
            state.log.say(
                f"{source.name} uses __file__, but a resume runs the copy in the run's folder. "
                "To find a file that lies beside it, take an option annotated Path."
            )
    return start.record


def _latest_checkpoint(builder: Builder, start: StartingPoint) -> dict[str, Any] | None:
    points: dict[str, int] = start.record.attributes.get("resume_points", {})
    latest = _read_if_usable(builder, start, LAST_CHECKPOINT)
    for name in sorted(points, key=points.__getitem__, reverse=True):
        if name != LAST_CHECKPOINT and (latest is None or points[name] > latest["step"]):
            latest = _read_if_usable(builder, start, name) or latest
    return latest


def _read_if_usable(builder: Builder, start: StartingPoint, name: str) -> dict[str, Any] | None:
    path = builder.folder / name
    if not path.exists():
        return None
    try:
        saved = checkpoints.read(path)
    except checkpoints.Damaged as error:
        builder.log.say(f"{error}. Trying the one before it.", "warning")
        start.events.append(("damaged_checkpoint", {"path": name, "error": str(error)}))
        start.damaged.append(path)
        return None
    if saved.get("run_id") != start.record.attributes["run_id"]:
        builder.log.say(f"{path} is another run's. Trying the one before it.", "warning")
        return None
    if not set_aside.lacks_rows(start.record, saved):
        return saved
    start.ahead = start.ahead or (path, saved["step"])
    builder.log.say(f"{path} is ahead of the records. Trying the one before it.", "warning")
    return None


def _reopen(state: RunState, start: StartingPoint) -> dict[str, int] | None:
    """Undoes the end of a finished run that is made longer. Returns the row counts to keep."""
    progress = state.progress
    counts = start.rows_before_end
    progress.stop_reason = None
    if counts is None:
        return None
    kept = start.record.tables["valid"][: counts["valid"]]
    progress.validation, progress.validated_step = None, int(kept["step"].max(initial=0))
    for split, recorder in state.recorders.items():
        if split != "train":
            recorder.new_pass()
    start.rows_before_end = None
    start.record.attributes["reopened_at"] = progress.step
    return counts


def _refuse_to_start_again(state: RunState, record: Record, start: StartingPoint) -> None:
    if start.ahead is not None:
        path, step = start.ahead
        raise InputError(
            f"{path} is from step {step}, but the records end at step "
            f"{len(record.tables['train'])}, and no earlier checkpoint is left. If the run was "
            f"copied, copy {STATS_FILE} and {JOURNAL_FILE} again. Otherwise start a new run with "
            f"run.weights set to this run's folder, or move {path.parent} away to train again."
        )
    lost = record.attributes["status"] == "finished" and not start.damaged
    if lost or live_objects.have_state(state):
        raise InputError(
            f"{state.folder} has no sound checkpoint to go on from; start a new run instead"
        )


def _load_initial_weights(state: RunState, parent: Parent | None) -> list[str]:
    lines = parent.load_into(state) if parent else []
    for line in lines:
        state.log.say(line)
    return lines


def _with_original_attributes(state: RunState, saved: Mapping[str, Any] | None) -> PreparedData:
    """Undoes what the run's hooks had set on a live dataset, and fingerprints it again."""
    data = state.data
    if data.kept is None or saved is None:
        return data
    originals = saved["components"]["data:train"]["originals"]
    data.kept.changes.load(decode(originals, state.device))
    _, *settings = data.fingerprint.partition(" ")
    with data.inspecting():
        return replace(data, fingerprint="".join([fingerprint(data.splits), *settings]))


def _data_has_changed(state: RunState, record: Record) -> InputError:
    history = History.read(state.folder, record.attributes)
    changes = history.match_samples(state.data.assignment.sample_hashes).changes or [
        "its splits differ"
    ]
    paths = [str(option) for option in state.plan.data.options.values() if isinstance(option, Path)]
    where = f"In {', '.join(paths)}" if paths else "Changed"
    return InputError(
        f"{state.plan.locate('data')}: the data has changed since the run began. {where}: "
        f"{'; '.join(changes)}. Put it back, or start a new run with run.weights set to this "
        "run's folder."
    )
