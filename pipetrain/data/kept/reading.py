"""How one batch of a kept loader is read, in this process or in a worker."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from pipetrain.api.data import Batch
from pipetrain.data.kept.loaders import AS_READ, SourceLoader
from pipetrain.data.loading.loader import Published, publishing, select_rows
from pipetrain.data.samples import IndexedSplit
from pipetrain.torch_utils import nested, rng
from pipetrain.torch_utils.own_generators import OwnGenerators

Job = tuple[int, Sequence[Any]]
"""A batch's seed, and its indices."""


@dataclass(frozen=True)
class BatchReader:
    """Reads a batch as a DataLoader does. It may be sent to a worker."""

    dataset: Any
    collate: Callable[[Any], Any]

    def __call__(self, job: Job) -> tuple[Batch, Published]:
        seed, indices = job
        rng.seed_globals(seed)
        if get_worker_info() is not None:
            # The result must not depend on which worker reads the batch.
            _generators_of(self).seed(seed)
        with publishing() as published:
            return self.batch(indices), published

    def batch(self, indices: Sequence[Any]) -> Batch:
        if getattr(self.dataset, "__getitems__", None):
            items = self.dataset.__getitems__(indices)
        else:
            items = [self.dataset[index] for index in indices]
        return Batch(self.collate(items), None, len(indices))


@dataclass
class SeededPasses(IterableDataset[Any]):
    """Seeds each pass of a stream in persistent workers, so that a resume gets the same draws."""

    stream: Any
    seed: int
    epoch: int
    repeat: bool

    def __iter__(self) -> Iterator[Any]:
        worker, seed = get_worker_info(), rng.derive(self.seed, self.epoch)
        rng.seed_globals(rng.derive(seed, worker.id if worker else 0))
        # Every worker gets the same seed, since each may shuffle all samples before it takes its
        # share.
        OwnGenerators([self.stream]).seed(seed)
        self.epoch += self.repeat
        items: Iterator[Any] = iter(self.stream)
        return items


_worker_generators: list[OwnGenerators] = []


def _generators_of(reader: BatchReader) -> OwnGenerators:
    """They are found in the worker, since its `worker_init_fn` may have made some."""
    if not _worker_generators:
        _worker_generators.append(OwnGenerators([reader.dataset, reader.collate]))
    return _worker_generators[0]


def plain_tensors(source: SourceLoader) -> IndexedSplit | None:
    """The loader's TensorDataset, if indexing it by whole batches gives what the loader would."""
    if source.loader.collate_fn is not default_collate or source.loader.worker_init_fn is not None:
        return None
    samples = IndexedSplit.of(source.dataset, AS_READ)
    is_plain = type(samples.dataset) is TensorDataset
    return samples if is_plain and not any(map(nested.is_sparse, samples.dataset.tensors)) else None


def gather_batches(samples: IndexedSplit, jobs: Sequence[Job]) -> Iterator[tuple[Batch, Published]]:
    indices = np.fromiter(chain.from_iterable(batch for _, batch in jobs), np.int64)
    order = samples.rows[torch.from_numpy(indices)]
    for rows in order.split([len(batch) for _, batch in jobs]):
        yield Batch(select_rows(samples.dataset.tensors, rows), None, len(rows)), []


def sized_batch(batch: Any) -> Batch:
    """The size is the length of the batch's first tensor, or of its list of samples."""
    sizes = (len(tensor) for tensor in nested.tensors_in(batch) if tensor.ndim)
    return Batch(batch, None, next(sizes, len(batch) if isinstance(batch, list) else 1) or 1)
