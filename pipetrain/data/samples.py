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
from pipetrain.api.members import members_of
from pipetrain.api.reading import Rule
from pipetrain.pipeline.settings import Position
from pipetrain.torch_utils import nested, rng

HEAD_SAMPLES = 4096
"""How many samples stand for a stream when classes are counted or preprocessing is fitted."""
_TARGET_KEYS = ("target", "label", "labels")
_SCAN_BATCH = 256


@dataclass(frozen=True)
class Collator:
    """Stacks items, and finds the input and the target in the result."""

    input: Position | list[Position] | None = None
    target: Position | bool | None = None
    collate: Callable[[list[Any]], Any] | None = None
    adapter: Callable[[Any], tuple[Any, Any]] | None = None
    relabel: Callable[[Tensor], Tensor] | None = None
    """Renumbers the classes, where the weights have them in another order than the data."""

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
            chosen = [_field(fields, at, "input") for at in self.input]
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
    """As torch's `default_collate`, which refuses sparse tensors."""
    first = items[0]
    if nested.is_sparse(first):
        return torch.stack([each.to_sparse_coo() for each in items]).coalesce()
    if not any(map(nested.is_sparse, nested.tensors_in(first))):
        return default_collate(items)  # type: ignore[arg-type]
    keys = first if isinstance(first, Mapping) else range(len(first))
    return nested.like(first, [_stacked([each[key] for each in items]) for key in keys])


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
    """Some rows of a dataset that can be indexed."""

    dataset: Any
    rows: Tensor
    """Which of the dataset's items belong to the split, in order."""
    collator: Collator
    names: Sequence[str] | None = None
    """By the dataset's own index."""

    @classmethod
    def of(
        cls, dataset: Any, collator: Collator, names: Sequence[str] | None = None
    ) -> "IndexedSplit":
        rows = torch.arange(len(dataset))
        # Looking through a Subset keeps the data beneath it on the whole-batch path.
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
    def is_whole_batch(self) -> bool:
        return self._held is not None or self.methods.get_batch is not None

    def name(self, row: int) -> str:
        return f"sample {row}" if self.names is None else self.names[row]

    def first(self) -> Batch:
        return self.peek(self.rows[:1])

    def sampled(self, most: int) -> "IndexedSplit":
        return self.select(spread(len(self), most))

    def select(self, positions: Tensor) -> "IndexedSplit":
        if torch.equal(positions, torch.arange(len(self))):
            return self  # It keeps the labels that it has already read.
        return replace(self, rows=self.rows[positions])

    @cached_property
    def tensors(self) -> tuple[Tensor, ...] | None:
        """The whole data set, where indexing these is the same as asking for its items."""
        return None if any(map(nested.is_sparse, self._held or ())) else self._held

    @cached_property
    def item_fields(self) -> dict[Position, list[Any]]:
        """Keeps the fields that cost a pass over the dataset's items."""
        return {}

    @cached_property
    def _held(self) -> tuple[Tensor, ...] | None:
        plain = getattr(type(self.dataset), "__getitem__", None) is TensorDataset.__getitem__
        return self.dataset.tensors if plain and self.collator.collate is None else None

    def read(
        self, rows: Tensor, seeds: Sequence[int], reseed: Callable[[int], None] = rng.seed_globals
    ) -> Batch:
        """Items of the dataset. Each draws from generators set to its own seed."""
        if self._held is not None:
            return self.collator.pick([nested.take(each, rows) for each in self._held], len(rows))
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
        """The same items every time, with no effect on any generator."""
        if self.tensors is not None:
            return self.read(rows, ())
        with rng.fork_rng():
            return self.read(rows, rows.tolist())

    def scan(self) -> Iterator[Batch]:
        return map(self.peek, self.rows.split(_SCAN_BATCH))

    def shuffled(self) -> "IndexedSplit":
        return self.select(torch.randperm(len(self), generator=rng.generator("scan")))

    @cached_property
    def stated_targets(self) -> Tensor | None:
        """Every target of the split, if they can be had without reading the samples."""
        if self.tensors is not None and self.collator.adapter is None:
            stated = self.collator.pick(self.tensors, len(self.dataset)).target
            return stated.cpu()[self.rows] if isinstance(stated, Tensor) else None
        try:
            if (targets := self.methods.targets) is None:
                return None
            stated = torch.as_tensor(targets)[self.rows]
            stated = self.collator.relabel(stated) if self.collator.relabel else stated
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
            return None
        # A target transform or [loader] may make something else of them.
        probes = spread(len(self), 8)
        given = self.peek(self.rows[probes]).target
        same = isinstance(given, Tensor) and given.tolist() == stated[probes].tolist()
        return stated if same else None

    @cached_property
    def labels(self) -> Tensor:
        """Every class target of the split, flat."""
        if self.stated_targets is not None:
            return self.stated_targets.flatten().long()
        return torch.cat([batch.target.flatten().long() for batch in self.scan()])


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__getitem__") or members_of(dataset, DatasetMethods).get_batch
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


@dataclass(frozen=True)
class StreamSplit:
    """A split that is an iterable, with ways to look at its start without losing any sample."""

    dataset: Any
    collator: Collator
    most: int | None = None
    """A short run's limit on the samples of one pass."""
    _ahead: list[tuple[list[Any], Iterator[Any]]] = field(default_factory=list)
    """What looking ahead has taken, and the iterator that it came from. The source may be one
    that cannot start again, so the first pass goes on from these."""
    _loaded: list[Any] = field(default_factory=list)
    """The state that was loaded, until the stream is read or divided."""
    _heads: set[int] = field(default_factory=set)

    size: ClassVar[None] = None
    stated_targets: ClassVar[None] = None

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
        return HEAD_SAMPLES in self._heads

    def items(self) -> Iterator[Any]:
        self._loaded.clear()
        taken, rest = self._ahead.pop() if self._ahead else ([], iter(self.dataset))
        return itertools.chain(taken, rest)

    def head(self, count: int) -> list[Any]:
        """The first items, which the first pass will still get."""
        self._heads.add(count)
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

    def start_anew(self) -> None:
        if not self.is_one_shot:
            self._ahead.clear()

    def set_shard(self, rank: int, world_size: int) -> None:
        self.start_anew()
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

    def sampled(self, most: int) -> "StreamSplit":
        return replace(self, most=most)

    def scan(self) -> Iterator[Batch]:
        items = self.head(HEAD_SAMPLES)
        for start in range(0, len(items), _SCAN_BATCH):
            yield self.collator.stack(items[start : start + _SCAN_BATCH])

    @cached_property
    def labels(self) -> Tensor:
        return torch.cat([batch.target.flatten().long() for batch in self.scan()])


Split = IndexedSplit | StreamSplit


def spread(size: int, most: int) -> Tensor:
    """Up to `most` evenly spaced positions."""
    count = min(size, most)
    return torch.arange(count) * size // count
