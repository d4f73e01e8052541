"""`[split]`: takes a subset of the data, and holds out validation and test samples from train.

Samples are numbered consecutively through the data's own splits, so its train split comes first.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.data.samples import IndexedSplit
from pipetrain.data.splits import groups as grouping
from pipetrain.data.splits.constraints import Constraints, find_constraints
from pipetrain.data.splits.groups import Ints, count_unique
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.timeline import Timeline
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Hashes
from pipetrain.torch_utils import rng


class SplitMaker:
    """Gives each sample its split."""

    def __init__(self, sample_hashes: SampleHashes, settings: SplitSettings) -> None:
        splits, self._settings, self._hashes = sample_hashes.indexed, settings, sample_hashes
        self._stratify = sample_hashes.labelled and settings.stratify and settings.shuffle
        self.notes: list[str] = []
        # A stream cannot be divided, and nor can the splits that come with one.
        shares = (settings.train, settings.valid, settings.test, settings.subset, settings.folds)
        if len(splits) < len(sample_hashes.source_splits) and any(shares):
            raise InputError(
                "a stream cannot be divided; let the data give each split", option="split"
            )
        kept = {name: self._subset(name, samples) for name, samples in splits.items()}
        ignores_fields = not Rule.SPLIT_BY_ID_OR_DATE.applies() or not settings.count_parts(splits)
        self._timeline = None
        if not ignores_fields and (time := sample_hashes.split_by.time) is not None:
            self._timeline = Timeline(splits["train"], time)
            kept["train"] = self._timeline.dated(kept["train"], self.notes)
        self._source_splits, self._pool = splits, kept.get("train", np.arange(0))
        self.counts = self._counts(splits)
        """How many samples of the data's train split each held-out split asks for."""
        self._before_holding_out = np.full(len(sample_hashes.source), UNUSED, np.int8)
        for name, positions in kept.items():
            if (code := SPLITS.index(name)) not in self.counts:
                self._before_holding_out[sample_hashes.source.searchsorted(code) + positions] = code
        if ignores_fields:
            self._constraints = Constraints(
                None if settings.group_by is None else sample_hashes.groups
            )
        else:
            parts = None if self._timeline else settings.count_parts(splits)
            self._constraints = find_constraints(sample_hashes, self._pool, parts, self.notes)
        self._groups = self._constraints.together

    @property
    def in_order(self) -> bool:
        """Whether the held-out samples must be the latest."""
        return self._timeline is not None or not self._settings.shuffle

    def make(self) -> Codes:
        """Each sample's split, as `[split]` asks."""
        if not self.counts and self._settings.train is None:
            return self._before_holding_out.copy()
        self._train_count()  # It refuses shares that exceed the data.
        try:
            return self._split_by_constraints()
        except InputError:
            if self._hashes.split_by.is_binding or not Rule.SPLIT_BY_ID_OR_DATE.applies():
                raise
            # A trained run may be scored on the rows of a single day, or of a single patient.
            return self._codes(self._hold_out(self._order, self.counts, None))

    def _split_by_constraints(self) -> Codes:
        if self._timeline is None:
            held_out = self._hold_out(self._order, self.counts, self._groups)
        else:
            held_out = self._timeline.divide(self._pool, self.counts, self._settings)
        split = self._codes(self._constraints.without_conflicts(self._pool, held_out, self.notes))
        if self._timeline is not None:
            spans = self._timeline.spans(split, self.counts)
            self.notes.append(f'Split by time, on "{self._hashes.split_by.time}": {spans}.')
            if self._hashes.labelled:
                self.notes += self._timeline.check_classes(split)
        return split

    def make_unseen(self, earlier: Codes, same_fold: bool) -> Codes:
        """Holds out no sample that was in train `earlier`, and prefers those held out then.

        A split may come out empty.
        """
        if self._timeline is None:
            held_out = self._hold_out_unseen(
                self._constraints.by_group(earlier, self._pool), same_fold
            )
        else:
            periods = self._timeline.divide(self._pool, self.counts, self._settings)
            requested = self._constraints.without_conflicts(self._pool, periods)
            held_out = self._timeline.after(earlier == TRAIN, requested, self._pool, self._settings)
        split = self._codes(self._constraints.without_conflicts(self._pool, held_out))
        if self._timeline is not None:
            self.notes.append(f"After the warm start: {self._timeline.spans(split, self.counts)}.")
        return split

    def _hold_out_unseen(self, earlier: Codes, same_fold: bool) -> dict[int, Ints]:
        together, order = self._groups, self._order
        unseen = self._restratified(order[earlier[order] != TRAIN])
        share = min(len(unseen) / sum(self.counts.values()), 1)
        counts = {code: round(count * share) for code, count in self.counts.items()}
        # Folds must not overlap, and in the data's own order the latest samples are held out.
        keeps = [code for code in counts if self._settings.shuffle and (code == TEST or same_fold)]
        group_size = 1.0
        if together is not None and len(unseen):
            group_size = len(unseen) / count_unique(together[unseen])
        kept = {code: unseen[earlier[unseen] == code] for code in keeps}
        for code, members in kept.items():
            if (excess := len(members) - counts[code]) >= group_size:
                _, kept[code] = self._partition(members, [excess, counts[code]], together)
            counts[code] -= len(kept[code])
            if counts[code] < group_size / 2 and len(kept[code]):
                counts[code] = 0
        rest = unseen[~np.isin(unseen, np.concatenate([unseen[:0], *kept.values()]))]
        added = self._hold_out(self._restratified(rest), counts, together, strict=False)
        return {code: np.append(kept.get(code, unseen[:0]), added[code]) for code in added}

    def _subset(self, name: str, samples: IndexedSplit) -> Ints:
        if self._settings.subset is None:
            return np.arange(len(samples))
        count = _count(self._settings.subset, len(samples))
        return np.sort(self._ordered(name, samples)[:count])

    def _counts(self, splits: Mapping[str, IndexedSplit]) -> dict[int, int]:
        settings, size, counts = self._settings, len(self._pool), {}
        for code, share in ((VALID, settings.valid), (TEST, settings.test)):
            name = SPLITS[code]
            if share is not None and name in splits and not (code == VALID and settings.folds):
                # Data that cannot be split at random, such as a text, may follow [split] itself.
                if not splits[name].methods.follows_split:
                    self.notes.append(
                        f"The data has its own {name} split, so split.{name} is not used."
                    )
            elif share is not None:
                counts[code] = _count(share, size)
        if settings.folds:
            if counts.pop(VALID, None):
                self.notes.append("valid is a fold of train, so split.valid is not used.")
            counts = {VALID: max((size - counts.get(TEST, 0)) // settings.folds, 1), **counts}
            if "valid" in splits:
                self.notes.append("valid is a fold of train; the data's own valid is not used.")
        # The data's own held-out splits still lose their samples of train's groups.
        group = settings.group_by if len(splits) < 2 else None
        for key, field in (("group", group), ("time", settings.time or None)):
            if field is not None and not counts:
                self.notes.append(f"Nothing is held out of train, so split.{key} moves no sample.")
        return counts

    def _train_count(self) -> int | None:
        share, size = self._settings.train, len(self._pool)
        left = size - sum(self.counts.values())
        wanted = left if share is None else _count(share, size)
        # Ratios that add up to one may each round up.
        slack = len(self.counts) if isinstance(share, float) else 0
        if left < 1 or wanted > left + slack:
            asked = " and ".join(
                f"{count} for {SPLITS[code]}" for code, count in self.counts.items()
            )
            raise InputError(
                f"the data has {size} training samples; after holding out {asked or 'none'}, that "
                f"leaves {max(left, 0)} where train needs {max(wanted, 1)}",
                option="split",
            )
        return None if share is None else wanted

    @cached_property
    def _pool_samples(self) -> IndexedSplit:
        return self._source_splits["train"].select(torch.from_numpy(self._pool))

    @cached_property
    def _order(self) -> Ints:
        return self._pool[self._ordered("train", self._pool_samples)]

    @cached_property
    def _classes(self) -> Ints:
        """By sample number. Without stratifying, all are of one class."""
        classes = np.zeros(self._pool[-1] + 1, np.int64)
        if self._stratify:
            classes[self._pool] = self._pool_samples.labels.unique(return_inverse=True)[1].numpy()
        return classes

    def _ordered(self, name: str, samples: IndexedSplit) -> Ints:
        if not self._settings.shuffle:
            return np.arange(len(samples))
        generator = rng.generator(self._settings.seed, "split", name)
        shuffled = torch.randperm(len(samples), generator=generator)
        return (_stratified_order(shuffled, samples.labels) if self._stratify else shuffled).numpy()

    def _restratified(self, order: Ints) -> Ints:
        return _stratified_order(torch.from_numpy(order), torch.from_numpy(self._classes)).numpy()

    def _hold_out(
        self, order: Ints, counts: Mapping[int, int], groups: Hashes | None, strict: bool = True
    ) -> dict[int, Ints]:
        folds = self._settings.folds
        shares = {code: count for code, count in counts.items() if not (folds and code == VALID)}
        if strict and (folds or groups is not None):
            _require_enough(order, groups, len(shares) + (folds or 1))
        # In the data's own order the past trains and the future tests.
        sizes = [len(order) - sum(shares.values()), *shares.values()]
        rest, *parts = self._partition(order, sizes, groups)
        held_out = dict(zip(shares, parts, strict=True))
        if folds:
            held_out[VALID] = self._folds(rest, folds, groups)[(self._settings.fold or 1) - 1]
        return held_out

    def _folds(self, order: Ints, folds: int, groups: Hashes | None) -> list[Ints]:
        if groups is None and self._stratify:
            by_class = order[self._classes[order].argsort(kind="stable")]
            return [by_class[fold::folds] for fold in range(folds)]
        return self._partition(
            order, [len(fold_samples) for fold_samples in np.array_split(order, folds)], groups
        )

    def _partition(self, order: Ints, sizes: Sequence[int], groups: Hashes | None) -> list[Ints]:
        """Parts of these sizes, or as near as whole groups allow."""
        if groups is None or not len(order):
            return np.split(order, np.cumsum(np.maximum(sizes, 0))[:-1])
        _, firsts, of_sample = np.unique(groups[order], return_index=True, return_inverse=True)
        classes = self._classes[order]
        if self._settings.shuffle:
            generator = rng.generator(self._settings.seed, "split", "groups")
            commonest = torch.from_numpy(grouping.commonest_class(of_sample, classes))
            group_order = _stratified_order(
                torch.randperm(len(firsts), generator=generator), commonest
            ).numpy()
        else:
            group_order = firsts.argsort()
        of_sample = group_order.argsort()[of_sample]
        # If there are fewer groups than parts, the first parts get none.
        filled = [part for part, size in enumerate(sizes) if size > 0][-len(firsts) :]
        wanted = [sizes[part] for part in filled]
        parts = grouping.cut(np.bincount(of_sample), wanted)
        if self._settings.shuffle:
            parts = grouping.balanced(parts, of_sample, classes, wanted)
        part_of_sample = np.array(filled)[parts[of_sample]]
        return [order[part_of_sample == part] for part in range(len(sizes))]

    def _codes(self, held_out: Mapping[int, Ints]) -> Codes:
        split = self._before_holding_out.copy()
        for code, members in held_out.items():
            split[members] = code
        if (wanted := self._train_count()) is not None:
            # Of dated samples, the latest are the most like those that are held out.
            order = self._timeline.in_order(self._pool)[::-1] if self._timeline else self._order
            split[order[split[order] == TRAIN][wanted:]] = UNUSED
        return split


def _require_enough(order: Ints, groups: Hashes | None, parts: int) -> None:
    count = len(order) if groups is None else count_unique(groups[order])
    if count < parts:
        raise InputError(
            f"the data's train split has {count} {'sample' if groups is None else 'group'}(s), "
            f"which cannot be divided into {parts} parts",
            option="split.folds" if groups is None else "split.group",
        )


def _count(share: int | float, size: int) -> int:
    return share if isinstance(share, int) else max(1, round(share * size))


def _stratified_order(shuffled: Tensor, labels: Tensor) -> Tensor:
    """Spaces each class evenly, so that any stretch of the order has the classes' proportions.

    Each class has a sample at the very start, where train is taken from.
    """
    _, classes, sizes = labels[shuffled].unique(return_inverse=True, return_counts=True)
    by_class = classes.argsort(stable=True)
    ranks = torch.empty_like(classes)
    ranks[by_class] = torch.arange(len(classes)) - (sizes.cumsum(0) - sizes)[classes[by_class]]
    positions = torch.where(ranks == 0, 0.0, (ranks.double() + 0.5) / sizes[classes])
    return shuffled[positions.argsort(stable=True)]
