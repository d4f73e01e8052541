"""What a fork takes over from its parent: the record so far, the splits, and checkpoints."""

import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows
from pipetrain.checkpoints import files as checkpoints
from pipetrain.diagnostics.fork.rebuild import StepState
from pipetrain.diagnostics.replay.history import checkpoints_before, events_up_to
from pipetrain.diagnostics.replay.run_copy import RunCopy, copy_checkpoint
from pipetrain.records import weights
from pipetrain.records.paths import (
    BEST_CHECKPOINT,
    CHECKPOINT_SUFFIX,
    CHECKPOINTS_FOLDER,
    FORK_CHECKPOINT,
)
from pipetrain.records.record import Record, joined
from pipetrain.records.segments import segment_of
from pipetrain.records.splits import read_splits, write_splits
from pipetrain.training.saving import best


def inherit(
    run_copy: RunCopy, state: StepState, folder: Path, name: str
) -> tuple[Record, list[str]]:
    """Writes the files into `folder`. Gives the record, and notes on missing checkpoints."""
    parent, step, run_id = run_copy.record, state.saved["step"], uuid.uuid4().hex
    with suppress(InputError):  # As on a resume, only a warm start needs the splits.
        splits = read_splits(run_copy.source, parent.attributes["run_id"])
        write_splits(folder, replace(splits, run_id=run_id))

    events = events_up_to(parent, step, state.checkpoint)
    # A reporter's state may say where the parent reports to, which the fork must leave alone.
    components = state.saved["components"]
    kept = {key: value for key, value in components.items() if not key.startswith("reporters.")}
    saved: dict[str, Any] = state.saved | {"run_id": run_id, "components": kept}
    bests, notes = _copy_best_checkpoints(run_copy, replace(parent, events=events), saved, folder)
    if saved.get("best") and bests.get(BEST_CHECKPOINT) != saved["best"]["step"]:
        saved["best"] = {}
    checkpoints.write(folder / FORK_CHECKPOINT, saved)

    attributes = segment_of(run_copy.history, step).attributes | {
        "name": name,
        "run_id": run_id,
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "status": "paused",
        "pipeline": saved["pipeline"],
        "progress": saved["progress"],
        "resume_points": {FORK_CHECKPOINT: step},
    }
    attributes.pop("reopened_at", None)
    if saved["rows_before_end"] is not None and len(parent.tables["train"]) > step:
        attributes["reopened_at"] = step  # The parent had ended here, and dropped its closing rows.
    record = replace(
        _rows_up_to(parent, state),
        attributes=attributes,
        events=[_without_missing_path(event, bests) for event in events],
    )
    if weights.ATTRIBUTE in attributes:
        best.set_in(record, saved.get("best", {}))
    add_event(record, "checkpoint", path=FORK_CHECKPOINT, reason="request", seconds=0.0)
    return record, notes


def add_event(record: Record, kind: str, **detail: Any) -> None:
    progress = record.attributes["progress"]
    event = {"step": progress["step"], "time": progress["seconds"], "kind": kind, "detail": detail}
    record.events.append(event)


def _rows_up_to(parent: Record, state: StepState) -> Record:
    """The parent's rows, with their timings. Rebuilt rows complete an interrupted validation."""
    step, counts, rebuilt = state.saved["step"], state.saved["rows"], state.rebuilt or Record()

    def rows_of(table: str) -> Rows:
        rows = parent.tables[table]
        rows = rows[rows["step"] <= step] if step else rows[:0]
        missing = rebuilt.tables.get(table, rows)[len(rows) : counts.get(table, 0)].copy()
        missing["time"] = state.saved["progress"]["seconds"]
        return joined([rows, missing]) if len(missing) else rows

    completed = replace(
        parent,
        tables={table: rows_of(table) for table in parent.tables},
        arrays=parent.arrays | rebuilt.arrays,
        samples=parent.samples | rebuilt.samples,
    )
    return completed.rewound(counts, step)


def _copy_best_checkpoints(
    run_copy: RunCopy, record: Record, saved: dict[str, Any], folder: Path
) -> tuple[dict[str, int], list[str]]:
    """Gives the step of each file that was copied, and notes on those that are gone.

    The default saver keeps each best score under its file's name. Where those weights are gone, it
    must forget the score too, or the fork might end with no best checkpoint at all.
    """
    steps = {name: step for step, name in checkpoints_before(record, saved["step"] + 1)}
    copied, notes = {}, []
    for key, scores in saved["components"].items():
        if not (key.startswith("savers.") and isinstance(scores, dict)):
            continue
        for file in [entry for entry in scores if str(entry).endswith(CHECKPOINT_SUFFIX)]:
            name = f"{CHECKPOINTS_FOLDER}/{file}"
            if checkpoint := _find_best(run_copy, name, steps.get(name)):
                checkpoints.write(folder / name, checkpoint | {"run_id": saved["run_id"]})
                copied[name] = checkpoint["step"]
                continue
            del scores[file]
            if name in steps:
                notes.append(
                    f"The parent no longer has its {file} of step {steps[name]}, so the fork's "
                    f"will be the best after step {saved['step']}."
                )
    return copied, notes


def _find_best(run_copy: RunCopy, name: str, step: int | None) -> dict[str, Any] | None:
    """The file that the rebuild wrote, or else any of the parent's checkpoints of that step."""
    if step is None:
        return None
    if (run_copy.folder / name).exists():
        return checkpoints.read(run_copy.folder / name)
    record, copy = run_copy.record, run_copy.folder / f"copy{CHECKPOINT_SUFFIX}"
    files = [
        run_copy.source / path
        for saved_at, path in checkpoints_before(record, step + 1)
        if saved_at == step
    ]
    return next(filter(None, (copy_checkpoint(file, copy, record, step) for file in files)), None)


def _without_missing_path(event: dict[str, Any], files: dict[str, int]) -> dict[str, Any]:
    detail = event["detail"]
    if event["kind"] != "checkpoint" or files.get(detail.get("path")) == event["step"]:
        return event
    return event | {"detail": {key: value for key, value in detail.items() if key != "path"}}
