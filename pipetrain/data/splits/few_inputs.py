"""Tells copies of a sample from different samples that merely have equal inputs.

In a table of a few categories, new samples repeat the old ones' inputs too, so a held-out sample
that equals a trained one is no leak. In a table that was appended to itself, or oversampled, it is.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pipetrain.data.splits.groups import Numbers, count_different
from pipetrain.records.splits import Hashes
from pipetrain.toolkit.hashing import mix64

_LEAST_SHARE_REPEATED = 0.2
_MOST_CATEGORIES = 32
_MOST_COPIES_ON_AVERAGE = 4
_MOST_INPUTS_EXAMINED = 2048


def has_few_inputs(
    inputs: Hashes,
    targets: Callable[[], Hashes | None],
    columns: Callable[[Numbers], Sequence[Hashes]],
) -> bool:
    """`columns` gives each column's values for some samples, or nothing if there are no columns."""
    if (different := count_different(inputs)) > len(inputs) * (1 - _LEAST_SHARE_REPEATED):
        return False
    if different == 1:
        return True
    firsts = np.unique(inputs, return_index=True)[1]  # In the hashes' order, which is random.
    varying = [it for it in columns(firsts[:_MOST_INPUTS_EXAMINED]) if count_different(it) > 1]
    is_frequent = len(inputs) > _MOST_COPIES_ON_AVERAGE * different
    counts = [count_different(each) for each in varying]
    if len(counts) < 2 and is_frequent and different <= _MOST_CATEGORIES:
        return True
    if not counts:
        return False
    is_categorical = len(counts) == 1 or max(counts) <= _MOST_CATEGORIES
    if is_categorical and _targets_differ(inputs, different, targets()):
        return True
    # Where one column tells the inputs apart, it is a measurement, unless there are very few.
    if max(counts) == len(varying[0]):
        return is_frequent and different <= _MOST_CATEGORIES // 2
    if _chance_of_a_repeat(varying, different) >= _LEAST_SHARE_REPEATED:
        return True
    # One-hot columns depend on each other, so they are tried in two blocks.
    return is_categorical and any(
        _chance_of_a_repeat(it, different) >= 0.5 for it in _halves(varying)
    )


def _chance_of_a_repeat(columns: Sequence[Hashes], different: int) -> float:
    """That a row whose columns are drawn independently is one of the `different` ones."""
    chances = np.full(len(columns[0]), float(different))
    for column in columns:
        _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
        chances *= counts[which] / len(column)
    return float(chances.mean())


def _halves(columns: Sequence[Hashes]) -> Iterator[tuple[Hashes, Hashes]]:
    """The columns before each cut and those after it, where neither side tells the rows apart."""
    sums = np.cumsum([mix64(each + np.uint64(at)) for at, each in enumerate(columns)], axis=0)
    for before in sums[:-1]:
        after = sums[-1] - before
        if 2 * max(count_different(before), count_different(after)) <= len(before):
            yield before, after


def _targets_differ(inputs: Hashes, different: int, targets: Hashes | None) -> bool:
    """Copies share their target, and different samples with one input often do not."""
    if targets is None:
        return False
    return count_different(mix64(inputs) ^ targets) >= different * (1 + _LEAST_SHARE_REPEATED)
