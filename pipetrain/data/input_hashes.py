"""Hashes the inputs of a dataset that has no `sample_keys`, by reading it once.

The limits count samples and values, and never seconds, so that every machine makes the same splits.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipetrain.api.errors import InputError
from pipetrain.data.samples import IndexedSplit, has_stateful_reader, readers
from pipetrain.records.splits import Hashes
from pipetrain.toolkit.hashing import hash_rows, mix64
from pipetrain.torch_utils import nested, rng
from pipetrain.torch_utils.own_generators import OwnGenerators

MAX_SAMPLES = 50_000
_MAX_VALUES = 2**27
# Whole batches and lists need no decoding.
_MAX_VALUES_IN_MEMORY = 2**30
_MAX_COLUMNS = 256
_BATCH_SIZE = 256
_SEED = 0
_TOO_LARGE = "the dataset is too large to read through"


class CannotHashError(Exception):
    """The message gives the reason, for the audit."""


class InputHashes(NamedTuple):
    """A hash for each sample of a split."""

    hashes: Hashes
    augmented: bool
    """Whether the dataset draws random numbers. If so, its hashes cannot be compared with another
    dataset's."""


def read_hashes(splits: Sequence[IndexedSplit]) -> list[InputHashes]:
    """Hashes each split's inputs, and leaves every random generator as it was."""
    if any(map(has_stateful_reader, splits)):
        raise CannotHashError("reading the dataset would change its state")
    if sum(len(split) for split in splits if not split.is_in_memory) > MAX_SAMPLES:
        raise CannotHashError(_TOO_LARGE)
    generators = OwnGenerators([reader for split in splits for reader in readers(split)])
    with rng.fork_rng(), generators.forked():
        try:
            if sum(map(_budget_share, splits)) > 1:
                raise CannotHashError(_TOO_LARGE)
            return [_Hasher(split, generators).read() for split in splits]
        except CannotHashError:
            raise
        except Exception as error:
            # Training reads the sample again, and reports the error with its context.
            raise CannotHashError(f"a sample could not be read ({error!r:.200})") from error


def read_columns(samples: IndexedSplit, rows: Tensor) -> list[Hashes]:
    """A column of hashes for each value of these rows' inputs, if the inputs are small."""
    if has_stateful_reader(samples):
        return []
    with OwnGenerators(readers(samples)).forked(_SEED):
        if not 0 < _values_per_sample(samples) <= _MAX_COLUMNS:
            return []
        try:
            tensors = nested.tensors_in(samples.peek(rows).input)
        except InputError:  # They cannot be stacked.
            return []
    if any(nested.is_sparse(tensor) or tensor.shape[:1] != rows.shape for tensor in tensors):
        return []
    tables = (as_array(tensor).reshape(len(rows), -1) for tensor in tensors)
    return [hash_rows(column) for table in tables for column in table.T]


def hash_batch(value: Any, size: int) -> Hashes:
    """A hash for each of the `size` samples in a batch's input."""
    total = np.zeros(size, np.uint64)
    for part in _leaves(value, size):
        total = mix64(total) ^ _hash_leaf(part, size)
    return total


def as_array(tensor: Tensor) -> NDArray[Any]:
    # NumPy lacks some of torch's floats, such as bfloat16.
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


class _NoBatchAxisError(CannotHashError):
    """The batch cannot be cut into its samples."""


class _Hasher:
    """Hashes whole batches if that gives the same hashes as single samples do."""

    def __init__(self, samples: IndexedSplit, generators: OwnGenerators) -> None:
        self._samples, self._dataset_generators = samples, generators

    def read(self) -> InputHashes:
        samples, collator = self._samples, self._samples.collator
        firsts = self._with_same_seed(samples.rows[:2])
        if not np.array_equal(self._with_same_seed(samples.rows[:2]), firsts):
            raise CannotHashError("the dataset never gives the same sample twice")
        self._dataset_generators.seed_with_globals(_SEED)
        before = self._generator_states()
        # A collate function may pad, and an adapter may mix samples.
        hashes = None if collator.collate or collator.adapter else self._in_batches(before)
        augmented = self._generator_states() != before
        if hashes is None and len(samples) > MAX_SAMPLES:
            raise CannotHashError(_TOO_LARGE)
        if hashes is None and not augmented:
            hashes = self._one_by_one(samples.rows, before)
            augmented = hashes is None
        if hashes is None:
            hashes = self._with_same_seed(samples.rows)
        return InputHashes(hashes, augmented or self._uses_seeds(hashes))

    def _in_batches(self, before: bytes) -> Hashes | None:
        hashes, shapes = [], None
        for rows in self._samples.rows.split(_BATCH_SIZE):
            try:
                inputs = self._inputs(rows)
                hashes.append(hash_batch(inputs, len(rows)))
            except (_NoBatchAxisError, ValueError):  # Such as samples of different lengths.
                return None
            batch_shapes = [tensor.shape[1:] for tensor in nested.tensors_in(inputs)]
            if self._generator_states() != before or batch_shapes != (
                shapes := shapes or batch_shapes
            ):
                return None
        return np.concatenate(hashes)

    def _one_by_one(self, rows: Tensor, before: bytes) -> Hashes | None:
        hashes = []
        for chunk in rows.split(_BATCH_SIZE):
            hashes += [hash_batch(self._inputs(row), 1) for row in chunk.split(1)]
            if self._generator_states() != before:
                return None
        return np.concatenate(hashes)

    def _with_same_seed(self, rows: Tensor) -> Hashes:
        """Each sample gets the same random augmentation, so that copies still hash alike."""
        hashes = []
        for row in rows.split(1):
            self._dataset_generators.seed_with_globals(_SEED)
            hashes.append(hash_batch(self._inputs(row), 1))
        return np.concatenate(hashes)

    def _uses_seeds(self, hashes: Hashes) -> bool:
        if not self._samples.methods.takes_seeds:
            return False
        rows = self._samples.rows[:8]
        again = [
            hash_batch(self._inputs(row, 1 + position), 1)
            for position, row in enumerate(rows.split(1))
        ]
        return not np.array_equal(np.concatenate(again), hashes[:8])

    def _inputs(self, rows: Tensor, seed: int = _SEED) -> Any:
        return self._samples.read(rows, [seed] * len(rows), lambda seed: None).input

    def _generator_states(self) -> bytes:
        state = rng.get_state()
        of_dataset = [_state_of(generator) for generator in self._dataset_generators.found]
        return pickle.dumps([state["cpu"].numpy(), state["numpy"], state["python"], of_dataset])


def _state_of(generator: Any) -> Any:
    return generator.get_state().numpy() if isinstance(generator, torch.Generator) else generator


def _budget_share(samples: IndexedSplit) -> float:
    """The split's share of the limit on the values to read."""
    values = len(samples) * _values_per_sample(samples)
    return values / (_MAX_VALUES_IN_MEMORY if samples.is_in_memory else _MAX_VALUES)


def _values_per_sample(samples: IndexedSplit) -> int:
    tensors = nested.tensors_in(samples.first().input)
    return sum(nested.stored_values(tensor).numel() for tensor in tensors)


def _leaves(value: Any, size: int) -> list[Any]:
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, Mapping):
        return [leaf for key in sorted(value, key=str) for leaf in _leaves(value[key], size)]
    if size == 1 and isinstance(value, list) and all(type(item) in (int, float) for item in value):
        return [np.array(value)]
    if isinstance(value, tuple | list) and not (len(value) == size and _is_text(value[0])):
        return [leaf for item in value for leaf in _leaves(item, size)]
    if isinstance(value, Tensor | tuple | list) or hasattr(value, "__array_interface__"):
        return [value]
    if value is None or isinstance(value, str | bytes | int | float):
        return [repr(value)]
    # Such as a dataclass, or a graph that keeps its tensors in a dict.
    if tensors := nested.tensors_in(value.to_dict() if hasattr(value, "to_dict") else value):
        return tensors
    raise CannotHashError(f"an input of the type {type(value).__name__} cannot be compared")


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _hash_leaf(leaf: Any, size: int) -> Hashes:
    if isinstance(leaf, tuple | list):
        return hash_rows(np.array(leaf, object))
    if nested.is_sparse(leaf):
        return _hash_sparse(leaf.detach().cpu().to_sparse_coo().coalesce(), size)
    values = as_array(leaf) if isinstance(leaf, Tensor) else np.asarray(leaf)
    if size > 1 and values.shape[:1] != (size,):
        raise _NoBatchAxisError("its batches do not have a row for each sample")
    # Adding the length distinguishes a sequence from the same sequence padded with zeros.
    hashes = hash_rows(values.reshape(size, -1)) if values.size else np.zeros(size, np.uint64)
    return hashes + np.uint64(values.size // size)


def _hash_sparse(entries: Tensor, size: int) -> Hashes:
    if size > 1 and len(entries) != size:
        raise _NoBatchAxisError("its batches do not have a row for each sample")
    total, places = np.zeros(size, np.uint64), entries.indices().numpy().copy()
    if places.size:
        rows = places[0].copy() if len(entries) == size else np.zeros_like(places[0])
        places[0] -= rows
        np.add.at(
            total, rows, mix64(hash_rows(places.T) ^ mix64(hash_rows(as_array(entries.values()))))
        )
    return total
