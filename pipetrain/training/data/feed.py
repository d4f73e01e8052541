"""Delivers a split's batches, ready for the model.

The order is a function of (seed, epoch) and every draw a function of (seed, epoch, batch), so a
feed has no state: it can start anywhere, and workers change nothing.
"""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.data import Batch, Preprocess
from pipetrain.training import cuda, nested, randomness
from pipetrain.training.data import workers
from pipetrain.training.data.samples import Samples
from pipetrain.training.processes.world import ALONE, World, cut_batch

Published = list[tuple[str, float, columns.Kind]]

# Small batches are gathered and preprocessed together, in blocks that still fit the CPU's cache.
_BLOCK_VALUES = 2**17
_SHARE_OF_GPU_MEMORY = 0.5


class _Job(NamedTuple):
    epoch: int
    batch: int
    rows: np.ndarray[Any, Any]


@dataclass(frozen=True)
class Finisher:
    """The last stretch of every path: onto the device, through the preprocessing."""

    device: torch.device
    preprocess: Preprocess | None = None
    target_is_input: bool = False
    class_targets: bool = False

    def __call__(self, batch: Batch) -> Batch:
        batch = nested.map_tensors(self._place, batch)
        if self.preprocess is not None:
            batch = self.preprocess(batch)
        if self.target_is_input:
            return batch._replace(target=batch.input)
        target = batch.target
        if self.class_targets and isinstance(target, Tensor) and not target.is_floating_point():
            return batch._replace(target=target.long())
        return batch

    def share_of(self, batch: Batch, world: World) -> Batch:
        """This process's part of a whole batch. The others' samples are not preprocessed."""
        if world.size == 1 or self.preprocess is None:
            return world.share(self(batch))
        return self.as_share(world.share(batch), batch.size, world)

    def as_share(self, part: Batch, whole: int, world: World) -> Batch:
        if world.size == 1:
            return self(part)
        finish = world.counted_once(self) if world.stands_in(whole) else self
        return world.as_share(finish(part), whole)

    def _place(self, tensor: Tensor) -> Tensor:
        # NumPy's defaults are not what a model takes.
        dtype = torch.get_default_dtype() if tensor.dtype == torch.float64 else tensor.dtype
        return tensor.to(self.device, dtype, non_blocking=self.device.type == "cuda")


@dataclass(frozen=True)
class Feed:
    split: str
    samples: Samples
    finish: Finisher
    batch_size: int
    seed: int
    repeat: bool = False
    shuffle: bool = False
    drop_last: bool = False
    augment: Sequence[Any] = ()
    workers: int = 0
    world: World = ALONE
    balance: bool = False

    @cached_property
    def epoch_samples(self) -> int:
        size = len(self.samples)
        return size - size % self.batch_size if self.drop_last else size

    @cached_property
    def epoch_batches(self) -> int:
        return math.ceil(self.epoch_samples / self.batch_size)

    def rows(self, epoch: int) -> Tensor:
        """The dataset's indices in the order of one epoch, counted from 0."""
        rows = self.samples.rows
        generator = randomness.generator(self.seed, "order", epoch)
        if self.balance:
            rows = rows[_balanced(self.samples.labels, generator)]
        elif self.shuffle:
            rows = rows[torch.randperm(len(rows), generator=generator)]
        return rows[: self.epoch_samples]

    def batches(self, epoch: int = 0, batch: int = 0) -> Generator[tuple[Batch, bool]]:
        """From this position on, each batch and whether it ends its epoch."""
        epochs = itertools.count(epoch) if self.repeat else [epoch]
        starts = ((number, batch if number == epoch else 0) for number in epochs)
        source = self._from_dataset if self._resident is None else self._from_memory
        with closing(source(starts)) as ready:
            for number, each in enumerate(ready, batch + 1):
                yield each, number % self.epoch_batches == 0

    def first_batch(self) -> Batch:
        with closing(replace(self, workers=0, world=ALONE).batches()) as batches:
            return next(batches)[0]

    @cached_property
    def _resident(self) -> list[Tensor] | None:
        tensors, device = self.samples.tensors, self.finish.device
        if tensors is None or not all(map(is_whole_batch, self.augment)):
            return None
        if device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            if sum(tensor.nbytes for tensor in tensors) < free * _SHARE_OF_GPU_MEMORY:
                return [tensor.to(device) for tensor in tensors]
        return list(tensors)

    def _from_memory(self, starts: Iterator[tuple[int, int]]) -> Generator[Batch]:
        assert self._resident is not None
        tensors, size, picker = self._resident, self.batch_size, self.samples.picker
        span, finish = self._block_batches(), self.world.counted_once(self.finish)
        for epoch, first in starts:
            order = self.rows(epoch).to(tensors[0].device)
            # Blocks always start at the same places, so a resume gets the very same memory layout.
            for number in range(first - first % span, self.epoch_batches, span):
                rows = order[number * size : (number + span) * size]
                block = picker.pick([tensor.index_select(0, rows) for tensor in tensors], len(rows))
                block = self._augmented(block, epoch, number)
                if span == 1:
                    yield self.finish.share_of(block, self.world)
                    continue
                batches = _in_batches(finish(block), size)[max(first - number, 0) :]
                yield from batches if self.world.size == 1 else map(self.world.share, batches)

    def _block_batches(self) -> int:
        if self.augment or self.samples.picker.adapter is not None:
            return 1
        probe = self.finish(self.samples.first())
        if not isinstance(probe.input, Tensor) or not isinstance(probe.target, Tensor):
            return 1
        values = (probe.input.numel() + probe.target.numel()) * self.batch_size
        return max(1, _BLOCK_VALUES // values)

    def _from_dataset(self, starts: Iterator[tuple[int, int]]) -> Generator[Batch]:
        jobs = (
            _Job(epoch, number, rows.numpy())
            for epoch, first in starts
            for number, rows in enumerate(self.rows(epoch).split(self.batch_size)[first:], first)
        )
        if self.workers:
            pin = self.finish.device.type == "cuda"
            results = workers.map_in_workers(self._read, jobs, self.workers, pin)
        else:
            results = (self._read(job) for job in jobs)
        # Reading ahead would put a dataset's own state ahead of the checkpoint.
        ahead = self.finish.device.type == "cuda" and not hasattr(
            self.samples.dataset, "state_dict"
        )
        with closing(results):
            placed = cuda.prefetched(results, self.finish.device) if ahead else results
            for batch, published, whole in placed:
                if not self.world.stands_in(whole):
                    forward(published)
                yield self.finish.as_share(batch, whole, self.world)

    def _read(self, job: _Job) -> tuple[Batch, Published, int]:
        """Runs in a worker, if there are any, so what it publishes travels with the batch."""
        rows, whole = torch.tensor(job.rows), len(job.rows)
        first = randomness.derive(self.seed, "read", self.split, job.epoch, job.batch)
        seeds = range(first, first + whole)
        own = self.world.part(whole)
        mine = slice(own.start, own.stop)
        with randomness.fenced(), publishing() as published:
            if self.augment and self.samples.is_whole_batch:
                batch = self.world.counted_once(self.samples.read)(rows, seeds)
            else:
                batch = self.samples.read(rows[mine], seeds[mine])
            if self.augment:
                # A draw belongs to a place in the whole batch, however many processes share it.
                batch = self._augmented(_filled_out(batch, own, whole), job.epoch, job.batch)
                batch = batch if len(own) == whole else cut_batch(batch, own.start, own.stop)
            return batch, published, whole

    def _augmented(self, batch: Batch, epoch: int, number: int) -> Batch:
        if not self.augment:
            return batch
        seed = randomness.derive(self.seed, "augment", epoch, number)
        return self.world.counted_once(augmented)(batch, self.augment, seed)


def _filled_out(batch: Batch, own: range, whole: int) -> Batch:
    """A process's own samples in their places, and copies of them in the others."""
    if batch.size == whole:
        return batch
    places = (torch.arange(whole) - own.start) % batch.size
    inputs, targets, _ = nested.map_tensors(lambda tensor: tensor[places], batch)
    return Batch(inputs, targets, whole)


def _balanced(labels: Tensor, generator: torch.Generator) -> Tensor:
    """As many samples as there are, the same number of each class, repeating few where it must."""
    _, sizes = labels.unique(return_counts=True)
    members = labels.argsort(stable=True).split(sizes.tolist())
    each = math.ceil(len(labels) / len(members))
    drawn = torch.stack(
        [
            ones[torch.randperm(len(ones), generator=generator)][torch.arange(each) % len(ones)]
            for ones in members
        ]
    )
    kept = drawn[torch.randperm(len(members), generator=generator)].T.flatten()[: len(labels)]
    return kept[torch.randperm(len(kept), generator=generator)]


@contextmanager
def publishing() -> Iterator[Published]:
    published: Published = []
    with columns.collecting(lambda name, value, kind: published.append((name, float(value), kind))):
        yield published


def forward(published: Published) -> None:
    for name, value, kind in published:
        columns.forward(name, value, kind)


def is_whole_batch(transform: Any) -> bool:
    return hasattr(transform, "transform_batch")


def augmented(batch: Batch, transforms: Sequence[Any], seed: int) -> Batch:
    generator = torch.Generator().manual_seed(seed)
    for position, transform in enumerate(transforms):
        if is_whole_batch(transform):
            batch = transform.transform_batch(batch, generator)
        else:
            with randomness.fenced(seed=randomness.derive(seed, position)):
                batch = batch._replace(input=torch.stack(list(map(transform, batch.input))))
    return batch


def _in_batches(block: Batch, size: int) -> list[Batch]:
    pairs = zip(block.input.split(size), block.target.split(size), strict=True)
    return [Batch(inputs, targets, inputs.shape[0]) for inputs, targets in pairs]
