"""A checkpoint that is on its way to the disk, and what the record says of it meanwhile.

The record claims a file only once it is there. So that a kill in between loses neither a resume
point nor the step of a best, the record first notes what is about to be written.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipetrain.stats.record import Record
from pipetrain.training.checkpoint import files as checkpoints

ATTRIBUTE = "pending_checkpoint"


@dataclass
class Pending:
    """The record stores these fields by name. Paths are relative to the run's folder."""

    step: int
    time: float
    reason: str
    paths: list[str]
    resume_point: str | None

    def events(
        self, folder: Path, path: str, timings: Callable[[], dict[str, float]]
    ) -> list[dict[str, Any]]:
        """What the record says once `path` is there: nothing, if it is the usual link last.pt."""
        first, detail = self.paths[0], {"path": path, "reason": self.reason}
        with suppress(OSError):
            files = [checkpoints.newest(folder / each) for each in (first, path)]
            if path != first and files[0].samefile(files[1]):
                detail["link_to"] = first
        if "link_to" in detail and path == checkpoints.LAST != self.resume_point:
            return []
        event = {"step": self.step, "time": self.time, "kind": "checkpoint"}
        return [event | {"detail": detail | timings()}]

    def added_to(self, points: dict[str, int], path: str) -> dict[str, int]:
        return points | {path: self.step} if path == self.resume_point else points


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
        if saved and (saved.get("run_id"), saved["step"]) == (attributes["run_id"], pending.step):
            points = attributes.get("resume_points", {})
            attributes["resume_points"] = pending.added_to(points, path)
            if path not in recorded:
                events += pending.events(folder, path, lambda: {"seconds": 0})
    return replace(record, attributes=attributes, events=events)
