"""The loader of an iterable dataset, whose length is unknown and which has no random access."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from torch.utils.data import get_worker_info

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.members import has_state
from pipetrain.data.loading import stream_sync, workers
from pipetrain.data.loading.loader import (
    Augmentation,
    Loader,
    ToDevice,
    augmented,
    forward,
    publishing,
)
from pipetrain.data.loading.stalls import waiting_for_data
from pipetrain.data.loading.stream_resume import (
    LastBatch,
    RestartPoint,
    StreamPosition,
    digest_of_item,
    find_restart,
    is_position,
    stream_state,
)
from pipetrain.data.loading.stream_sync import StreamBatch, digest_of
from pipetrain.data.samples import StreamSplit
from pipetrain.distributed.sharding import RankSharding
from pipetrain.distributed.strategy import Sharding
from pipetrain.torch_utils import cuda, rng
from pipetrain.torch_utils.own_generators import OwnGenerators


@dataclass
class StreamLoader(Loader):
    """The batches of a stream. At most one worker reads it, so that no sample comes twice.

    With `shards_by_worker`, the stream divides itself among several workers. With `set_shard`, it
    is divided among the ranks of a job. Otherwise every rank reads all of it.
    """

    split: str
    samples: StreamSplit
    to_device: ToDevice
    batch_size: int
    seed: int
    repeat: bool = False
    drop_last: bool = False
    augment: Sequence[Any] = ()
    workers: int = 0
    sharding: Sharding = field(default_factory=Sharding)
    seeds_own_generators: bool = True
    first_item: int | None = None
    """A digest of the stream's first item. Without it, a resume trusts the stream's state."""

    epoch_samples: ClassVar[None] = None
    epoch_batches: ClassVar[None] = None

    def __post_init__(self) -> None:
        self._state = self.samples.state()
        self._augmentations = list(map(Augmentation.of, self.augment))
        self._ranks = self.sharding if isinstance(self.sharding, RankSharding) else None
        self._shard, self._shards = 0, 1
        if self._ranks is not None and self.samples.can_shard:
            self._shard, self._shards = self._ranks.rank, self._ranks.world_size
        self._is_sharded = self._has_ended = False
        # If these ran on the prefetched batch, their state would be ahead of the checkpoint.
        self._collates_late = any(map(has_state, (self.samples.collator.collate, *self.augment)))
        self._states_by_shard: list[tuple[Any, bool]] | None = None
        self._restart: RestartPoint | None = None
        if self.batch_size < self._shards:
            raise InputError(
                f"each of the {self._shards} processes needs a sample from its part of the stream",
                option="loader.batch_size",
            )

    def state_dict(self) -> dict[str, Any]:
        """The stream's state after the last batch delivered, though it has been read further."""
        if self._shards == 1:
            return {"stream": self._state if self.repeat else None}
        has_states = self.samples.saves_state or self.first_item is not None
        states = self._states_by_shard if has_states else None
        return {"stream": states, "shards": self._shards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (shards := state.get("shards", 1)) != self._shards:
            raise InputError(
                f"data: the {self.split} stream was read in {shards} shard(s), one a process, and "
                f"cannot go on in {self._shards}; resume with {shards} process(es), or start a new "
                "run with run.weights set to this one"
            )
        if state["stream"] is None:
            return
        self._apply_shard()
        self._state = state["stream"]
        if shards > 1:
            self._states_by_shard = state["stream"]
            self._state, self._has_ended = state["stream"][self._shard]
        if is_position(self._state):
            stream = self.samples
            self._restart = find_restart(stream.dataset, stream.load, self._state, self.first_item)
        self._rewind()

    def can_drop_batch(self, world_size: int) -> bool:
        # The loader keeps the stream's state, and the ranks agree before each batch.
        return not any(map(has_state, (self.samples.collator.collate, *self.augment)))

    def first_batch(self) -> Batch:
        return self.to_device(self.samples.collator.stack(self.samples.head(self.batch_size)))

    def batches(self, epoch: int = 0, batch: int = 0) -> Generator[tuple[Batch, bool]]:
        self._apply_shard()
        if not self.repeat:
            self._rewind()
            yield from self._pass(epoch, 0, skipped=batch)
            return
        empty_passes = 0
        # A state saved at the stream's very end gives one empty pass before it starts again.
        while empty_passes < 2:
            empty_passes += 1
            with closing(self._pass(epoch, batch)) as one_pass:
                for item in one_pass:
                    empty_passes = 0
                    yield item
            if not empty_passes:
                epoch, batch = epoch + 1, 0
        raise RunFailed(
            f"The train stream gave no batch for epoch {epoch + 1}. It cannot start again, so set "
            "run.length to what it holds."
        )

    def _apply_shard(self) -> None:
        """Called as late as possible, so that every rank builds its model from the same samples."""
        if self._shards > 1 and not self._is_sharded:
            self.samples.set_shard(self._shard, self._shards)
            self._state, self._is_sharded = self.samples.state(), True

    def _rewind(self) -> None:
        if (state := stream_state(self._state)) is not None:
            self.samples.load(state)

    def _pass(self, epoch: int, first: int, skipped: int = 0) -> Generator[tuple[Batch, bool]]:
        with closing(self._fetch(epoch, first, skipped)) as fetches:
            for fetched in self._ready(fetches):
                if self.repeat and self._shards > 1:
                    self._states_by_shard, self._state = (
                        fetched.state,
                        fetched.state[self._shard][0],
                    )
                elif self.repeat:
                    self._state = fetched.state
                yield fetched.batch, fetched.is_last

    def _ready(self, fetches: Iterator[StreamBatch]) -> Iterator[StreamBatch]:
        """Each batch's part for this process, as the model gets it."""
        ranks, split, to_device = self._ranks, self.split, self.to_device
        if ranks is not None and self._shards > 1:
            yield from stream_sync.sharded(ranks, split, fetches, self._state, to_device)
            return
        for fetched in fetches if ranks is None else stream_sync.replicated(split, fetches):
            self.sharding.publish_once(forward)(fetched.published)
            yield fetched._replace(batch=self.sharding.shard_to_device(fetched.batch, to_device))

    def _fetch(self, epoch: int, first: int, skipped: int) -> Generator[StreamBatch]:
        restart, self._restart = self._restart, None
        if restart is not None:
            first, skipped = restart.number, first - restart.number
            with waiting_for_data():
                restart.rewind()
        elif (set_epoch := self.samples.methods.set_epoch) is not None:
            with waiting_for_data():
                set_epoch(epoch)
            if first:  # `set_epoch` may have rewound the stream.
                self._rewind()
        if first and self._has_ended:  # Resumed while the other ranks finish their shards.
            return
        if self.workers or epoch or self.split == "valid":
            self.samples.restart()
        if self.workers:
            pin = self.to_device.device.type == "cuda"
            # Workers only read, and the preprocessor may not be picklable.
            reader = partial(replace(self, to_device=ToDevice(rng.CPU))._read, epoch, first)
            source = workers.iterate_in_workers(reader, self.workers, pin)
        else:
            source = self._read(epoch, first)
        upload = self._uploader()
        with closing(source):
            # Only reading ahead shows whether a batch is the last.
            following = upload(next(itertools.islice(source, skipped, None), None))
            while following is not None:
                fetched, following = following, upload(next(source, None))
                fetched = fetched if isinstance(fetched, StreamBatch) else fetched()
                if following is None:
                    fetched = fetched._replace(state=self.samples.state(), is_last=True)
                elif self.first_item is not None:
                    fetched = fetched._replace(state=self._position(epoch, *fetched.state))
                yield fetched

    def _position(self, epoch: int, state: Any, last_batch: LastBatch) -> StreamPosition:
        """The position after the batch that is about to be delivered."""
        assert self.first_item is not None
        before = self._state
        return StreamPosition(
            state=state,
            state_before=stream_state(before),
            state_at_start=before["state_at_start"] if is_position(before) else before,
            epoch=epoch,
            last_batch=last_batch,
            first_item=self.first_item,
        )

    def _uploader(self) -> Callable[[Any], Any]:
        """Copies each batch to the GPU as it is read. Ranks first cut theirs on the CPU."""
        device = self.to_device.device
        if device.type != "cuda" or self._ranks is not None or self._collates_late:
            return lambda fetched: fetched
        copy: Callable[[Any], Any] = cuda.uploader(device)
        return lambda fetched: (
            fetched._replace(batch=copy(fetched.batch)) if fetched else copy(None)
        )

    def _read(self, epoch: int, first: int) -> Generator[StreamBatch | Callable[[], StreamBatch]]:
        worker = info.id if (info := get_worker_info()) else 0
        stream, size = self.samples, len(range(self._shard, self.batch_size, self._shards))
        left = None if stream.max_samples is None else max(stream.max_samples - first * size, 0)
        if info and epoch and self.repeat and self.seeds_own_generators:
            # Each epoch's workers start from a fresh copy. They share one seed, since a stream may
            # rely on all workers shuffling alike before each takes its share.
            OwnGenerators([stream.dataset]).seed(rng.derive(self.seed, "stream", epoch))
        batch_functions = (stream.collator.collate, *self.augment)
        generators = OwnGenerators(batch_functions if self.seeds_own_generators else ())
        with waiting_for_data():
            items = itertools.islice(stream.items(), left)
        is_checked = self.first_item is not None and stream.saves_state
        for number in itertools.count(first):
            # All ranks read with one seed for the same reason, but each augments with another.
            seed = rng.derive(self.seed, "read", self.split, epoch, number, worker)
            shard_seed = rng.derive(seed, "shard", self._shard) if self._shards > 1 else seed
            with rng.fork_rng(seed=seed), publishing() as published, waiting_for_data():
                taken = list(itertools.islice(items, size))
                if not taken or (self.drop_last and len(taken) < size):
                    return
                digest = digest_of_item(taken[-1]) if is_checked else 0
                raw = StreamBatch(Batch(taken, None, len(taken)), published)
                collate = partial(self._collated, raw, generators, shard_seed, number == first)
                fetched = _deferred(collate) if self._collates_late else collate()
            state = stream.state()
            if self.first_item is not None:
                state = state, LastBatch(number=number, size=len(taken), seed=seed, digest=digest)
            yield (
                fetched._replace(state=state)
                if isinstance(fetched, StreamBatch)
                else partial(fetched, state)
            )

    def _collated(
        self, raw: StreamBatch, generators: OwnGenerators, seed: int, is_first: bool
    ) -> StreamBatch:
        """Collates and augments the samples, which `raw` has as a list in place of its input."""
        with generators.forked(seed):
            batch = self.samples.collator.stack(raw.batch.input)
            digest = digest_of(batch, thorough=is_first) if self._ranks else 0
            return raw._replace(batch=augmented(batch, self._augmentations, seed), digest=digest)


def _deferred(collate: Callable[[], StreamBatch]) -> Callable[[Any], StreamBatch]:
    """Defers `collate`, with the current random state. The result takes the stream's state."""
    draws = rng.get_state()

    def later(state: Any) -> StreamBatch:
        with rng.fork_rng(), publishing() as published, waiting_for_data():
            rng.set_state(draws)
            fetched = collate()
        return fetched._replace(published=fetched.published + published, state=state)

    return later
