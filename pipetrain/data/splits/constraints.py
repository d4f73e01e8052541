"""The constraints that keep samples in one split: a shared group, input or original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipetrain.api.errors import InputError
from pipetrain.data.splits.groups import Ints, connected, count_unique, isin
from pipetrain.data.splits.overlap import copy_keys
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Hashes


@dataclass(frozen=True)
class Constraints:
    """Hashes by sample number. Samples that share a hash are never in two splits."""

    together: Hashes | None
    """Samples that share one of these hashes are assigned to a split as a whole."""
    apart: Sequence[Hashes] = ()
    """For when that is impossible: a sample is left out if an earlier split has one of these
    hashes."""
    group: str | int | None = None
    """The field whose hashes are in `apart`, if there is one."""

    def without_conflicts(
        self, pool: Ints, held_out: Mapping[int, Ints], notes: list[str] | None = None
    ) -> Mapping[int, Ints]:
        """Moves samples that conflict with an earlier split from `held_out` to UNUSED.

        With `notes`, it says what it moved, and refuses to leave a split empty.
        """
        if not self.apart:
            return held_out
        kept, unused = dict(held_out), [held_out.get(UNUSED, pool[:0])]
        # A backtest's unused samples are earlier than test, which is the same for every fold.
        for code, not_earlier in ((VALID, (VALID, TEST, UNUSED)), (TEST, (TEST,))):
            if code not in held_out:
                continue
            later = np.concatenate([held_out.get(other, pool[:0]) for other in not_earlier])
            earlier, members = pool[~isin(pool, later)], held_out[code]
            is_tied = np.any([isin(keys[members], keys[earlier]) for keys in self.apart], axis=0)
            kept[code] = members[~is_tied]
            unused.append(members[is_tied])
            if notes is not None and is_tied.any():
                notes.append(self._describe(SPLITS[code], int(is_tied.sum()), len(members)))
        return kept | {UNUSED: np.concatenate(unused)}

    def by_group(self, earlier: Codes, pool: Ints) -> Codes:
        """Gives the samples of each group one earlier split, and train wins."""
        result = earlier.copy()
        if self.together is not None:
            keys = self.together[pool]
            for code in (VALID, TEST, TRAIN):
                result[pool[isin(keys, keys[earlier[pool] == code])]] = code
        return result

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


def find_constraints(
    sample_hashes: SampleHashes, pool: Ints, parts: int | None, notes: list[str]
) -> Constraints:
    """For a `pool` that is divided into this many `parts`, or by time if that is None."""
    groups, group = sample_hashes.groups, sample_hashes.group_by
    copies = [
        hashes for hashes in copy_keys(sample_hashes) if count_unique(hashes[pool]) < len(pool)
    ]
    keys = copies if groups is None else [groups, *copies]
    if parts is None:
        return Constraints(None, keys, group)
    if groups is not None:
        advice = " Set split.group to choose otherwise." * sample_hashes.split_by.is_default
        count = count_unique(groups[pool])
        notes.append(f'Samples with one "{group}" stay in one split: {count:,} groups.{advice}')
    if not copies:
        return Constraints(groups)
    roots = connected([hashes[pool] for hashes in keys])
    # One common input, such as an empty text, can chain most of the groups together.
    sizes = np.bincount(roots)
    if np.count_nonzero(sizes) < parts or 2 * sizes.max() > len(pool):
        return Constraints(groups, copies)
    repeats = max(len(pool) - count_unique(hashes[pool]) for hashes in copies)
    notes.append(f"{repeats:,} sample(s) are copies of others, and stay in one split with them.")
    together = keys[0].copy()
    together[pool] = together[pool[roots]]
    return Constraints(together)
