"""Finds the targets of the samples in hand, as they were before they were resized."""

from torch import Tensor

from pipetrain.data.loading.loader import BatchLoader
from pipetrain.data.prepare import Loader


class FullSizeTargets:
    """Follows one plain pass over a split. Its batches may be scored a few samples at a time."""

    def __init__(self, loader: BatchLoader) -> None:
        self._loader = loader
        self._taken = 0

    @classmethod
    def of(cls, loader: Loader) -> "FullSizeTargets | None":
        """None if the dataset has none, or if [loader] makes something else the target."""
        if not isinstance(loader, BatchLoader):
            return None
        collator = loader.samples.collator
        is_own = collator.adapter is None and collator.target in (None, 1) and not collator.input
        has_them = hasattr(loader.samples.dataset, "full_size_targets")
        return cls(loader) if has_them and is_own else None

    def take(self, batch: int, count: int) -> list[Tensor]:
        """Of this rank's next `count` samples of a batch, which is counted from 0."""
        loader, samples = self._loader, self._loader.samples
        rows = samples.rows[batch * loader.batch_size :][: loader.batch_size]
        first = loader.sharding.positions(len(rows)).start + self._taken
        self._taken += count
        targets = samples.dataset.full_size_targets(rows[first : first + count])
        relabel = samples.collator.relabel
        return list(targets if relabel is None else map(relabel, targets))

    def end_batch(self) -> None:
        self._taken = 0
