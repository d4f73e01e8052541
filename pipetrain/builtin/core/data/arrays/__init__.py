"""The data source `arrays`: .npy, .npz and HDF5 files."""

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

    Args:
        path: A .npz or HDF5 file, a folder of .npy files, or the inputs' .npy file with the others
            beside it.
        input: The name of the inputs, without any split: "x" covers x_train and valid/x. The
            default is x, input, inputs, image, images, features or data, or else the only array.
        target: The name of the targets, or false for none. The default is y, target, targets, label
            or labels.
        task: By default the loss decides whether the targets are classes or numbers.
        images: Whether the inputs are images. By default, uint8 inputs with 3 or 4 dimensions are.
        in_memory: Whether to load the arrays whole. By default they are loaded up to 2 GiB in all.
        cache: The folder for arrays that are not in memory. The default is the user's cache folder.
    """
    from pipetrain.builtin.core.data.arrays.load import load

    return load(path, input, target, task, images, in_memory, cache)
