"""Decides each sample's split: by `[split]`, as stored, or avoiding a parent's training samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipetrain.data.splits.history import History, SampleMatch, enough_are_unseen
from pipetrain.data.splits.inherited import InheritedData
from pipetrain.data.splits.overlap import LeftOut, leave_out
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.split import SplitMaker
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Mask, StoredSplits


@dataclass(frozen=True)
class Assignment:
    """The split of each sample of the data."""

    sample_hashes: SampleHashes
    split: Codes
    notes: Sequence[str] = ()
    sample_match: SampleMatch | None = None
    """In a warm start, how the parent run used these samples."""
    parent_notes: Sequence[str] = ()
    left_out: LeftOut = field(default_factory=dict)

    def to_store(self, run_id: str) -> StoredSplits:
        samples = self.sample_hashes.to_store(self.split)
        if self.sample_match is None:
            return StoredSplits(run_id, samples)
        samples = replace(samples, inherited=self.sample_match.earlier_split == TRAIN)
        if (
            maybe_trained := self.sample_match.maybe_trained(self.sample_hashes)
            & (self.split > TRAIN)
        ).any():
            samples = replace(samples, unsure=maybe_trained)
        return StoredSplits(run_id, samples, self.sample_match.absent)


def assign(
    sample_hashes: SampleHashes, settings: SplitSettings, inherited: InheritedData
) -> Assignment:
    if (
        inherited.history is not None
        and (stored := inherited.history.split_for(sample_hashes)) is not None
    ):
        return Assignment(sample_hashes, stored)
    split_maker = SplitMaker(sample_hashes, settings)
    if inherited.parent is None:
        result = Assignment(sample_hashes, split_maker.make(), split_maker.notes)
    else:
        result = _assign_warm_start(sample_hashes, settings, split_maker, inherited.parent)
    deduplicated = leave_out(sample_hashes, result.split)
    if not inherited.only_evaluates:
        deduplicated.require_samples(sample_hashes)
    return replace(result, split=deduplicated.split, left_out=deduplicated.left_out)


def _assign_warm_start(
    sample_hashes: SampleHashes, settings: SplitSettings, split_maker: SplitMaker, parent: History
) -> Assignment:
    """Holds out no sample that the parent's weights have trained on."""
    sample_match, requested = parent.match_samples(sample_hashes), split_maker.make()
    earlier, split = sample_match.earlier_split_by_group(sample_hashes), requested.copy()
    in_train, maybe_trained = (
        sample_hashes.source == TRAIN,
        sample_match.maybe_trained(sample_hashes),
    )
    unseen = (earlier > TRAIN) & in_train & ~maybe_trained
    if not split_maker.in_order and enough_are_unseen(unseen, (requested > TRAIN) & in_train):
        earlier[maybe_trained & in_train] = TRAIN
    # On the parent's own data and splits, nothing needs to move.
    if (leaks := (earlier == TRAIN) & (requested > TRAIN)).any():
        if leaks[in_train].any():
            parent_settings = parent.settings
            same_fold = (parent_settings.folds, parent_settings.fold or 1) == (
                settings.folds,
                settings.fold or 1,
            )
            same_fold = same_fold or not settings.folds
            split = split_maker.make_unseen(earlier, same_fold)
        split[leaks & ~in_train] = UNUSED
    notes = list(
        _describe(sample_match, requested, split, leaks & ~maybe_trained, leaks & maybe_trained)
    )
    return Assignment(sample_hashes, split, split_maker.notes, sample_match, notes)


def _describe(
    sample_match: SampleMatch, requested: Codes, split: Codes, trained: Mask, maybe_trained: Mask
) -> Iterator[str]:
    if sample_match.changes and not sample_match.warning:
        changes = "; ".join(sample_match.changes)
        yield f"The data has changed since the parent's training: {changes}."
    if trained.any():
        yield (
            f"The weights have trained on {trained.sum():,} of the samples that would be held "
            "out, or on their groups, so those samples are not held out."
        )
    if maybe_trained.any():
        yield f"No new sample is held out: {sample_match.why_maybe_trained}."
    for code in (VALID, TEST):
        wanted, got = np.count_nonzero(requested == code), np.count_nonzero(split == code)
        if wanted and not got:
            yield f"That leaves no {SPLITS[code]} split. To get one, add new samples."
        elif got < wanted:
            yield f"That leaves {got:,} {SPLITS[code]} samples of {wanted:,}."
