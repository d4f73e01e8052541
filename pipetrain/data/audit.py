"""What is worth knowing about the data before step 1: sizes, class balance, and leaks."""

from collections.abc import Iterator, Mapping
from typing import Any

from pipetrain.data.prepare import PreparedData
from pipetrain.data.samples import HEAD_SAMPLES, IndexedSplit, Split, StreamSplit
from pipetrain.data.splits import field_leaks, overlap
from pipetrain.data.splits.assignment import Assignment
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TRAIN

_IMBALANCE_RATIO = 3


def audit(data: PreparedData, settings: SplitSettings) -> dict[str, Any]:
    """The detail of the `audit` event. It leaves out a test split that is not yet loaded."""
    with data.inspecting():
        report = _audit(data, settings)
    report["also_in_train"] |= dict.fromkeys(data.info.sizes.keys() - data.splits.keys())
    return report


def _audit(data: PreparedData, settings: SplitSettings) -> dict[str, Any]:
    info, train = data.info, data.splits["train"]
    sizes = {name: size for name, size in info.sizes.items() if name in data.splits}
    report: dict[str, Any] = {"sizes": sizes, "task": info.task}
    has_labels = info.task == "classification" and info.target_shape == ()
    if has_labels and data.to_device.class_targets and _labels_are_listed(data.splits):
        report["class_counts"] = dict(zip(info.classes, info.class_counts, strict=True))
    if not isinstance(train, IndexedSplit):
        report["resumes_exactly"] = train.saves_state
    held_out = [name for name in data.splits if name != "train"]
    report |= _leaks(data.assignment, held_out) | field_leaks.field_leaks(data.assignment, settings)
    report["doubts"] = shared_id_warnings(report, settings) | report["doubts"]
    for name, copies in _copies_in_streams(data.splits).items():
        report["also_in_train"][name] = copies
        report["doubts"][name] = (
            f"at least {copies['count']:,} of its samples are copies of training samples, and "
            "beside a stream they cannot be left out"
        )
    return report


def shared_id_warnings(report: Mapping[str, Any], settings: SplitSettings) -> dict[str, str]:
    """By split, a warning about ids that train has too, unless `[split]` allows that."""
    if settings.group is not None or settings.time or (report.get("split_by") or {}).get("time"):
        return {}
    return {
        split: f'{leak["count"]:,} of its samples have a "{name}" that train has too; to leave '
        f'them out set split.group = "{name}", or to allow it, split.group = false'
        for name, splits in report.get("shared_ids", {}).items()
        for split, leak in splits.items()
    }


def describe_audit(report: Mapping[str, Any]) -> Iterator[str]:
    sizes = ", ".join(
        f"{name} {'a stream' if size is None else format(size, ',')}"
        for name, size in report["sizes"].items()
    )
    yield f"Samples: {sizes}." + _describe_balance(report.get("class_counts"))
    yield from _describe_leaks(report.get("left_out", {}), report.get("doubts", {}))
    yield from field_leaks.describe(report)
    if report.get("resumes_exactly") is False:
        yield (
            "The train stream has no state_dict, so a resume reads it again up to where it was. "
            "That is exact only if it gives the same samples each time."
        )


def describe_late_split(report: Mapping[str, Any], split: str) -> Iterator[str]:
    """The audit's lines for a split that was loaded after the others."""
    left_out, warnings = (
        {name: detail for name, detail in report[key].items() if name == split}
        for key in ("left_out", "doubts")
    )
    yield from _describe_leaks(left_out, warnings)
    if left_out and split not in report["sizes"]:
        yield f"No {split} sample is left to score."


def _describe_leaks(left_out: overlap.LeftOut, warnings: Mapping[str, str]) -> Iterator[str]:
    yield from overlap.describe(left_out)
    for split, warning in warnings.items():
        yield f"The {split} score is not shown to be held out: {warning}."


def _describe_balance(counts: Mapping[str, int] | None) -> str:
    if not counts:
        return ""
    rare, common = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[rare] == counts[common]:
        return f" {len(counts)} classes, with {counts[rare]:,} training samples each."
    text = (
        f' {len(counts)} classes, with from {counts[rare]:,} ("{rare}") to {counts[common]:,} '
        f'("{common}") training samples.'
    )
    is_imbalanced = counts[common] >= _IMBALANCE_RATIO * counts[rare]
    return text + (
        ' See loader.balance, and the loss\'s weight = "balanced".' if is_imbalanced else ""
    )


def _labels_are_listed(splits: Mapping[str, Split]) -> bool:
    return all(
        split.listed_targets is not None or type(split.dataset) is list for split in splits.values()
    )


def _leaks(assignment: Assignment, held_out: list[str]) -> dict[str, Any]:
    sample_hashes, split = assignment.sample_hashes, assignment.split
    warnings = overlap.leak_warnings(sample_hashes, split)
    if (sample_match := assignment.sample_match) is not None:
        suspect_splits = {
            SPLITS[code]
            for code in {*split[sample_match.maybe_trained(sample_hashes)].tolist()}
            if code > TRAIN
        }
        for name in held_out:
            if reason := sample_match.warning or (
                name in suspect_splits and sample_match.why_maybe_trained
            ):
                warnings.setdefault(
                    name, f"the first weights may have trained on its samples, since {reason}"
                )
    return {
        "also_in_train": {name: _also_in_train(assignment, name) for name in held_out},
        "few_inputs": bool((split > TRAIN).any()) and sample_hashes.is_low_cardinality,
        "left_out": assignment.left_out,
        "doubts": warnings,
    }


def _copies_in_streams(splits: Mapping[str, Split]) -> dict[str, Any]:
    """Finds copies of training samples among the first samples of streams.

    It stops the run if a split has nothing else. A train or test stream is not read ahead just for
    this, since that would change its random draws.
    """
    train = splits["train"]
    is_unread = isinstance(train, StreamSplit) and not train.was_scanned
    if is_unread or not any(isinstance(split, StreamSplit) for split in splits.values()):
        return {}
    heads: dict[str, Split] = {}
    for name, split in splits.items():
        if isinstance(split, IndexedSplit):
            heads[name] = split
        elif name == "valid" or split.was_scanned:
            heads[name] = IndexedSplit.of(split.head(HEAD_SAMPLES), split.collator)
    sample_hashes = SampleHashes(heads, labelled=False)
    deduplicated = overlap.leave_out(sample_hashes, sample_hashes.source)
    deduplicated.require_samples(sample_hashes)
    by_split = {
        name: causes.get(overlap.COPIES_OF_TRAIN) for name, causes in deduplicated.left_out.items()
    }
    return {name: copies for name, copies in by_split.items() if copies}


def _also_in_train(assignment: Assignment, name: str) -> dict[str, Any] | None:
    """The scored samples that have a training sample's input. None if they were not compared."""
    sample_hashes, trained = assignment.sample_hashes, assignment.split == TRAIN
    held_out = assignment.split == SPLITS.index(name)
    if not (held_out.any() and trained.any()):
        return None
    keys = [sample_hashes.items if sample_hashes.inputs is None else sample_hashes.inputs]
    shared = overlap.sharing_a_key(keys, held_out, trained)
    if not shared.any() and overlap.why_not_compared(sample_hashes, name, held_out):
        return None
    return overlap.count(sample_hashes, keys, shared, trained)
