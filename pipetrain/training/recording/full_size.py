"""Scores held-out samples against their targets at full size, as they were before any resizing.

A dataset offers those through `full_size_targets`, and the task says what to do with them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pipetrain.api.protocols import Metric
from pipetrain.api.task import Task
from pipetrain.data.loading.loader import BatchLoader, Loader


@dataclass(frozen=True)
class TargetPair:
    """Takes the place of a batch's target on its way to the metrics and the sample records."""

    resized: Any
    """The target that the step was given."""
    full_size: Sequence[Tensor]

    def metric_inputs(self, task: Task, metric: Metric, output: Any) -> Iterable[tuple[Any, Any]]:
        pairs = task.full_size_inputs(metric, output, self.full_size)
        return [task.metric_inputs(metric, output, self.resized)] if pairs is None else pairs

    def sample_records(self, task: Task, output: Any) -> Mapping[str, Any]:
        records = task.full_size_records(output, self.full_size)
        return records or task.sample_records(output, self.resized, len(self.full_size), False)


def step_target(target: Any) -> Any:
    """The target that the step was given, whether or not it is in a `TargetPair`."""
    return target.resized if isinstance(target, TargetPair) else target


class FullSizeTargets:
    """Follows one plain pass over a split. Its batches may be scored a few samples at a time."""

    def __init__(self, loader: BatchLoader) -> None:
        self._loader = loader
        self._taken = 0

    @classmethod
    def of(cls, loader: Loader) -> "FullSizeTargets | None":
        """None if the dataset has none, or if [loader] makes something else the target."""
        if (indexed := loader.by_index) is None:
            return None
        collator = indexed.samples.collator
        is_dataset_target = (
            collator.adapter is None and collator.target in (None, 1) and not collator.input
        )
        has_full_size = indexed.samples.methods.full_size_targets is not None
        return cls(indexed) if has_full_size and is_dataset_target else None

    def pair(self, target: Any, batch: int, count: int) -> TargetPair:
        """`target` is that of this rank's next `count` samples of a batch, counted from 0."""
        loader, samples = self._loader, self._loader.samples
        rows = samples.rows[batch * loader.batch_size :][: loader.batch_size]
        first = loader.sharding.positions(len(rows)).start + self._taken
        self._taken += count
        targets = samples.dataset.full_size_targets(rows[first : first + count])
        relabel = samples.collator.relabel
        return TargetPair(target, list(targets if relabel is None else map(relabel, targets)))

    def end_batch(self) -> None:
        self._taken = 0
