"""What may be said of a run that has no findings: what was checked, and what could not be."""

from collections.abc import Iterator, Sequence

from pipetrain.analysis.doubts import audit_of, doubts
from pipetrain.analysis.findings.baselines import Baseline, results, scored_splits
from pipetrain.analysis.findings.setback import fall_of
from pipetrain.analysis.losses import loss_edits
from pipetrain.analysis.wording import listed
from pipetrain.records.record import Record


def unchecked(record: Record, baselines: Sequence[Baseline]) -> Iterator[str]:
    """A clause for each thing that stands in the way of "Nothing looks wrong"."""
    scored, found = scored_splits(record), results(baselines)
    if not scored:
        yield "there is no held-out score of these weights"
    elif audit_of(record) is None:
        yield "there is no audit of the splits"
    elif any(doubts(record)):
        yield "the scores are not shown to be held out"
    if unknown := [split for split in scored if split not in found]:
        yield f"what a constant answer scores on {listed(unknown)} is not known"
    if close := [split for split in scored if found.get(split, "better") != "better"]:
        yield f"on {listed(close)}, the score cannot be told from a constant answer's"
    if (record.attributes.get("task") or {}).get("assumed"):
        yield "see what is said of the task"
    if edits := loss_edits(record):
        yield f"the loss was changed after step {edits[-1][0]}, so its rise and fall are not judged"
    if (fall := fall_of(record)) and not fall.is_clear:
        yield f"{fall}, which so few samples cannot tell from noise"


def verdict(gaps: Sequence[str], baselines: Sequence[Baseline], is_finished: bool) -> str:
    so_far = "" if is_finished else " so far"
    beaten = [it for it, result in results(baselines).items() if result == "better"]
    checked = f"the {listed(beaten)} answers beat a constant one" if beaten else ""
    if not gaps:
        return f"Nothing looks wrong{so_far}. The audit found no leak, and {checked}."
    return f"No fault was found{so_far}{checked and ', and '}{checked}. But {'; '.join(gaps)}."
