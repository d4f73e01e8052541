"""An array in a file, which a spawned loader worker maps for itself instead of getting a copy."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pipetrain import RunFailed


class MappedArray:
    """A read-only memory map. Its pickle holds the file's location, and none of the data."""

    def __init__(
        self,
        file: Path,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        offset: int = 0,
        order: Literal["C", "F"] = "C",
        inode: int | None = None,
    ) -> None:
        found = file.stat().st_ino
        if inode not in (None, found):
            raise RunFailed(f"{file} was replaced while the run was reading it")
        self._arguments = file.absolute(), dtype, shape, offset, order, found
        self.array: np.ndarray = (
            np.asarray(np.memmap(file, dtype, "r", offset, shape, order))
            if math.prod(shape)
            else np.empty(shape, dtype)
        )

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.array[rows]

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArray, self._arguments
