"""Turns named arrays into datasets that are read a whole batch at a time."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from pipetrain import Data, DatasetMethods, InputError
from pipetrain.builtin.core.data.arrays import files, sample_info
from pipetrain.builtin.core.data.arrays.files import Reader, StoredArray
from pipetrain.builtin.core.data.arrays.preprocess import ArrayImagePreprocess, ArrayPreprocess
from pipetrain.builtin.core.data.arrays.selection import find_arrays, model_dtype, require_numbers
from pipetrain.builtin.shared.image_arrays import channels_first
from pipetrain.toolkit import expected_task, hash_rows, ignored_label, loss_info, target_form

_MAX_BYTES_IN_MEMORY = 2**31
_MAX_ROWS_PER_CHUNK = 16
_MAX_CLASSES = 100_000

_Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class _TensorReader:
    """Reads rows of one split's inputs or targets as a tensor."""

    read: Reader
    fingerprint: str
    dtype: str
    images: bool = False
    exact: Callable[[], StoredArray] | None = None
    """Opens the array again for a float64 model. None if float32 holds its numbers exactly."""

    def __call__(self, rows: np.ndarray | slice) -> Tensor:
        values = torch.from_numpy(np.require(self.read(rows), self.dtype, ["C", "W"]))
        return channels_first(values) if self.images else values


class ArraysInMemory(TensorDataset, DatasetMethods):
    """A split whose arrays are read whole into tensors."""

    def __init__(self, readers: list[_TensorReader]) -> None:
        super().__init__(*(reader(slice(None)) for reader in readers))
        self.fingerprint = " ".join(reader.fingerprint for reader in readers)
        self._exact = [reader.exact for reader in readers]

    def in_float64(self) -> "ArraysInMemory":
        widened = copy.copy(self)
        widened.tensors = tuple(
            tensor
            if exact is None
            else _TensorReader(exact().whole().__getitem__, "", "f8")(slice(None))
            for tensor, exact in zip(self.tensors, self._exact, strict=True)
        )
        return widened

    @property
    def sample_keys(self) -> dict[str, np.ndarray]:
        return sample_info.sample_keys(self.tensors[0], hash_rows(self.tensors[0]))


class ArraysOnDisk(DatasetMethods):
    """A split whose rows are read from its files for each batch."""

    prefers_workers = True

    def __init__(
        self,
        readers: list[_TensorReader],
        count: int,
        labelled: bool,
        hashes: Callable[[], np.ndarray],
    ) -> None:
        self._readers, self._count, self._hashes = readers, count, hashes
        self.fingerprint = " ".join(reader.fingerprint for reader in readers)
        if labelled:
            self.targets = readers[1](slice(None))

    @property
    def sample_keys(self) -> dict[str, np.ndarray]:
        return sample_info.sample_keys(self._readers[0](slice(0, 1)), self._hashes())

    def in_float64(self) -> "ArraysOnDisk":
        widened = copy.copy(self)
        widened._readers = [
            replace(reader, dtype="f8") if reader.exact else reader for reader in self._readers
        ]
        return widened

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(batch[0] for batch in self.get_batch(torch.tensor([index])))

    def get_batch(self, indices: Tensor) -> tuple[Tensor, ...]:
        return tuple(reader(indices.numpy()) for reader in self._readers)


def load(
    path: Path,
    input: str | None,
    target: str | Literal[False] | None,
    task: _Task | None,
    images: bool | None,
    in_memory: bool | None,
    cache: Path | None,
) -> Data:
    inputs, targets, notes = find_arrays(path.absolute(), input, target, cache)
    first = inputs["train"]
    images = _are_images(first, images)
    if in_memory is None:
        used = [*inputs.values(), *targets.values()]
        in_memory = sum(array.nbytes for array in used) <= _MAX_BYTES_IN_MEMORY
    if not in_memory and first.rows_per_chunk > _MAX_ROWS_PER_CHUNK:
        notes.append(
            f"{first} is compressed {first.rows_per_chunk} rows to a chunk, and each shuffled row "
            "unpacks a whole chunk; smaller chunks would be read faster."
        )

    def make_reader(stored: StoredArray, dtype: str, images: bool = False) -> _TensorReader:
        is_rounded = dtype == "float32" and stored.dtype.itemsize > 4
        exact = files.list_arrays(path, cache)[stored.name] if is_rounded else None
        if in_memory:
            read = stored.whole().__getitem__
            return _TensorReader(read, files.fingerprint(stored, read), dtype, images, exact)
        rows = stored.reader()
        fingerprint = files.cached_fingerprint(stored, rows, cache)
        return _TensorReader(rows, fingerprint, dtype, images, exact)

    classes, target_readers = None, {}
    if targets:
        example = targets["train"]
        task = _task_kind(example, task)
        if task == "classification" and np.prod(example.shape[1:]) == 1:
            classes, encoded = _encode_labels(targets)
            target_readers = {
                split: _label_reader(labels, classes) for split, labels in encoded.items()
            }
        else:
            require_numbers(example, "target")
            whole_numbers = task == "classification" and example.dtype.kind != "f"
            dtype = "int64" if whole_numbers else "float32"
            target_readers = {split: make_reader(array, dtype) for split, array in targets.items()}

    datasets: dict[str, Any] = {}
    for split, stored in inputs.items():
        readers = [make_reader(stored, model_dtype(first), images)]
        readers += [target_readers[split]] if target_readers else []
        count = stored.shape[0]
        hashes = partial(sample_info.cached_hashes, stored, readers[0], cache)
        datasets[split] = (
            ArraysInMemory(readers)
            if in_memory
            else ArraysOnDisk(readers, count, classes is not None, hashes)
        )
        names = [array.name for array in (stored, *targets.values())]
        datasets[split].sample_fields = sample_info.sample_fields(
            path.absolute(), cache, split, count, names
        )
    shape = datasets["train"][0][0].shape
    preprocess = (
        ArrayImagePreprocess(shape)
        if images
        else ArrayPreprocess(shape or (1,), model_dtype(first))
    )
    return Data(**datasets, task=task, classes=classes, preprocess=preprocess, notes=notes)


def _task_kind(targets: StoredArray, stated: _Task | None) -> _Task:
    usual: _Task = "regression" if targets.dtype.kind == "f" else "classification"
    if np.prod(targets.shape[1:]) > 1:
        # Floats may be a row of labels or of class probabilities, which the task tells.
        return stated or ("regression" if expected_task() == "regression" else usual)
    distinct = np.unique(_flat_targets(targets))
    distinct = distinct[np.isfinite(distinct)] if usual == "regression" else distinct
    if not len(distinct):
        return stated or usual  # Reading them names the row at fault.
    if (ignored := _ignored_label(distinct)) is not None:
        distinct = distinct[distinct != ignored]
    form = target_form(distinct, str(targets), usual=usual, task=stated)
    # torch's binary losses need floats, so zeros and ones that are stored as floats stay floats.
    is_binary = usual == "regression" and stated is None and np.isin(distinct, (0, 1)).all()
    stays_float = is_binary and "classes" not in loss_info().kinds.values()
    return "classification" if form == "classes" and not stays_float else "regression"


def _ignored_label(distinct: np.ndarray) -> int | None:
    if distinct.dtype.kind not in "iuf" or len(distinct) > _MAX_CLASSES:
        return None
    label = ignored_label([str(label).removesuffix(".0") for label in distinct.tolist()])
    return None if label is None else int(label)


def _label_reader(encoded: np.ndarray, classes: list[str]) -> _TensorReader:
    digest = hashlib.sha256(repr(classes).encode() + encoded.tobytes())
    return _TensorReader(encoded.__getitem__, digest.hexdigest(), "int64")


def _are_images(stored: StoredArray, stated: bool | None) -> bool:
    possible = stored.dtype == np.uint8 and len(stored.shape) in (3, 4)
    if stated and not possible:
        raise InputError(
            f"images are uint8 with 3 or 4 dimensions; {stored} is {stored.dtype} of shape "
            f"{stored.shape}",
            option="images",
        )
    return possible and stated is not False


def _encode_labels(targets: Mapping[str, StoredArray]) -> tuple[list[str], dict[str, np.ndarray]]:
    """The classes, which are train's labels in sorted order, and each split's class numbers."""
    values = {split: _label_values(stored) for split, stored in targets.items()}
    known = np.unique(values["train"])
    if len(known) > _MAX_CLASSES:
        raise InputError(
            f"{targets['train']} has {len(known):,} different labels, and the limit is "
            f'{_MAX_CLASSES:,}; for amounts, set task = "regression"',
            option="task",
        )
    if (ignored := _ignored_label(known)) is not None:
        known = known[known != ignored]
    classes = [str(label) for label in known.tolist()]
    encoded = {}
    for split, labels in values.items():
        positions = known.searchsorted(labels).clip(max=len(known) - 1)
        is_known = known[positions] == labels
        if ignored is not None:
            positions[labels == ignored], is_known[labels == ignored] = ignored, True
        for row in np.flatnonzero(~is_known)[:1]:
            raise InputError(
                f"{targets[split]} has the label {labels[row].item()!r} in row {row} (counting "
                "from 0), which no training sample has; if the targets are amounts, set task = "
                '"regression"',
                option="target",
            )
        encoded[split] = positions
    return classes, encoded


def _flat_targets(stored: StoredArray) -> np.ndarray:
    values = stored.whole().reshape(-1)
    if values.dtype.kind in "SO" and all(isinstance(value, bytes) for value in values):
        return np.array([value.decode(errors="backslashreplace") for value in values])
    if values.dtype.kind != "U":
        require_numbers(stored, "target")
    return values


def _label_values(stored: StoredArray) -> np.ndarray:
    values = _flat_targets(stored)
    if values.dtype.kind != "f":
        return values
    for row in np.flatnonzero(~np.isfinite(values) | (values != values.round()))[:1]:
        raise InputError(
            f"{stored} has {values[row]} in row {row} (counting from 0), which is no class",
            option="task",
        )
    return values.astype(np.int64)
