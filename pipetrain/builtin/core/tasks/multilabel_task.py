"""The task with any number of labels for each sample."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pipetrain import DataInfo, InputError, Metric
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.metrics.counts import ClassScore
from pipetrain.builtin.core.tasks import sample_records
from pipetrain.builtin.core.tasks.class_task import ClassTask, join_names
from pipetrain.builtin.core.tasks.options import DEFAULT_IGNORE_INDEX
from pipetrain.builtin.core.tasks.sample_records import MAX_CLASS_COLUMNS
from pipetrain.toolkit import Rule


class Multilabel(ClassTask):
    """The target is a row of zeros and ones, and the model gives a score for each label."""

    name = "multilabel"

    def _names(self, count: int) -> Sequence[str]:
        named = self.hints.class_names
        return named if len(named) == count else [str(number) for number in range(count)]

    @property
    def _label_count(self) -> int:
        shape = self.data.target_shape or (1,)
        return shape[0] if self.moves_target else math.prod(shape)

    def describe(self) -> str:
        return ", ".join([self.name, f"{self._label_count:,} labels", *self._details()])

    def _adapt(self, data: DataInfo) -> DataInfo:
        return replace(data, classes=self._names(self._label_count), class_counts=())

    def default_metrics(self) -> dict[str, Metric]:
        if not self.hints.follows(Rule.MULTILABEL_F1):
            return super().default_metrics()
        # Most labels are usually off, so a model that finds none has a high accuracy.
        run: Any = SimpleNamespace(task=self)
        return {"f1": ClassScore(run, "f1", None, DEFAULT_IGNORE_INDEX)}

    def logits(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        outputs.reshape_target(output, target)
        shape = target.shape if self.moves_target else (len(target), -1)
        log_odds = outputs.as_log_odds(output.reshape(shape), self.options.outputs)
        return log_odds, self._labels(target.reshape(shape), binary=True)

    def chance_accuracy(self, targets: Iterable[Any]) -> float | None:
        counts = torch.zeros(2, self._label_count)
        for target in targets:
            labels = (
                self._labels(target, binary=True).reshape(len(target), self._label_count, -1).cpu()
            )
            counts += torch.stack([(labels == value).sum((0, 2)) for value in (0, 1)])
        return float(counts.amax(0).sum() / counts.sum()) if counts.any() else None

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        if self.moves_target:
            raise InputError("a mask for each label does not fit a table; give --out FOLDER")
        log_odds = outputs.as_log_odds(self.main_output(output), self.options.outputs)
        log_odds = log_odds.reshape(size, -1).cpu()
        names = self._names(log_odds.shape[1])
        texts = self._join_labels(self._apply_threshold(log_odds) > 0)
        rows = [{"prediction": text} for text in texts]
        if len(names) <= MAX_CLASS_COLUMNS:
            for row, probabilities in zip(rows, log_odds.sigmoid().float().numpy(), strict=True):
                row |= zip((f"p_{name}" for name in names), probabilities, strict=True)
        return rows

    def prediction_arrays(self, output: Any, size: int) -> Tensor | None:
        if not self.moves_target:
            return None
        scores = outputs.with_batch_axis(self.main_output(output), size)
        return self._apply_threshold(outputs.as_log_odds(scores, self.options.outputs)) > 0

    def name_targets(self, target: Any, size: int) -> list[Any] | None:
        if self.moves_target or not isinstance(target, Tensor):
            return None
        return self._join_labels(self._labels(target.reshape(size, -1), binary=True) == 1)

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        log_odds, shifted, labels = self._logits_and_labels(output, target)
        shape = (size, self._label_count, -1)
        parts = (part.reshape(shape) for part in (log_odds, shifted > 0, labels))
        return sample_records.for_labels(*parts)

    def class_names(self) -> Sequence[str]:
        return self._names(self._label_count)

    def _join_labels(self, chosen: Tensor) -> list[str]:
        names = self._names(chosen.shape[1])
        return [join_names(compress(names, row), ";") for row in chosen.tolist()]
