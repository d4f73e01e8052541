"""A list or dict of loaders, or a `CombinedLoader`, wrapped as a split's single loader."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipetrain_lightning.hooks import is_lightning


class SequentialBatch(NamedTuple):
    """A batch from any of several loaders that are iterated in sequence."""

    batch: Any
    batch_idx: int
    dataloader_idx: int


class CombinedLoaders:
    """By default training draws from all loaders at once, and an evaluation from each in turn."""

    def __init__(self, given: Any, split: str, trainer: Any) -> None:
        self.mode = "max_size_cycle" if split == "train" else "sequential"
        if is_lightning(given, "CombinedLoader"):
            given, self.mode = given.iterables, given._mode
        self.loaders, self._sets_epoch = given, split != "test"
        # Weak, or the host would take the module's random generators for the loader's.
        self._trainer = weakref.ref(trainer)

    def __len__(self) -> int:
        lengths = [len(loader) for loader in flatten_loaders(self.loaders)]
        if self.mode == "sequential":
            return sum(lengths)
        return min(lengths) if self.mode == "min_size" else max(lengths)

    def __iter__(self) -> Iterator[Any]:
        trainer: Any = self._trainer()
        if self._sets_epoch:
            for loader in flatten_loaders(self.loaders):
                if hasattr(getattr(loader, "sampler", None), "set_epoch"):
                    loader.sampler.set_epoch(trainer.current_epoch)
        combined = trainer.package.utilities.CombinedLoader(self.loaders, self.mode)
        for batch, index, number in combined:
            yield SequentialBatch(batch, index, number) if self.mode == "sequential" else batch


def flatten_loaders(given: Any) -> list[Any]:
    if is_lightning(given, "CombinedLoader"):
        return list(given.flattened)
    if isinstance(given, list | tuple | dict):
        items = given.values() if isinstance(given, dict) else given
        return [loader for item in items for loader in flatten_loaders(item)]
    return [] if given is None else [given]
