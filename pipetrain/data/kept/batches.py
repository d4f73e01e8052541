"""Delivers a split's batches as its own loader makes them, and goes on with them after a resume.

Each pass begins from the state that the sampler and the dataset then have. A checkpoint keeps that
state, so a resume draws the same order again, and skips what is done.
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
from pipetrain.data.kept.loaders import Kept, KeptLoaders
from pipetrain.data.kept.reading import (
    BatchReader,
    Job,
    SeededPasses,
    gathered,
    plain_tensors,
    with_size,
)
from pipetrain.data.loading import workers
from pipetrain.data.loading.attribute_changes import Place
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
    most: int | None = None
    """A short run's limit on the samples of one pass."""
    epochs_begun: Callable[[], int] = field(default=lambda: 1)

    makes_own_batches: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._workers: workers.Pool | None = None
        self._order: Sequence[Sequence[int]] = ()
        self._began: dict[str, Any] = {}
        """The data's state at the start of this "pass", of its "delivery", and of "workers"."""
        self._waiting: dict[str, Any] | None = None
        self._unmet: Mapping[Place, str] = {}

    @property
    def epoch_batches(self) -> int | None:
        return self._counts[0]

    @property
    def epoch_samples(self) -> int | None:
        return self._counts[1]

    def rows_of(self, batch: int) -> list[int] | None:
        return self._kept.rows[list(self._order[batch])].tolist() if self._order else None

    def follow_epochs(self, epochs_begun: Callable[[], int]) -> None:
        self.epochs_begun = epochs_begun

    def open(self, samples: Split) -> None:
        self.samples = samples
        if self._waiting is not None:
            self.load_state_dict(self._waiting)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def state_dict(self) -> dict[str, Any]:
        if not self.is_open:
            return self._waiting or {}
        originals = dict(self.loaders.changes.originals)
        return {"now": self._state(), "began": self._began, "originals": originals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = None if self.is_open else state
        if self.is_open and state:
            self._began, self._unmet = state["began"], self._load(state["now"])
            self.loaders.changes.originals |= state["originals"]

    def load_attributes(self, state: dict[str, Any]) -> None:
        self.loaders.changes.load(state["now"]["attributes"])
        self._began = state["began"]  # Lasting workers had the data as it was when they began.

    def first_batch(self) -> Batch:
        kept = self._kept
        with rng.fork_rng(seed=0), kept.generators.forked(), self.loaders.changes.reading():
            if kept.is_indexed:
                indices = kept.indices[: self.batch_size].tolist()
                return BatchReader(kept.dataset, kept.loader.collate_fn).batch(indices)
            return with_size(next(iter(kept.loader)))

    def batches(self, epoch: int = 0, batch: int = 0) -> _Pass:
        is_at_start = not (batch or (self.repeat and epoch))
        # Workers start at once, and so read while the step begins its pass.
        is_eager = is_at_start and (self._worker_count or self._kept.length is None)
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
        kept, seed = self._kept, rng.derive(self.seed, "pass", self.split, epoch)
        if not first:
            self._set_epoch(epoch if self.repeat else self.epochs_begun() - 1)
            self._began["pass"] = self._state()
        with self._as_when("pass" if first else None):
            if kept.is_indexed:
                return self._begin_indexed(seed, first)
            return self._begin_stream(seed, first, epoch)

    def _begin_indexed(self, seed: int, first: int) -> _Pass:
        kept, loader = self._kept, self._kept.loader
        with rng.fork_rng(seed=seed), waiting_for_data():
            if (of_workers := self._seed_of_workers(seed)) == seed:
                # A DataLoader takes its workers' seed from the generator that it shuffles with.
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            order = self._order = self._draw_order()
        self.loaders.changes.note()
        jobs = [(seed + number + 1, order[number]) for number in range(first, len(order))]
        reader = BatchReader(kept.dataset, loader.collate_fn)
        if not self._is_lasting and (tensors := plain_tensors(kept)) is not None:
            results: Iterator[Any] = gathered(tensors, jobs)
        elif self._worker_count:
            pin = loader.pin_memory and self.device.type == "cuda"
            results = self._start(
                lambda: workers.Pool.calling(reader, loader, self._worker_count, pin, of_workers),
                jobs,
            )
        else:
            results = map(partial(self._read_here, reader), jobs)
        return self._delivered(results, len(jobs))

    def _read_here(self, reader: BatchReader, job: Job) -> tuple[Batch, Published]:
        with rng.fork_rng(), self.loaders.changes.reading(), waiting_for_data():
            return reader(job)

    def _delivered(self, results: Iterator[Any], count: int) -> _Pass:
        try:
            for number, (batch, published) in enumerate(results, 1):
                forward(published)
                if number == count:
                    self.loaders.changes.note()
                yield Batch(*batch), number == count
        finally:
            self._end_pass()

    def _begin_stream(self, seed: int, first: int, epoch: int) -> _Pass:
        loader = self._kept.loader
        dataset = self._kept.dataset
        if self._is_lasting and isinstance(dataset, IterableDataset):
            dataset = SeededPasses(dataset, rng.derive(self.seed, self.split), epoch, self.repeat)
        with rng.fork_rng(seed=seed), waiting_for_data():
            if self._worker_count:
                pool = partial(workers.Pool.of, loader, dataset, self._worker_count)
                items = self._start(pool)
            else:
                items = iter(loader)
        read = self._read_on(itertools.islice(items, self.epoch_batches), seed)
        following = next(read, None)
        if first:
            self._load(self._began["delivery"])
            following = next(itertools.islice(read, first - 1, None), None)
        return self._with_last(following, read, is_new=not first)

    def _read_on(self, items: Iterator[Any], seed: int) -> Iterator[tuple[Batch, Published]]:
        changes, count = self.loaders.changes, 0
        for own_seed in itertools.count(seed + 1):
            changes.note(in_place=False)
            with rng.fork_rng(seed=own_seed), publishing() as published, waiting_for_data():
                taken = list(itertools.islice(items, 1))
            # A stream may count its passes, or keep its place from one to the next.
            changes.note(in_place=False, plain_only=True)
            if not taken or (self.most is not None and count >= self.most):
                return
            batch = with_size(taken[0])
            count += batch.size
            yield batch, published

    def _with_last(self, following: Any, read: Iterator[Any], is_new: bool) -> _Pass:
        if is_new:
            self._began["delivery"] = self._state()
        try:
            while following is not None:
                # Only by reading on can it be known that a batch is the last.
                (batch, published), following = following, next(read, None)
                forward(published)
                yield batch, following is None
        finally:
            self._end_pass()

    def _start(self, pool: Callable[[], workers.Pool], jobs: Sequence[Job] = ()) -> Iterator[Any]:
        if self._workers is not None:
            return self._workers.start(jobs)
        self._workers = pool()
        is_again = self._is_lasting and "workers" in self._began
        if self._is_lasting and not is_again:
            self._began["workers"] = self._state()
        with self._as_when("workers" if is_again else None):
            return self._workers.start(jobs)

    def _seed_of_workers(self, seed: int) -> int:
        """Lasting ones have that of their first pass, also after a resume."""
        return int(self._began.setdefault("seed", seed)) if self._is_lasting else seed

    def _end_pass(self) -> None:
        if not self._is_lasting:
            self.close()

    def _set_epoch(self, epoch: int) -> None:
        loader = self._kept.loader
        if self._kept.is_torchs and self.split != "test":
            inner = getattr(loader.batch_sampler, "sampler", None)
            for sampler in {id(it): it for it in (loader.sampler, inner)}.values():
                if sampler is not None and hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)

    def _draw_order(self) -> list[Sequence[int]]:
        kept, wanted = self._kept, self._wanted
        settings = kept.settings | self._stated
        if wanted is None and settings == kept.settings:
            # Workers ask for more than there is, which runs a sampler to its end.
            asked = (kept.length or 0) + bool(self._worker_count)
            order = list(itertools.islice(kept.loader.batch_sampler, asked))[: kept.length]
        elif self._is_carved or (self.split == "train" and not self.repeat):
            assert wanted is not None
            order = list(BatchSampler(sorted(wanted), self.batch_size, drop_last=False))
        elif kept.has_batch_size:
            sampler = kept.sampler
            if settings.get("shuffle") != kept.settings.get("shuffle"):
                sampler = kept.indices.tolist()
                sampler = SubsetRandomSampler(sampler) if settings["shuffle"] else sampler
            indices = (it for it in sampler if wanted is None or int(it) in wanted)
            order = list(BatchSampler(indices, settings["batch_size"], settings["drop_last"]))
        else:
            drawn = itertools.islice(kept.loader.batch_sampler, kept.length)
            left = ([it for it in some if wanted is None or int(it) in wanted] for some in drawn)
            order = list(filter(None, left))
        if self.most is None:
            return order
        before = itertools.accumulate(map(len, order), initial=0)
        return [some for some, count in zip(order, before, strict=False) if count < self.most]

    @cached_property
    def _counts(self) -> tuple[int | None, int | None]:
        """An epoch's batches and samples."""
        kept = self._kept
        if not kept.is_indexed:
            return kept.length, None
        order = kept.trial_order(self._wanted, self._stated)
        if self.most is not None:
            order = order[: int((order.cumsum(0) - order < self.most).sum())]
        if not len(order):
            raise InputError(f"the {self.split} loader has too few samples for one batch")
        return len(order), int(order.sum())

    @cached_property
    def _wanted(self) -> set[int] | None:
        """The indices of the loader's dataset that are in this split. None if all that it draws."""
        kept = self._kept
        assert isinstance(self.samples, IndexedSplit)
        is_whole = len(self.samples) == len(kept.indices) and not self._is_carved
        if is_whole and (self.repeat or self.split != "train"):
            return None
        return set(kept.indices[torch.isin(kept.rows[kept.indices], self.samples.rows)].tolist())

    @property
    def is_open(self) -> bool:
        return self.split != "test" or self.loaders.load_test is None

    @property
    def _is_carved(self) -> bool:
        return self.split not in self.loaders.by_split

    @property
    def _kept(self) -> Kept:
        return self.loaders.by_split["train" if self._is_carved else self.split]

    @property
    def _stated(self) -> dict[str, Any]:
        stated = self.loaders.stated
        return {key: stated[key] for key in stated if key != "workers" and self.repeat}

    @property
    def _worker_count(self) -> int:
        own = self._kept.settings.get("workers")
        return 0 if own is None else int(self.loaders.stated.get("workers", own))

    @property
    def _is_lasting(self) -> bool:
        return bool(self._worker_count and self._kept.loader.persistent_workers)

    def _state(self) -> dict[str, Any]:
        return {"attributes": self.loaders.changes.values(), "own": self._kept.state_dict()}

    def _load(self, state: Mapping[str, Any]) -> dict[Place, str]:
        self._kept.load_state_dict(state["own"])
        return self.loaders.changes.load(state["attributes"])

    @contextmanager
    def _as_when(self, moment: str | None) -> Iterator[None]:
        """After a resume, puts the data back for the block to what it was at that moment."""
        if moment is None:
            yield
            return
        now, then = self._state(), self._began[moment]
        self._load({**then, "attributes": self.loaders.changes.originals | then["attributes"]})
        yield
        self._load(now)

    def _require_restored(self, is_exact: bool) -> None:
        """At an epoch's start, the code that replaced an object may have done so again."""
        changes, unmet, self._unmet = self.loaders.changes, self._unmet, {}
        for place, kind in unmet.items():
            if not changes.was_set_again(place, kind if is_exact else None):
                raise InputError(
                    f"data: the run's code made {'.'.join(map(str, place[1:]))} of the {place[0]} "
                    f"loader a {kind}, and a checkpoint holds only plain values. To resume, let "
                    "the dataset choose by a plain attribute, or set it in a load_state_dict"
                )
