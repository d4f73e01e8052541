"""A checkpoint that is being written, and what the record says of it meanwhile.

The record lists a file only once it is on disk. It also notes what is about to be written, so that
a kill between the two loses neither a resume point nor the step of a best.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipetrain.checkpoints import files as checkpoints
from pipetrain.records import weights
from pipetrain.records.paths import BEST_CHECKPOINT
from pipetrain.records.record import Record

ATTRIBUTE = "pending_checkpoint"


@dataclass
class PendingCheckpoint:
    """The record stores these fields by name. Paths are relative to the run's folder."""

    step: int
    time: float
    reason: str
    paths: list[str]
    resume_point: str | None

    def event(self, path: str, timings: Mapping[str, float]) -> dict[str, Any]:
        """The event to record once `path` is on disk."""
        detail = {"path": path, "reason": self.reason}
        if path != self.paths[0]:
            detail["copy_of"] = self.paths[0]
        event = {"step": self.step, "time": self.time, "kind": "checkpoint"}
        return event | {"detail": detail | dict(timings)}

    def added_to(self, points: dict[str, int], path: str) -> dict[str, int]:
        return points | {path: self.step} if path == self.resume_point else points


def complete_copies(folder: Path, record: Record) -> None:
    """Makes the copies that a kill cut short, so best.pt is never ahead of the resume point."""
    if not record.attributes.get(ATTRIBUTE):
        return
    pending = PendingCheckpoint(**record.attributes[ATTRIBUTE])
    first, *others = (folder / path for path in pending.paths)
    with suppress(checkpoints.Damaged):
        if _is_pending(checkpoints.read(first), pending, record):
            for path in others:
                checkpoints.duplicate(first, path)


def _is_pending(saved: Mapping[str, Any], pending: PendingCheckpoint, record: Record) -> bool:
    """Compares the time too, since an abandoned attempt may have left a file of that step."""
    identity = (saved.get("run_id"), saved["step"], saved["progress"]["seconds"])
    return identity == (record.attributes["run_id"], pending.step, pending.time)


def with_finished_writes(folder: Path, record: Record) -> Record:
    """The record, plus the files that reached the disk just before a kill."""
    if not record.attributes.get(ATTRIBUTE):
        return record
    attributes: dict[str, Any] = record.attributes | {ATTRIBUTE: {}}
    events = list(record.events)
    pending = PendingCheckpoint(**record.attributes[ATTRIBUTE])
    recorded = [
        event["detail"].get("path")
        for event in events
        if (event["kind"], event["step"], event["time"])
        == ("checkpoint", pending.step, pending.time)
    ]
    for path in pending.paths:
        saved = checkpoints.peek(folder / path)
        if saved and _is_pending(saved, pending, record):
            points = attributes.get("resume_points", {})
            attributes["resume_points"] = pending.added_to(points, path)
            if path not in recorded:
                events.append(pending.event(path, {"seconds": 0}))
            if path == BEST_CHECKPOINT and "best" in saved:
                attributes[weights.ATTRIBUTE] = saved["best"]
    return replace(record, attributes=attributes, events=events)
