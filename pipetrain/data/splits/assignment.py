"""Decides each sample's split: by `[split]`, as the run stored it, or around a parent's samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipetrain.data.splits.history import History, Recognised, enough_are_sure
from pipetrain.data.splits.inherited import Carried
from pipetrain.data.splits.overlap import LeftOut, leave_out
from pipetrain.data.splits.sample_hashes import Identity
from pipetrain.data.splits.split import Carver
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Mask, StoredSplits


@dataclass(frozen=True)
class Assignment:
    """The split of each sample of the data."""

    identity: Identity
    split: Codes
    notes: Sequence[str] = ()
    recognised: Recognised | None = None
    """In a warm start, what the parent made of these samples."""
    about_parent: Sequence[str] = ()
    left_out: LeftOut = field(default_factory=dict)

    def to_store(self, run_id: str) -> StoredSplits:
        samples = self.identity.to_store(self.split)
        if self.recognised is None:
            return StoredSplits(run_id, samples)
        samples = replace(samples, inherited=self.recognised.was == TRAIN)
        if (unsure := self.recognised.unsure(self.identity) & (self.split > TRAIN)).any():
            samples = replace(samples, unsure=unsure)
        return StoredSplits(run_id, samples, self.recognised.absent)


def assign(identity: Identity, settings: SplitSettings, carried: Carried) -> Assignment:
    if carried.own is not None and (stored := carried.own.split_for(identity)) is not None:
        return Assignment(identity, stored)
    carver = Carver(identity, settings)
    if carried.parent is None:
        result = Assignment(identity, carver.carve(), carver.notes)
    else:
        result = _around_parent(identity, settings, carver, carried.parent)
    cleaned = leave_out(identity, result.split)
    if not carried.only_evaluates:
        cleaned.require_samples(identity)
    return replace(result, split=cleaned.split, left_out=cleaned.left_out)


def _around_parent(
    identity: Identity, settings: SplitSettings, carver: Carver, parent: History
) -> Assignment:
    """Holds out no sample that the parent's weights have trained on."""
    recognised, asked = parent.recognise(identity), carver.carve()
    was, split = recognised.by_group(identity), asked.copy()
    carved, unsure = identity.source == TRAIN, recognised.unsure(identity)
    sure = (was > TRAIN) & carved & ~unsure
    if not carver.in_order and enough_are_sure(sure, (asked > TRAIN) & carved):
        was[unsure & carved] = TRAIN
    # On the parent's own data and splits, nothing needs to move.
    if (leaks := (was == TRAIN) & (asked > TRAIN)).any():
        if leaks[carved].any():
            then = parent.settings
            same_fold = (then.folds, then.fold or 1) == (settings.folds, settings.fold or 1)
            same_fold = same_fold or not settings.folds
            split = carver.carve_around(was, same_fold)
        split[leaks & ~carved] = UNUSED
    notes = list(_in_words(recognised, asked, split, leaks & ~unsure, leaks & unsure))
    return Assignment(identity, split, carver.notes, recognised, notes)


def _in_words(
    recognised: Recognised, asked: Codes, split: Codes, trained: Mask, unsure: Mask
) -> Iterator[str]:
    if recognised.changes and not recognised.doubt:
        yield f"The data has changed since the parent's training: {'; '.join(recognised.changes)}."
    if trained.any():
        yield (
            f"The weights have trained on {trained.sum():,} of the samples that would be held "
            "out, or on their groups, so those samples are not held out."
        )
    if unsure.any():
        yield f"No new sample is held out: {recognised.why_unsure}."
    for code in (VALID, TEST):
        wanted, got = np.count_nonzero(asked == code), np.count_nonzero(split == code)
        if wanted and not got:
            yield f"That leaves no {SPLITS[code]} split. To get one, add new samples."
        elif got < wanted:
            yield f"That leaves {got:,} {SPLITS[code]} samples of {wanted:,}."
