"""Makes one mask of class numbers from the regions that were labelled in a photo."""

from collections.abc import Iterable

import numpy as np

BACKGROUND = "background"
"""The name of class 0, which is where nothing is painted."""


def paint_regions(regions: Iterable[tuple[int, np.ndarray]], in_order: bool = False) -> np.ndarray:
    """Paints one or more regions, each a class number and a boolean array of the pixels it covers.

    Where regions overlap, the smallest wins, so that no object is hidden by the ground that it
    stands on. With `in_order`, the last one wins.
    """
    mask: np.ndarray = np.zeros((), np.int32)
    areas = mask
    for index, (number, covered) in enumerate(regions):
        if index == 0:
            mask = np.zeros(covered.shape, np.int32)
            areas = np.full(covered.shape, 2**31 - 1, np.int32)
        if covered.shape != mask.shape:
            raise ValueError("its regions are for photos of different sizes")
        rows, columns = (np.flatnonzero(covered.any(axis)) for axis in (1, 0))
        if not len(rows):
            continue
        # Only the region's bounding box is touched, since a photo of cells has thousands.
        window = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        painted = covered[window]
        if not in_order:
            area = np.count_nonzero(painted)
            painted = painted & (area <= areas[window])
            areas[window][painted] = area
        mask[window][painted] = number
    return mask.astype(np.uint8) if mask.max() < 256 else mask
