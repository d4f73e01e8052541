"""What each sample of the data is known by, wherever it lies: hashes of its content, and a name."""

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
from pipetrain.data.samples import IndexedSplit, StreamSplit
from pipetrain.data.samples import Split as Split
from pipetrain.data.splits.few_inputs import has_few_inputs
from pipetrain.data.splits.fields import SplitFields, field_hashes, original_hashes
from pipetrain.data.splits.groups import Numbers
from pipetrain.pipeline.settings import Position
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TRAIN, Codes, Hashes, Samples, encode_names
from pipetrain.toolkit.hashing import hash_rows, mix64
from pipetrain.torch_utils import nested

_AS_READ = ["the input as it is read"]


class SampleHashes:
    """The samples of the data's own splits, numbered through them in turn. A stream has none.

    Nothing is hashed until it is needed, and only `inputs` may read a dataset through.
    """

    def __init__(
        self,
        given: Mapping[str, Split],
        labelled: bool,
        classes: Sequence[str] | None = None,
        group_by: Position | None = None,
        domains: Sequence[Domain] = (),
    ) -> None:
        """The data is `labelled` if each sample has one class."""
        self.given, self.labelled, self._classes = given, labelled, classes
        self._domains = domains
        self.split_by = SplitFields(group_by)
        """What `choose_fields` finds takes its place, before `groups` is read."""
        self.indexed = {n: each for n, each in given.items() if isinstance(each, IndexedSplit)}
        codes = np.array([SPLITS.index(name) for name in self.indexed], np.int8)
        self.source: Codes = codes.repeat([len(each) for each in self.indexed.values()])

    def apply(self, split: Codes) -> dict[str, Split]:
        """The splits that these codes make. One that gets no sample is left out."""
        result: dict[str, Split] = {}
        for code, name in enumerate(SPLITS):
            if isinstance(stream := self.given.get(name), StreamSplit):
                result[name] = stream
            for source, samples in self.indexed.items():
                positions = np.flatnonzero(split[self.source == SPLITS.index(source)] == code)
                if len(positions):
                    result[name] = samples.select(torch.from_numpy(positions))
        return result

    def with_test(self, test: Split) -> "SampleHashes":
        """The earlier splits keep the hashes that they have, though training may change them."""
        later = SampleHashes(
            {**self.given, "test": test}, self.labelled, self._classes, domains=self._domains
        )
        later.split_by, known = self.split_by, vars(self).get("_read")
        is_new = all(test.dataset is not each.dataset for each in self.given.values())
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
        """Equal for the same item of the same dataset, which several splits may index."""
        datasets = [id(each.dataset) for each in self.indexed.values()]
        numbers = [
            each.rows.numpy() % len(each.dataset) * len(SPLITS) + datasets.index(id(each.dataset))
            for each in self.indexed.values()
        ]
        return np.concatenate([np.empty(0, np.int64), *numbers]).view(np.uint64)

    @cached_property
    def parts(self) -> list[str]:
        """The parts of an input that every split has keys for, such as a table's columns."""
        first, *others = self._keys if "train" in self.indexed else [{}]
        return [name for name in first if name != "target" and all(name in k for k in others)]

    @property
    def group_by(self) -> Position | None:
        return self.split_by.group

    @cached_property
    def groups(self) -> Hashes | None:
        if (field := self.group_by) is None or not self.indexed:
            return None
        required = not self.split_by.is_default
        return np.concatenate([field_hashes(it, field, required) for it in self.indexed.values()])

    @cached_property
    def originals(self) -> Hashes | None:
        """Hashes that samples share if their dataset says that they are copies of one original."""
        return original_hashes(self.indexed.values())

    @cached_property
    def samples(self) -> Samples:
        """With each sample in the data's own split."""
        rows = [each.rows.numpy() for each in self.indexed.values()]
        index = np.concatenate([np.empty(0, np.int64), *rows])
        samples = Samples(self.source, index, self.source, np.zeros(len(index), bool))
        samples = replace(samples, name=self._names(), group=self.groups, group_by=self.group_by)
        inputs = self._stated_inputs if self.parts else None
        return replace(samples, input=inputs, parts=self.parts, target=self.targets)

    @property
    def inputs(self) -> Hashes | None:
        """A hash of each sample's input. If there is none, `why_no_inputs` has the reason."""
        return self._stated_inputs if self.parts else self._read_inputs

    @property
    def why_no_inputs(self) -> str | None:
        return None if self.parts or not isinstance(self._read, str) else self._read

    def is_comparable(self, name: str) -> bool:
        """Whether a copy of a training sample in that split of the data would have its hash."""
        if self.indexed[name].dataset is self.indexed["train"].dataset:
            return True
        return not self._augmented & {"train", name}

    @cached_property
    def has_few_inputs(self) -> bool:
        """Whether different samples often have one input, as in a table of a few categories."""
        if (inputs := self.inputs) is None:
            return False
        return has_few_inputs(inputs, lambda: self.targets, self._columns)

    @property
    def copies(self) -> Hashes | None:
        """Hashes that only copies of one sample share. None if copies cannot be told."""
        return None if self.has_few_inputs else self.inputs

    def to_store(self, split: Codes) -> Samples:
        """No dataset is read through just for this."""
        samples = self.samples
        if not self.parts and (split > TRAIN).any():
            samples = self.known_by(_AS_READ) or samples
        if samples.input is not None:
            samples = replace(samples, identified_by="place" if self.has_few_inputs else "input")
        return replace(samples, split=split)

    def known_by(self, parts: Sequence[str]) -> Samples | None:
        """As they would have been stored when the data had only these parts, if it has them."""
        if list(parts) == _AS_READ and self._read_inputs is not None:
            return replace(self.samples, input=self._read_inputs, parts=parts)
        if not parts or not set(parts) <= set(self.parts):
            return None
        if len(parts) == len(self.parts):
            return self.samples
        return replace(self.samples, input=self._hashed(parts), parts=parts)

    @cached_property
    def _keys(self) -> list[Mapping[str, Any]]:
        datasets = {id(each.dataset): each for each in self.indexed.values()}
        keys = {key: _keys_of(each, self._domains) for key, each in datasets.items()}
        return [keys[id(each.dataset)] for each in self.indexed.values()]

    @cached_property
    def _stated_inputs(self) -> Hashes:
        return self._hashed(self.parts)

    @cached_property
    def _read(self) -> list[InputHashes] | str:
        """For each indexed split, or else why not."""
        try:
            return read_hashes(list(self.indexed.values())) or "the data is a stream"
        except CannotHashError as error:
            return str(error)

    @cached_property
    def _read_inputs(self) -> Hashes | None:
        if isinstance(self._read, str):
            return None
        return np.concatenate([each.hashes for each in self._read])

    @property
    def _augmented(self) -> set[str]:
        if self.parts or isinstance(self._read, str):
            return set()
        return {name for name, it in zip(self.indexed, self._read, strict=True) if it.augmented}

    def _columns(self, numbers: Numbers) -> list[Hashes]:
        """Each column of these samples' inputs. There are none in a text or a large image."""
        if self._augmented:
            return []
        tables = []
        for (name, each), keys in zip(self.indexed.items(), self._keys, strict=True):
            code = SPLITS.index(name)
            positions = numbers[self.source[numbers] == code] - self.source.searchsorted(code)
            if not len(rows := each.rows[torch.from_numpy(positions)]):
                continue
            if self.parts and all(_is_column(keys[part]) for part in self.parts):
                tables.append([_hashes(keys[part], each)[positions] for part in self.parts])
            else:
                tables.append(read_columns(each, rows))
        if len({len(table) for table in tables}) > 1:
            return []
        return [np.concatenate(column) for column in zip(*tables, strict=True)]

    def _hashed(self, parts: Sequence[str]) -> Hashes:
        of_dataset: dict[int, Hashes] = {}
        for keys, each in zip(self._keys, self.indexed.values(), strict=True):
            if id(each.dataset) not in of_dataset:
                total = of_dataset[id(each.dataset)] = np.zeros(len(each.dataset), np.uint64)
                for name in parts:  # A sum, so the parts' order is no matter.
                    total += mix64(_of_items(keys[name], each.dataset) ^ hash_rows([name]))
        splits = self.indexed.values()
        return np.concatenate([of_dataset[id(it.dataset)][it.rows.numpy()] for it in splits])

    def _names(self) -> NDArray[Any] | None:
        if all(each.names is None for each in self.indexed.values()):
            return None
        names: list[str] = []
        for each in self.indexed.values():
            named_in_order = each.names is not None and len(each.names) == len(each)
            names += each.names or () if named_in_order else map(each.name, each.rows.tolist())
        return encode_names(names)

    @cached_property
    def targets(self) -> Hashes | None:
        """A class counts by its name, since a new class may change the others' numbers."""
        hashes = []
        for keys, each in zip(self._keys, self.indexed.values(), strict=True):
            if "target" in keys:
                hashes.append(_hashes(keys["target"], each))
                continue
            if (targets := each.stated_targets) is None:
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
    if (stated := samples.methods.sample_keys) is not None:
        return stated if isinstance(stated, Mapping) else {"sample_keys": stated}
    if samples.tensors is None or samples.collator.adapter is not None:
        return first_answer(domain.sample_keys(samples.dataset) for domain in domains) or {}
    inputs = nested.tensors_in(samples.collator.pick(samples.tensors, 0).input)
    return {
        f"input {at} ({str(each.dtype).removeprefix('torch.')} {list(each.shape[1:])})": each
        for at, each in enumerate(inputs)
        if each.numel() and each.layout == torch.strided
    }


def _is_column(keys: Any) -> bool:
    """As a table's are, and unlike texts and digests."""
    return isinstance(keys, Tensor) and keys.ndim == 1


def _hashes(keys: Any, samples: IndexedSplit) -> Hashes:
    rows: Numbers = samples.rows.numpy()
    return _of_items(keys, samples.dataset)[rows]


def _of_items(keys: Any, dataset: Any) -> Hashes:
    if len(keys) != len(dataset):
        raise InputError(f"it has {len(keys):,} sample_keys for {len(dataset):,} samples")
    return hash_rows(as_array(keys) if isinstance(keys, Tensor) else keys)
