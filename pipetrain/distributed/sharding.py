"""How the ranks of a job divide a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.distributed.strategy import P, Sharding, T
from pipetrain.torch_utils.layout import Layout


class RankBatch(Batch):
    """One rank's part of a batch of `global_size` samples."""

    global_size: int
    largest_part: int
    global_target: Any
    """All of the batch's targets, or None if this rank has only its own ready."""
    is_padding: bool
    """No sample was left for this rank. It repeats the first ones, and its results are dropped."""


@dataclass(frozen=True)
class RankSharding(Sharding):
    """Gives each rank a run of consecutive samples. A short batch leaves the last ranks out."""

    rank: int
    world_size: int
    smallest_part: int = 1
    stored_layout: Layout = field(default_factory=Layout)
    layout: Layout = field(default_factory=Layout)

    def positions(self, size: int) -> range:
        if self.is_padding(size):
            return range(min(size, self.smallest_part))
        share, extra = divmod(size, self._parts(size))
        start = self.rank * share + min(self.rank, extra)
        return range(start, start + share + (self.rank < extra))

    def is_padding(self, size: int) -> bool:
        return self.rank >= self._parts(size)

    def publish_once(self, function: Callable[P, T]) -> Callable[P, T]:
        return function if self.rank == 0 else columns.collecting(None)(function)

    def augment(self, part: Batch, size: int, augment: Callable[[Batch], Batch]) -> Batch:
        """A random draw belongs to a place in the whole batch, however many ranks share it.

        So the other ranks' places are filled with copies, which are dropped afterwards.
        """
        if part.size != size:
            start = self.positions(size).start
            part = self.stored_layout.take(
                part, [(position - start) % part.size for position in range(size)]
            )
        return self._local_part(augment(part), self.stored_layout)

    def shard_all(self, batches: list[Batch]) -> list[Batch]:
        return [
            self._rank_batch(self._local_part(batch, self.layout), batch.size, batch.target)
            for batch in batches
        ]

    def shard_to_device(self, batch: Batch, to_device: Any) -> Batch:
        if to_device.preprocess is None:
            return self.shard_all([to_device(batch)])[0]
        # The other ranks' samples are not worth preprocessing.
        return self.to_device(self._local_part(batch, self.stored_layout), batch.size, to_device)

    def to_device(self, part: Batch, size: int, to_device: Callable[[Batch], Batch]) -> Batch:
        once = self.publish_once(to_device) if self.is_padding(size) else to_device
        return self._rank_batch(once(part), size, None)

    def uneven_part(self, part: Batch, sizes: list[int], is_padding: bool) -> RankBatch:
        """This rank's part of a batch to which each rank has brought one of `sizes`."""
        local = self._rank_batch(part, sum(sizes), None)
        local.largest_part, local.is_padding = max(sizes), is_padding
        return local

    def _parts(self, size: int) -> int:
        return max(1, min(self.world_size, size // self.smallest_part))

    def _local_part(self, batch: Batch, layout: Layout) -> Batch:
        local = self.positions(batch.size)
        return layout.cut(batch, local.start, local.stop)

    def _rank_batch(self, part: Batch, size: int, global_target: Any) -> RankBatch:
        local = RankBatch(*part)
        local.global_size, local.largest_part = size, math.ceil(size / self._parts(size))
        local.global_target, local.is_padding = global_target, self.is_padding(size)
        return local
