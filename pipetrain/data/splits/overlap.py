"""Valid and test samples that train has too: leaves them out, or says why that cannot be shown."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipetrain.api.errors import InputError
from pipetrain.api.reading import reading_version
from pipetrain.data.splits.fields import has_field
from pipetrain.data.splits.groups import among
from pipetrain.data.splits.sample_hashes import Identity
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
class Cleaned:
    """Each sample's split, once no held-out split repeats an earlier one."""

    split: Codes
    left_out: LeftOut = field(default_factory=dict)

    def require_samples(self, identity: Identity) -> None:
        for name, causes in self.left_out.items():
            if (self.split == SPLITS.index(name)).any():
                continue
            found = " ".join(_cause_in_words(name, *each) for each in causes.items())
            advice = f"Remove them from train, or give other {name} samples"
            if GROUPS_OF_TRAIN in causes:
                advice += (
                    f'. If the splits are meant to share their "{identity.group_by}", set '
                    "split.group = false"
                )
            raise InputError(f"no {name} sample is left to score. {found} {advice}")


def leave_out(identity: Identity, split: Codes) -> Cleaned:
    """A sample is used in the first split that has it."""
    if reading_version() < 3:  # Stored runs keep their splits.
        return Cleaned(split)
    split, left_out = split.copy(), dict[str, dict[str, Any]]()
    for code in (VALID, TEST):
        if is_train_itself(identity, SPLITS[code]):
            continue
        for cause, keys, earlier in _comparisons(identity, split, code):
            held, others = split == code, split == earlier
            found = sharing(keys, held, others)
            # Many data sets have one held-out split, and give it as both. `doubts` says so.
            if found.any() and not (cause == COPIES_OF_VALID and found[held].all()):
                counted = count(identity, keys, found, others, cause)
                left_out.setdefault(SPLITS[code], {})[cause] = counted
                split[found] = UNUSED
    return Cleaned(split, left_out)


def doubts(identity: Identity, split: Codes) -> dict[str, str]:
    """For each split whose score cannot be shown to be held out, the reason."""
    found = {}
    for code in (VALID, TEST):
        name, held = SPLITS[code], split == code
        if not held.any() and (name in identity.indexed or name not in identity.given):
            continue
        if doubt := why_not_compared(identity, name, held) or _still_shared(identity, split, code):
            found[name] = doubt
    return found


def why_not_compared(identity: Identity, name: str, held: Mask) -> str | None:
    """Why training samples, or their groups, would go unnoticed among these samples of a split."""
    is_carved = held.any() and (identity.source[held] == TRAIN).all()
    if not is_carved and is_train_itself(identity, name):
        return "it is the training data itself"
    if "train" not in identity.indexed or not (is_carved or name in identity.indexed):
        return "a stream's samples cannot all be compared with the other splits'"
    group = identity.group_by if identity.split_by.is_default and not is_carved else None
    if group is not None and not has_field(identity.indexed[name], group):
        return f'its samples have no "{group}", so they may be of groups that were trained on'
    if identity.why_no_inputs:
        cause = identity.why_no_inputs
    elif not is_carved and not identity.is_comparable(name):
        cause = "a dataset augments them at random"
    else:
        return None
    return (
        f"its samples were not compared with train's, since {cause}; give the datasets "
        "`sample_keys`"
    )


def is_train_itself(identity: Identity, name: str) -> bool:
    """Whether the data gives train again, whole and in order, as a trial of the code often does."""
    if name not in identity.given:
        return False
    if name not in identity.indexed or "train" not in identity.indexed:
        return identity.given[name].dataset is identity.given["train"].dataset
    if len(identity.indexed[name]) != len(identity.indexed["train"]):
        return False
    # Samples that are drawn at random, whatever their index, all have one hash.
    inputs = identity.inputs if identity.is_comparable(name) else identity.copies
    keys, source = identity.items if inputs is None else inputs, identity.source
    return np.array_equal(keys[source == SPLITS.index(name)], keys[source == TRAIN])


def same_samples(identity: Identity) -> list[Hashes]:
    """Samples that agree in any of these are copies of each other."""
    keys = identity.items if identity.copies is None else identity.copies
    return [keys] if identity.originals is None else [keys, identity.originals]


def sharing(keys: list[Hashes], samples: Mask, others: Mask) -> Mask:
    """Those of `samples` that share a key with one of the `others`."""
    found = np.zeros(len(samples), bool)
    for each in keys:
        found[samples] |= among(each[samples], each[others])
    return found


def count(
    identity: Identity, keys: list[Hashes], found: Mask, others: Mask, cause: str = COPIES_OF_TRAIN
) -> dict[str, Any]:
    examples = []
    relation = {COPIES_OF_VALID: "is valid's", GROUPS_OF_TRAIN: "goes with train's"}
    for number in np.flatnonzero(found)[:_EXAMPLES]:
        same = np.any([each == each[number] for each in keys], axis=0) & others
        link = relation.get(cause, "is train's")
        examples.append(f"{identity.name(number)} {link} {identity.name(same.argmax())}")
    return {"count": int(found.sum()), "examples": examples}


def in_words(left_out: LeftOut) -> Iterator[str]:
    for name, causes in left_out.items():
        for cause, found in causes.items():
            yield f"Left out: {_cause_in_words(name, cause, found)}"
        if name == "test":
            yield "Scores from elsewhere on this test set, such as a benchmark's, include them."


def _cause_in_words(name: str, cause: str, found: Mapping[str, Any]) -> str:
    examples = "; ".join(found["examples"])
    return f"{found['count']:,} of the {name} samples {_PHRASES[cause]} ({examples})."


def _comparisons(
    identity: Identity, split: Codes, code: int
) -> Iterator[tuple[str, list[Hashes], int]]:
    """Each cause of a leak, with the keys that show it and the split that has them."""
    if "train" not in identity.indexed or not (split == code).any():
        return
    yield COPIES_OF_TRAIN, same_samples(identity), TRAIN
    if identity.groups is not None:
        yield GROUPS_OF_TRAIN, [identity.groups], TRAIN
    if code == TEST and not is_train_itself(identity, "valid"):
        yield COPIES_OF_VALID, same_samples(identity), VALID


def _still_shared(identity: Identity, split: Codes, code: int) -> str | None:
    held = split == code
    for cause, keys, earlier in _comparisons(identity, split, code):
        if shared := np.count_nonzero(sharing(keys, held, split == earlier)):
            return f"{shared:,} of its samples {_PHRASES[cause]}"
    return None
