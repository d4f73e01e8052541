"""Keeps a long column's minimum, maximum and sum by block, so that any zoom is quick."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.protocols import Rows
from pipetrain.records.following import ReadRows
from pipetrain.records.record import columns_of

Blocks = NDArray[np.float64]
"""One row for each block of batches, with the columns named below. `COUNT` is of finite values."""
LOW_X, LOW, HIGH_X, HIGH, X_SUM, SUM, COUNT = range(7)

_MIN_WIDTH, _MAX_BLOCKS, _ROWS_PER_READ = 64, 2**15, 2**16
_MIN_BLOCKS_PER_ZOOM = 500


class Envelope:
    """A column's blocks. When there are too many, pairs are merged, which bounds the memory."""

    def __init__(self, column: str, axis: str) -> None:
        self._column, self._axis = column, axis
        self._width = _MIN_WIDTH
        self._blocks: Blocks = np.empty((0, 7))

    def between(self, read: ReadRows, steps: int, start: int, stop: int, max_blocks: int) -> Blocks:
        """About `max_blocks` blocks of the rows from `start` to `stop`, of `steps` in all."""
        while steps // self._width > _MAX_BLOCKS:
            self._blocks = merge_blocks(self._blocks[: len(self._blocks) // 2 * 2], 2)
            self._width *= 2
        width = self._width
        if stop - start < _MIN_BLOCKS_PER_ZOOM * width:
            return np.concatenate(
                [*self._read(read, start, stop, math.ceil((stop - start) / max_blocks))]
            )
        new = self._read(read, len(self._blocks) * width, steps // width * width, width)
        self._blocks = np.concatenate([self._blocks, *new])
        first, last = math.ceil(start / width), stop // width
        inner = merge_blocks(self._blocks[first:last], math.ceil((last - first) / max_blocks))
        before = self._read(read, start, first * width, width)
        return np.concatenate([*before, inner, *self._read(read, last * width, stop, width)])

    def _read(self, read: ReadRows, start: int, stop: int, width: int) -> Iterator[Blocks]:
        yield np.empty((0, 7))
        width = max(width, 1)
        stride = max(_ROWS_PER_READ // width, 1) * width
        for first in range(start, stop, stride):
            yield self._blocks_of(read(first, min(first + stride, stop)), width)

    def _blocks_of(self, rows: Rows, width: int) -> Blocks:
        y = rows[self._column] if self._column in columns_of(rows) else np.full(len(rows), np.nan)
        x, y = _padded_blocks(rows[self._axis], width, 0), _padded_blocks(y, width, np.nan)
        finite, indices = np.isfinite(y), np.arange(len(y))
        lows, highs = np.where(finite, y, np.inf), np.where(finite, y, -np.inf)
        low, high = (indices, lows.argmin(1)), (indices, highs.argmax(1))
        sums = (values.sum(1, where=finite) for values in (x, y))
        return np.stack([x[low], lows[low], x[high], highs[high], *sums, finite.sum(1)], 1)


def merge_blocks(blocks: Blocks, count: int) -> Blocks:
    """Merges every `count` consecutive blocks."""
    if count <= 1 or not len(blocks):
        return blocks
    starts = np.arange(0, len(blocks), count)
    low = starts + _padded_blocks(blocks[:, LOW], count, np.inf).argmin(1)
    high = starts + _padded_blocks(blocks[:, HIGH], count, -np.inf).argmax(1)
    sums = np.add.reduceat(blocks[:, X_SUM:], starts)
    return np.hstack([blocks[low, LOW_X:HIGH_X], blocks[high, HIGH_X:X_SUM], sums])


def extremes(blocks: Blocks) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each block's lowest and highest batch, in order. The blocks must have finite values."""
    points = blocks[:, :X_SUM].reshape(-1, 2)
    x, first = np.unique(points[:, 0], return_index=True)
    return x, points[first, 1]


def _padded_blocks(values: NDArray[np.generic], width: int, fill: float) -> NDArray[np.float64]:
    padded = np.full(len(values) + -len(values) % width, fill, np.float64)
    padded[: len(values)] = values
    return padded.reshape(-1, width)
