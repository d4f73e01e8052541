"""The loaders' interface, and the loader of an indexed split.

Its order is a function of (seed, epoch), and every draw a function of (seed, epoch, batch). So it
has no state: it can start anywhere, and the number of workers changes nothing.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain.api import columns
from pipetrain.api.data import Batch, Preprocess
from pipetrain.api.members import has_state, members_of
from pipetrain.api.protocols import TransformMethods
from pipetrain.data.loading import workers
from pipetrain.data.loading.attribute_changes import AttributeChanges
from pipetrain.data.loading.gpu_rows import GpuRows
from pipetrain.data.loading.stalls import waiting_for_data
from pipetrain.data.samples import IndexedSplit, Split, readers
from pipetrain.distributed.strategy import Sharding
from pipetrain.torch_utils import cuda, nested, rng
from pipetrain.torch_utils.own_generators import OwnGenerators
from pipetrain.torch_utils.reachable_state import is_users_code

Published = list[tuple[str, float, columns.Kind]]
_Block = tuple[Any, int, int, int]
"""Several batches in one piece, their epoch, the first batch's number, and how many to skip."""

# Small batches are gathered and preprocessed together, in blocks that still fit the CPU's cache.
_BLOCK_VALUES = 2**17


class _Job(NamedTuple):
    """One batch to read, perhaps in a worker."""

    epoch: int
    batch: int
    rows: np.ndarray[Any, Any]


@dataclass(frozen=True)
class ToDevice:
    """Moves a batch in stored form to the device and preprocesses it, ready for the model."""

    device: torch.device
    preprocess: Preprocess | None = None
    target_is_input: bool = False
    class_targets: bool = False
    input_floats: torch.dtype | None = None
    """Set if the model needs its float inputs in this dtype. Float targets then get
    `target_floats`."""
    target_floats: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if isinstance(self.preprocess, nn.Module):
            self.preprocess.to(self.device)

    def __call__(self, batch: Batch) -> Batch:
        inputs, targets, size = batch
        if type(inputs) is Tensor and type(targets) is Tensor:
            batch = Batch(self._move(inputs), self._move(targets), size)
        else:
            batch = nested.move_tensors(
                self._move, batch, None if self.device == rng.CPU else self.device
            )
        if self.preprocess is not None:
            batch = self.preprocess(batch)
        if self.input_floats is not None:
            inputs = nested.as_floats(batch.input, self.input_floats)
            batch = Batch(inputs, nested.as_floats(batch.target, self.target_floats), batch.size)
        if self.target_is_input:
            is_sparse = nested.is_sparse(batch.input)
            return batch._replace(target=batch.input.to_dense() if is_sparse else batch.input)
        target = batch.target
        if self.class_targets and isinstance(target, Tensor) and not target.is_floating_point():
            return batch._replace(target=target.long())
        return batch

    def _move(self, tensor: Tensor) -> Tensor:
        # NumPy's default is float64, and a model's is not.
        is_rounded = tensor.dtype == torch.float64 and self.input_floats is not torch.float64
        dtype = torch.get_default_dtype() if is_rounded else tensor.dtype
        kind = self.device.type
        if kind == "mps" and tensor.ndim > 3:
            # With channels last, BatchNorm's gradients are wrong there.
            tensor = tensor.contiguous()
        return tensor.to(self.device, dtype, non_blocking=kind == "cuda")


class Loader(ABC):
    """What the host may ask of any split's loader. Every subclass is a dataclass."""

    split: str
    samples: Split
    batch_size: int
    augment: Sequence[Any] = ()
    makes_own_batches: ClassVar[bool] = False
    """Whether the data's own DataLoader makes the batches, which are then passed on unchanged."""

    @property
    @abstractmethod
    def epoch_samples(self) -> int | None:
        """None if that is not known, as for a stream."""

    @property
    @abstractmethod
    def epoch_batches(self) -> int | None:
        """None if that is not known."""

    @abstractmethod
    def batches(self, epoch: int = 0, batch: int = 0) -> Generator[tuple[Batch, bool]]:
        """From this position on, each batch and whether it ends its epoch."""

    @abstractmethod
    def first_batch(self) -> Batch:
        """A batch for checks and examples, read without affecting any pass."""

    def replace(self, **fields: Any) -> Self:
        loader: Any = self
        return cast("Self", replace(loader, **fields))

    @property
    def by_index(self) -> "BatchLoader | None":
        """The loader itself, if the host chooses the samples of each batch by their indices."""
        return None

    def rows_of(self, batch: int) -> list[int] | None:
        """The samples that the data's own sampler drew for a batch of the current pass, from 0."""
        return None

    @property
    def stateful(self) -> object:
        """The object whose state a checkpoint keeps for this split."""
        return self

    def can_drop_batch(self, world_size: int) -> bool:
        """Whether a run that drops a half-read batch can still be saved exactly."""
        # The other ranks would be in the middle of the step already.
        return world_size == 1 and not reads_with_state(self.samples, self.augment)

    def follow_epochs(self, epochs_begun: Callable[[], int]) -> None:
        """Tells a loader that reads one pass at a time how to learn the run's epoch."""
        return

    def load_attributes(self, state: dict[str, Any]) -> None:
        """For a pass outside training, restores what the run's code had set on the data."""
        return

    @property
    def is_open(self) -> bool:
        """False until a split that the data loads on demand has been given to `open`."""
        return True

    def open(self, samples: Split) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Ends any workers that outlast a pass."""
        return


@dataclass(frozen=True)
class BatchLoader(Loader):
    """The batches of an indexed split: gathered from tensors in memory, or read from a dataset."""

    split: str
    samples: IndexedSplit
    to_device: ToDevice
    batch_size: int
    seed: int
    repeat: bool = False
    shuffle: bool = False
    drop_last: bool = False
    augment: Sequence[Any] = ()
    workers: int = 0
    sharding: Sharding = field(default_factory=Sharding)
    balance: bool = False
    seeds_own_generators: bool = True
    keep_on_gpu: bool = True
    augments_on_gpu: bool = False
    sees_changes: bool = True
    """Whether each epoch sees changes that the run's code has made to the dataset."""

    @cached_property
    def epoch_samples(self) -> int:
        size = len(self.samples)
        return size - size % self.batch_size if self.drop_last else size

    @cached_property
    def epoch_batches(self) -> int:
        return math.ceil(self.epoch_samples / self.batch_size)

    @property
    def by_index(self) -> Self:
        return self

    @property
    def stateful(self) -> object:
        return self.samples.dataset

    def rows(self, epoch: int) -> Tensor:
        """The dataset's indices in the order of one epoch, counted from 0."""
        return self.samples.rows[self.positions(epoch)]

    def positions(self, epoch: int) -> Tensor:
        """The same order, as positions in the split."""
        generator = rng.generator(self.seed, "order", epoch)
        if self.balance:
            return _balanced(self.samples.labels, generator)[: self.epoch_samples]
        if self.shuffle:
            return torch.randperm(len(self.samples), generator=generator)[: self.epoch_samples]
        return torch.arange(self.epoch_samples)

    def batches(self, epoch: int = 0, batch: int = 0) -> Generator[tuple[Batch, bool]]:
        epochs = itertools.count(epoch) if self.repeat else [epoch]
        starts = ((number, batch if number == epoch else 0) for number in epochs)
        source = self._from_dataset if self._tensors is None else self._from_memory
        with closing(source(starts)) as ready:
            for number, item in enumerate(ready, batch + 1):
                yield item, number % self.epoch_batches == 0

    def first_batch(self) -> Batch:
        with closing(replace(self, workers=0, sharding=Sharding()).batches()) as batches:
            return next(batches)[0]

    @cached_property
    def _tensors(self) -> Sequence[Tensor] | None:
        return self.samples.tensors if all(map(is_batch_transform, self.augment)) else None

    @cached_property
    def _on_gpu(self) -> GpuRows:
        return GpuRows(self.samples.rows, self.to_device.device)

    def _from_memory(self, starts: Iterator[tuple[int, int]]) -> Generator[Batch]:
        block_batches = self._block_batches()
        may_keep = self.keep_on_gpu and self.to_device.device.type == "cuda"
        for start in starts:
            tensors: Any = self.samples.dataset.tensors if self.sees_changes else self._tensors
            resident = self._on_gpu.next_pass(tensors, self.sees_changes) if may_keep else None
            yield from self._pass_from_memory(
                start, block_batches, resident or tensors, bool(resident)
            )

    def _pass_from_memory(
        self,
        start: tuple[int, int],
        block_batches: int,
        tensors: Sequence[Tensor],
        is_resident: bool,
    ) -> Generator[Batch]:
        size, sharding, device = self.batch_size, self.sharding, self.to_device.device
        order = self.positions(start[0]) if is_resident else self.rows(start[0])
        order = order.to(tensors[0].device, non_blocking=tensors[0].is_cuda)
        in_blocks = partial(self._blocks, start, block_batches, order)
        if device.type == "cuda" and not is_resident:
            # Collate and augment on the GPU, as cached rows are. Rounding differs between devices,
            # and the free memory must not change a result.
            ahead = cuda.prefetched(in_blocks(partial(select_rows, tensors)), device)
            pick = self.samples.collator.pick
            blocks: Iterator[_Block] = (
                (pick(fields, len(fields[0])), epoch, number, skipped)
                for fields, epoch, number, skipped in ahead
            )
        else:
            blocks = in_blocks(self._gatherer(tensors))
        for block, epoch, number, skipped in blocks:
            block = self._augmented(block, epoch, number)
            if block_batches == 1:
                yield sharding.shard_to_device(block, self.to_device)
            else:
                batches = _in_batches(sharding.publish_once(self.to_device)(block), size)
                yield from sharding.shard_all(batches[skipped:])

    def _blocks(
        self,
        start: tuple[int, int],
        block_batches: int,
        order: Tensor,
        gather: Callable[[Tensor], Any],
    ) -> Iterator[_Block]:
        size, (epoch, first) = self.batch_size, start
        # Blocks always start at the same batches, so a resume gets the same memory layout.
        for number in range(first - first % block_batches, self.epoch_batches, block_batches):
            rows = order[number * size : (number + block_batches) * size]
            yield gather(rows), epoch, number, max(first - number, 0)

    def _gatherer(self, tensors: Sequence[Tensor]) -> Callable[[Tensor], Batch]:
        collator = self.samples.collator
        inputs, targets, _ = (
            collator.pick(list(tensors), 0) if collator.adapter is None else (None, None, 0)
        )
        if isinstance(inputs, Tensor) and isinstance(targets, Tensor):
            return lambda rows: Batch(
                inputs.index_select(0, rows), targets.index_select(0, rows), len(rows)
            )
        return lambda rows: collator.pick(select_rows(tensors, rows), len(rows))

    def _block_batches(self) -> int:
        if self.augment or self.samples.collator.adapter is not None:
            return 1
        probe = self.to_device(self.samples.first())
        if not isinstance(probe.input, Tensor) or not isinstance(probe.target, Tensor):
            return 1
        values = (probe.input.numel() + probe.target.numel()) * self.batch_size
        return max(1, _BLOCK_VALUES // values)

    def _from_dataset(self, starts: Iterator[tuple[int, int]]) -> Generator[Batch]:
        """If the dataset changes between epochs, this drops prefetched batches and the workers."""
        if not (self.sees_changes and self.repeat):
            yield from self._read_all(starts)
            return
        (epoch, first), changes = next(starts), AttributeChanges()
        if self.workers:
            changes.watch("readers", [*readers(self.samples), list(self.augment)])
        while True:
            # Workers are slow to start, so they persist unless the data runs user code, which may
            # read state that cannot be watched.
            workers_persist = self.workers and not changes.reaches(is_users_code)
            later = (
                ((number, 0) for number in itertools.count(epoch + 1)) if workers_persist else ()
            )
            with closing(self._read_all(itertools.chain([(epoch, first)], later))) as batches:
                is_current = True
                while is_current:
                    yield from itertools.islice(batches, self.epoch_batches - first)
                    epoch, first = epoch + 1, 0
                    is_current = not changes.detect() and bool(workers_persist)

    def _read_all(self, starts: Iterator[tuple[int, int]]) -> Generator[Batch]:
        jobs = (
            _Job(epoch, number, rows.numpy())
            for epoch, first in starts
            for number, rows in enumerate(self.rows(epoch).split(self.batch_size)[first:], first)
        )
        if self.workers:
            pin = self.to_device.device.type == "cuda"
            # Workers only read, and the preprocessor may not be picklable.
            read = replace(self, to_device=ToDevice(rng.CPU))._read
            # Other ranks cannot stop and save until this one has joined their step.
            must_go_on = self.sharding.world_size > 1
            results = workers.map_in_workers(read, jobs, self.workers, pin, must_go_on)
        else:
            results = (self._read(job) for job in jobs)
        # Prefetching would put a reader's state ahead of the checkpoint.
        is_on_gpu = self.to_device.device.type == "cuda"
        prefetches = is_on_gpu and not reads_with_state(self.samples, self.augment)
        with closing(results):
            placed = cuda.prefetched(results, self.to_device.device) if prefetches else results
            for batch, published, global_size, position in placed:
                if self.augments_on_gpu:
                    with rng.fork_rng(), publishing() as more:
                        batch = self._augmented_part(self._moved(batch), global_size, *position)
                    published = [*published, *more]
                if not self.sharding.is_padding(global_size):
                    forward(published)
                yield self.sharding.to_device(batch, global_size, self.to_device)

    def _moved(self, batch: Batch) -> Batch:
        """On the device, and still in stored form."""
        device = self.to_device.device
        return Batch(
            *nested.move_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)
        )

    def _read(self, job: _Job) -> tuple[Batch, Published, int, tuple[int, int]]:
        """May run in a worker, so the columns that it publishes travel with the batch."""
        rows, global_size = torch.tensor(job.rows), len(job.rows)
        first = rng.derive(self.seed, "read", self.split, job.epoch, job.batch)
        seeds = range(first, first + global_size)
        positions = self.sharding.positions(global_size)
        local = slice(positions.start, positions.stop)
        read = partial(self.samples.read, reseed=self._dataset_generators.seed_with_globals)
        with (
            nullcontext()
            if self.samples.methods.takes_seeds and not self.augment
            else rng.fork_rng(),
            self._dataset_generators.forked(),
            publishing() as published,
            waiting_for_data(),
        ):
            if self.augment and self.samples.reads_whole_batches:
                batch = self.sharding.publish_once(read)(rows, seeds)
            else:
                batch = read(rows[local], seeds[local])
            if self.augment and not self.augments_on_gpu:
                batch = self._augmented_part(batch, global_size, job.epoch, job.batch)
            return batch, published, global_size, (job.epoch, job.batch)

    def _augmented_part(self, batch: Batch, global_size: int, epoch: int, number: int) -> Batch:
        augment = partial(self._augmented, epoch=epoch, number=number)
        return self.sharding.augment(batch, global_size, augment)

    def _augmented(self, batch: Batch, epoch: int, number: int) -> Batch:
        if not self.augment:
            return batch
        seed = rng.derive(self.seed, "augment", epoch, number)
        with self._transform_generators.forked(seed):
            chosen = [
                self._for_batch(augmentation, epoch, number) for augmentation in self._augmentations
            ]
            return self.sharding.publish_once(augmented)(batch, chosen, seed)

    @cached_property
    def _augmentations(self) -> list["Augmentation"]:
        return list(map(Augmentation.of, self.augment))

    def _for_batch(self, augmentation: "Augmentation", epoch: int, number: int) -> "Augmentation":
        if augmentation.for_samples is None:
            return augmentation
        if epoch not in self._latest_order:
            self._latest_order.clear()
            self._latest_order[epoch] = self.rows(epoch)
        start = number * self.batch_size
        indices = self._latest_order[epoch][start : start + self.batch_size]
        return Augmentation.of(augmentation.for_samples(indices, epoch + 1))

    @cached_property
    def _latest_order(self) -> dict[int, Tensor]:
        return {}

    @cached_property
    def _dataset_generators(self) -> OwnGenerators:
        owners = self.samples.dataset, self.samples.collator.collate
        return OwnGenerators(owners if self.seeds_own_generators else ())

    @cached_property
    def _transform_generators(self) -> OwnGenerators:
        return OwnGenerators(self.augment if self.seeds_own_generators else ())


def select_rows(tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [tensor.index_select(0, rows.to(tensor.device)) for tensor in tensors]


def _balanced(labels: Tensor, generator: torch.Generator) -> Tensor:
    """An epoch's positions, with equally many of each class. Rare classes' samples repeat."""
    _, sizes = labels.unique(return_counts=True)
    members = labels.argsort(stable=True).split(sizes.tolist())
    per_class = math.ceil(len(labels) / len(members))
    drawn = torch.stack(
        [
            of_class[torch.randperm(len(of_class), generator=generator)][
                torch.arange(per_class) % len(of_class)
            ]
            for of_class in members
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


def reads_with_state(samples: Split, augment: Sequence[Any]) -> bool:
    return any(map(has_state, (samples.dataset, samples.collator.collate, *augment)))


def is_batch_transform(transform: Any) -> bool:
    return members_of(transform, TransformMethods).transform_batch is not None


class Augmentation(NamedTuple):
    """One transform of `loader.augment`, with its optional methods."""

    transform: Any
    transform_batch: Callable[[Batch, torch.Generator], Batch] | None
    transform_samples: Callable[[Batch], Batch] | None
    for_samples: Callable[[Tensor, int], Any] | None

    @classmethod
    def of(cls, transform: Any) -> "Augmentation":
        methods = members_of(transform, TransformMethods)
        for_samples = methods.for_samples if methods.transform_batch else None
        return cls(transform, methods.transform_batch, methods.transform_samples, for_samples)


def augmented(batch: Batch, augmentations: Sequence[Augmentation], seed: int) -> Batch:
    generator = torch.Generator().manual_seed(seed)
    for position, (transform, transform_batch, transform_samples, _) in enumerate(augmentations):
        if transform_batch is not None:
            batch = transform_batch(batch, generator)
            continue
        with rng.fork_rng(seed=rng.derive(seed, position)):
            if transform_samples is not None:
                batch = transform_samples(batch)
            else:
                batch = batch._replace(input=torch.stack(list(map(transform, batch.input))))
    return batch


def _in_batches(block: Batch, size: int) -> list[Batch]:
    pairs = zip(block.input.split(size), block.target.split(size), strict=True)
    return [Batch(inputs, targets, inputs.shape[0]) for inputs, targets in pairs]
