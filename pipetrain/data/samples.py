"""One split's samples, from a dataset or a stream, read as batches in stored form."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from pipetrain.api.data import Batch, DatasetMethods, StreamMethods
from pipetrain.api.errors import InputError, suggest
from pipetrain.api.members import has_state, members_of
from pipetrain.api.reading import Rule
from pipetrain.pipeline.settings import Position
from pipetrain.torch_utils import nested, rng

HEAD_SAMPLES = 4096
"""How many samples stand for a stream when classes are counted or preprocessing is fitted."""
_TARGET_KEYS = ("target", "label", "labels")
_SCAN_BATCH = 256


@dataclass(frozen=True)
class Collator:
    """Stacks a dataset's items, and finds the input and the target in the result."""

    input: Position | list[Position] | None = None
    target: Position | bool | None = None
    collate: Callable[[list[Any]], Any] | None = None
    adapter: Callable[[Any], tuple[Any, Any]] | None = None
    relabel: Callable[[Tensor], Tensor] | None = None
    """Renumbers the classes, if the model's weights have them in another order than the data."""

    @property
    def target_is_input(self) -> bool:
        chosen = 0 if self.input is None else self.input
        return self.target is not False and self.target == chosen

    def stack(self, items: list[Any]) -> Batch:
        if self.collate is not None:
            return self.pick(self.collate(items), len(items))
        try:
            stacked = _stacked(items)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"the samples cannot be stacked into a batch ({error}); give tensors of one shape, "
                "or set [loader] collate"
            ) from error
        return self.pick(stacked, len(items))

    def pick(self, stacked: Any, size: int) -> Batch:
        """Takes the input and the target from a batch that is already collated."""
        batch = self._picked(stacked, size)
        if nested.is_sparse(batch.target):  # Losses and metrics take no sparse tensors.
            batch = batch._replace(target=batch.target.to_dense())
        return batch if self.relabel is None else batch._replace(target=self.relabel(batch.target))

    def _picked(self, stacked: Any, size: int) -> Batch:
        if isinstance(stacked, Batch):
            return stacked
        if self.adapter is not None:
            return Batch(*self.adapter(stacked), size)
        fields = stacked if isinstance(stacked, Mapping | tuple | list) else (stacked,)
        target = self._target_position(fields)
        if isinstance(self.input, list):
            chosen = [_field(fields, position, "input") for position in self.input]
            by_key = isinstance(fields, Mapping)
            inputs = dict(zip(self.input, chosen, strict=True)) if by_key else tuple(chosen)
        elif self.input is not None:
            inputs = _field(fields, self.input, "input")
        elif isinstance(fields, Mapping):
            inputs = {key: value for key, value in fields.items() if key != target}
        else:
            inputs = fields[0]
        if target is None or self.target_is_input:
            return Batch(inputs, None, size)
        return Batch(inputs, _field(fields, target, "target"), size)

    def _target_position(self, fields: Any) -> Position | None:
        if self.target is not None:
            return None if self.target is False else self.target
        if isinstance(fields, Mapping):
            return next((key for key in _TARGET_KEYS if key in fields), None)
        return None if len(fields) < 2 else 0 if self.input == 1 else 1


def _stacked(items: Sequence[Any]) -> Any:
    """Like torch's `default_collate`, but it also stacks sparse tensors."""
    first = items[0]
    if nested.is_sparse(first):
        return torch.stack([item.to_sparse_coo() for item in items]).coalesce()
    if not any(map(nested.is_sparse, nested.tensors_in(first))):
        return default_collate(items)  # type: ignore[arg-type]
    keys = first if isinstance(first, Mapping) else range(len(first))
    return nested.rebuild(first, [_stacked([item[key] for item in items]) for key in keys])


def _field(fields: Any, position: Position, setting: str) -> Any:
    try:
        return fields[position]
    except (KeyError, IndexError, TypeError):
        hint = (
            suggest(str(position), map(str, fields))
            if isinstance(fields, Mapping)
            else f"they have positions 0 to {len(fields) - 1}"
        )
        raise InputError(
            f"the data's items have no {position!r}; {hint}", option=f"loader.{setting}"
        ) from None


@dataclass(frozen=True)
class IndexedSplit:
    """The rows of an indexable dataset that belong to one split."""

    dataset: Any
    rows: Tensor
    """The dataset's indices of the split's samples, in order."""
    collator: Collator
    names: Sequence[str] | None = None
    """The samples' names, by the dataset's index."""

    @classmethod
    def of(
        cls, dataset: Any, collator: Collator, names: Sequence[str] | None = None
    ) -> "IndexedSplit":
        rows = torch.arange(len(dataset))
        # Unwrapping a Subset lets the dataset inside it be read in whole batches.
        while type(dataset) is Subset and names is None:
            rows, dataset = (
                torch.as_tensor(dataset.indices, dtype=torch.long)[rows],
                dataset.dataset,
            )
        return cls(dataset, rows, collator, names)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def size(self) -> int:
        return len(self.rows)

    @cached_property
    def methods(self) -> DatasetMethods:
        return members_of(self.dataset, DatasetMethods)

    @property
    def reads_whole_batches(self) -> bool:
        return self._dataset_tensors is not None or self.methods.get_batch is not None

    @property
    def is_in_memory(self) -> bool:
        """Whether reading a sample is cheap, since it needs no decoding."""
        return self.reads_whole_batches or isinstance(self.dataset, list | tuple | Tensor)

    def name(self, row: int) -> str:
        return f"sample {row}" if self.names is None else self.names[row]

    def first(self) -> Batch:
        return self.peek(self.rows[:1])

    read_afresh = first

    def subsampled(self, max_samples: int) -> "IndexedSplit":
        return self.select(evenly_spaced(len(self), max_samples))

    def select(self, positions: Tensor) -> "IndexedSplit":
        if torch.equal(positions, torch.arange(len(self))):
            return self  # This keeps the cached labels.
        return replace(self, rows=self.rows[positions])

    @cached_property
    def tensors(self) -> tuple[Tensor, ...] | None:
        """The tensors of a TensorDataset, if indexing them equals reading its items."""
        return (
            None
            if any(map(nested.is_sparse, self._dataset_tensors or ()))
            else self._dataset_tensors
        )

    @cached_property
    def item_fields(self) -> dict[Position, list[Any]]:
        """A cache of the fields that cost a pass over the dataset's items."""
        return {}

    @cached_property
    def _dataset_tensors(self) -> tuple[Tensor, ...] | None:
        plain = getattr(type(self.dataset), "__getitem__", None) is TensorDataset.__getitem__
        return self.dataset.tensors if plain and self.collator.collate is None else None

    def read(
        self, rows: Tensor, seeds: Sequence[int], reseed: Callable[[int], None] = rng.seed_globals
    ) -> Batch:
        """Reads these rows as a batch. The global generators are seeded for each sample."""
        if self._dataset_tensors is not None:
            return self.collator.pick(
                [nested.take(tensor, rows) for tensor in self._dataset_tensors], len(rows)
            )
        if self.methods.takes_seeds:
            return self.collator.pick(self.dataset.get_batch(rows, seeds), len(rows))
        reseed(seeds[0])
        if (get_batch := self.methods.get_batch) is not None:
            return self.collator.pick(get_batch(rows), len(rows))
        if getattr(self.dataset, "__getitems__", None):
            return self.collator.stack(self.dataset.__getitems__(rows.tolist()))
        items = []
        for row, seed in zip(rows.tolist(), seeds, strict=True):
            reseed(seed)
            items.append(self.dataset[row])
        return self.collator.stack(items)

    def peek(self, rows: Tensor) -> Batch:
        """Reads these rows repeatably, and leaves the global generators as they were."""
        if self.tensors is not None:
            return self.read(rows, ())
        with rng.fork_rng():
            return self.read(rows, rows.tolist())

    def scan(self) -> Iterator[Batch]:
        return map(self.peek, self.rows.split(_SCAN_BATCH))

    def shuffled(self) -> "IndexedSplit":
        return self.select(torch.randperm(len(self), generator=rng.generator("scan")))

    @cached_property
    def listed_targets(self) -> Tensor | None:
        """Every target of the split, if the dataset gives them without reading its samples."""
        if self.tensors is not None and self.collator.adapter is None:
            targets = self.collator.pick(self.tensors, len(self.dataset)).target
            return targets.cpu()[self.rows] if isinstance(targets, Tensor) else None
        try:
            if (listed := self.methods.targets) is None:
                return None
            targets = torch.as_tensor(listed)[self.rows]
            targets = self.collator.relabel(targets) if self.collator.relabel else targets
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
            return None
        # A target transform or [loader] may change the targets, so a few are checked.
        probes = evenly_spaced(len(self), 8)
        read = self.peek(self.rows[probes]).target
        agree = isinstance(read, Tensor) and read.tolist() == targets[probes].tolist()
        return targets if agree else None

    @cached_property
    def labels(self) -> Tensor:
        """Every class target of the split, flattened."""
        if self.listed_targets is not None:
            return self.listed_targets.flatten().long()
        return torch.cat([batch.target.flatten().long() for batch in self.scan()])


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__getitem__") or members_of(dataset, DatasetMethods).get_batch
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


@dataclass(frozen=True)
class StreamSplit:
    """A split that is an iterable. Its first samples can be inspected without losing any."""

    dataset: Any
    collator: Collator
    max_samples: int | None = None
    """In a short run, the number of samples after which a pass ends."""
    _ahead: list[tuple[list[Any], Iterator[Any]]] = field(default_factory=list)
    """The items that `head` has taken, and their iterator. The first pass continues from these,
    since the stream may be unable to restart."""
    _loaded: list[Any] = field(default_factory=list)
    """The state that was last loaded, until the stream is read or sharded."""
    _head_sizes: set[int] = field(default_factory=set)

    size: ClassVar[None] = None
    listed_targets: ClassVar[None] = None

    @cached_property
    def methods(self) -> StreamMethods:
        return members_of(self.dataset, StreamMethods)

    @property
    def saves_state(self) -> bool:
        return self.methods.state_dict is not None and self.methods.load_state_dict is not None

    @property
    def can_shard(self) -> bool:
        return self.methods.set_shard is not None

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self.dataset, Iterator) and not isinstance(self.dataset, IterableDataset)

    @property
    def was_scanned(self) -> bool:
        return HEAD_SAMPLES in self._head_sizes

    def items(self) -> Iterator[Any]:
        self._loaded.clear()
        taken, rest = self._ahead.pop() if self._ahead else ([], iter(self.dataset))
        return itertools.chain(taken, rest)

    def head(self, count: int) -> list[Any]:
        """The first items, which the first pass will still get."""
        self._head_sizes.add(count)
        with rng.fork_rng(seed=0):
            if self.saves_state:
                state = self.state()
                items = list(itertools.islice(self.dataset, count))
                self.load(state)
                return items
            if not self._ahead:
                self._ahead.append(([], iter(self.dataset)))
            taken, rest = self._ahead[0]
            taken.extend(itertools.islice(rest, max(count - len(taken), 0)))
            return taken[:count]

    def restart(self) -> None:
        if not self.is_one_shot:
            self._ahead.clear()

    def set_shard(self, rank: int, world_size: int) -> None:
        self.restart()
        self._loaded.clear()
        self.dataset.set_shard(rank, world_size)

    def load(self, state: Any) -> None:
        self.dataset.load_state_dict(copy.deepcopy(state))
        if Rule.EXACT_STREAM_RESUME.applies():
            self._loaded[:] = [state]

    def state(self) -> Any:
        # Hugging Face's streams give the state of their last pass until the next one begins.
        if self._loaded:
            return self._loaded[0]
        return copy.deepcopy(self.dataset.state_dict()) if self.saves_state else None

    def first(self) -> Batch:
        return self.collator.stack(self.head(1))

    def read_afresh(self) -> Batch:
        """Unlike `first`, it reads the sample again, unless the stream could not restart."""
        items = self.head(1) if self.is_one_shot else itertools.islice(self.dataset, 1)
        return self.collator.stack(list(items))

    def subsampled(self, max_samples: int) -> "StreamSplit":
        return replace(self, max_samples=max_samples)

    def scan(self) -> Iterator[Batch]:
        items = self.head(HEAD_SAMPLES)
        for start in range(0, len(items), _SCAN_BATCH):
            yield self.collator.stack(items[start : start + _SCAN_BATCH])

    @cached_property
    def labels(self) -> Tensor:
        return torch.cat([batch.target.flatten().long() for batch in self.scan()])


Split = IndexedSplit | StreamSplit


def readers(split: Split) -> tuple[Any, ...]:
    """The user's objects that take part in reading a batch."""
    return split.dataset, split.collator.collate, split.collator.adapter


def has_stateful_reader(split: Split) -> bool:
    """If so, inspecting the samples would advance that state, and so change training."""
    return any(map(has_state, readers(split)))


def evenly_spaced(size: int, max_count: int) -> Tensor:
    """Up to `max_count` evenly spaced positions."""
    count = min(size, max_count)
    return torch.arange(count) * size // count
