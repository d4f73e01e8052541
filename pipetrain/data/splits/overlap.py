"""Leaves out valid and test samples that train has too, or warns that it cannot check."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.data.splits.fields import has_field
from pipetrain.data.splits.groups import isin
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Hashes, Mask

_EXAMPLES = 3
COPIES_OF_TRAIN, COPIES_OF_VALID = "copies of train", "copies of valid"
GROUPS_OF_TRAIN = "groups of train"
_PHRASES = {
    COPIES_OF_TRAIN: "are copies of training samples",
    COPIES_OF_VALID: "are copies of valid samples",
    GROUPS_OF_TRAIN: "are of groups that train has too",
}

LeftOut = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""By split and cause: a `count` and some `examples`."""


@dataclass(frozen=True)
class Deduplicated:
    """Each sample's split, once no held-out split repeats an earlier one."""

    split: Codes
    left_out: LeftOut = field(default_factory=dict)

    def require_samples(self, sample_hashes: SampleHashes) -> None:
        for name, causes in self.left_out.items():
            if (self.split == SPLITS.index(name)).any():
                continue
            described = " ".join(_describe_cause(name, *cause) for cause in causes.items())
            advice = f"Remove them from train, or give other {name} samples"
            if GROUPS_OF_TRAIN in causes:
                advice += (
                    f'. If the splits are meant to share their "{sample_hashes.group_by}", set '
                    "split.group = false"
                )
            raise InputError(f"no {name} sample is left to score. {described} {advice}")


def leave_out(sample_hashes: SampleHashes, split: Codes) -> Deduplicated:
    """Keeps each sample only in the first split that has it."""
    if not Rule.DROP_TRAIN_OVERLAP.applies():
        return Deduplicated(split)
    split, left_out = split.copy(), dict[str, dict[str, Any]]()
    for code in (VALID, TEST):
        if is_train_itself(sample_hashes, SPLITS[code]):
            continue
        for cause, keys, earlier in _comparisons(sample_hashes, split, code):
            held_out, others = split == code, split == earlier
            shared = sharing_a_key(keys, held_out, others)
            # Many data sets have one held-out split, and give it as both. `doubts` says so.
            if shared.any() and not (cause == COPIES_OF_VALID and shared[held_out].all()):
                counted = count(sample_hashes, keys, shared, others, cause)
                left_out.setdefault(SPLITS[code], {})[cause] = counted
                split[shared] = UNUSED
    return Deduplicated(split, left_out)


def leak_warnings(sample_hashes: SampleHashes, split: Codes) -> dict[str, str]:
    """For each split whose score cannot be shown to be held out, the reason."""
    warnings = {}
    for code in (VALID, TEST):
        name, held_out = SPLITS[code], split == code
        if not held_out.any() and (
            name in sample_hashes.indexed or name not in sample_hashes.source_splits
        ):
            continue
        if warning := why_not_compared(sample_hashes, name, held_out) or _still_shared(
            sample_hashes, split, code
        ):
            warnings[name] = warning
    return warnings


def why_not_compared(sample_hashes: SampleHashes, name: str, held_out: Mask) -> str | None:
    """Why training samples, or their groups, would go unnoticed among a split's samples."""
    is_from_train = held_out.any() and (sample_hashes.source[held_out] == TRAIN).all()
    if not is_from_train and is_train_itself(sample_hashes, name):
        return "it is the training data itself"
    if "train" not in sample_hashes.indexed or not (is_from_train or name in sample_hashes.indexed):
        return "a stream's samples cannot all be compared with the other splits'"
    group = (
        sample_hashes.group_by if sample_hashes.split_by.is_default and not is_from_train else None
    )
    if group is not None and not has_field(sample_hashes.indexed[name], group):
        return f'its samples have no "{group}", so they may be of groups that were trained on'
    if sample_hashes.why_no_inputs:
        cause = sample_hashes.why_no_inputs
    elif not is_from_train and not sample_hashes.is_comparable(name):
        cause = "a dataset augments them at random"
    else:
        return None
    return (
        f"its samples were not compared with train's, since {cause}; give the datasets "
        "`sample_keys`"
    )


def is_train_itself(sample_hashes: SampleHashes, name: str) -> bool:
    """Whether this split is the whole train split in the same order, as in a quick test of code."""
    if name not in sample_hashes.source_splits:
        return False
    if name not in sample_hashes.indexed or "train" not in sample_hashes.indexed:
        return (
            sample_hashes.source_splits[name].dataset
            is sample_hashes.source_splits["train"].dataset
        )
    if len(sample_hashes.indexed[name]) != len(sample_hashes.indexed["train"]):
        return False
    # Samples that are drawn at random, whatever their index, all have one hash.
    inputs = sample_hashes.inputs if sample_hashes.is_comparable(name) else sample_hashes.copies
    keys, source = sample_hashes.items if inputs is None else inputs, sample_hashes.source
    return np.array_equal(keys[source == SPLITS.index(name)], keys[source == TRAIN])


def copy_keys(sample_hashes: SampleHashes) -> list[Hashes]:
    """Columns of hashes. Samples that agree in any column are copies of each other."""
    keys = sample_hashes.items if sample_hashes.copies is None else sample_hashes.copies
    return [keys] if sample_hashes.originals is None else [keys, sample_hashes.originals]


def sharing_a_key(keys: list[Hashes], samples: Mask, others: Mask) -> Mask:
    """The `samples` that share a key with one of the `others`."""
    shared = np.zeros(len(samples), bool)
    for column in keys:
        shared[samples] |= isin(column[samples], column[others])
    return shared


def count(
    sample_hashes: SampleHashes,
    keys: list[Hashes],
    shared: Mask,
    others: Mask,
    cause: str = COPIES_OF_TRAIN,
) -> dict[str, Any]:
    """How many samples are `shared`, with a few examples."""
    examples = []
    relation = {COPIES_OF_VALID: "is valid's", GROUPS_OF_TRAIN: "goes with train's"}
    for number in np.flatnonzero(shared)[:_EXAMPLES]:
        same = np.any([column == column[number] for column in keys], axis=0) & others
        link = relation.get(cause, "is train's")
        examples.append(f"{sample_hashes.name(number)} {link} {sample_hashes.name(same.argmax())}")
    return {"count": int(shared.sum()), "examples": examples}


def describe(left_out: LeftOut) -> Iterator[str]:
    for name, causes in left_out.items():
        for cause, detail in causes.items():
            yield f"Left out: {_describe_cause(name, cause, detail)}"
        if name == "test":
            yield "Scores from elsewhere on this test set, such as a benchmark's, include them."


def _describe_cause(name: str, cause: str, detail: Mapping[str, Any]) -> str:
    examples = "; ".join(detail["examples"])
    return f"{detail['count']:,} of the {name} samples {_PHRASES[cause]} ({examples})."


def _comparisons(
    sample_hashes: SampleHashes, split: Codes, code: int
) -> Iterator[tuple[str, list[Hashes], int]]:
    """Each cause of a leak, with the keys that show it and the split that has them."""
    if "train" not in sample_hashes.indexed or not (split == code).any():
        return
    yield COPIES_OF_TRAIN, copy_keys(sample_hashes), TRAIN
    if sample_hashes.groups is not None:
        yield GROUPS_OF_TRAIN, [sample_hashes.groups], TRAIN
    if code == TEST and not is_train_itself(sample_hashes, "valid"):
        yield COPIES_OF_VALID, copy_keys(sample_hashes), VALID


def _still_shared(sample_hashes: SampleHashes, split: Codes, code: int) -> str | None:
    held_out = split == code
    for cause, keys, earlier in _comparisons(sample_hashes, split, code):
        if shared := np.count_nonzero(sharing_a_key(keys, held_out, split == earlier)):
            return f"{shared:,} of its samples {_PHRASES[cause]}"
    return None
