"""The processes of a job that torchrun started, and how a batch is divided among them."""

import math
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.training import nested

P = ParamSpec("P")
T = TypeVar("T")

_SMALL_BYTES = 8192


class Share(Batch):
    """One process's part of a batch of `whole` samples."""

    whole: int
    largest: int
    """The size of the largest of the parts."""
    whole_target: Any
    """All of the batch's targets, or None if this process has only its own ready."""
    stand_in: bool
    """There was nothing left for this process. It computes on these samples, and they count nil."""


def whole_size(batch: Batch) -> int:
    return batch.whole if type(batch) is Share else batch.size


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    fewest: int = 1
    """The fewest samples worth giving to a process. A short batch leaves some processes out."""

    @classmethod
    def join(cls) -> "World":
        if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "MASTER_ADDR" not in os.environ:
            return ALONE
        if not dist.is_initialized():
            store, rank, size = next(rendezvous("env://"))
            attempt = _name_of_this_attempt(store, rank, size)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
                store=dist.PrefixStore(f"pipetrain/{attempt}", store),  # type: ignore[attr-defined]
                rank=rank,
                world_size=size,
            )
        return cls(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", "0")))

    @property
    def leads(self) -> bool:
        """Whether this is the process that reports, saves and writes the records."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank. All of them must call it."""
        if self.size == 1:
            return [value]
        own = pickle.dumps(value)
        pickles = self._gather_small(own)
        if pickles is None:
            pickles = [b""] * self.size
            dist.all_gather_object(pickles, own)
        return [pickle.loads(each) for each in pickles]

    def _gather_small(self, own: bytes) -> list[bytes] | None:
        """In one exchange where torch takes two, padded with zeros. None if some do not fit."""
        if "cpu:" not in dist.get_backend_config():  # The caller's own group, for GPUs alone.
            return None
        padded = (own if len(own) <= _SMALL_BYTES else b"").ljust(_SMALL_BYTES, b"\0")
        slot = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        slots = [torch.empty_like(slot) for _ in range(self.size)]
        dist.all_gather(slots, slot)
        pickles = [each.numpy().tobytes() for each in slots]
        return pickles if all(each[0] for each in pickles) else None

    @contextmanager
    def together(self) -> Iterator[None]:
        """All leave this block at once. If some fail, the first says why and the rest just exit."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        statuses = self.gather(
            0 if failure is None else 2 if isinstance(failure, InputError) else 1
        )
        if failure is not None and not any(statuses[: self.rank]):
            raise failure
        if any(statuses):
            raise Bystander(next(filter(None, statuses)))

    def by_leader(self, function: Callable[[], T]) -> T:
        """Only the leader calls it, and all get the result."""
        with self.together():
            result: Any = function() if self.leads else None
        shared: T = self.gather(result)[0]
        return shared

    def counted_once(self, function: Callable[P, T]) -> Callable[P, T]:
        """For work that every process repeats: only the leader's call publishes anything."""
        return function if self.leads else columns.collecting(None)(function)

    @contextmanager
    def out_of_sight(self) -> Iterator[None]:
        """For what the leader does alone. Else torchmetrics, say, would wait for the rest."""
        is_initialized = dist.is_initialized
        if self.size > 1:
            dist.is_initialized = bool
        try:
            yield
        finally:
            dist.is_initialized = is_initialized

    def has_lost_touch(self, error: BaseException) -> bool:
        return self.size > 1 and (
            isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        )

    def for_training(self, batch_size: int) -> "World":
        """BatchNorm cannot train on one sample. Parts are then of two or three, if those fit."""
        return replace(self, fewest=2) if batch_size >= 3 * self.size else self

    def part(self, size: int) -> range:
        """The positions in a batch of `size` that this process computes on."""
        if self.stands_in(size):
            return range(min(size, self.fewest))
        each, extra = divmod(size, self._sharers(size))
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def stands_in(self, size: int) -> bool:
        return self.rank >= self._sharers(size)

    def _sharers(self, size: int) -> int:
        return max(1, min(self.size, size // self.fewest))

    def share(self, batch: Batch) -> Batch:
        if self.size == 1:
            return batch
        own = self.part(batch.size)
        return self.as_share(cut_batch(batch, own.start, own.stop), batch.size, batch.target)

    def as_share(self, part: Batch, whole: int, whole_target: Any = None) -> Share:
        share = Share(*part)
        share.whole, share.largest = whole, math.ceil(whole / self._sharers(whole))
        share.whole_target, share.stand_in = whole_target, self.stands_in(whole)
        return share


ALONE = World()


def _name_of_this_attempt(store: Any, rank: int, size: int) -> str:
    """torchrun keeps its store over restarts, with the addresses of dead processes in it.

    Its restart count differs from machine to machine, so the leader hands out a fresh name. Each
    process asks under a fresh name of its own, which no answer from before can match.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"pipetrain/asks/{rank}", own)
        name: str = store.get(f"pipetrain/answer/{own}").decode()
        store.set(f"pipetrain/heard/{name}/{rank}", "yes")
        return name
    for other in range(1, size):
        while not store.check([f"pipetrain/heard/{own}/{other}"]):
            store.set(f"pipetrain/answer/{store.get(f'pipetrain/asks/{other}').decode()}", own)
            time.sleep(0.005)
    return own


class Bystander(SystemExit):
    """Another process has failed, and is saying why."""


def cut_batch(batch: Batch, start: int, end: int) -> Batch:
    rows = slice(start, end)
    inputs, targets = (nested.cut(side, rows, batch.size) for side in (batch.input, batch.target))
    return Batch(inputs, targets, end - start)
