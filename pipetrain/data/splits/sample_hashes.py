"""Identifies each sample, whatever its position, by hashes of its content and by a name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.api.domain import Domain, first_answer
from pipetrain.api.errors import InputError
from pipetrain.data.input_hashes import (
    CannotHashError,
    InputHashes,
    as_array,
    read_columns,
    read_hashes,
)
from pipetrain.data.samples import IndexedSplit, Split, StreamSplit
from pipetrain.data.splits.fields import SplitFields, field_hashes, original_hashes
from pipetrain.data.splits.groups import Ints
from pipetrain.data.splits.low_cardinality import is_low_cardinality
from pipetrain.pipeline.settings import Position
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TRAIN, Codes, Hashes, Samples, encode_names
from pipetrain.toolkit.hashing import hash_rows, mix64
from pipetrain.torch_utils import nested

_AS_READ = ["the input as it is read"]


class SampleHashes:
    """The samples of the data's own splits, numbered consecutively. Streams are left out.

    Nothing is hashed until it is needed, and only `inputs` may read a whole dataset.
    """

    def __init__(
        self,
        splits: Mapping[str, Split],
        labelled: bool,
        classes: Sequence[str] | None = None,
        domains: Sequence[Domain] = (),
    ) -> None:
        """The data is `labelled` if each sample has one class."""
        self.source_splits, self.labelled, self._classes = splits, labelled, classes
        self._domains = domains
        self.split_by = SplitFields()
        """The caller replaces it with the result of `choose_fields`, before `groups` is read."""
        self.indexed = {
            name: split for name, split in splits.items() if isinstance(split, IndexedSplit)
        }
        codes = np.array([SPLITS.index(name) for name in self.indexed], np.int8)
        self.source: Codes = codes.repeat([len(split) for split in self.indexed.values()])

    def apply(self, split: Codes) -> dict[str, Split]:
        """The splits that these codes describe. A split that gets no sample is left out."""
        result: dict[str, Split] = {}
        for code, name in enumerate(SPLITS):
            if isinstance(stream := self.source_splits.get(name), StreamSplit):
                result[name] = stream
            for source, samples in self.indexed.items():
                positions = np.flatnonzero(split[self.source == SPLITS.index(source)] == code)
                if len(positions):
                    result[name] = samples.select(torch.from_numpy(positions))
        return result

    def with_test(self, test: Split) -> "SampleHashes":
        """Adds a test split.

        The others keep their hashes, though training may have changed them.
        """
        later = SampleHashes(
            {**self.source_splits, "test": test}, self.labelled, self._classes, self._domains
        )
        later.split_by, known = self.split_by, vars(self).get("_read")
        is_new = all(test.dataset is not split.dataset for split in self.source_splits.values())
        if isinstance(known, list) and isinstance(test, IndexedSplit) and is_new:
            with suppress(CannotHashError):
                vars(later)["_read"] = known + read_hashes([test])
        return later

    def name(self, number: int | np.integer) -> str:
        code = self.source[number]
        samples = self.indexed[SPLITS[code]]
        return samples.name(int(samples.rows[number - self.source.searchsorted(code)]))

    @cached_property
    def items(self) -> Hashes:
        """Keys that are equal for the same item of the same dataset, which splits may share."""
        datasets = [id(split.dataset) for split in self.indexed.values()]
        numbers = [
            split.rows.numpy() % len(split.dataset) * len(SPLITS)
            + datasets.index(id(split.dataset))
            for split in self.indexed.values()
        ]
        return np.concatenate([np.empty(0, np.int64), *numbers]).view(np.uint64)

    @cached_property
    def parts(self) -> list[str]:
        """The parts of an input that every split has keys for, such as a table's columns."""
        first, *others = self._keys if "train" in self.indexed else [{}]
        return [name for name in first if name != "target" and all(name in keys for keys in others)]

    @property
    def group_by(self) -> Position | None:
        return self.split_by.group

    @cached_property
    def groups(self) -> Hashes | None:
        if (field := self.group_by) is None or not self.indexed:
            return None
        required = not self.split_by.is_default
        return np.concatenate(
            [field_hashes(split, field, required) for split in self.indexed.values()]
        )

    @cached_property
    def originals(self) -> Hashes | None:
        """Hashes that samples share if their dataset says that they are copies of one original."""
        return original_hashes(self.indexed.values())

    @cached_property
    def samples(self) -> Samples:
        """The table of samples, with each sample in the split that the data gave it."""
        rows = [split.rows.numpy() for split in self.indexed.values()]
        index = np.concatenate([np.empty(0, np.int64), *rows])
        samples = Samples(self.source, index, self.source, np.zeros(len(index), bool))
        samples = replace(samples, name=self._names(), group=self.groups, group_by=self.group_by)
        inputs = self._keyed_inputs if self.parts else None
        return replace(samples, input=inputs, parts=self.parts, target=self.targets)

    @property
    def inputs(self) -> Hashes | None:
        """A hash of each sample's input. If there is none, `why_no_inputs` has the reason."""
        return self._keyed_inputs if self.parts else self._read_inputs

    @property
    def why_no_inputs(self) -> str | None:
        return None if self.parts or not isinstance(self._read, str) else self._read

    def is_comparable(self, name: str) -> bool:
        """Whether a copy of a training sample in this split would get the same hash."""
        if self.indexed[name].dataset is self.indexed["train"].dataset:
            return True
        return not self._augmented & {"train", name}

    @cached_property
    def is_low_cardinality(self) -> bool:
        """Whether different samples often have one input, as in a table of a few categories."""
        if (inputs := self.inputs) is None:
            return False
        return is_low_cardinality(inputs, lambda: self.targets, self._columns)

    @property
    def copies(self) -> Hashes | None:
        """Hashes that only copies of one sample share. None if copies cannot be detected."""
        return None if self.is_low_cardinality else self.inputs

    def to_store(self, split: Codes) -> Samples:
        """The table for `splits.h5`. Inputs are read only if samples are held out."""
        samples = self.samples
        if not self.parts and (split > TRAIN).any():
            samples = self.hashed_by(_AS_READ) or samples
        if samples.input is not None:
            samples = replace(
                samples, identified_by="place" if self.is_low_cardinality else "input"
            )
        return replace(samples, split=split)

    def hashed_by(self, parts: Sequence[str]) -> Samples | None:
        """The table with inputs hashed by these parts alone, or None if the data lacks one."""
        if list(parts) == _AS_READ and self._read_inputs is not None:
            return replace(self.samples, input=self._read_inputs, parts=parts)
        if not parts or not set(parts) <= set(self.parts):
            return None
        if len(parts) == len(self.parts):
            return self.samples
        return replace(self.samples, input=self._hashed(parts), parts=parts)

    @cached_property
    def _keys(self) -> list[Mapping[str, Any]]:
        datasets = {id(split.dataset): split for split in self.indexed.values()}
        keys = {key: _keys_of(split, self._domains) for key, split in datasets.items()}
        return [keys[id(split.dataset)] for split in self.indexed.values()]

    @cached_property
    def _keyed_inputs(self) -> Hashes:
        return self._hashed(self.parts)

    @cached_property
    def _read(self) -> list[InputHashes] | str:
        """Each indexed split's hashes of its inputs as read, or the reason why there are none."""
        try:
            return read_hashes(list(self.indexed.values())) or "the data is a stream"
        except CannotHashError as error:
            return str(error)

    @cached_property
    def _read_inputs(self) -> Hashes | None:
        if isinstance(self._read, str):
            return None
        return np.concatenate([of_split.hashes for of_split in self._read])

    @property
    def _augmented(self) -> set[str]:
        if self.parts or isinstance(self._read, str):
            return set()
        return {name for name, read in zip(self.indexed, self._read, strict=True) if read.augmented}

    def _columns(self, numbers: Ints) -> list[Hashes]:
        """Each column of these samples' inputs. There are none in a text or a large image."""
        if self._augmented:
            return []
        tables = []
        for (name, split), keys in zip(self.indexed.items(), self._keys, strict=True):
            code = SPLITS.index(name)
            positions = numbers[self.source[numbers] == code] - self.source.searchsorted(code)
            if not len(rows := split.rows[torch.from_numpy(positions)]):
                continue
            if self.parts and all(_is_column(keys[part]) for part in self.parts):
                tables.append([_hashes(keys[part], split)[positions] for part in self.parts])
            else:
                tables.append(read_columns(split, rows))
        if len({len(table) for table in tables}) > 1:
            return []
        return [np.concatenate(column) for column in zip(*tables, strict=True)]

    def _hashed(self, parts: Sequence[str]) -> Hashes:
        of_dataset: dict[int, Hashes] = {}
        for keys, split in zip(self._keys, self.indexed.values(), strict=True):
            if id(split.dataset) not in of_dataset:
                total = of_dataset[id(split.dataset)] = np.zeros(len(split.dataset), np.uint64)
                for name in parts:  # A sum, so that the parts' order does not matter.
                    total += mix64(_item_hashes(keys[name], split.dataset) ^ hash_rows([name]))
        splits = self.indexed.values()
        return np.concatenate(
            [of_dataset[id(split.dataset)][split.rows.numpy()] for split in splits]
        )

    def _names(self) -> NDArray[Any] | None:
        if all(split.names is None for split in self.indexed.values()):
            return None
        names: list[str] = []
        for split in self.indexed.values():
            named_in_order = split.names is not None and len(split.names) == len(split)
            names += split.names or () if named_in_order else map(split.name, split.rows.tolist())
        return encode_names(names)

    @cached_property
    def targets(self) -> Hashes | None:
        """A hash of each target. A class is hashed by name, since a new class may renumber it."""
        hashes = []
        for keys, split in zip(self._keys, self.indexed.values(), strict=True):
            if "target" in keys:
                hashes.append(_hashes(keys["target"], split))
                continue
            if (targets := split.listed_targets) is None:
                return None
            values = as_array(targets)
            hashes.append(hash_rows(values))
            if self._classes and values.dtype.kind in "iu" and values.size == len(values):
                labels = values.reshape(-1).astype(np.int64)
                named = (labels >= 0) & (labels < len(self._classes))
                hashes[-1][named] = hash_rows(list(map(str, self._classes)))[labels[named]]
        return np.concatenate(hashes) if hashes else None


def _keys_of(samples: IndexedSplit, domains: Sequence[Domain]) -> Mapping[str, Any]:
    """By name, arrays with a row for each item of the dataset."""
    listed = samples.methods.sample_keys
    if listed is None and (samples.tensors is None or samples.collator.adapter is not None):
        listed = first_answer(domain.sample_keys(samples.dataset) for domain in domains)
        if listed is None:
            return {}
    if listed is not None:
        return listed if isinstance(listed, Mapping) else {"sample_keys": listed}
    assert samples.tensors is not None
    inputs = nested.tensors_in(samples.collator.pick(samples.tensors, 0).input)
    return {
        f"input {number} ({nested.dtype_name(tensor.dtype)} {list(tensor.shape[1:])})": tensor
        for number, tensor in enumerate(inputs)
        if tensor.numel() and tensor.layout == torch.strided
    }


def _is_column(keys: Any) -> bool:
    """Whether the keys are a table's column, and not texts or digests."""
    return isinstance(keys, Tensor) and keys.ndim == 1


def _hashes(keys: Any, samples: IndexedSplit) -> Hashes:
    rows: Ints = samples.rows.numpy()
    return _item_hashes(keys, samples.dataset)[rows]


def _item_hashes(keys: Any, dataset: Any) -> Hashes:
    if len(keys) != len(dataset):
        raise InputError(f"it has {len(keys):,} sample_keys for {len(dataset):,} samples")
    return hash_rows(as_array(keys) if isinstance(keys, Tensor) else keys)
