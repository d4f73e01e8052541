"""Makes one mask of class numbers from the regions that were labelled in a photo."""

from collections.abc import Iterable

import numpy as np

BACKGROUND = "background"
"""The name of class 0, which is where nothing is painted."""


def paint_regions(regions: Iterable[tuple[int, np.ndarray]], in_order: bool = False) -> np.ndarray:
    """Each region is a class number, and which of the photo's pixels it covers. Give one at least.

    Where regions overlap, the smallest wins, so that no object is hidden by the ground that it
    stands on. If they are `in_order`, the last one does.
    """
    mask: np.ndarray = np.zeros((), np.int32)
    areas = mask
    for at, (number, covered) in enumerate(regions):
        if not at:
            mask, areas = (
                np.zeros(covered.shape, np.int32),
                np.full(covered.shape, 2**31 - 1, np.int32),
            )
        if covered.shape != mask.shape:
            raise ValueError("its regions are for photos of different sizes")
        rows, columns = (np.flatnonzero(covered.any(axis)) for axis in (1, 0))
        if not len(rows):
            continue
        # A photo of cells has thousands of small regions.
        window = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        chosen = covered[window]
        if not in_order:
            area = np.count_nonzero(chosen)
            chosen = chosen & (area <= areas[window])
            areas[window][chosen] = area
        mask[window][chosen] = number
    return mask.astype(np.uint8) if mask.max() < 256 else mask
