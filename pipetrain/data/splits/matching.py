"""Finds a run's stored samples in the current data, and says what has changed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from pipetrain.data.splits.groups import Ints, count_unique, isin
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Hashes, Mask, Samples
from pipetrain.toolkit.hashing import mix64

_EXAMPLES = 3
_MAX_MEAN_COPIES = 4
_PHRASES = {
    "new": "new {}",
    "gone": "{} gone",
    "relabelled": "{} with another target",
    "moved": "{} moved to another of the data's splits",
}


@dataclass(frozen=True)
class Match:
    """The stored and the current samples, paired one to one where possible."""

    stored: Samples
    current: Samples
    partner: Ints
    """For each current sample, its row in `stored`, or -1."""

    @cached_property
    def earlier_split(self) -> Codes:
        """Each current sample's earlier split. A copy of a sample counts as that sample."""
        used_as = self.stored.used_as
        earlier = np.where(self.partner >= 0, used_as[self.partner], UNUSED).astype(np.int8)
        old, new = (
            _identity_keys(samples, self.stored.identified_by)
            for samples in (self.stored, self.current)
        )
        if old is not None and new is not None:
            for code in (VALID, TEST, TRAIN):
                earlier[isin(new, old[used_as == code])] = code
        return earlier

    def was_maybe_trained(self) -> Mask | bool:
        stored, current = self.stored, self.current
        if stored.unsure is None or stored.input is None or current.input is None:
            return False
        return isin(current.input, stored.input[stored.unsure])

    def absent(self) -> Samples:
        """The training samples whose content is not in the current data."""
        gone = self.stored.used_as == TRAIN
        gone[self.partner[self.partner >= 0]] = False
        old, new = (
            _identity_keys(samples, self.stored.identified_by)
            for samples in (self.stored, self.current)
        )
        if old is not None and new is not None:
            gone &= ~isin(old, new)
        return self.stored.select(gone)

    def changes(self) -> dict[str, Samples]:
        """The samples that each kind of change has touched."""
        stored, current, paired = self.stored, self.current, self.partner >= 0
        by_kind = {
            "new": current.select(~paired),
            "gone": stored.select(~np.isin(np.arange(len(stored)), self.partner)),
            "relabelled": current.select(
                paired & (_targets(current) != _targets(stored)[self.partner])
            ),
            "moved": current.select(paired & (current.source != stored.source[self.partner])),
        }
        return {kind: samples for kind, samples in by_kind.items() if len(samples)}

    def describe(self) -> Iterator[str]:
        for kind, samples in self.changes().items():
            noun = "sample" if len(samples) == 1 else "samples"
            yield f"{len(samples):,} {_PHRASES[kind].format(noun)} ({_examples(samples)})"
        if (np.diff(self.partner[self.partner >= 0]) < 0).any():
            yield "another order"


def match(stored: Samples, current: Samples, taken: Mask | None = None) -> Match:
    """Pairs samples by content, so an edited sample is one that is gone and one that is new.

    The samples that are `taken` get no partner.
    """
    if stored.target is None or current.target is None:
        stored, current = replace(stored, target=None), replace(current, target=None)
    stored = replace(stored, identified_by=stored.identified_by or _identified_by(stored))
    partner, unpaired = np.full(len(current), -1), np.ones(len(stored), bool)

    def pairs(*columns: tuple[Hashes, Hashes]) -> tuple[Ints, Ints]:
        old = np.flatnonzero(unpaired)
        new = np.flatnonzero(partner < 0 if taken is None else (partner < 0) & ~taken)
        partners = _one_to_one(
            _joined(*(column[old] for column, _ in columns)),
            _joined(*(column[new] for _, column in columns)),
        )
        return old[partners[partners >= 0]], new[partners >= 0]

    names, targets = (_names(stored), _names(current)), (_targets(stored), _targets(current))
    if stored.input is not None and current.input is not None:
        inputs = stored.input, current.input
        rounds = [(inputs, targets, names), (inputs, targets), (inputs, names), (inputs,)]
        so_far = []
        for columns in rounds if stored.identified_by == "input" else rounds[:-1]:
            old, new = pairs(*columns)
            partner[new], unpaired[old] = old, False
            so_far.append(partner.copy())
        # With few distinct inputs, the rows of an unrelated file pair up by chance.
        is_other = (partner < 0).any() and (stored.used_as[unpaired] == TRAIN).any()
        if stored.identified_by == "place" and is_other:
            partner = so_far[0]  # Keep only the pairs whose names agree too.
    return Match(stored, current, partner)


def _identified_by(samples: Samples) -> str:
    """How samples are identified, for a run that did not store that."""
    for way in ("input", "input and target"):
        keys = _identity_keys(samples, way)
        if keys is not None and count_unique(keys) * _MAX_MEAN_COPIES >= len(keys):
            return way
    return "place"


def _identity_keys(samples: Samples, identified_by: str | None) -> Hashes | None:
    """Hashes that only copies of one sample share."""
    if samples.input is None or identified_by == "place":
        return None
    return samples.input if identified_by == "input" else _joined(samples.input, _targets(samples))


def _examples(samples: Samples) -> str:
    few = samples.select(np.arange(min(len(samples), _EXAMPLES)))
    names = [
        f"{name} of {SPLITS[source]}" if few.name is None else name[:80]
        for name, source in zip(few.names(), few.source, strict=True)
    ]
    return ", ".join(names) + ", ..." * (len(samples) > _EXAMPLES)


def _targets(samples: Samples) -> Hashes:
    return np.zeros(len(samples), np.uint64) if samples.target is None else samples.target


def _names(samples: Samples) -> Hashes:
    if samples.name is None:
        return _joined(samples.source.astype(np.uint64), samples.index.astype(np.uint64))
    # Python's own hash will do, since these are never stored.
    return np.fromiter(map(hash, samples.name.tolist()), np.int64, len(samples)).view(np.uint64)


def _joined(*columns: Hashes) -> Hashes:
    return reduce(lambda total, column: mix64(total) ^ column, columns)


def _one_to_one(old: Hashes, new: Hashes) -> Ints:
    """For each key of `new`, an index into `old` or -1. A key's nth copy gets its nth copy."""
    old_order, new_order = old.argsort(kind="stable"), new.argsort(kind="stable")
    old, new = old[old_order], new[new_order]
    places = old.searchsorted(new) + np.arange(len(new)) - new.searchsorted(new)
    within = places < old.searchsorted(new, side="right")
    found = np.full(len(new), -1)
    found[new_order[within]] = old_order[places[within]]
    return found
