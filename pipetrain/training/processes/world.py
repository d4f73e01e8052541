"""The processes of a job that torchrun started, and how a batch is divided among them."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.training import nested

T = TypeVar("T")


class Share(Batch):
    """One process's part of a batch of `whole` samples."""

    whole: int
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
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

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

    def has_lost_touch(self, error: Exception) -> bool:
        return self.size > 1 and (
            isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        )

    def part(self, size: int) -> range:
        """The positions in a batch of `size` that are this process's."""
        each, extra = divmod(size, self.size)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def share(self, batch: Batch) -> Batch:
        if self.size == 1:
            return batch
        own = self.part(batch.size)
        part = cut_batch(batch, own.start, own.stop) if own else batch
        return self.as_share(part, batch.size, batch.target)

    def as_share(self, part: Batch, whole: int, whole_target: Any = None) -> Share:
        share = Share(*part)
        share.whole, share.whole_target, share.stand_in = whole, whole_target, not self.part(whole)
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
