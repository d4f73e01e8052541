"""Counts each batch's tokens from its position in the epoch, with no device or rank to ask."""

from functools import cached_property

import numpy as np
import torch

from pipetrain.api.errors import InputError
from pipetrain.api.task import Task
from pipetrain.data.loading.loader import BatchLoader, Loader
from pipetrain.pipeline.plan import Plan


class TokenCounts:
    """`counts` has the number of scored tokens in each sample of the loader's split."""

    def __init__(self, loader: BatchLoader, counts: np.ndarray) -> None:
        self._loader, self._counts = loader, counts
        self._latest: tuple[int, list[int]] = (-1, [])

    @classmethod
    def of(cls, loader: Loader, task: Task, plan: Plan) -> "TokenCounts | None":
        """If the dataset lacks `token_counts`, counting costs a pass, so a span must need it."""
        indexed = loader.by_index
        if indexed is not None and (listed := indexed.samples.methods.token_counts) is not None:
            return cls(indexed, np.asarray(listed)[indexed.samples.rows.numpy()])
        if (span := next((span for span in plan.spans if span.unit == "tokens"), None)) is None:
            return None
        if indexed is None:
            raise InputError(f'"{span}": the tokens of a stream are not counted; give steps')
        counts = []
        for batch in indexed.samples.scan():
            if (batch_counts := task.count_tokens(indexed.to_device(batch))) is None:
                raise InputError(
                    f'"{span}": the task "{task.name}" does not count tokens; give steps or epochs'
                )
            counts.append(batch_counts.cpu())
        return cls(indexed, torch.cat(counts).numpy())

    @cached_property
    def uniform_count(self) -> int | None:
        """The number of tokens that every sample has, or None if they differ."""
        return int(self._counts[0]) if (self._counts == self._counts[0]).all() else None

    def in_batch(self, epoch: int, batch: int) -> int:
        """`epoch` and `batch` count from 0."""
        return self._by_batch(epoch)[batch]

    def before(self, epoch: int, batch: int) -> int:
        in_earlier_epochs = sum(sum(self._by_batch(earlier)) for earlier in range(epoch))
        return in_earlier_epochs + sum(self._by_batch(epoch)[:batch])

    def _by_batch(self, epoch: int) -> list[int]:
        if self._latest[0] != epoch:
            counts = self._counts[self._loader.positions(epoch).numpy()].astype(np.int64)
            starts = np.arange(0, len(counts), self._loader.batch_size)
            self._latest = epoch, np.add.reduceat(counts, starts).tolist()
        return self._latest[1]
