"""Scans the data's targets for the task: all of them if that is cheap, or else a sample."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.members import has_state
from pipetrain.api.reading import Rule
from pipetrain.api.targets import TargetFacts
from pipetrain.api.task import Task
from pipetrain.data.prepare import PreparedData
from pipetrain.data.samples import (
    IndexedSplit,
    Split,
    StreamSplit,
    evenly_spaced,
    has_stateful_reader,
)
from pipetrain.torch_utils import nested, rng

_MAX_LISTED_VALUES = 2**28
_MAX_VALUES_READ = 2**24
_VALUES_AT_ONCE = 2**22
_MIN_SAMPLES, _MAX_SLOW_SAMPLES = 32, 512


class DataTargets:
    """The host's `pipetrain.Targets`. Every rank, and every resume, reads the same samples."""

    def __init__(self, data: PreparedData) -> None:
        self._data, self._complete = data, True

    @cached_property
    def _are_listed(self) -> bool:
        """Whether every dataset lists its targets, and preprocessing leaves them unchanged."""
        with suppress(Exception):
            return all(map(self._is_listed, self._data.splits.values()))
        return False

    def _is_listed(self, split: Split) -> bool:
        if (
            not isinstance(split, IndexedSplit)
            or has_stateful_reader(split)
            or split.listed_targets is None
        ):
            return False
        if self._data.to_device.preprocess is None:
            return True
        probes = evenly_spaced(len(split), 16)
        preprocessed = self._preprocessed(partial(split.peek, split.rows[probes])).float()
        stored = split.listed_targets[probes].float()
        return preprocessed.shape == stored.shape and preprocessed.allclose(stored, equal_nan=True)

    def facts(self) -> TargetFacts:
        facts = TargetFacts()
        try:
            for name, split in self._data.splits.items():
                for target in self._batches(name, split):
                    facts = facts.with_batch(target)
        except Exception:
            # Training reads a broken sample again, and reports the error with its context.
            self._complete = False
        return replace(facts, complete=self._complete)

    def _batches(self, name: str, split: Split) -> Iterator[Tensor]:
        if isinstance(split, IndexedSplit) and not has_stateful_reader(split):
            yield from self._listed(split) if self._are_listed else self._read(split)
            return
        self._complete = False
        collator = split.collator
        is_plain = not (has_state(collator.collate) or has_state(collator.adapter))
        if name == "train" and isinstance(split, StreamSplit) and is_plain:
            head = split.head(self._max_samples(is_quick=False))
            yield self._preprocessed(partial(collator.stack, head))

    def _preprocessed(self, read: Callable[[], Batch]) -> Tensor:
        with columns.collecting(None), rng.fork_rng(self._data.to_device.device):
            target: Tensor = self._data.to_device(read()).target.cpu()
        return target

    def _listed(self, split: IndexedSplit) -> Iterator[Tensor]:
        assert split.listed_targets is not None
        targets, width = split.listed_targets, max(split.listed_targets[0].numel(), 1)
        rows = evenly_spaced(len(targets), max(_MAX_LISTED_VALUES // width, _MIN_SAMPLES))
        self._complete &= len(rows) == len(targets)
        return (targets[chunk] for chunk in rows.split(max(_VALUES_AT_ONCE // width, 1)))

    def _read(self, split: IndexedSplit) -> Iterator[Tensor]:
        count = self._max_samples(
            split.reads_whole_batches or isinstance(split.dataset, list | tuple)
        )
        rows = split.rows[evenly_spaced(len(split), count)]
        self._complete &= len(rows) == len(split)
        for chunk in rows.split(max(count // 16, 1)):
            yield self._preprocessed(partial(split.peek, chunk))

    def _max_samples(self, is_quick: bool) -> int:
        values = sum(tensor.numel() for tensor in nested.tensors_in(self._data.example))
        count = max(_MAX_VALUES_READ // max(values, 1), _MIN_SAMPLES)
        return count if is_quick else min(count, _MAX_SLOW_SAMPLES)


def chance_scores(data: PreparedData, task: Task) -> dict[str, float | None]:
    """What a constant answer scores on a sample of the train split, as a baseline for `show`."""
    scorers = {"chance_accuracy": task.chance_accuracy, "chance_perplexity": task.chance_perplexity}
    scores: dict[str, float | None] = dict.fromkeys(scorers)
    train = data.splits["train"]
    is_scored = Rule.CHANCE_SCORES.applies(data.reading_version)
    if not (is_scored and isinstance(train, IndexedSplit)) or has_stateful_reader(train):
        return scores
    for name, scorer in scorers.items():
        # Training reads a broken sample again, and reports the error with its context.
        with columns.collecting(None), suppress(Exception):
            scores[name] = scorer(_sampled_targets(data, train))
    return scores


def _sampled_targets(data: PreparedData, train: IndexedSplit) -> Iterator[Any]:
    values = sum(tensor.numel() for tensor in nested.tensors_in(data.example.input))
    count = min(_MAX_VALUES_READ // max(values, 1), 4096) if train.reads_whole_batches else 0
    rows = train.rows[evenly_spaced(len(train), max(count, 64))]
    yield from (train.peek(chunk).target for chunk in rows.split(max(count // 16, 4)))
