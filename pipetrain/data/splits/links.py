"""What ties samples to one split: a shared group, the same input, or the same original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipetrain.api.errors import InputError
from pipetrain.data.splits.groups import Numbers, among, connected, count_different
from pipetrain.data.splits.overlap import same_samples
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Hashes


@dataclass(frozen=True)
class Links:
    """Hashes by sample number. Samples that share one are never in two splits."""

    together: Hashes | None
    """Samples that share one of these are dealt to a split as a whole."""
    apart: Sequence[Hashes] = ()
    """Where they cannot be, a sample is left out if it shares one with an earlier split."""
    group: str | int | None = None
    """The field, if there is one, that `apart` has the hashes of."""

    def separated(
        self, pool: Numbers, held: Mapping[int, Numbers], notes: list[str] | None = None
    ) -> Mapping[int, Numbers]:
        """`held`, with such samples moved to UNUSED. With `notes`, no split may come out empty."""
        if not self.apart:
            return held
        kept, unused = dict(held), [held.get(UNUSED, pool[:0])]
        # A backtest's unused samples are earlier than test, which is the same for every fold.
        for code, not_earlier in ((VALID, (VALID, TEST, UNUSED)), (TEST, (TEST,))):
            if code not in held:
                continue
            later = np.concatenate([held.get(each, pool[:0]) for each in not_earlier])
            earlier, members = pool[~among(pool, later)], held[code]
            is_tied = np.any([among(each[members], each[earlier]) for each in self.apart], axis=0)
            kept[code] = members[~is_tied]
            unused.append(members[is_tied])
            if notes is not None and is_tied.any():
                notes.append(self._describe(SPLITS[code], int(is_tied.sum()), len(members)))
        return kept | {UNUSED: np.concatenate(unused)}

    def spread(self, was: Codes, pool: Numbers) -> Codes:
        """Gives samples that go together the same earlier split, and train wins."""
        spread = was.copy()
        if self.together is not None:
            keys = self.together[pool]
            for code in (VALID, TEST, TRAIN):
                spread[pool[among(keys, keys[was[pool] == code])]] = code
        return spread

    def _describe(self, split: str, tied: int, size: int) -> str:
        what = "a copy" if self.group is None else f'their "{self.group}", or a copy,'
        if tied < size:
            return (
                f"Left out: {tied:,} of {size:,} {split} samples have {what} in an earlier split."
            )
        advice = "remove the copies, or give the data a split of its own"
        if self.group is not None:
            advice = "set only one of split.time and split.group, or remove the copies"
        raise InputError(
            f"all {size:,} {split} samples would have {what} in an earlier split; {advice}",
            option="split",
        )


def find_links(
    sample_hashes: SampleHashes, pool: Numbers, parts: int | None, notes: list[str]
) -> Links:
    """For a `pool` that is dealt into so many `parts`, or with None is cut by time."""
    groups, group = sample_hashes.groups, sample_hashes.group_by
    copies = [
        each for each in same_samples(sample_hashes) if count_different(each[pool]) < len(pool)
    ]
    keys = copies if groups is None else [groups, *copies]
    if parts is None:
        return Links(None, keys, group)
    if groups is not None:
        advice = " Set split.group to choose otherwise." * sample_hashes.split_by.is_default
        count = count_different(groups[pool])
        notes.append(f'Samples with one "{group}" stay in one split: {count:,} groups.{advice}')
    if not copies:
        return Links(groups)
    roots = connected([each[pool] for each in keys])
    # One common input, such as an empty text, can chain most of the groups together.
    sizes = np.bincount(roots)
    if np.count_nonzero(sizes) < parts or 2 * sizes.max() > len(pool):
        return Links(groups, copies)
    repeats = max(len(pool) - count_different(each[pool]) for each in copies)
    notes.append(f"{repeats:,} sample(s) are copies of others, and stay in one split with them.")
    together = keys[0].copy()
    together[pool] = together[pool[roots]]
    return Links(together)
