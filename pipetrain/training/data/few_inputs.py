"""Tells copies of a sample from different samples that merely have equal inputs.

In a table of a few categories, new samples repeat the old ones' inputs too, so a held-out sample
that equals a trained one is no leak. In a table that was appended to itself, or oversampled, it is.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pipetrain.stats.splits import Hashes
from pipetrain.toolkit.hashing import mixed
from pipetrain.training.data.groups import Numbers, count_different

_LEAST_SHARE_REPEATED = 0.2
_MOST_CATEGORIES = 32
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
    if not varying:
        return different <= _MOST_CATEGORIES and len(inputs) > 4 * different
    most_values = max(map(count_different, varying))
    is_categorical = most_values <= _MOST_CATEGORIES
    if len(varying) == 1:
        is_frequent = is_categorical and len(inputs) > 4 * different
        return is_frequent or _targets_differ(inputs, different, targets())
    # Where a column alone tells the inputs apart, as a measurement does, they are not categories.
    if most_values == len(varying[0]):
        return False
    # How often a row whose columns were drawn independently would be one that the data has.
    chance = different * np.prod(list(map(_shares, varying)), axis=0).mean()
    if chance >= _LEAST_SHARE_REPEATED:
        return True
    # Columns that depend on each other, as one-hot ones do, repeat more often than that.
    return is_categorical and _targets_differ(inputs, different, targets())


def _shares(column: Hashes) -> NDArray[np.float64]:
    """For each sample, the share of the samples that have its value."""
    _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
    return counts[which] / len(column)


def _targets_differ(inputs: Hashes, different: int, targets: Hashes | None) -> bool:
    """Copies share their target, and different samples with one input often do not."""
    if targets is None:
        return False
    return count_different(mixed(inputs) ^ targets) >= different * (1 + _LEAST_SHARE_REPEATED)
