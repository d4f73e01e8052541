"""The tasks with one class for each sample, or for each position of a sequence."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch, DataInfo, InputError
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks import sample_records
from pipetrain.builtin.core.tasks.class_task import ClassTask, join_names
from pipetrain.builtin.core.tasks.options import WHITE
from pipetrain.builtin.core.tasks.sample_records import MAX_CLASS_COLUMNS
from pipetrain.toolkit import Rule, first_few

_YES = re.compile(r"\+(ve)?|\+?1(\.0*)?|true|yes|pos(itive)?|present|foreground", re.I)
_NO = re.compile(r"-1?|0(\.0*)?|false|neg(ative)?|absent|background|none|no[nt]?([ _-].*)?", re.I)


class Classification(ClassTask):
    """One class for each sample. The model gives a score per class, or one for two classes."""

    name = "classification"
    _position_axes = 0

    def _names(self, count: int) -> Sequence[str]:
        named = ["-1", "1"] if self.options.signed else self.hints.class_names
        return [*named[:count], *map(str, range(len(named), count))]

    @cached_property
    def positive(self) -> int | None:  # type: ignore[override]
        wanted, width = self.options.positive, self.options.width
        if wanted is None:
            has_two = width <= 2 if width else len(self.hints.class_names) == 2
            is_picked = has_two and self.hints.follows(Rule.SKLEARN_CLASS_SCORES)
            return positive_by_name(self._names(2)) if is_picked else None
        names = self._names(max(self.data.num_classes, 2))
        for spell in (str, lambda name: str(name).lower().removesuffix(".0")):
            if spell(wanted) in (spelt := list(map(spell, names))):
                return spelt.index(spell(wanted))
        raise InputError(
            f'there is no class "{wanted}"; the classes are {first_few(names, 30)}',
            option="positive",
        )

    def describe(self) -> str:
        options, parts = self.options, [self.name]
        if options.width is not None:
            parts.append(f"{max(options.width, 2):,} classes")
        if (positive := self.positive) is not None:
            names, counts = self._names(max(positive + 1, 2)), self.hints.facts.counts
            is_guessed = self.stated.positive is None and positive_by_name(names) is None
            why = " (the rarer)" if is_guessed and counts[positive] < counts[1 - positive] else ""
            parts.append(f'with "{names[positive]}" as the positive one{why}')
        parts += self._details()
        return ", ".join([*parts, *(["each about the next position"] if options.shift else [])])

    def adapt(self, data: DataInfo) -> DataInfo:
        adapted = super().adapt(data)
        self.describe()  # Refuses a `positive` that names no class, while errors name the table.
        if self.options.threshold is not None and data.num_classes > 2:
            raise InputError(
                f"it needs two classes, and the data has {data.num_classes:,}", option="threshold"
            )
        return adapted

    def _adapt(self, data: DataInfo) -> DataInfo:
        hints = self.hints
        one_output = data.task == "classification" and hints.loss_kind in ("binary", "error")
        scalar = data.target_shape in ((), (1,)) or self._position_axes > 0
        has_two = hints.is_binary and hints.follows(Rule.TASK_FROM_ALL_TARGETS)
        if one_output and scalar and (has_two or len(hints.class_names or data.classes) < 3):
            return replace(data, output_shape=(1,))
        if self.options.white:
            counts = [hints.facts.counts[label] for label in (0, WHITE)]
            return replace(data, classes=self._names(2), class_counts=counts)
        return data

    def expected_width(self) -> int:
        is_elementwise = self.data.output_shape == (1,) or not self.hints.has_integer_targets
        return 1 if is_elementwise else self.data.num_classes

    def is_soft_target(self, target: Tensor) -> bool:
        """Whether the target holds class probabilities along an axis, and not class numbers."""
        positions = self._position_axes
        return target.ndim > 1 + positions and target[0].squeeze().ndim > positions

    def logits(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        options = self.options
        if not outputs.is_elementwise(output, target):
            scores, target = outputs.align(output, target, options.class_axis, options.shift)
            return outputs.as_logits(scores, options.outputs), self._labels(target, binary=False)
        scores = output.reshape(target.shape)
        if self.is_soft_target(target):
            axis = options.class_axis or 1
            highest, labels = target.max(axis)
            logits = outputs.as_logits(scores.movedim(axis, 1), options.outputs)
            return logits, labels.masked_fill(highest <= 0, -1)
        if target.ndim > 1 + self._position_axes and target.shape[1] == 1:
            scores, target = scores[:, 0], target[:, 0]
        return self._two_class_logits(scores), self._labels(target, binary=True)

    def _two_class_logits(self, scores: Tensor) -> Tensor:
        log_odds = outputs.as_log_odds(scores, self.options.outputs)
        # Written so that an infinite score gives the probabilities 0 and 1, and not NaN.
        return torch.stack([-log_odds.clamp(min=0), log_odds.clamp(max=0)], dim=1)

    def _prediction_logits(self, output: Any, size: int) -> Tensor:
        """Logits with the classes in dimension 1, where there is no target to align them with."""
        scores = outputs.with_batch_axis(self.main_output(output), size).float()
        if self.options.width == 1:
            has_axis = scores.ndim > 1 + self._position_axes
            return self._two_class_logits(scores.squeeze(1).squeeze(-1) if has_axis else scores)
        if len(scores) != size or self._position_axes == 0:
            shape = (size, -1, scores.shape[-1]) if self._position_axes else (size, -1)
            scores = scores.reshape(shape).movedim(-1, 1)
        else:
            scores = scores.movedim(self.options.class_axis or 1, 1)
        return outputs.as_logits(scores, self.options.outputs)

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        logits = self._prediction_logits(output, size).cpu()
        names, rows = self._names(logits.shape[1]), []
        chosen = self._apply_threshold(logits).argmax(1).tolist()
        for best, probabilities in zip(chosen, logits.softmax(1).float().numpy(), strict=True):
            row = {"prediction": names[best], "confidence": probabilities[best]}
            if len(names) <= MAX_CLASS_COLUMNS:
                row |= zip((f"p_{name}" for name in names), probabilities, strict=True)
            rows.append(row)
        return rows

    def name_targets(self, target: Any, size: int) -> list[Any] | None:
        if not isinstance(target, Tensor) or self._position_axes:
            return None
        if target.numel() == size:
            labels = self._labels(target.flatten(), binary=self.options.width == 1).tolist()
        else:
            labels = target.reshape(size, -1).argmax(1).tolist()
        names = self._names(max(labels) + 1)
        return [None if label < 0 else names[label] for label in labels]

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        if training and self.hints.has_integer_targets and target.is_floating_point():
            raise InputError("an augmentation has blended their targets")
        logits, shifted, labels = self._logits_and_labels(output, target)
        records = sample_records.for_classes if labels.ndim == 1 else sample_records.for_positions
        return records(logits, shifted.argmax(1), labels)

    def class_names(self) -> Sequence[str]:
        count = max(self.options.width or 0, 2)
        return () if self._position_axes and count > MAX_CLASS_COLUMNS else self._names(count)

    def mixable(self, target: Any) -> Tensor:
        if not isinstance(target, Tensor) or target.is_floating_point():
            return super().mixable(target)
        if target.numel() != len(target):
            raise InputError(
                "mixing needs one class for each sample, or float targets; these are integers "
                f"of shape {tuple(target.shape[1:])}"
            )
        if self.data.output_shape == (1,):
            return super().mixable(target)
        target = target.clamp(min=0) if self.options.signed else target
        classes = torch.arange(self.data.num_classes, device=target.device)
        return classes.eq(target.view(-1, 1)).float()


class Tokens(Classification):
    """A class for each position of a sequence."""

    name = "tokens"
    _position_axes = 1

    def chance_accuracy(self, targets: Iterable[Any]) -> float | None:
        counts: Counter[int] = Counter()
        for target in targets:
            if self.is_soft_target(target) and target.is_floating_point():
                return None
            labels = self._labels(target, binary=self.options.width == 1).cpu()
            classes, sizes = labels[labels >= 0].unique(return_counts=True)
            counts.update(dict(zip(classes.tolist(), sizes.tolist(), strict=True)))
        return max(counts.values()) / counts.total() if counts else None

    def count_tokens(self, batch: Batch) -> Tensor | None:
        target = batch.target
        if self.name != "tokens" or not isinstance(target, Tensor) or target.is_floating_point():
            return None
        labels = self._labels(target[:, 1:] if self.stated.shift else target, binary=False)
        return (labels >= 0).reshape(batch.size, -1).sum(1)

    def _predicted_classes(self, output: Any, size: int) -> Tensor:
        return self._apply_threshold(self._prediction_logits(output, size)).argmax(1)

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        chosen = self._as_rows(self._predicted_classes(output, size), size)
        names = self._names(int(chosen.max()) + 1)
        rows = ([names[label] for label in row] for row in chosen.tolist())
        return [{"prediction": join_names(row, " ")} for row in rows]


def positive_by_name(names: Sequence[str]) -> int | None:
    """The index of the class, of two, that is named like "yes" or 1. None if neither is."""
    yes = [bool(_YES.fullmatch(name)) - bool(_NO.fullmatch(name)) for name in names[:2]]
    return None if yes[0] == yes[1] else int(yes[1] > yes[0])
