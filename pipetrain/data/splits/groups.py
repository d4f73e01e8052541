"""Deals whole groups of samples into parts of given sizes, keeping the classes' proportions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]

_MOST_CANDIDATES = 384
_MOST_SWAPS = 300
_MOST_CLASSES = 2000


def among(values: NDArray[Any], known: NDArray[Any]) -> NDArray[np.bool_]:
    """As `np.isin`, which takes ten times as long for a million hashes."""
    known, order = np.sort(known), values.argsort()
    found = np.zeros(len(values), bool)
    found[order] = known.searchsorted(values[order]) < known.searchsorted(values[order], "right")
    return found


def count_different(values: NDArray[Any]) -> int:
    return int(np.count_nonzero(np.diff(np.sort(values)))) + (len(values) > 0)


def connected(keys: Sequence[NDArray[Any]]) -> Numbers:
    """For each sample, the first that a chain of shared keys joins it to."""
    firsts = [_first_equal(each) for each in keys]
    if len(firsts) == 1:
        return firsts[0]

    from scipy.sparse import coo_array, csgraph

    count = len(firsts[0])
    ends = np.tile(np.arange(count), len(keys)), np.concatenate(firsts)
    edges = coo_array((np.ones(len(ends[0]), bool), ends), shape=(count, count))
    return _first_equal(csgraph.connected_components(edges, directed=False)[1])


def _first_equal(values: NDArray[Any]) -> Numbers:
    _, firsts, which = np.unique(values, return_index=True, return_inverse=True)
    return firsts[which]


def cut(group_sizes: Numbers, sizes: Sequence[int]) -> Numbers:
    """Each group's part, where the groups stay in order. No part is left without one."""
    middles = group_sizes.cumsum() - group_sizes / 2
    ends = middles.searchsorted(np.cumsum(sizes)[:-1])
    for part in range(len(ends)):
        least = ends[part - 1] + 1 if part else 1
        ends[part] = min(max(ends[part], least), len(group_sizes) - len(ends) + part)
    parts: Numbers = ends.searchsorted(np.arange(len(group_sizes)), side="right")
    return parts


def commonest_class(groups: Numbers, classes: Numbers) -> Numbers:
    """For each group. Groups and classes are given for each sample, numbered from 0."""
    width = int(classes.max()) + 1
    pairs, counts = np.unique(groups * width + classes, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // width))]
    firsts: Numbers = pairs[np.diff(pairs // width, prepend=-1) > 0]
    return firsts % width


def balanced(parts: Numbers, groups: Numbers, classes: Numbers, sizes: Sequence[int]) -> Numbers:
    """Improves each group's part by the best move or swap of groups, for as long as one helps.

    It lowers the chi-squared distance between the parts' class counts and their fair shares.
    Starting from a random deal keeps the large groups from all going to the large part.
    """
    classes = np.minimum(classes, _MOST_CLASSES)
    count, width = len(sizes), int(classes.max()) + 1
    held = _counts(parts[groups], classes, count, width)
    totals = held.sum(0)
    scale = 1 / np.sqrt(np.maximum(totals, 1))
    scale[-1] *= max(int((totals > 0).sum()) - 1, 1) ** 0.5  # The size weighs as all classes do.
    excess = (held - np.outer(np.divide(sizes, sum(sizes)), totals)) * scale

    chosen = _candidates(np.bincount(groups), parts)
    place = np.full(len(parts), -1)
    place[chosen] = np.arange(len(chosen))
    among = place[groups] >= 0
    vectors = _counts(place[groups][among], classes[among], len(chosen), width) * scale
    # Each part also gets an empty group, so that a move is a swap with that.
    vectors = np.concatenate([vectors, np.zeros((count, width + 1))])
    products = vectors @ vectors.T
    distances = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products
    pull = vectors @ excess.T

    parts, members = parts.copy(), np.bincount(parts, minlength=count)
    real = len(chosen)
    for _ in range(_MOST_SWAPS):
        at = np.concatenate([parts[chosen], np.arange(count)])
        moving = pull[:, at] - pull[np.arange(len(at)), at][:, None]
        change = (moving + moving.T + distances)[:real]
        change[members[at[:real]] == 1, real:] = 0  # A part keeps its last group.
        # Rounded, so that the last bits of a matrix product do not settle a tie.
        change = change.astype(np.float32)
        one, other = divmod(int(change.argmin()), len(at))
        if change[one, other] > -1e-9:
            break
        pull[:, at[one]] += products[other] - products[one]
        pull[:, at[other]] += products[one] - products[other]
        parts[chosen[one]] = at[other]
        if other < real:
            parts[chosen[other]] = at[one]
        else:
            members[at[one]] -= 1
            members[at[other]] += 1
    return parts


def _counts(rows: Numbers, classes: Numbers, count: int, width: int) -> NDArray[Any]:
    """Each row's samples of each class, and then their total."""
    table = np.bincount(rows * width + classes, minlength=count * width).reshape(count, width)
    return np.column_stack([table, table.sum(1)])


def _candidates(group_sizes: Numbers, parts: Numbers) -> Numbers:
    """Of very many groups, the largest and a spread of each part's can even out a random deal."""
    if len(parts) <= _MOST_CANDIDATES:
        return np.arange(len(parts))
    largest = np.argsort(-group_sizes, kind="stable")[: _MOST_CANDIDATES // 4]
    share = max(_MOST_CANDIDATES * 3 // 4 // (int(parts.max()) + 1), 1)
    each = (np.flatnonzero(parts == part) for part in range(int(parts.max()) + 1))
    spread = [members[:: -(-len(members) // share)] for members in each]
    return np.unique(np.concatenate([largest, *spread]))
