"""Finds the samples that a run stored among the data as it is now, and says what has changed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pipetrain.data.splits.groups import Numbers, among, count_different
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Hashes, Mask, Samples
from pipetrain.toolkit.hashing import mix64

_EXAMPLES = 3
_MOST_COPIES_ON_AVERAGE = 4
_PHRASES = {
    "new": "new {}",
    "gone": "{} gone",
    "relabelled": "{} with another target",
    "moved": "{} moved to another of the data's splits",
}


@dataclass(frozen=True)
class Match:
    """Two tables of samples, paired one to one as far as they go."""

    then: Samples
    now: Samples
    partner: Numbers
    """For each sample now, its row in `then`, or -1."""

    @cached_property
    def was(self) -> Codes:
        """What each sample was used as. A copy of a sample counts as that sample."""
        used_as = self.then.used_as
        was = np.where(self.partner >= 0, used_as[self.partner], UNUSED).astype(np.int8)
        old, new = (identifying(each, self.then.identified_by) for each in (self.then, self.now))
        if old is not None and new is not None:
            for code in (VALID, TEST, TRAIN):
                was[among(new, old[used_as == code])] = code
        return was

    def were_unsure(self) -> Mask | bool:
        then, now = self.then, self.now
        if then.unsure is None or then.input is None or now.input is None:
            return False
        return among(now.input, then.input[then.unsure])

    def absent(self) -> Samples:
        """Samples that were trained on, and whose content the data no longer has."""
        gone = self.then.used_as == TRAIN
        gone[self.partner[self.partner >= 0]] = False
        old, new = (identifying(each, self.then.identified_by) for each in (self.then, self.now))
        if old is not None and new is not None:
            gone &= ~among(old, new)
        return self.then.select(gone)

    def changes(self) -> dict[str, Samples]:
        """The samples that each kind of change has touched."""
        then, now, paired = self.then, self.now, self.partner >= 0
        found = {
            "new": now.select(~paired),
            "gone": then.select(~np.isin(np.arange(len(then)), self.partner)),
            "relabelled": now.select(paired & (_targets(now) != _targets(then)[self.partner])),
            "moved": now.select(paired & (now.source != then.source[self.partner])),
        }
        return {kind: samples for kind, samples in found.items() if len(samples)}

    def describe(self) -> Iterator[str]:
        for kind, samples in self.changes().items():
            noun = "sample" if len(samples) == 1 else "samples"
            yield f"{len(samples):,} {_PHRASES[kind].format(noun)} ({examples(samples)})"
        if (np.diff(self.partner[self.partner >= 0]) < 0).any():
            yield "another order"


def match(then: Samples, now: Samples, taken: Mask | None = None) -> Match:
    """Pairs samples by content, so an edited sample is one that is gone and one that is new.

    The samples that are `taken` get no partner.
    """
    if then.target is None or now.target is None:
        then, now = replace(then, target=None), replace(now, target=None)
    then = replace(then, identified_by=then.identified_by or _identified_by(then))
    partner, unpaired = np.full(len(now), -1), np.ones(len(then), bool)

    def pairs(*columns: tuple[Hashes, Hashes]) -> tuple[Numbers, Numbers]:
        old = np.flatnonzero(unpaired)
        new = np.flatnonzero(partner < 0 if taken is None else (partner < 0) & ~taken)
        found = _one_to_one(
            _joined(*(each[old] for each, _ in columns)),
            _joined(*(each[new] for _, each in columns)),
        )
        return old[found[found >= 0]], new[found >= 0]

    names, targets = (_names(then), _names(now)), (_targets(then), _targets(now))
    if then.input is not None and now.input is not None:
        inputs = then.input, now.input
        rounds = [(inputs, targets, names), (inputs, targets), (inputs, names), (inputs,)]
        so_far = []
        for columns in rounds if then.identified_by == "input" else rounds[:-1]:
            old, new = pairs(*columns)
            partner[new], unpaired[old] = old, False
            so_far.append(partner.copy())
        # Among few different inputs, another file's rows pair up by chance.
        is_other = (partner < 0).any() and (then.used_as[unpaired] == TRAIN).any()
        if then.identified_by == "place" and is_other:
            partner = so_far[0]  # Those that kept their names too.
    return Match(then, now, partner)


def _identified_by(samples: Samples) -> str:
    """For a run that did not store it: "input", "input and target", or else "place"."""
    for way in ("input", "input and target"):
        keys = identifying(samples, way)
        if keys is not None and count_different(keys) * _MOST_COPIES_ON_AVERAGE >= len(keys):
            return way
    return "place"


def identifying(samples: Samples, way: str | None) -> Hashes | None:
    """Hashes that only copies of one sample share."""
    if samples.input is None or way == "place":
        return None
    return samples.input if way == "input" else _joined(samples.input, _targets(samples))


def examples(samples: Samples) -> str:
    few = samples.select(np.arange(min(len(samples), _EXAMPLES)))
    names = [
        f"{name} of {SPLITS[source]}" if few.name is None else name[:80]
        for name, source in zip(few.names(), few.source, strict=True)
    ]
    return ", ".join(names) + ", ..." * (len(samples) > _EXAMPLES)


def _targets(samples: Samples) -> Hashes:
    return np.zeros(len(samples), np.uint64) if samples.target is None else samples.target


def _places(samples: Samples) -> Hashes:
    return _joined(samples.source.astype(np.uint64), samples.index.astype(np.uint64))


def _names(samples: Samples) -> Hashes:
    if samples.name is None:
        return _places(samples)
    # Python's own hash will do, since these are never stored.
    return np.fromiter(map(hash, samples.name.tolist()), np.int64, len(samples)).view(np.uint64)


def _joined(*columns: Hashes) -> Hashes:
    total = columns[0]
    for column in columns[1:]:
        total = mix64(total) ^ column
    return total


def _one_to_one(old: Hashes, new: Hashes) -> Numbers:
    """For each of `new`, a place in `old` or -1. The third copy of a key gets its third copy."""
    old_order, new_order = old.argsort(kind="stable"), new.argsort(kind="stable")
    old, new = old[old_order], new[new_order]
    places = old.searchsorted(new) + np.arange(len(new)) - new.searchsorted(new)
    within = places < old.searchsorted(new, side="right")
    found = np.full(len(new), -1)
    found[new_order[within]] = old_order[places[within]]
    return found
