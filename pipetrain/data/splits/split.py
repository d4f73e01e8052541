"""`[split]`: takes a subset of the data, and carves validation and test samples out of train.

Samples are numbered through the data's own splits in turn, so those of its train split come first.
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
from pipetrain.data.splits.groups import Numbers, count_different
from pipetrain.data.splits.links import Links, find_links
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.timeline import Timeline
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Hashes
from pipetrain.torch_utils import rng


class SplitMaker:
    """Gives each sample its split."""

    def __init__(self, sample_hashes: SampleHashes, settings: SplitSettings) -> None:
        given, self._settings, self._identity = sample_hashes.indexed, settings, sample_hashes
        self._stratify = sample_hashes.labelled and settings.stratify and settings.shuffle
        self.notes: list[str] = []
        # A stream cannot be divided, and nor can the splits that come with one.
        divides = (settings.train, settings.valid, settings.test, settings.subset, settings.folds)
        if len(given) < len(sample_hashes.given) and any(divides):
            raise InputError(
                "a stream cannot be divided; let the data give each split", option="split"
            )
        kept = {name: self._subset(name, samples) for name, samples in given.items()}
        is_plain = not Rule.SPLIT_BY_ID_OR_DATE.applies() or not settings.count_parts(given)
        self._timeline = None
        if not is_plain and (time := sample_hashes.split_by.time) is not None:
            self._timeline = Timeline(given["train"], time)
            kept["train"] = self._timeline.dated(kept["train"], self.notes)
        self._given, self._pool = given, kept.get("train", np.arange(0))
        self.counts = self._counts(given)
        """How many samples of the data's train split are asked for, by the split to go to."""
        self._uncarved = np.full(len(sample_hashes.source), UNUSED, np.int8)
        for name, positions in kept.items():
            if (code := SPLITS.index(name)) not in self.counts:
                self._uncarved[sample_hashes.source.searchsorted(code) + positions] = code
        if is_plain:
            self._links = Links(None if settings.group_by is None else sample_hashes.groups)
        else:
            parts = None if self._timeline else settings.count_parts(given)
            self._links = find_links(sample_hashes, self._pool, parts, self.notes)
        self._groups = self._links.together

    @property
    def in_order(self) -> bool:
        """Whether the held-out samples must be the latest."""
        return self._timeline is not None or not self._settings.shuffle

    def carve(self) -> Codes:
        if not self.counts and self._settings.train is None:
            return self._uncarved.copy()
        self._train_count()  # It refuses shares that exceed the data.
        try:
            return self._carved()
        except InputError:
            if self._identity.split_by.is_binding or not Rule.SPLIT_BY_ID_OR_DATE.applies():
                raise
            # A trained run may be scored on the rows of a single day, or of a single patient.
            return self._finished(self._held_out(self._order, self.counts, None))

    def _carved(self) -> Codes:
        if self._timeline is None:
            held = self._held_out(self._order, self.counts, self._groups)
        else:
            held = self._timeline.divide(self._pool, self.counts, self._settings)
        split = self._finished(self._links.separated(self._pool, held, self.notes))
        if self._timeline is not None:
            self.notes.append(self._timeline.describe(split, self.counts))
            if self._identity.labelled:
                self.notes += self._timeline.check_classes(split)
        return split

    def carve_around(self, was: Codes, same_fold: bool) -> Codes:
        """Holds out only samples that `was` does not give as train, and first those it held out.

        A split may come out empty.
        """
        if self._timeline is None:
            held = self._held_out_around(self._links.spread(was, self._pool), same_fold)
        else:
            periods = self._timeline.divide(self._pool, self.counts, self._settings)
            asked = self._links.separated(self._pool, periods)
            held = self._timeline.after(was == TRAIN, asked, self._pool, self._settings)
        split = self._finished(self._links.separated(self._pool, held))
        if self._timeline is not None:
            self.notes.append(f"After the warm start: {self._timeline.spans(split, self.counts)}.")
        return split

    def _held_out_around(self, was: Codes, same_fold: bool) -> dict[int, Numbers]:
        together = self._groups
        order = self._order
        free = self._restratified(order[was[order] != TRAIN])
        share = min(len(free) / sum(self.counts.values()), 1)
        counts = {code: round(count * share) for code, count in self.counts.items()}
        # Folds must not overlap, and in the data's own order the latest samples are held out.
        keeps = [code for code in counts if self._settings.shuffle and (code == TEST or same_fold)]
        unit = 1.0 if together is None or not len(free) else _mean_size(together[free])
        kept = {code: free[was[free] == code] for code in keeps}
        for code, members in kept.items():
            if (excess := len(members) - counts[code]) >= unit:
                _, kept[code] = self._deal(members, [excess, counts[code]], together)
            counts[code] -= len(kept[code])
            if counts[code] < unit / 2 and len(kept[code]):
                counts[code] = 0
        rest = free[~np.isin(free, np.concatenate([free[:0], *kept.values()]))]
        added = self._held_out(self._restratified(rest), counts, together, strict=False)
        return {code: np.append(kept.get(code, free[:0]), added[code]) for code in added}

    def _subset(self, name: str, samples: IndexedSplit) -> Numbers:
        if self._settings.subset is None:
            return np.arange(len(samples))
        count = _count(self._settings.subset, len(samples))
        return np.sort(self._ordered(name, samples)[:count])

    def _counts(self, given: Mapping[str, IndexedSplit]) -> dict[int, int]:
        settings, size, counts = self._settings, len(self._pool), {}
        for code, share in ((VALID, settings.valid), (TEST, settings.test)):
            name = SPLITS[code]
            if share is not None and name in given and not (code == VALID and settings.folds):
                # Data that cannot be carved at random, such as a text, may obey [split] itself.
                if not given[name].methods.follows_split:
                    self.notes.append(
                        f"The data has its own {name} split, so split.{name} is not used."
                    )
            elif share is not None:
                counts[code] = _count(share, size)
        if settings.folds:
            if counts.pop(VALID, None):
                self.notes.append("valid is a fold of train, so split.valid is not used.")
            counts = {VALID: max((size - counts.get(TEST, 0)) // settings.folds, 1), **counts}
            if "valid" in given:
                self.notes.append("valid is a fold of train; the data's own valid is not used.")
        # The data's own held-out splits still lose their samples of train's groups.
        group = settings.group_by if len(given) < 2 else None
        for key, field in (("group", group), ("time", settings.time or None)):
            if field is not None and not counts:
                self.notes.append(
                    f"Nothing is carved out of train, so split.{key} moves no sample."
                )
        return counts

    def _train_count(self) -> int | None:
        share, size = self._settings.train, len(self._pool)
        left = size - sum(self.counts.values())
        wanted = left if share is None else _count(share, size)
        # Ratios that add up to one may each round up.
        slack = len(self.counts) if isinstance(share, float) else 0
        if left < 1 or wanted > left + slack:
            asked = " and ".join(f"{n} for {SPLITS[code]}" for code, n in self.counts.items())
            raise InputError(
                f"the data has {size} training samples; after carving {asked or 'none'}, that "
                f"leaves {max(left, 0)} where train needs {max(wanted, 1)}",
                option="split",
            )
        return None if share is None else wanted

    @cached_property
    def _whole(self) -> IndexedSplit:
        return self._given["train"].select(torch.from_numpy(self._pool))

    @cached_property
    def _order(self) -> Numbers:
        return self._pool[self._ordered("train", self._whole)]

    @cached_property
    def _classes(self) -> Numbers:
        """By sample number. Without stratifying, all are of one class."""
        classes = np.zeros(self._pool[-1] + 1, np.int64)
        if self._stratify:
            classes[self._pool] = self._whole.labels.unique(return_inverse=True)[1].numpy()
        return classes

    def _ordered(self, name: str, samples: IndexedSplit) -> Numbers:
        if not self._settings.shuffle:
            return np.arange(len(samples))
        generator = rng.generator(self._settings.seed, "split", name)
        shuffled = torch.randperm(len(samples), generator=generator)
        return (_stratified(shuffled, samples.labels) if self._stratify else shuffled).numpy()

    def _restratified(self, order: Numbers) -> Numbers:
        return _stratified(torch.from_numpy(order), torch.from_numpy(self._classes)).numpy()

    def _held_out(
        self, order: Numbers, counts: Mapping[int, int], groups: Hashes | None, strict: bool = True
    ) -> dict[int, Numbers]:
        folds = self._settings.folds
        shares = {code: n for code, n in counts.items() if not (folds and code == VALID)}
        if strict and (folds or groups is not None):
            _require_enough(order, groups, len(shares) + (folds or 1))
        # In the data's own order the past trains and the future tests.
        sizes = [len(order) - sum(shares.values()), *shares.values()]
        rest, *carved = self._deal(order, sizes, groups)
        held = dict(zip(shares, carved, strict=True))
        if folds:
            held[VALID] = self._folds(rest, folds, groups)[(self._settings.fold or 1) - 1]
        return held

    def _folds(self, order: Numbers, folds: int, groups: Hashes | None) -> list[Numbers]:
        if groups is None and self._stratify:
            by_class = order[self._classes[order].argsort(kind="stable")]
            return [by_class[fold::folds] for fold in range(folds)]
        return self._deal(order, [len(each) for each in np.array_split(order, folds)], groups)

    def _deal(self, order: Numbers, sizes: Sequence[int], groups: Hashes | None) -> list[Numbers]:
        """Parts of these sizes, or as near as whole groups allow."""
        if groups is None or not len(order):
            return np.split(order, np.cumsum(np.maximum(sizes, 0))[:-1])
        _, firsts, of_sample = np.unique(groups[order], return_index=True, return_inverse=True)
        classes = self._classes[order]
        if self._settings.shuffle:
            generator = rng.generator(self._settings.seed, "split", "groups")
            commonest = torch.from_numpy(grouping.commonest_class(of_sample, classes))
            turn = _stratified(torch.randperm(len(firsts), generator=generator), commonest).numpy()
        else:
            turn = firsts.argsort()
        of_sample = turn.argsort()[of_sample]
        # With too few groups to go round, the first parts go without.
        filled = [part for part, size in enumerate(sizes) if size > 0][-len(firsts) :]
        wanted = [sizes[part] for part in filled]
        parts = grouping.cut(np.bincount(of_sample), wanted)
        if self._settings.shuffle:
            parts = grouping.balanced(parts, of_sample, classes, wanted)
        dealt = np.array(filled)[parts[of_sample]]
        return [order[dealt == part] for part in range(len(sizes))]

    def _finished(self, held: Mapping[int, Numbers]) -> Codes:
        split = self._uncarved.copy()
        for code, members in held.items():
            split[members] = code
        if (wanted := self._train_count()) is not None:
            # Of dated samples, the latest are the most like those that are held out.
            order = self._timeline.in_order(self._pool)[::-1] if self._timeline else self._order
            split[order[split[order] == TRAIN][wanted:]] = UNUSED
        return split


def _require_enough(order: Numbers, groups: Hashes | None, parts: int) -> None:
    found = len(order) if groups is None else count_different(groups[order])
    if found < parts:
        raise InputError(
            f"the data's train split has {found} {'sample' if groups is None else 'group'}(s), "
            f"which cannot be divided into {parts} parts",
            option="split.folds" if groups is None else "split.group",
        )


def _count(share: int | float, size: int) -> int:
    return share if isinstance(share, int) else max(1, round(share * size))


def _mean_size(groups: Hashes) -> float:
    return len(groups) / count_different(groups)


def _stratified(shuffled: Tensor, labels: Tensor) -> Tensor:
    """Space each class evenly along the order, so that any stretch has the classes' proportions.

    Each class has a sample at the very start, where train is taken from.
    """
    _, classes, sizes = labels[shuffled].unique(return_inverse=True, return_counts=True)
    by_class = classes.argsort(stable=True)
    ranks = torch.empty_like(classes)
    ranks[by_class] = torch.arange(len(classes)) - (sizes.cumsum(0) - sizes)[classes[by_class]]
    places = torch.where(ranks == 0, 0.0, (ranks.double() + 0.5) / sizes[classes])
    return shuffled[places.argsort(stable=True)]
