"""Counts each batch's tokens from its place in the epoch: no device or other rank is asked."""

from functools import cached_property

import numpy as np
import torch

from pipetrain.api.errors import InputError
from pipetrain.api.task import Task
from pipetrain.data.loading.loader import BatchLoader, Loader
from pipetrain.pipeline.plan import Plan


class TokenCounts:
    """`counts` has the number of targets that count in each sample of the loader's split."""

    def __init__(self, loader: BatchLoader, counts: np.ndarray) -> None:
        self._loader, self._counts = loader, counts
        self._latest: tuple[int, list[int]] = (-1, [])

    @classmethod
    def of(cls, loader: Loader, task: Task, plan: Plan) -> "TokenCounts | None":
        """Unless the dataset states them they cost a pass, and wait for a span to need them."""
        indexed = loader.by_index
        if indexed is not None and (stated := indexed.samples.methods.token_counts) is not None:
            return cls(indexed, np.asarray(stated)[indexed.samples.rows.numpy()])
        if (span := next((each for each in plan.spans if each.unit == "tokens"), None)) is None:
            return None
        if indexed is None:
            raise InputError(f'"{span}": the tokens of a stream are not counted; give steps')
        counts = []
        for batch in indexed.samples.scan():
            if (found := task.count_tokens(indexed.to_device(batch))) is None:
                raise InputError(
                    f'"{span}": the task "{task.name}" does not count tokens; give steps or epochs'
                )
            counts.append(found.cpu())
        return cls(indexed, torch.cat(counts).numpy())

    @cached_property
    def of_every_sample(self) -> int | None:
        """None if samples differ."""
        return int(self._counts[0]) if (self._counts == self._counts[0]).all() else None

    def in_batch(self, epoch: int, batch: int) -> int:
        """Both are counted from 0."""
        return self._by_batch(epoch)[batch]

    def before(self, epoch: int, batch: int) -> int:
        whole = sum(sum(self._by_batch(each)) for each in range(epoch))
        return whole + sum(self._by_batch(epoch)[:batch])

    def _by_batch(self, epoch: int) -> list[int]:
        if self._latest[0] != epoch:
            counts = self._counts[self._loader.positions(epoch).numpy()].astype(np.int64)
            starts = np.arange(0, len(counts), self._loader.batch_size)
            self._latest = epoch, np.add.reduceat(counts, starts).tolist()
        return self._latest[1]
