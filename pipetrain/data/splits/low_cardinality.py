"""Tells copies of a sample from different samples that merely have equal inputs.

In a table of a few categories, new samples also repeat old inputs, so a held-out sample that equals
a training sample is no leak. In a table that was appended to itself, or oversampled, it is a leak.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pipetrain.data.splits.groups import Ints, count_unique
from pipetrain.records.splits import Hashes
from pipetrain.toolkit.hashing import mix64

_MIN_SHARE_REPEATED = 0.2
_MAX_CATEGORIES = 32
_MAX_MEAN_COPIES = 4
_MAX_INPUTS_EXAMINED = 2048


def is_low_cardinality(
    inputs: Hashes,
    targets: Callable[[], Hashes | None],
    columns: Callable[[Ints], Sequence[Hashes]],
) -> bool:
    """`columns` gives each column's values for the given samples, or nothing if there are none."""
    if (unique := count_unique(inputs)) > len(inputs) * (1 - _MIN_SHARE_REPEATED):
        return False
    if unique == 1:
        return True
    firsts = np.unique(inputs, return_index=True)[1]  # In the hashes' order, which is random.
    varying = [
        column for column in columns(firsts[:_MAX_INPUTS_EXAMINED]) if count_unique(column) > 1
    ]
    is_frequent = len(inputs) > _MAX_MEAN_COPIES * unique
    counts = [count_unique(column) for column in varying]
    if len(counts) < 2 and is_frequent and unique <= _MAX_CATEGORIES:
        return True
    if not counts:
        return False
    is_categorical = len(counts) == 1 or max(counts) <= _MAX_CATEGORIES
    if is_categorical and _targets_differ(inputs, unique, targets()):
        return True
    # A column that alone tells the inputs apart is a measurement, unless it has very few values.
    if max(counts) == len(varying[0]):
        return is_frequent and unique <= _MAX_CATEGORIES // 2
    if _chance_of_a_repeat(varying, unique) >= _MIN_SHARE_REPEATED:
        return True
    # One-hot columns depend on each other, so they are tried in two blocks.
    return is_categorical and any(
        _chance_of_a_repeat(halves, unique) >= 0.5 for halves in _halves(varying)
    )


def _chance_of_a_repeat(columns: Sequence[Hashes], unique: int) -> float:
    """The chance that a row with independently drawn columns equals one of the `unique` rows."""
    chances = np.full(len(columns[0]), float(unique))
    for column in columns:
        _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
        chances *= counts[which] / len(column)
    return float(chances.mean())


def _halves(columns: Sequence[Hashes]) -> Iterator[tuple[Hashes, Hashes]]:
    """For each cut, a hash of the columns on either side, unless one side tells the rows apart."""
    sums = np.cumsum(
        [mix64(column + np.uint64(position)) for position, column in enumerate(columns)], axis=0
    )
    for before in sums[:-1]:
        after = sums[-1] - before
        if 2 * max(count_unique(before), count_unique(after)) <= len(before):
            yield before, after


def _targets_differ(inputs: Hashes, unique: int, targets: Hashes | None) -> bool:
    """Copies share their target, and different samples with one input often do not."""
    if targets is None:
        return False
    return count_unique(mix64(inputs) ^ targets) >= unique * (1 + _MIN_SHARE_REPEATED)
