"""The data's targets for the task to look through: all if that is cheap, or else a sample."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.members import has_state
from pipetrain.api.targets import TargetFacts
from pipetrain.data.prepare import PreparedData
from pipetrain.data.samples import IndexedSplit, Split, StreamSplit, spread
from pipetrain.torch_utils import nested, rng

_MOST_VALUES_AT_HAND = 2**28
_MOST_VALUES_READ = 2**24
_VALUES_AT_ONCE = 2**22
_FEWEST_SAMPLES, _MOST_ONE_BY_ONE = 32, 512


class DataTargets:
    """The host's `pipetrain.Targets`. Every rank, and every resume, reads the same samples."""

    def __init__(self, data: PreparedData) -> None:
        self._data, self._complete = data, True

    @cached_property
    def _at_hand(self) -> bool:
        with suppress(Exception):
            return all(map(self._are_as_stored, self._data.splits.values()))
        return False

    def _are_as_stored(self, split: Split) -> bool:
        if not isinstance(split, IndexedSplit) or _has_state(split) or split.stated_targets is None:
            return False
        if self._data.to_device.preprocess is None:
            return True
        some = spread(len(split), 16)
        given = self._preprocessed(partial(split.peek, split.rows[some])).float()
        stored = split.stated_targets[some].float()
        return given.shape == stored.shape and given.allclose(stored, equal_nan=True)

    def facts(self) -> TargetFacts:
        facts = TargetFacts()
        try:
            for name, split in self._data.splits.items():
                for target in self._batches(name, split):
                    facts = facts.with_batch(target)
        except Exception:
            # A sample that cannot be read fails in its own step, where the error has its place.
            self._complete = False
        return replace(facts, complete=self._complete)

    def _batches(self, name: str, split: Split) -> Iterator[Tensor]:
        if isinstance(split, IndexedSplit) and not _has_state(split):
            yield from self._stated(split) if self._at_hand else self._read(split)
            return
        self._complete = False
        collator = split.collator
        is_plain = not (has_state(collator.collate) or has_state(collator.adapter))
        if name == "train" and isinstance(split, StreamSplit) and is_plain:
            head = split.head(self._most_samples(is_quick=False))
            yield self._preprocessed(partial(collator.stack, head))

    def _preprocessed(self, read: Callable[[], Batch]) -> Tensor:
        with columns.collecting(None), rng.fork_rng(self._data.to_device.device):
            target: Tensor = self._data.to_device(read()).target.cpu()
        return target

    def _stated(self, split: IndexedSplit) -> Iterator[Tensor]:
        assert split.stated_targets is not None
        targets, width = split.stated_targets, max(split.stated_targets[0].numel(), 1)
        rows = spread(len(targets), max(_MOST_VALUES_AT_HAND // width, _FEWEST_SAMPLES))
        self._complete &= len(rows) == len(targets)
        return (targets[some] for some in rows.split(max(_VALUES_AT_ONCE // width, 1)))

    def _read(self, split: IndexedSplit) -> Iterator[Tensor]:
        most = self._most_samples(split.is_whole_batch or isinstance(split.dataset, list | tuple))
        rows = split.rows[spread(len(split), most)]
        self._complete &= len(rows) == len(split)
        for some in rows.split(max(most // 16, 1)):
            yield self._preprocessed(partial(split.peek, some))

    def _most_samples(self, is_quick: bool) -> int:
        values = sum(tensor.numel() for tensor in nested.tensors_in(self._data.example))
        most = max(_MOST_VALUES_READ // max(values, 1), _FEWEST_SAMPLES)
        return most if is_quick else min(most, _MOST_ONE_BY_ONE)


def _has_state(split: IndexedSplit) -> bool:
    """Then a look at its samples would change training."""
    return any(map(has_state, (split.dataset, split.collator.collate, split.collator.adapter)))
