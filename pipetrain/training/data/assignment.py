"""Decides each sample's split: by `[split]`, as the run stored it, or around a parent's samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipetrain.pipeline.settings import SplitSettings
from pipetrain.stats.record import SPLITS
from pipetrain.stats.splits import TEST, TRAIN, UNUSED, VALID, Codes, StoredSplits
from pipetrain.training.data.history import History, Recognised
from pipetrain.training.data.identity import Identity
from pipetrain.training.data.split import Carver


@dataclass(frozen=True)
class Assignment:
    """The split of each sample of the data."""

    identity: Identity
    split: Codes
    notes: Sequence[str] = ()
    recognised: Recognised | None = None
    """In a warm start, what the parent made of these samples."""
    about_parent: Sequence[str] = ()

    def to_store(self, run_id: str) -> StoredSplits:
        samples = replace(self.identity.samples, split=self.split)
        if self.recognised is None:
            return StoredSplits(run_id, samples)
        samples = replace(samples, inherited=self.recognised.was == TRAIN)
        return StoredSplits(run_id, samples, self.recognised.absent)


def assign(
    identity: Identity, settings: SplitSettings, own: History | None, parent: History | None
) -> Assignment:
    """`own` is of a run that has begun, and `parent` of the weights that a new one starts from."""
    if own is not None and (stored := own.split_for(identity)) is not None:
        return Assignment(identity, stored)
    carver = Carver(identity, settings)
    asked = carver.carve()
    if parent is None:
        return Assignment(identity, asked, carver.notes)

    recognised = parent.recognise(identity)
    was, split = recognised.by_group(identity), asked.copy()
    # On the parent's own data and splits, nothing needs to move.
    if (leaks := (was == TRAIN) & (asked > TRAIN)).any():
        carved = identity.source == TRAIN
        if leaks[carved].any():
            then = parent.settings
            same_fold = (then.folds, then.fold or 1) == (settings.folds, settings.fold or 1)
            same_fold = same_fold or not settings.folds
            split = carver.carve_around(was, same_fold)
        split[leaks & ~carved] = UNUSED
    notes = list(_in_words(recognised, asked, split, int(leaks.sum())))
    if recognised.doubt and len(identity.apply(split)) > 1:
        notes.append(
            "The valid and test scores may be too good. It cannot be known whether the weights "
            f"have trained on those samples: {recognised.doubt}."
        )
    return Assignment(identity, split, carver.notes, recognised, notes)


def _in_words(recognised: Recognised, asked: Codes, split: Codes, leaks: int) -> Iterator[str]:
    if recognised.changes and not recognised.doubt:
        yield f"The data has changed since the parent's training: {'; '.join(recognised.changes)}."
    if leaks:
        yield (
            f"The weights have trained on {leaks:,} of the samples that would be held out, or on "
            "their groups, so those samples are not held out."
        )
    for code in (VALID, TEST):
        wanted, got = np.count_nonzero(asked == code), np.count_nonzero(split == code)
        if wanted and not got:
            yield f"That leaves no {SPLITS[code]} split. To get one, add new samples."
        elif got < wanted:
            yield f"That leaves {got:,} {SPLITS[code]} samples of {wanted:,}."
