"""The hashes that identify the rows of an array, and the arrays of ids and dates to split by."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from pipetrain import InputError
from pipetrain.builtin.core.data.arrays.files import StoredArray, cached_npy, list_arrays
from pipetrain.builtin.core.data.arrays.selection import split_and_base
from pipetrain.toolkit import (
    LazyFields,
    first_few,
    hash_rows,
    is_date_name,
    is_group_name,
    locked_cache,
)


def sample_keys(inputs: Tensor, hashes: np.ndarray) -> dict[str, np.ndarray]:
    """Rows of another type or shape cannot be compared, so the name holds both."""
    return {f"{str(inputs.dtype).removeprefix('torch.')} rows of {list(inputs.shape[1:])}": hashes}


def cached_hashes(
    stored: StoredArray, read: Callable[[slice], Tensor], cache: Path | None
) -> np.ndarray:
    """The row hashes of an array that stays on disk, cached until its file changes."""

    def write(file: IO[bytes]) -> None:
        chunks = stored.slices("Hashing the rows of")
        np.save(file, np.concatenate([hash_rows(read(chunk)) for chunk in chunks]))

    shape = read(slice(0, 1)).shape
    with locked_cache(cache, stored.file, stored.name, shape, "hashes") as folder:
        return np.asarray(np.load(cached_npy(folder, stored.file, write)))


def sample_fields(
    path: Path, cache: Path | None, split: str, count: int, used: Collection[str]
) -> LazyFields:
    """Any of the split's arrays by name. Only ids and dates that are not `used` are listed."""
    listed, used_bases = [], {split_and_base(name)[1] for name in used}
    for base, open_array in _split_arrays(path, cache, split).items():
        # An array that cannot be read does no harm while it is unused.
        with suppress(InputError):
            array = open_array()
            is_field = is_group_name(base) or is_date_name(base) or array.dtype.kind == "M"
            if is_field and base not in used_bases and array.shape in ((count,), (count, 1)):
                listed.append(base)
    return LazyFields(partial(_field, path, cache, split), listed)


def _split_arrays(
    path: Path, cache: Path | None, split: str
) -> dict[str, Callable[[], StoredArray]]:
    named = ((split_and_base(name), opener) for name, opener in list_arrays(path, cache).items())
    return {base: opener for (named_split, base), opener in named if named_split == split}


def _field(path: Path, cache: Path | None, split: str, name: str) -> Any:
    arrays = _split_arrays(path, cache, split)
    if (base := split_and_base(name)[1]) not in arrays:
        known = first_few(sorted(arrays), 20)
        raise InputError(
            f'{path} has no {split} array "{name}", only {known}', option="split.group"
        )
    return arrays[base]().whole()
