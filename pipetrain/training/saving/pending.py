"""A checkpoint that is on its way to the disk, and what the record says of it meanwhile.

The record claims a file only once it is there. So that a kill in between loses neither a resume
point nor the step of a best, the record first notes what is about to be written.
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
class Pending:
    """The record stores these fields by name. Paths are relative to the run's folder."""

    step: int
    time: float
    reason: str
    paths: list[str]
    resume_point: str | None

    def event(self, path: str, timings: Mapping[str, float]) -> dict[str, Any]:
        """What the record says once `path` is there."""
        detail = {"path": path, "reason": self.reason}
        if path != self.paths[0]:
            detail["copy_of"] = self.paths[0]
        event = {"step": self.step, "time": self.time, "kind": "checkpoint"}
        return event | {"detail": detail | dict(timings)}

    def added_to(self, points: dict[str, int], path: str) -> dict[str, int]:
        return points | {path: self.step} if path == self.resume_point else points


def finish(folder: Path, record: Record) -> None:
    """Make the copies that a kill cut short, so that best.pt is never ahead of the resume point."""
    if not record.attributes.get(ATTRIBUTE):
        return
    pending = Pending(**record.attributes[ATTRIBUTE])
    first, *others = (folder / path for path in pending.paths)
    with suppress(checkpoints.Damaged):
        if _is_pending(checkpoints.read(first), pending, record):
            for path in others:
                checkpoints.duplicate(first, path)


def _is_pending(saved: Mapping[str, Any], pending: Pending, record: Record) -> bool:
    """An attempt that was gone back from may have left a file of the same step."""
    own = (saved.get("run_id"), saved["step"], saved["progress"]["seconds"])
    return own == (record.attributes["run_id"], pending.step, pending.time)


def settled(folder: Path, record: Record) -> Record:
    """With whatever reached the disk of a checkpoint that a kill kept from being recorded."""
    if not record.attributes.get(ATTRIBUTE):
        return record
    attributes: dict[str, Any] = record.attributes | {ATTRIBUTE: {}}
    events = list(record.events)
    pending = Pending(**record.attributes[ATTRIBUTE])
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
