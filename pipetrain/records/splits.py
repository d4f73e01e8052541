"""`splits.h5`: which samples were in which split, and how to recognise them in changed data.

It is written once, before step 1. In stats.h5 it would be copied at every publication.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from pipetrain.api.errors import InputError
from pipetrain.records.hdf5 import DAMAGE, new_file
from pipetrain.records.paths import SPLITS_FILE
from pipetrain.records.record import SPLITS
from pipetrain.toolkit import atomic_write

FORMAT_VERSION = 1
UNUSED, TRAIN, VALID, TEST = -1, 0, 1, 2

Codes = NDArray[np.int8]
"""For each sample, one of the four numbers above."""
Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

_COLUMNS = ("source", "index", "split", "inherited", "name", "input", "target", "group", "unsure")
_ATTRIBUTES = ("parts", "group_by", "identified_by")
_ROWS_PER_CHUNK = 2**16
_MAX_PADDING = 64


@dataclass(frozen=True)
class Samples:
    """A table with a row for each sample, in the data's own order."""

    source: Codes
    """The data's own split that the sample lies in."""
    index: NDArray[np.int64]
    split: Codes
    """The split that the run put the sample in."""
    inherited: Mask
    """Whether the run's initial weights had been trained on the sample."""
    name: NDArray[Any] | None = None
    """As UTF-8 bytes."""
    input: Hashes | None = None
    target: Hashes | None = None
    group: Hashes | None = None
    unsure: Mask | None = None
    """Whether it is held out, but may be an edit of a sample that the initial weights saw."""
    parts: Sequence[str] = ()
    """What `input` was made from, such as a table's columns."""
    group_by: str | int | None = None
    identified_by: str | None = None
    """For a few rows of a larger table: what told the samples of that table apart."""

    def __len__(self) -> int:
        return len(self.index)

    @property
    def used_as(self) -> Codes:
        """Each sample's split, but train for any that the weights were ever trained on."""
        return np.where(self.inherited, TRAIN, self.split).astype(np.int8)

    def select(self, rows: NDArray[Any]) -> "Samples":
        columns: dict[str, Any] = {name: getattr(self, name) for name in _COLUMNS}
        return replace(
            self, **{name: values[rows] for name, values in columns.items() if values is not None}
        )

    def names(self) -> list[str]:
        if self.name is None:
            return [f"sample {index}" for index in self.index.tolist()]
        return [name.decode(errors="replace") for name in self.name.tolist()]


@dataclass(frozen=True)
class StoredSplits:
    """Everything in the file."""

    run_id: str
    samples: Samples
    earlier: Sequence[Samples] = ()
    """Samples that this run's data lacks, and that its initial weights had been trained on."""
    parent: bytes | None = None
    """In a warm start, the parent's classes and preprocessing, as `torch.save` writes them."""


def encode_names(names: Sequence[object]) -> NDArray[Any]:
    """As fixed-width bytes, which are many times quicker to write, unless a few are very long."""
    texts: list[Any] = list(map(str, names))
    if not "".join(texts).isascii():  # NumPy encodes ASCII by itself, and far more quickly.
        texts = [text.encode(errors="backslashreplace") for text in texts]
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    if lengths.max() <= lengths.mean() + _MAX_PADDING:
        return np.array(texts, f"S{max(lengths.max(), 1)}")
    encoded = (str(name).encode(errors="backslashreplace") for name in names)
    return np.array([name.replace(b"\0", b"\\x00") for name in encoded], object)


def write_splits(folder: Path, stored: StoredSplits) -> None:
    with atomic_write(folder / SPLITS_FILE) as file, new_file(file) as root:
        root.attrs.update(format_version=FORMAT_VERSION, run_id=stored.run_id)
        _write_table(root.create_group("samples"), stored.samples)
        earlier = root.create_group("earlier")
        for number, samples in enumerate(stored.earlier):
            _write_table(earlier.create_group(str(number)), samples)
        if stored.parent is not None:
            root.create_dataset("parent", data=np.frombuffer(stored.parent, "u1"), fletcher32=True)


def is_splits_file(path: Path) -> bool:
    try:
        with path.open("rb") as file, h5py.File(file, "r") as root:
            return "run_id" in root.attrs and "earlier" in root
    except DAMAGE:
        return False


def read_splits(folder: Path, run_id: str) -> StoredSplits:
    path = folder / SPLITS_FILE
    if not path.is_file():
        raise InputError(f"{folder} has no {SPLITS_FILE}, which the first release did not write")
    try:
        with path.open("rb") as file, h5py.File(file, "r") as root:
            if root.attrs["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer pipetrain")
            if root.attrs["run_id"] != run_id:
                raise InputError(f"{path} belongs to another run")
            earlier = [root["earlier"][str(number)] for number in range(len(root["earlier"]))]
            parent = root["parent"][:].tobytes() if "parent" in root else None
            return StoredSplits(
                run_id, _read_table(root["samples"]), [*map(_read_table, earlier)], parent
            )
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"{path} cannot be read ({error})") from None


def split_columns(samples: Samples) -> dict[str, Any]:
    """`index`, `name` and `split` of the samples that the run used."""
    used = samples.select(samples.split != UNUSED)
    return {
        "index": used.index,
        "name": np.array(used.names(), object),
        "split": np.array(SPLITS, object)[used.split],
    }


def _write_table(group: Any, samples: Samples) -> None:
    for name in _ATTRIBUTES:
        group.attrs[name] = json.dumps(getattr(samples, name))
    for name in _COLUMNS:
        values = getattr(samples, name)
        if values is None:
            continue
        if values.dtype == object:
            group.create_dataset(name, data=values, dtype=h5py.string_dtype())
        elif not len(values):
            group[name] = values
        else:
            # Hashes do not compress. Shuffling the bytes is what makes the rest shrink.
            packing = {"compression": 1, "shuffle": True} if name not in ("input", "group") else {}
            chunks = (min(len(values), _ROWS_PER_CHUNK),)
            group.create_dataset(name, data=values, chunks=chunks, fletcher32=True, **packing)


def _read_table(group: Any) -> Samples:
    columns = {name: group[name][:] for name in _COLUMNS if name in group}
    return Samples(**columns, **{name: json.loads(group.attrs[name]) for name in _ATTRIBUTES})
