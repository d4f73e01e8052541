"""Turns named arrays into datasets that are read a whole batch at a time."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from pipetrain import Data, InputError
from pipetrain.builtin.arrays import labels
from pipetrain.builtin.arrays.checking import checked, checked_once
from pipetrain.builtin.arrays.choosing import find, model_dtype, require_numbers
from pipetrain.builtin.arrays.files import Array, Reader, Stored
from pipetrain.builtin.arrays.preprocess import (
    ArrayImagePreprocess,
    ArrayPreprocess,
    channels_first,
)

Task = Literal["classification", "regression"]

_MOST_BYTES_IN_MEMORY = 2**31
_MOST_ROWS_A_CHUNK = 16


@dataclass(frozen=True)
class _Field:
    """The inputs or the targets of one split."""

    read: Reader
    fingerprint: str
    dtype: str
    images: bool = False

    def __call__(self, rows: Array | slice) -> Tensor:
        values = torch.from_numpy(np.require(self.read(rows), self.dtype, ["C", "W"]))
        return channels_first(values) if self.images else values


class ArraysInMemory(TensorDataset):
    def __init__(self, fields: list[_Field]) -> None:
        super().__init__(*(field(slice(None)) for field in fields))
        self.fingerprint = " ".join(field.fingerprint for field in fields)


class ArraysOnDisk:
    prefers_workers = True

    def __init__(self, fields: list[_Field], count: int, labelled: bool) -> None:
        self._fields, self._count = fields, count
        self.fingerprint = " ".join(field.fingerprint for field in fields)
        if labelled:
            self.targets = fields[1](slice(None))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(each[0] for each in self.get_batch(torch.tensor([index])))

    def get_batch(self, indices: Tensor) -> tuple[Tensor, ...]:
        return tuple(field(indices.numpy()) for field in self._fields)


def load(
    path: Path,
    input: str | None,
    target: str | Literal[False] | None,
    task: Task | None,
    images: bool | None,
    in_memory: bool | None,
    cache: Path | None,
) -> Data:
    inputs, targets, notes = find(path.absolute(), input, target, cache)
    first = inputs["train"]
    images = _are_images(first, images)
    if in_memory is None:
        used = [*inputs.values(), *targets.values()]
        in_memory = sum(each.nbytes for each in used) <= _MOST_BYTES_IN_MEMORY
    if not in_memory and first.rows_a_chunk > _MOST_ROWS_A_CHUNK:
        notes.append(
            f"{first} is compressed {first.rows_a_chunk} rows to a chunk, and each shuffled row "
            "unpacks a whole chunk; smaller chunks would be read faster."
        )

    def opened(stored: Stored, dtype: str, images: bool = False) -> _Field:
        if in_memory:
            read = stored.whole().__getitem__
            return _Field(read, checked(stored, read), dtype, images)
        rows = stored.reader()
        return _Field(rows, checked_once(stored, rows, cache), dtype, images)

    classes, answers = None, {}
    if targets:
        example = targets["train"]
        task = task or ("regression" if example.dtype.kind == "f" else "classification")
        if task == "classification" and np.prod(example.shape[1:]) == 1:
            classes, encoded = labels.encode(targets)
            answers = {split: _of_labels(each, classes) for split, each in encoded.items()}
        else:
            require_numbers(example, "target")
            whole_numbers = task == "classification" and example.dtype.kind != "f"
            dtype = "int64" if whole_numbers else "float32"
            answers = {split: opened(each, dtype) for split, each in targets.items()}

    datasets: dict[str, Any] = {}
    for split, stored in inputs.items():
        fields = [opened(stored, model_dtype(first), images)]
        fields += [answers[split]] if answers else []
        datasets[split] = (
            ArraysInMemory(fields)
            if in_memory
            else ArraysOnDisk(fields, stored.shape[0], labelled=classes is not None)
        )
    shape = datasets["train"][0][0].shape
    preprocess = (
        ArrayImagePreprocess(shape)
        if images
        else ArrayPreprocess(shape or (1,), model_dtype(first))
    )
    return Data(**datasets, task=task, classes=classes, preprocess=preprocess, notes=notes)


def _of_labels(encoded: Array, classes: list[str]) -> _Field:
    digest = hashlib.sha256(repr(classes).encode() + encoded.tobytes())
    return _Field(encoded.__getitem__, digest.hexdigest(), "int64")


def _are_images(stored: Stored, stated: bool | None) -> bool:
    possible = stored.dtype == np.uint8 and len(stored.shape) in (3, 4)
    if stated and not possible:
        raise InputError(
            f"images are uint8 with 3 or 4 dimensions; {stored} is {stored.dtype} of shape "
            f"{stored.shape}",
            option="images",
        )
    return possible and stated is not False
