"""Hashes the inputs of a dataset that has no `sample_keys`, by reading it through once.

The limits count samples and values, and never seconds, so every machine comes to the same splits.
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
from pipetrain.api.members import has_state
from pipetrain.data.samples import IndexedSplit
from pipetrain.records.splits import Hashes
from pipetrain.toolkit.hashing import hash_rows, mix64
from pipetrain.torch_utils import nested, rng
from pipetrain.torch_utils.own_generators import OwnGenerators

MOST_SAMPLES = 50_000
_MOST_VALUES = 2**27
# Whole batches and lists need no decoding.
_MOST_VALUES_IN_MEMORY = 2**30
_MOST_COLUMNS = 256
_BATCH = 256
_SEED = 0
_TOO_LARGE = "the dataset is too large to read through"


class CannotHashError(Exception):
    """Its message says why, for the audit."""


class InputHashes(NamedTuple):
    """A hash for each sample of a split."""

    hashes: Hashes
    augmented: bool
    """Whether the dataset draws random numbers. Then only its own samples can be compared."""


def read_hashes(splits: Sequence[IndexedSplit]) -> list[InputHashes]:
    """Leaves every random generator as it was."""
    for each in splits:
        if any(map(has_state, _owners(each))):
            raise CannotHashError("reading the dataset would change its state")
    if sum(len(each) for each in splits if not _is_in_memory(each)) > MOST_SAMPLES:
        raise CannotHashError(_TOO_LARGE)
    own = OwnGenerators([owner for each in splits for owner in _owners(each)])
    with rng.fork_rng(), own.forked():
        try:
            if sum(map(_cost, splits)) > 1:
                raise CannotHashError(_TOO_LARGE)
            return [_Reader(each, own).read() for each in splits]
        except CannotHashError:
            raise
        except Exception as error:
            # The sample fails again in its own step, where the error has its place.
            raise CannotHashError(f"a sample could not be read ({error!r:.200})") from error


def read_columns(samples: IndexedSplit, rows: Tensor) -> list[Hashes]:
    """Each value of these rows' inputs as a column, if the inputs are a few numbers each."""
    if any(map(has_state, _owners(samples))):
        return []
    with OwnGenerators(_owners(samples)).forked(_SEED):
        if not 0 < _values_per_sample(samples) <= _MOST_COLUMNS:
            return []
        try:
            tensors = nested.tensors_in(samples.peek(rows).input)
        except InputError:  # They cannot be stacked.
            return []
    if any(nested.is_sparse(each) or each.shape[:1] != rows.shape for each in tensors):
        return []
    tables = (as_array(each).reshape(len(rows), -1) for each in tensors)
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


class _NotBySampleError(CannotHashError):
    """The batch cannot be cut into its samples."""


class _Reader:
    """Reads whole batches for as long as that hashes each sample as it would be hashed alone."""

    def __init__(self, samples: IndexedSplit, own: OwnGenerators) -> None:
        self._samples, self._own = samples, own

    def read(self) -> InputHashes:
        samples, collator = self._samples, self._samples.collator
        firsts = self._with_equal_draws(samples.rows[:2])
        if not np.array_equal(self._with_equal_draws(samples.rows[:2]), firsts):
            raise CannotHashError("the dataset never gives the same sample twice")
        self._own.seed_with_globals(_SEED)
        before = self._generators()
        # A collate function may pad, and an adapter may mix samples.
        hashes = None if collator.collate or collator.adapter else self._in_batches(before)
        augmented = self._generators() != before
        if hashes is None and len(samples) > MOST_SAMPLES:
            raise CannotHashError(_TOO_LARGE)
        if hashes is None and not augmented:
            hashes = self._one_by_one(samples.rows, before)
            augmented = hashes is None
        if hashes is None:
            hashes = self._with_equal_draws(samples.rows)
        return InputHashes(hashes, augmented or self._uses_seeds(hashes))

    def _in_batches(self, before: bytes) -> Hashes | None:
        hashes, shapes = [], None
        for rows in self._samples.rows.split(_BATCH):
            try:
                inputs = self._inputs(rows)
                hashes.append(hash_batch(inputs, len(rows)))
            except (_NotBySampleError, ValueError):  # Such as samples of different lengths.
                return None
            found = [each.shape[1:] for each in nested.tensors_in(inputs)]
            if self._generators() != before or found != (shapes := shapes or found):
                return None
        return np.concatenate(hashes)

    def _one_by_one(self, rows: Tensor, before: bytes) -> Hashes | None:
        hashes = []
        for some in rows.split(_BATCH):
            hashes += [hash_batch(self._inputs(row), 1) for row in some.split(1)]
            if self._generators() != before:
                return None
        return np.concatenate(hashes)

    def _with_equal_draws(self, rows: Tensor) -> Hashes:
        """Each sample gets the same random augmentation, so copies still come out alike."""
        hashes = []
        for row in rows.split(1):
            self._own.seed_with_globals(_SEED)
            hashes.append(hash_batch(self._inputs(row), 1))
        return np.concatenate(hashes)

    def _uses_seeds(self, hashes: Hashes) -> bool:
        if not self._samples.methods.takes_seeds:
            return False
        rows = self._samples.rows[:8]
        again = [hash_batch(self._inputs(row, 1 + at), 1) for at, row in enumerate(rows.split(1))]
        return not np.array_equal(np.concatenate(again), hashes[:8])

    def _inputs(self, rows: Tensor, seed: int = _SEED) -> Any:
        return self._samples.read(rows, [seed] * len(rows), lambda seed: None).input

    def _generators(self) -> bytes:
        state = rng.get_state()
        own = [_state_of(each) for each in self._own.found]
        return pickle.dumps([state["cpu"].numpy(), state["numpy"], state["python"], own])


def _state_of(generator: Any) -> Any:
    return generator.get_state().numpy() if isinstance(generator, torch.Generator) else generator


def _owners(samples: IndexedSplit) -> tuple[Any, ...]:
    return samples.dataset, samples.collator.collate, samples.collator.adapter


def _is_in_memory(samples: IndexedSplit) -> bool:
    return samples.is_whole_batch or isinstance(samples.dataset, list | tuple | Tensor)


def _cost(samples: IndexedSplit) -> float:
    """The share of what may be read."""
    values = len(samples) * _values_per_sample(samples)
    return values / (_MOST_VALUES_IN_MEMORY if _is_in_memory(samples) else _MOST_VALUES)


def _values_per_sample(samples: IndexedSplit) -> int:
    tensors = nested.tensors_in(samples.first().input)
    return sum(nested.stored_values(each).numel() for each in tensors)


def _leaves(value: Any, size: int) -> list[Any]:
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, Mapping):
        return [leaf for key in sorted(value, key=str) for leaf in _leaves(value[key], size)]
    if size == 1 and isinstance(value, list) and all(type(it) in (int, float) for it in value):
        return [np.array(value)]
    if isinstance(value, tuple | list) and not (len(value) == size and _is_text(value[0])):
        return [leaf for each in value for leaf in _leaves(each, size)]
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
        raise _NotBySampleError("its batches do not have a row for each sample")
    # The count tells a sequence from the same one with zeros after it.
    hashes = hash_rows(values.reshape(size, -1)) if values.size else np.zeros(size, np.uint64)
    return hashes + np.uint64(values.size // size)


def _hash_sparse(entries: Tensor, size: int) -> Hashes:
    if size > 1 and len(entries) != size:
        raise _NotBySampleError("its batches do not have a row for each sample")
    total, places = np.zeros(size, np.uint64), entries.indices().numpy().copy()
    if places.size:
        rows = places[0].copy() if len(entries) == size else np.zeros_like(places[0])
        places[0] -= rows
        np.add.at(
            total, rows, mix64(hash_rows(places.T) ^ mix64(hash_rows(as_array(entries.values()))))
        )
    return total
