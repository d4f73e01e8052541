"""The `arrays` data factory: NumPy and HDF5 files, in memory or not."""

from pathlib import Path
from typing import Literal

from pipetrain import Data


def arrays(
    *,
    path: Path,
    input: str | None = None,
    target: str | Literal[False] | None = None,
    task: Literal["classification", "regression"] | None = None,
    images: bool | None = None,
    in_memory: bool | None = None,
    cache: Path | None = None,
) -> Data:
    """Arrays with a sample in each row, from a .npz or HDF5 file, or a folder of .npy files.

    `input` and `target` name the arrays, less any split: "x" covers x_train and valid/x.
    By default uint8 inputs with 3 or 4 dimensions are `images`, and up to 2 GiB is `in_memory`.
    """
    from pipetrain.builtin.arrays.loading import load

    return load(path, input, target, task, images, in_memory, cache)
