"""Which checkpoints and events led up to a step."""

from typing import Any

from pipetrain.records.paths import LAST_CHECKPOINT
from pipetrain.records.record import Record


def checkpoints_before(record: Record, step: int) -> list[tuple[int, str]]:
    """Each checkpoint's step and path, latest first, except those that a resume discarded."""
    written: dict[str, int] = {}
    for event in record.events:
        # A fork keeps its parent's events, without the paths of files that it does not have.
        if event["kind"] == "checkpoint" and (path := event["detail"].get("path")):
            written[path] = event["step"]
        elif event["kind"] == "resume":
            written = {
                path: saved_at for path, saved_at in written.items() if saved_at <= event["step"]
            }
    if written:  # last.pt may be a link, which has no event of its own.
        written.setdefault(LAST_CHECKPOINT, max(written.values()))
    return sorted(
        ((saved_at, path) for path, saved_at in written.items() if saved_at < step), reverse=True
    )


def events_up_to(record: Record, step: int, checkpoint: str | None) -> list[dict[str, Any]]:
    """The events that led to the state after `step`, as `checkpoint` or else the rows have it."""
    events = record.events
    resumes = [index for index, event in enumerate(events) if event["kind"] == "resume"]
    if checkpoint is None:
        # Step 0 has no row, and goes with step 1.
        origins = [index for index in resumes if events[index]["step"] < max(step, 1)]
    else:
        origins = [
            index
            for index, event in enumerate(events)
            if (event["kind"], event["step"]) == ("checkpoint", step)
            and checkpoint in (LAST_CHECKPOINT, event["detail"].get("path"))
        ]
    first = max(origins, default=0)
    end = next((index for index in resumes if index > first), None)
    return events[:first] + [event for event in events[first:end] if event["step"] <= step]
