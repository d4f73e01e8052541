"""Which checkpoints and events led up to a step."""

from typing import Any

from pipetrain.records.paths import LAST_CHECKPOINT
from pipetrain.records.record import Record


def checkpoints_before(record: Record, step: int) -> list[tuple[int, str]]:
    """The step and path of each, latest first, without those that a resume went back from."""
    written: dict[str, int] = {}
    for event in record.events:
        # A fork keeps its parent's events, without the paths of files that it does not have.
        if event["kind"] == "checkpoint" and (path := event["detail"].get("path")):
            written[path] = event["step"]
        elif event["kind"] == "resume":
            written = {path: at for path, at in written.items() if at <= event["step"]}
    if written:  # It may be a link, of which no event tells.
        written.setdefault(LAST_CHECKPOINT, max(written.values()))
    return sorted(((at, path) for path, at in written.items() if at < step), reverse=True)


def events_up_to(record: Record, step: int, written: str | None) -> list[dict[str, Any]]:
    """Those that led to the state after `step`: a checkpoint's if it was `written`, or a row's."""
    events = record.events
    resumes = [index for index, event in enumerate(events) if event["kind"] == "resume"]
    if written is None:
        # Step 0 has no row, and goes with step 1.
        origins = [index for index in resumes if events[index]["step"] < max(step, 1)]
    else:
        origins = [
            index
            for index, event in enumerate(events)
            if (event["kind"], event["step"]) == ("checkpoint", step)
            and written in (LAST_CHECKPOINT, event["detail"].get("path"))
        ]
    first = max(origins, default=0)
    end = next((index for index in resumes if index > first), None)
    return events[:first] + [event for event in events[first:end] if event["step"] <= step]
