"""Delivers a split's batches as the data's own loader makes them, and resumes inside a pass.

Each pass begins from the current state of the sampler and the dataset. A checkpoint keeps that
state, so a resume draws the same order again and skips the finished batches.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch.utils.data import (
    BatchSampler,
    IterableDataset,
    SubsetRandomSampler,
)

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError, RunFailed
from pipetrain.data.kept.loaders import KeptLoaders, SourceLoader
from pipetrain.data.kept.reading import (
    BatchReader,
    Job,
    SeededPasses,
    gather_batches,
    plain_tensors,
    sized_batch,
)
from pipetrain.data.loading import workers
from pipetrain.data.loading.attribute_changes import AttributePath
from pipetrain.data.loading.loader import Loader, Published, forward, publishing
from pipetrain.data.loading.stalls import waiting_for_data
from pipetrain.data.samples import IndexedSplit, Split
from pipetrain.torch_utils import rng

_Pass = Generator[tuple[Batch, bool]]


@dataclass
class KeptLoader(Loader):
    """The batches of one of the data's own loaders. They are neither moved nor converted."""

    split: str
    samples: Split
    loaders: KeptLoaders
    batch_size: int
    seed: int
    device: torch.device
    repeat: bool = False
    max_samples: int | None = None
    """In a short run, the number of samples after which a pass ends."""
    epochs_begun: Callable[[], int] = field(default=lambda: 1)

    makes_own_batches: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._workers: workers.Pool | None = None
        self._order: Sequence[Sequence[int]] = ()
        self._start_states: dict[str, Any] = {}
        """The data's state at the start of this "pass", of its "delivery", and of the "workers"."""
        self._pending_state: dict[str, Any] | None = None
        self._unrestored: Mapping[AttributePath, str] = {}

    @property
    def epoch_batches(self) -> int | None:
        return self._counts[0]

    @property
    def epoch_samples(self) -> int | None:
        return self._counts[1]

    def rows_of(self, batch: int) -> list[int] | None:
        return self._source.rows[list(self._order[batch])].tolist() if self._order else None

    def follow_epochs(self, epochs_begun: Callable[[], int]) -> None:
        self.epochs_begun = epochs_begun

    def open(self, samples: Split) -> None:
        self.samples = samples
        if self._pending_state is not None:
            self.load_state_dict(self._pending_state)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def state_dict(self) -> dict[str, Any]:
        if not self.is_open:
            return self._pending_state or {}
        originals = dict(self.loaders.changes.originals)
        return {"now": self._state(), "began": self._start_states, "originals": originals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pending_state = None if self.is_open else state
        if self.is_open and state:
            self._start_states, self._unrestored = state["began"], self._load(state["now"])
            self.loaders.changes.originals |= state["originals"]

    def load_attributes(self, state: dict[str, Any]) -> None:
        self.loaders.changes.load(state["now"]["attributes"])
        # Persistent workers hold the data as it was when they started.
        self._start_states = state["began"]

    def first_batch(self) -> Batch:
        source = self._source
        with rng.fork_rng(seed=0), source.generators.forked(), self.loaders.changes.reading():
            if source.is_indexed:
                indices = source.indices[: self.batch_size].tolist()
                return BatchReader(source.dataset, source.loader.collate_fn).batch(indices)
            return sized_batch(next(iter(source.loader)))

    def batches(self, epoch: int = 0, batch: int = 0) -> _Pass:
        is_at_start = not (batch or (self.repeat and epoch))
        # Start the workers at once, so that they read while the step begins its pass.
        is_eager = is_at_start and (self._worker_count or self._source.length is None)
        return self._passes(epoch, batch, self._begin(epoch, 0) if is_eager else None)

    def _passes(self, epoch: int, first: int, begun: _Pass | None) -> _Pass:
        for number in itertools.count(epoch) if self.repeat else [epoch]:
            self._require_restored(is_exact=first > 0)
            is_last = False
            with closing(begun or self._begin(number, first)) as batches:
                for batch, is_last in batches:
                    yield batch, is_last
            if not is_last:
                raise RunFailed(f"The {self.split} loader gave no batch in epoch {number + 1}.")
            first, begun = 0, None

    def _begin(self, epoch: int, first: int) -> _Pass:
        source, seed = self._source, rng.derive(self.seed, "pass", self.split, epoch)
        if not first:
            self._set_epoch(epoch if self.repeat else self.epochs_begun() - 1)
            self._start_states["pass"] = self._state()
        with self._rewound_to("pass" if first else None):
            if source.is_indexed:
                return self._begin_indexed(seed, first)
            return self._begin_stream(seed, first, epoch)

    def _begin_indexed(self, seed: int, first: int) -> _Pass:
        source, loader = self._source, self._source.loader
        with rng.fork_rng(seed=seed), waiting_for_data():
            if (worker_seed := self._worker_seed(seed)) == seed:
                # A DataLoader takes its workers' seed from the generator that it shuffles with.
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            order = self._order = self._draw_order()
        self.loaders.changes.detect()
        jobs = [(seed + number + 1, order[number]) for number in range(first, len(order))]
        reader = BatchReader(source.dataset, loader.collate_fn)
        if not self._has_persistent_workers and (tensors := plain_tensors(source)) is not None:
            results: Iterator[Any] = gather_batches(tensors, jobs)
        elif self._worker_count:
            pin = loader.pin_memory and self.device.type == "cuda"
            results = self._start_workers(
                lambda: workers.Pool.calling(reader, loader, self._worker_count, pin, worker_seed),
                jobs,
            )
        else:
            results = map(partial(self._read_in_process, reader), jobs)
        return self._deliver(results, len(jobs))

    def _read_in_process(self, reader: BatchReader, job: Job) -> tuple[Batch, Published]:
        with rng.fork_rng(), self.loaders.changes.reading(), waiting_for_data():
            return reader(job)

    def _deliver(self, results: Iterator[Any], count: int) -> _Pass:
        try:
            for number, (batch, published) in enumerate(results, 1):
                forward(published)
                if number == count:
                    self.loaders.changes.detect()
                yield Batch(*batch), number == count
        finally:
            self._end_pass()

    def _begin_stream(self, seed: int, first: int, epoch: int) -> _Pass:
        loader = self._source.loader
        dataset = self._source.dataset
        if self._has_persistent_workers and isinstance(dataset, IterableDataset):
            dataset = SeededPasses(dataset, rng.derive(self.seed, self.split), epoch, self.repeat)
        with rng.fork_rng(seed=seed), waiting_for_data():
            if self._worker_count:
                pool = partial(workers.Pool.of, loader, dataset, self._worker_count)
                items = self._start_workers(pool)
            else:
                items = iter(loader)
        read = self._read_stream(itertools.islice(items, self.epoch_batches), seed)
        following = next(read, None)
        if first:
            self._load(self._start_states["delivery"])
            following = next(itertools.islice(read, first - 1, None), None)
        return self._marking_last(following, read, is_new=not first)

    def _read_stream(self, items: Iterator[Any], seed: int) -> Iterator[tuple[Batch, Published]]:
        changes, count = self.loaders.changes, 0
        for batch_seed in itertools.count(seed + 1):
            changes.detect(in_place=False)
            with rng.fork_rng(seed=batch_seed), publishing() as published, waiting_for_data():
                taken = list(itertools.islice(items, 1))
            # A stream may count its passes, or keep its place from one to the next.
            changes.detect(in_place=False, plain_only=True)
            if not taken or (self.max_samples is not None and count >= self.max_samples):
                return
            batch = sized_batch(taken[0])
            count += batch.size
            yield batch, published

    def _marking_last(self, following: Any, read: Iterator[Any], is_new: bool) -> _Pass:
        if is_new:
            self._start_states["delivery"] = self._state()
        try:
            while following is not None:
                # Only reading ahead shows whether a batch is the last.
                (batch, published), following = following, next(read, None)
                forward(published)
                yield batch, following is None
        finally:
            self._end_pass()

    def _start_workers(
        self, pool: Callable[[], workers.Pool], jobs: Sequence[Job] = ()
    ) -> Iterator[Any]:
        if self._workers is not None:
            return self._workers.start(jobs)
        self._workers = pool()
        is_resumed = self._has_persistent_workers and "workers" in self._start_states
        if self._has_persistent_workers and not is_resumed:
            self._start_states["workers"] = self._state()
        with self._rewound_to("workers" if is_resumed else None):
            return self._workers.start(jobs)

    def _worker_seed(self, seed: int) -> int:
        """Persistent workers keep the seed of their first pass, also after a resume."""
        return (
            int(self._start_states.setdefault("seed", seed))
            if self._has_persistent_workers
            else seed
        )

    def _end_pass(self) -> None:
        if not self._has_persistent_workers:
            self.close()

    def _set_epoch(self, epoch: int) -> None:
        loader = self._source.loader
        if self._source.is_dataloader and self.split != "test":
            inner = getattr(loader.batch_sampler, "sampler", None)
            for sampler in {
                id(candidate): candidate for candidate in (loader.sampler, inner)
            }.values():
                if sampler is not None and hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)

    def _draw_order(self) -> list[Sequence[int]]:
        source, in_split = self._source, self._split_indices
        settings = source.settings | self._overrides
        if in_split is None and settings == source.settings:
            # Workers ask for one batch too many, which runs a sampler to its end.
            limit = (source.length or 0) + bool(self._worker_count)
            order = list(itertools.islice(source.loader.batch_sampler, limit))[: source.length]
        elif self._is_part_of_train or (self.split == "train" and not self.repeat):
            assert in_split is not None
            order = list(BatchSampler(sorted(in_split), self.batch_size, drop_last=False))
        elif source.has_batch_size:
            sampler = source.sampler
            if settings.get("shuffle") != source.settings.get("shuffle"):
                sampler = source.indices.tolist()
                sampler = SubsetRandomSampler(sampler) if settings["shuffle"] else sampler
            indices = (index for index in sampler if in_split is None or int(index) in in_split)
            order = list(BatchSampler(indices, settings["batch_size"], settings["drop_last"]))
        else:
            drawn = itertools.islice(source.loader.batch_sampler, source.length)
            filtered = (
                [index for index in batch if in_split is None or int(index) in in_split]
                for batch in drawn
            )
            order = list(filter(None, filtered))
        if self.max_samples is None:
            return order
        before = itertools.accumulate(map(len, order), initial=0)
        return [
            batch for batch, count in zip(order, before, strict=False) if count < self.max_samples
        ]

    @cached_property
    def _counts(self) -> tuple[int | None, int | None]:
        """The numbers of batches and of samples in an epoch."""
        source = self._source
        if not source.is_indexed:
            return source.length, None
        sizes = source.batch_sizes(self._split_indices, self._overrides)
        if self.max_samples is not None:
            sizes = sizes[: int((sizes.cumsum(0) - sizes < self.max_samples).sum())]
        if not len(sizes):
            raise InputError(f"the {self.split} loader has too few samples for one batch")
        return len(sizes), int(sizes.sum())

    @cached_property
    def _split_indices(self) -> set[int] | None:
        """The indices of the loader's dataset that are in this split. None means all it draws."""
        source = self._source
        assert isinstance(self.samples, IndexedSplit)
        is_whole = len(self.samples) == len(source.indices) and not self._is_part_of_train
        if is_whole and (self.repeat or self.split != "train"):
            return None
        return set(
            source.indices[torch.isin(source.rows[source.indices], self.samples.rows)].tolist()
        )

    @property
    def is_open(self) -> bool:
        return self.split != "test" or self.loaders.load_test is None

    @property
    def _is_part_of_train(self) -> bool:
        return self.split not in self.loaders.by_split

    @property
    def _source(self) -> SourceLoader:
        return self.loaders.by_split["train" if self._is_part_of_train else self.split]

    @property
    def _overrides(self) -> dict[str, Any]:
        overrides = self.loaders.overrides
        return {key: overrides[key] for key in overrides if key != "workers" and self.repeat}

    @property
    def _worker_count(self) -> int:
        num_workers = self._source.settings.get("workers")
        return 0 if num_workers is None else int(self.loaders.overrides.get("workers", num_workers))

    @property
    def _has_persistent_workers(self) -> bool:
        return bool(self._worker_count and self._source.loader.persistent_workers)

    def _state(self) -> dict[str, Any]:
        return {"attributes": self.loaders.changes.values(), "own": self._source.state_dict()}

    def _load(self, state: Mapping[str, Any]) -> dict[AttributePath, str]:
        self._source.load_state_dict(state["own"])
        return self.loaders.changes.load(state["attributes"])

    @contextmanager
    def _rewound_to(self, moment: str | None) -> Iterator[None]:
        """After a resume, gives the data its state of that moment inside the block."""
        if moment is None:
            yield
            return
        current, earlier = self._state(), self._start_states[moment]
        self._load(
            {**earlier, "attributes": self.loaders.changes.originals | earlier["attributes"]}
        )
        yield
        self._load(current)

    def _require_restored(self, is_exact: bool) -> None:
        """Fails if an object could not be restored, and the run's code has not set it again."""
        changes, unrestored, self._unrestored = self.loaders.changes, self._unrestored, {}
        for path, type_name in unrestored.items():
            if not changes.was_set_again(path, type_name if is_exact else None):
                raise InputError(
                    f"data: the run's code made {'.'.join(map(str, path[1:]))} of the {path[0]} "
                    f"loader a {type_name}, and a checkpoint holds only plain values. To resume, "
                    "let the dataset choose by a plain attribute, or set it in a load_state_dict"
                )
