"""Assigns whole groups of samples to parts of given sizes, keeping the classes' proportions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_MAX_CANDIDATES = 384
_MAX_SWAPS = 300
_MAX_CLASSES = 2000


def isin(values: NDArray[Any], known: NDArray[Any]) -> NDArray[np.bool_]:
    """Like `np.isin`, which takes ten times as long for a million hashes."""
    known, order = np.sort(known), values.argsort()
    found = np.zeros(len(values), bool)
    found[order] = known.searchsorted(values[order]) < known.searchsorted(values[order], "right")
    return found


def count_unique(values: NDArray[Any]) -> int:
    return int(np.count_nonzero(np.diff(np.sort(values)))) + (len(values) > 0)


def connected(keys: Sequence[NDArray[Any]]) -> Ints:
    """For each sample, the first sample that a chain of shared keys connects it to."""
    firsts = [_first_equal(column) for column in keys]
    if len(firsts) == 1:
        return firsts[0]

    from scipy.sparse import coo_array, csgraph

    count = len(firsts[0])
    ends = np.tile(np.arange(count), len(keys)), np.concatenate(firsts)
    edges = coo_array((np.ones(len(ends[0]), bool), ends), shape=(count, count))
    return _first_equal(csgraph.connected_components(edges, directed=False)[1])


def _first_equal(values: NDArray[Any]) -> Ints:
    _, firsts, which = np.unique(values, return_index=True, return_inverse=True)
    return firsts[which]


def cut(group_sizes: Ints, sizes: Sequence[int]) -> Ints:
    """Each group's part, when the groups stay in order. Every part gets at least one group."""
    middles = group_sizes.cumsum() - group_sizes / 2
    ends = middles.searchsorted(np.cumsum(sizes)[:-1])
    for part in range(len(ends)):
        least = ends[part - 1] + 1 if part else 1
        ends[part] = min(max(ends[part], least), len(group_sizes) - len(ends) + part)
    parts: Ints = ends.searchsorted(np.arange(len(group_sizes)), side="right")
    return parts


def commonest_class(groups: Ints, classes: Ints) -> Ints:
    """Each group's commonest class. Both arguments have a number from 0 for each sample."""
    width = int(classes.max()) + 1
    pairs, counts = np.unique(groups * width + classes, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // width))]
    firsts: Ints = pairs[np.diff(pairs // width, prepend=-1) > 0]
    return firsts % width


def balanced(parts: Ints, groups: Ints, classes: Ints, sizes: Sequence[int]) -> Ints:
    """Improves the groups' parts by the best move or swap, until none helps.

    It lowers the chi-squared distance between the parts' class counts and their fair shares. A
    random start keeps the large groups from all going to the large part.
    """
    classes = np.minimum(classes, _MAX_CLASSES)
    count, width = len(sizes), int(classes.max()) + 1
    class_counts = _counts(parts[groups], classes, count, width)
    totals = class_counts.sum(0)
    scale = 1 / np.sqrt(np.maximum(totals, 1))
    scale[-1] *= max(int((totals > 0).sum()) - 1, 1) ** 0.5  # The size weighs as all classes do.
    excess = (class_counts - np.outer(np.divide(sizes, sum(sizes)), totals)) * scale

    chosen = _candidates(np.bincount(groups), parts)
    place = np.full(len(parts), -1)
    place[chosen] = np.arange(len(chosen))
    is_candidate = place[groups] >= 0
    vectors = (
        _counts(place[groups][is_candidate], classes[is_candidate], len(chosen), width) * scale
    )
    # Each part also gets an empty group, so that a move is a swap with that.
    vectors = np.concatenate([vectors, np.zeros((count, width + 1))])
    products = vectors @ vectors.T
    distances = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products
    pull = vectors @ excess.T

    parts, members = parts.copy(), np.bincount(parts, minlength=count)
    candidates = len(chosen)
    for _ in range(_MAX_SWAPS):
        part_of = np.concatenate([parts[chosen], np.arange(count)])
        moving = pull[:, part_of] - pull[np.arange(len(part_of)), part_of][:, None]
        change = (moving + moving.T + distances)[:candidates]
        change[members[part_of[:candidates]] == 1, candidates:] = 0  # A part keeps its last group.
        # Rounded, so that the last bits of a matrix product do not settle a tie.
        change = change.astype(np.float32)
        first, second = divmod(int(change.argmin()), len(part_of))
        if change[first, second] > -1e-9:
            break
        pull[:, part_of[first]] += products[second] - products[first]
        pull[:, part_of[second]] += products[first] - products[second]
        parts[chosen[first]] = part_of[second]
        if second < candidates:
            parts[chosen[second]] = part_of[first]
        else:
            members[part_of[first]] -= 1
            members[part_of[second]] += 1
    return parts


def _counts(rows: Ints, classes: Ints, count: int, width: int) -> NDArray[Any]:
    """Each row's samples of each class, and then their total."""
    table = np.bincount(rows * width + classes, minlength=count * width).reshape(count, width)
    return np.column_stack([table, table.sum(1)])


def _candidates(group_sizes: Ints, parts: Ints) -> Ints:
    """The groups that may move. Of very many, the largest and a sample of each part's suffice."""
    if len(parts) <= _MAX_CANDIDATES:
        return np.arange(len(parts))
    largest = np.argsort(-group_sizes, kind="stable")[: _MAX_CANDIDATES // 4]
    share = max(_MAX_CANDIDATES * 3 // 4 // (int(parts.max()) + 1), 1)
    by_part = (np.flatnonzero(parts == part) for part in range(int(parts.max()) + 1))
    sampled = [members[:: -(-len(members) // share)] for members in by_part]
    return np.unique(np.concatenate([largest, *sampled]))
