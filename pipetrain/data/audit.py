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

_LOPSIDED = 3


def audit(data: PreparedData, settings: SplitSettings) -> dict[str, Any]:
    """The detail of the `audit` event. A test split that is still to be loaded is not in it."""
    with data.looking():
        found = _audit(data, settings)
    found["also_in_train"] |= dict.fromkeys(data.info.sizes.keys() - data.splits.keys())
    return found


def _audit(data: PreparedData, settings: SplitSettings) -> dict[str, Any]:
    info, train = data.info, data.splits["train"]
    sizes = {name: size for name, size in info.sizes.items() if name in data.splits}
    found: dict[str, Any] = {"sizes": sizes, "task": info.task}
    has_labels = info.task == "classification" and info.target_shape == ()
    if has_labels and data.to_device.class_targets and _labels_at_hand(data.splits):
        found["class_counts"] = dict(zip(info.classes, info.class_counts, strict=True))
    if not isinstance(train, IndexedSplit):
        found["resumes_exactly"] = train.saves_state
    held_out = [name for name in data.splits if name != "train"]
    found |= _leaks(data.assignment, held_out) | field_leaks.field_leaks(data.assignment, settings)
    found["doubts"] = id_doubts(found, settings) | found["doubts"]
    for name, copies in _copies_in_streams(data.splits).items():
        found["also_in_train"][name] = copies
        found["doubts"][name] = (
            f"at least {copies['count']:,} of its samples are copies of training samples, and "
            "beside a stream they cannot be left out"
        )
    return found


def id_doubts(found: Mapping[str, Any], settings: SplitSettings) -> dict[str, str]:
    """By split, from what `field_leaks` found, unless `[split]` says that ids may be shared."""
    if settings.group is not None or settings.time or (found.get("split_by") or {}).get("time"):
        return {}
    return {
        split: f'{leak["count"]:,} of its samples have a "{name}" that train has too; to leave '
        f'them out set split.group = "{name}", or to allow it, split.group = false'
        for name, splits in found.get("shared_ids", {}).items()
        for split, leak in splits.items()
    }


def describe_audit(found: Mapping[str, Any]) -> Iterator[str]:
    sizes = ", ".join(
        f"{name} {'a stream' if size is None else format(size, ',')}"
        for name, size in found["sizes"].items()
    )
    yield f"Samples: {sizes}." + _balance(found.get("class_counts"))
    yield from _about_leaks(found.get("left_out", {}), found.get("doubts", {}))
    yield from field_leaks.describe(found)
    if found.get("resumes_exactly") is False:
        yield (
            "The train stream has no state_dict, so a resume reads it again up to where it was. "
            "That is exact only if it gives the same samples each time."
        )


def about_split(found: Mapping[str, Any], split: str) -> Iterator[str]:
    """For one that was loaded after the others."""
    left_out, doubts = (
        {name: it for name, it in found[key].items() if name == split}
        for key in ("left_out", "doubts")
    )
    yield from _about_leaks(left_out, doubts)
    if left_out and split not in found["sizes"]:
        yield f"No {split} sample is left to score."


def _about_leaks(left_out: overlap.LeftOut, doubts: Mapping[str, str]) -> Iterator[str]:
    yield from overlap.describe(left_out)
    for split, doubt in doubts.items():
        yield f"The {split} score is not shown to be held out: {doubt}."


def _balance(counts: Mapping[str, int] | None) -> str:
    if not counts:
        return ""
    rare, common = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[rare] == counts[common]:
        return f" {len(counts)} classes, with {counts[rare]:,} training samples each."
    text = (
        f' {len(counts)} classes, with from {counts[rare]:,} ("{rare}") to {counts[common]:,} '
        f'("{common}") training samples.'
    )
    lopsided = counts[common] >= _LOPSIDED * counts[rare]
    return text + (' See loader.balance, and the loss\'s weight = "balanced".' if lopsided else "")


def _labels_at_hand(splits: Mapping[str, Split]) -> bool:
    return all(
        each.stated_targets is not None or type(each.dataset) is list for each in splits.values()
    )


def _leaks(assignment: Assignment, held_out: list[str]) -> dict[str, Any]:
    sample_hashes, split = assignment.sample_hashes, assignment.split
    doubts = overlap.doubts(sample_hashes, split)
    if (known := assignment.sample_match) is not None:
        unsure = {
            SPLITS[code] for code in {*split[known.unsure(sample_hashes)].tolist()} if code > TRAIN
        }
        for name in held_out:
            if doubt := known.doubt or (name in unsure and known.why_unsure):
                doubts.setdefault(
                    name, f"the first weights may have trained on its samples, since {doubt}"
                )
    return {
        "also_in_train": {name: _also_in_train(assignment, name) for name in held_out},
        "few_inputs": bool((split > TRAIN).any()) and sample_hashes.has_few_inputs,
        "left_out": assignment.left_out,
        "doubts": doubts,
    }


def _copies_in_streams(splits: Mapping[str, Split]) -> dict[str, Any]:
    """Among the first samples of streams. It stops the run if a split shows nothing else.

    Reading ahead changes the random draws of a train or test stream, so that is not done for this.
    """
    train = splits["train"]
    is_unread = isinstance(train, StreamSplit) and not train.was_scanned
    if is_unread or not any(isinstance(each, StreamSplit) for each in splits.values()):
        return {}
    heads: dict[str, Split] = {}
    for name, each in splits.items():
        if isinstance(each, IndexedSplit):
            heads[name] = each
        elif name == "valid" or each.was_scanned:
            heads[name] = IndexedSplit.of(each.head(HEAD_SAMPLES), each.collator)
    sample_hashes = SampleHashes(heads, labelled=False)
    cleaned = overlap.leave_out(sample_hashes, sample_hashes.source)
    cleaned.require_samples(sample_hashes)
    found = {name: it.get(overlap.COPIES_OF_TRAIN) for name, it in cleaned.left_out.items()}
    return {name: copies for name, copies in found.items() if copies}


def _also_in_train(assignment: Assignment, name: str) -> dict[str, Any] | None:
    """Scored samples that have a training sample's input. None if they were not compared."""
    sample_hashes, trained = assignment.sample_hashes, assignment.split == TRAIN
    held = assignment.split == SPLITS.index(name)
    if not (held.any() and trained.any()):
        return None
    keys = [sample_hashes.items if sample_hashes.inputs is None else sample_hashes.inputs]
    found = overlap.sharing(keys, held, trained)
    if not found.any() and overlap.why_not_compared(sample_hashes, name, held):
        return None
    return overlap.count(sample_hashes, keys, found, trained)
