"""Iterable datasets, whose length is unknown and whose samples can only be taken in turn."""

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
from pipetrain.data.loading import stream_parts, workers
from pipetrain.data.loading.loader import (
    Augmentation,
    Loader,
    ToDevice,
    augmented,
    forward,
    publishing,
)
from pipetrain.data.loading.stalls import waiting_for_data
from pipetrain.data.loading.stream_parts import Piece, digest_of
from pipetrain.data.loading.stream_resume import (
    LastBatch,
    Position,
    Restart,
    digest_of_item,
    find_restart,
    is_position,
    own_state,
)
from pipetrain.data.samples import StreamSplit as StreamSplit
from pipetrain.distributed.sharding import RankSharding
from pipetrain.distributed.strategy import Sharding
from pipetrain.torch_utils import cuda, rng
from pipetrain.torch_utils.own_generators import OwnGenerators


@dataclass
class StreamLoader(Loader):
    """The batches of a stream. One worker at most reads it, so that no sample comes twice.

    A dataset that divides itself by `get_worker_info` says so with `shards_by_worker = True`. One
    with `set_shard` is divided among the ranks of a job; of any other, every rank reads all.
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
    """A digest of it. Without one, a resume relies on the stream's own state alone."""

    epoch_samples: ClassVar[None] = None
    epoch_batches: ClassVar[None] = None

    def __post_init__(self) -> None:
        self._state = self.samples.state()
        self._augmentations = list(map(Augmentation.of, self.augment))
        self._ranks = self.sharding if isinstance(self.sharding, RankSharding) else None
        self._shard, self._shards = 0, 1
        if self._ranks is not None and self.samples.can_shard:
            self._shard, self._shards = self._ranks.rank, self._ranks.world_size
        self._is_divided = self._has_ended = False
        # Were these to run on the batch read ahead, their state would be ahead of a checkpoint.
        self._assembles_late = any(map(has_state, (self.samples.collator.collate, *self.augment)))
        self._states_by_shard: list[tuple[Any, bool]] | None = None
        self._restart: Restart | None = None
        if self.batch_size < self._shards:
            raise InputError(
                f"each of the {self._shards} processes needs a sample from its part of the stream",
                option="loader.batch_size",
            )

    def state_dict(self) -> dict[str, Any]:
        """The stream's state after the last batch delivered; it has itself been read further."""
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
        self._divide()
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
        self._divide()
        if not self.repeat:
            self._rewind()
            yield from self._pass(epoch, 0, skipped=batch)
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

    def _divide(self) -> None:
        """As late as can be, so that every rank has built its model from the same samples."""
        if self._shards > 1 and not self._is_divided:
            self.samples.set_shard(self._shard, self._shards)
            self._state, self._is_divided = self.samples.state(), True

    def _rewind(self) -> None:
        if (state := own_state(self._state)) is not None:
            self.samples.load(state)

    def _pass(self, epoch: int, first: int, skipped: int = 0) -> Generator[tuple[Batch, bool]]:
        with closing(self._pieces(epoch, first, skipped)) as pieces:
            for piece in self._ready(pieces):
                if self.repeat and self._shards > 1:
                    self._states_by_shard, self._state = piece.state, piece.state[self._shard][0]
                elif self.repeat:
                    self._state = piece.state
                yield piece.batch, piece.is_last

    def _ready(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """With this process's part of each batch, as the model gets it."""
        ranks, split, to_device = self._ranks, self.split, self.to_device
        if ranks is not None and self._shards > 1:
            yield from stream_parts.divided(ranks, split, pieces, self._state, to_device)
            return
        for piece in pieces if ranks is None else stream_parts.shared(ranks, split, pieces):
            self.sharding.publish_once(forward)(piece.published)
            yield piece._replace(batch=self.sharding.shard_to_device(piece.batch, to_device))

    def _pieces(self, epoch: int, first: int, skipped: int) -> Generator[Piece]:
        restart, self._restart = self._restart, None
        if restart is not None:
            first, skipped = restart.number, first - restart.number
            with waiting_for_data():
                restart.rewind()
        elif (set_epoch := self.samples.methods.set_epoch) is not None:
            with waiting_for_data():
                set_epoch(epoch)
            if first:  # That may have rewound it.
                self._rewind()
        if first and self._has_ended:  # Resumed while the other ranks finish their shards.
            return
        if self.workers or epoch or self.split == "valid":
            self.samples.start_anew()
        if self.workers:
            pin = self.to_device.device.type == "cuda"
            # Workers only read, and the preprocessor may be more than a spawned one can be sent.
            reader = partial(replace(self, to_device=ToDevice(rng.CPU))._read, epoch, first)
            read = workers.iterate_in_workers(reader, self.workers, pin)
        else:
            read = self._read(epoch, first)
        upload = self._uploader()
        with closing(read):
            # Only by reading on can it be known that a batch is the last.
            following = upload(next(itertools.islice(read, skipped, None), None))
            while following is not None:
                piece, following = following, upload(next(read, None))
                piece = piece if isinstance(piece, Piece) else piece()
                if following is None:
                    piece = piece._replace(state=self.samples.state(), is_last=True)
                elif self.first_item is not None:
                    piece = piece._replace(state=self._position(epoch, *piece.state))
                yield piece

    def _position(self, epoch: int, state: Any, read: LastBatch) -> Position:
        """After the batch that is about to be delivered."""
        assert self.first_item is not None
        before = self._state
        return Position(
            state=state,
            state_before=own_state(before),
            state_at_start=before["state_at_start"] if is_position(before) else before,
            epoch=epoch,
            last_batch=read,
            first_item=self.first_item,
        )

    def _uploader(self) -> Callable[[Any], Any]:
        """Copies each batch to a GPU as it is read. Ranks first cut or lend theirs on the CPU."""
        device = self.to_device.device
        if device.type != "cuda" or self._ranks is not None or self._assembles_late:
            return lambda piece: piece
        copy: Callable[[Any], Any] = cuda.uploader(device)
        return lambda piece: piece._replace(batch=copy(piece.batch)) if piece else copy(None)

    def _read(self, epoch: int, first: int) -> Generator[Piece | Callable[[], Piece]]:
        worker = info.id if (info := get_worker_info()) else 0
        stream, size = self.samples, len(range(self._shard, self.batch_size, self._shards))
        left = None if stream.most is None else max(stream.most - first * size, 0)
        if info and epoch and self.repeat and self.seeds_own_generators:
            # Each epoch's workers start from a fresh copy. They get one seed between them, since a
            # stream may rely on every worker shuffling alike before it takes its share.
            OwnGenerators([stream.dataset]).seed(rng.derive(self.seed, "stream", epoch))
        each_batch = (stream.collator.collate, *self.augment)
        own = OwnGenerators(each_batch if self.seeds_own_generators else ())
        with waiting_for_data():
            items = itertools.islice(stream.items(), left)
        is_checked = self.first_item is not None and stream.saves_state
        for number in itertools.count(first):
            # All ranks read under one seed for the same reason, but augment under their own.
            seed = rng.derive(self.seed, "read", self.split, epoch, number, worker)
            own_seed = rng.derive(seed, "shard", self._shard) if self._shards > 1 else seed
            with rng.fork_rng(seed=seed), publishing() as published, waiting_for_data():
                taken = list(itertools.islice(items, size))
                if not taken or (self.drop_last and len(taken) < size):
                    return
                digest = digest_of_item(taken[-1]) if is_checked else 0
                bare = Piece(Batch(taken, None, len(taken)), published)
                assemble = partial(self._assembled, bare, own, own_seed, number == first)
                piece = _for_later(assemble) if self._assembles_late else assemble()
            state = stream.state()
            if self.first_item is not None:
                state = state, LastBatch(number=number, size=len(taken), seed=seed, digest=digest)
            yield piece._replace(state=state) if isinstance(piece, Piece) else partial(piece, state)

    def _assembled(self, bare: Piece, own: OwnGenerators, seed: int, is_first: bool) -> Piece:
        """Collates and augments the samples, which `bare` has as a list in place of its input."""
        with own.forked(seed):
            batch = self.samples.collator.stack(bare.batch.input)
            digest = digest_of(batch, thorough=is_first) if self._ranks else 0
            return bare._replace(batch=augmented(batch, self._augmentations, seed), digest=digest)


def _for_later(assemble: Callable[[], Piece]) -> Callable[[Any], Piece]:
    """Takes the stream's state. Whenever it is called, it gets the draws that it would now."""
    draws = rng.get_state()

    def later(state: Any) -> Piece:
        with rng.fork_rng(), publishing() as published, waiting_for_data():
            rng.set_state(draws)
            piece = assemble()
        return piece._replace(published=piece.published + published, state=state)

    return later
