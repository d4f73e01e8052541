"""Iterable datasets, whose length is unknown and whose samples can only be taken in turn."""

import copy
import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from pipetrain.api.data import Batch
from pipetrain.api.errors import RunFailed
from pipetrain.training import randomness
from pipetrain.training.data import workers
from pipetrain.training.data.feed import Finisher, Published, augmented, forward, publishing
from pipetrain.training.data.samples import Picker
from pipetrain.training.processes.world import ALONE, World

HEAD_SAMPLES = 4096
"""How many samples stand for a stream when classes are counted or preprocessing is fitted."""
_SCAN_BATCH = 256


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "get_batch")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


@dataclass(frozen=True)
class Stream:
    dataset: Any
    picker: Picker
    most: int | None = None
    """A trial's limit on the samples of one pass."""
    _ahead: list[tuple[list[Any], Iterator[Any]]] = field(default_factory=list)
    """What looking ahead has taken, and the iterator that it came from. The source may be one
    that cannot start again, so the first pass goes on from these."""

    size: ClassVar[None] = None
    stated_targets: ClassVar[None] = None

    @property
    def saves_state(self) -> bool:
        return hasattr(self.dataset, "state_dict") and hasattr(self.dataset, "load_state_dict")

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self.dataset, Iterator) and not isinstance(self.dataset, IterableDataset)

    def items(self) -> Iterator[Any]:
        taken, rest = self._ahead.pop() if self._ahead else ([], iter(self.dataset))
        return itertools.chain(taken, rest)

    def head(self, count: int) -> list[Any]:
        """The first items, which the first pass will still get."""
        with randomness.fenced(seed=0):
            if self.saves_state:
                state = self.state()
                items = list(itertools.islice(self.dataset, count))
                self.dataset.load_state_dict(state)
                return items
            if not self._ahead:
                self._ahead.append(([], iter(self.dataset)))
            taken, rest = self._ahead[0]
            taken.extend(itertools.islice(rest, max(count - len(taken), 0)))
            return taken[:count]

    def start_anew(self) -> None:
        if not self.is_one_shot:
            self._ahead.clear()

    def state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if self.saves_state else None

    def first(self) -> Batch:
        return self.picker.stack(self.head(1))

    def sampled(self, most: int) -> "Stream":
        return replace(self, most=most)

    def scan(self) -> Iterator[Batch]:
        items = self.head(HEAD_SAMPLES)
        for start in range(0, len(items), _SCAN_BATCH):
            yield self.picker.stack(items[start : start + _SCAN_BATCH])

    @cached_property
    def labels(self) -> Tensor:
        return torch.cat([batch.target.flatten().long() for batch in self.scan()])


@dataclass
class StreamFeed:
    """One process reads the stream, so that no sample comes twice.

    A dataset that divides itself by `get_worker_info` says so with `shards_by_worker = True`.
    """

    split: str
    samples: Stream
    finish: Finisher
    batch_size: int
    seed: int
    repeat: bool = False
    drop_last: bool = False
    augment: Sequence[Any] = ()
    workers: int = 0
    world: World = ALONE

    epoch_samples: ClassVar[None] = None
    epoch_batches: ClassVar[None] = None

    def __post_init__(self) -> None:
        self._state = self.samples.state()

    def state_dict(self) -> dict[str, Any]:
        """The stream's state after the last batch delivered; it has itself been read further."""
        return {"stream": self._state if self.repeat else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["stream"] is not None:
            self._state = state["stream"]
            self.samples.dataset.load_state_dict(copy.deepcopy(self._state))

    def first_batch(self) -> Batch:
        return self.finish(self.samples.picker.stack(self.samples.head(self.batch_size)))

    def batches(self, epoch: int = 0, batch: int = 0) -> Generator[tuple[Batch, bool]]:
        if not self.repeat:
            if self._state is not None:
                self.samples.dataset.load_state_dict(copy.deepcopy(self._state))
            with closing(self._pass(epoch, 0)) as whole:
                yield from itertools.islice(whole, batch, None)
            return
        empty_passes = 0
        # A state saved at the stream's very end gives one empty pass before it starts again.
        while empty_passes < 2:
            empty_passes += 1
            with closing(self._pass(epoch, batch)) as whole:
                for each in whole:
                    empty_passes = 0
                    yield each
            if not empty_passes:
                epoch, batch = epoch + 1, 0
        raise RunFailed(
            f"The train stream gave no batch for epoch {epoch + 1}. It cannot start again, so set "
            "run.length to what it holds."
        )

    def _pass(self, epoch: int, first: int) -> Generator[tuple[Batch, bool]]:
        if hasattr(self.samples.dataset, "set_epoch"):
            self.samples.dataset.set_epoch(epoch)
            if first and self._state is not None:  # That may have rewound it.
                self.samples.dataset.load_state_dict(copy.deepcopy(self._state))
        if self.workers or epoch or self.split == "valid":
            self.samples.start_anew()
        if self.workers:
            pin = self.finish.device.type == "cuda"
            read = workers.iterate_in_workers(lambda: self._read(epoch, first), self.workers, pin)
        else:
            read = self._read(epoch, first)
        with closing(read):
            # Only by reading on can it be known that a batch is the last.
            following = next(read, None)
            while following is not None:
                (batch, published, state), following = following, next(read, None)
                if self.repeat:
                    self._state = self.samples.state() if following is None else state
                if self.world.leads:
                    forward(published)
                yield self.finish.share_of(batch, self.world), following is None

    def _read(self, epoch: int, first: int) -> Generator[tuple[Batch, Published, Any]]:
        worker = info.id if (info := get_worker_info()) else 0
        stream, size = self.samples, self.batch_size
        left = None if stream.most is None else max(stream.most - first * size, 0)
        items = itertools.islice(stream.items(), left)
        for number in itertools.count(first):
            seed = randomness.derive(self.seed, "read", self.split, epoch, number, worker)
            with randomness.fenced(seed=seed), publishing() as published:
                taken = list(itertools.islice(items, size))
                if not taken or (self.drop_last and len(taken) < size):
                    return
                batch = augmented(stream.picker.stack(taken), self.augment, seed)
            yield batch, published, stream.state()
