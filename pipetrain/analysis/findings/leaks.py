"""The finding for held-out scores that training has had a part in."""

from pipetrain.analysis.doubts import leaks
from pipetrain.analysis.findings.finding import Finding
from pipetrain.records.record import Record


def leak(record: Record) -> Finding | None:
    if not (found := list(leaks(record))):
        return None
    return Finding(
        "leak",
        "The held-out scores may be too good",
        " ".join(found),
        "Train a new run in which copies, and samples with one id, share a split (split.group), "
        "and dated rows are split by time (split.time).",
    )
