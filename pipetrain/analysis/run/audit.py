"""What the audit of a run's splits found, and what it could not check."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipetrain.analysis.formatting import join_words
from pipetrain.records.record import Record

HELD_OUT = ("valid", "test")


def latest_audit(record: Record) -> Mapping[str, Any] | None:
    """The last audit event. A test split that is loaded after training adds a second one."""
    audits = [event["detail"] for event in record.events_of("audit")]
    return audits[-1] if audits else None


def describe_leaks(record: Record) -> Iterator[str]:
    """A sentence for each known leak between train and a held-out split."""
    audit = latest_audit(record) or {}
    copies = {} if audit.get("few_inputs") else audit.get("also_in_train", {})
    for split, shared in copies.items():
        if shared and shared["count"]:
            yield f"{shared['count']:,} of the {split} samples are also in train."
    for name, splits in audit.get("shared_ids", {}).items():
        for split, shared in splits.items():
            count = shared["count"]
            yield f'{count:,} of the {split} samples have a "{name}" that is in train too.'
    if dates := audit.get("shuffled_dates"):
        yield (
            f"The rows have a date ({join_words(dates)}) and were split at random, so the model "
            "trained on later rows than it is scored on."
        )
    for name, splits in audit.get("earlier_dates", {}).items():
        for split, count in splits.items():
            yield f'{count:,} of the {split} rows are no later by "{name}" than train\'s last.'


def describe_split(record: Record) -> str:
    """The group or time column of the split, and how many samples the audit left out."""
    audit = latest_audit(record) or {}
    by = audit.get("split_by") or {}
    parts = [f'by time, on "{by["time"]}"'] if by.get("time") is not None else []
    parts += [f'in groups by "{by["group"]}"'] if by.get("group") is not None else []
    parts += [
        f"{left_out['count']:,} left out of {split}, as {reason}"
        for split, reasons in audit.get("left_out", {}).items()
        for reason, left_out in reasons.items()
    ]
    return "; ".join(parts)


def held_out_warnings(record: Record) -> Iterator[str]:
    """A sentence for each reason why a score is not shown to be held out."""
    if record.attributes.get("held_out") is False:  # The record is from `pipetrain evaluate`.
        notes = record.attributes.get("notes", ())
        yield " ".join(["The scores are not shown to be held out.", *notes])
    splits_by_reason: dict[str, list[str]] = {}
    for split, reason in _unverified_splits(record).items():
        splits_by_reason.setdefault(reason, []).append(split)
    for reason, splits in splits_by_reason.items():
        yield f"The {join_words(splits)} scores are not shown to be held out: {reason}."


def _unverified_splits(record: Record) -> Mapping[str, str]:
    """For each split that is not shown to be held out, the reason."""
    audit, sizes = latest_audit(record), record.attributes.get("data", {}).get("sizes", {})
    if audit is None:
        return {}
    if "doubts" in audit:
        return dict(audit["doubts"])
    # Earlier releases recorded only what they had compared.
    compared, inherited = audit.get("also_in_train", {}), record.attributes.get("warm_start") or {}
    return {
        split: inherited.get("doubt") or "the samples were not compared with train's"
        for split in HELD_OUT
        if split in sizes and (inherited.get("doubt") or compared.get(split) is None)
    }
