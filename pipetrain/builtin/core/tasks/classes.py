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
from pipetrain.builtin.core.tasks import by_sample, outputs
from pipetrain.builtin.core.tasks.by_sample import MOST_CLASS_COLUMNS
from pipetrain.builtin.core.tasks.options import WHITE
from pipetrain.builtin.core.tasks.with_classes import WithClasses, joined
from pipetrain.builtin.shared import first_few

_YES = re.compile(r"\+(ve)?|\+?1(\.0*)?|true|yes|pos(itive)?|present|foreground", re.I)
_NO = re.compile(r"-1?|0(\.0*)?|false|neg(ative)?|absent|background|none|no[nt]?([ _-].*)?", re.I)


class Classification(WithClasses):
    """One class for each sample. The model gives a score for each class, or one for the second."""

    name = "classification"
    _position_axes = 0

    def _names(self, count: int) -> Sequence[str]:
        named = ["-1", "1"] if self.options.signed else self.hints.named_classes
        return [*named[:count], *map(str, range(len(named), count))]

    @cached_property
    def positive(self) -> int | None:  # type: ignore[override]
        wanted, width = self.options.positive, self.options.width
        if wanted is None:
            has_two = width <= 2 if width else len(self.hints.named_classes) == 2
            # A stored run averages over its two classes.
            return positive_by_name(self._names(2)) if has_two and self.hints.version >= 3 else None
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
            is_open = self.stated.positive is None and positive_by_name(names) is None
            why = " (the rarer)" if is_open and counts[positive] < counts[1 - positive] else ""
            parts.append(f'with "{names[positive]}" as the positive one{why}')
        parts += self._details()
        return ", ".join([*parts, *(["each about the next position"] if options.shift else [])])

    def adapt(self, data: DataInfo) -> DataInfo:
        adapted = super().adapt(data)
        self.describe()  # A `positive` that names no class is refused here, with its place.
        if self.options.threshold is not None and data.num_classes > 2:
            raise InputError(
                f"it needs two classes, and the data has {data.num_classes:,}", option="threshold"
            )
        return adapted

    def _adapted(self, data: DataInfo) -> DataInfo:
        one_output = data.task == "classification" and self.hints.loss in ("binary", "error")
        scalar = data.target_shape in ((), (1,)) or self._position_axes > 0
        has_two = self.hints.zero_or_one and self.hints.version >= 3
        if one_output and scalar and (has_two or len(self.hints.named_classes or data.classes) < 3):
            return replace(data, output_shape=(1,))
        if self.options.white:
            counts = [self.hints.facts.counts[label] for label in (0, WHITE)]
            return replace(data, classes=self._names(2), class_counts=counts)
        return data

    def expected_width(self) -> int:
        one_each = self.data.output_shape == (1,) or not self.hints.integers
        return 1 if one_each else self.data.num_classes

    def holds_probabilities(self, target: Tensor) -> bool:
        """As opposed to class numbers: it has an axis of classes, like the output."""
        return target.ndim > 1 + self._position_axes and target[0].squeeze().ndim > (
            self._position_axes
        )

    def logits(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        options = self.options
        if not outputs.is_elementwise(output, target):
            scores, target = outputs.lined_up(output, target, options.class_axis, options.shift)
            return outputs.as_logits(scores, options.outputs), self._labels(target, binary=False)
        scores = output.reshape(target.shape)
        if self.holds_probabilities(target):
            axis = options.class_axis or 1
            share, labels = target.max(axis)
            logits = outputs.as_logits(scores.movedim(axis, 1), options.outputs)
            return logits, labels.masked_fill(share <= 0, -1)
        if target.ndim > 1 + self._position_axes and target.shape[1] == 1:
            scores, target = scores[:, 0], target[:, 0]
        return self._of_both_classes(scores), self._labels(target, binary=True)

    def _of_both_classes(self, scores: Tensor) -> Tensor:
        log_odds = outputs.as_log_odds(scores, self.options.outputs)
        # Written so that an infinite score gives the probabilities 0 and 1, and not NaN.
        return torch.stack([-log_odds.clamp(min=0), log_odds.clamp(max=0)], dim=1)

    def _at_threshold(self, logits: Tensor) -> Tensor:
        if self.options.threshold is None:
            return logits
        shifted = outputs.precise(logits).clone()
        shifted[:, 1 if self.positive is None else self.positive] -= self._threshold_as_log_odds()
        return shifted

    def _new_logits(self, output: Any, size: int) -> Tensor:
        """With the classes first, where there is no target to line them up with."""
        scores = outputs.with_batch_axis(self.main_output(output), size).float()
        if self.options.width == 1:
            has_axis = scores.ndim > 1 + self._position_axes
            return self._of_both_classes(scores.squeeze(1).squeeze(-1) if has_axis else scores)
        if len(scores) != size or self._position_axes == 0:
            shape = (size, -1, scores.shape[-1]) if self._position_axes else (size, -1)
            scores = scores.reshape(shape).movedim(-1, 1)
        else:
            scores = scores.movedim(self.options.class_axis or 1, 1)
        return outputs.as_logits(scores, self.options.outputs)

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        logits = self._new_logits(output, size).cpu()
        names, rows = self._names(logits.shape[1]), []
        chosen = self._at_threshold(logits).argmax(1).tolist()
        for best, probabilities in zip(chosen, logits.softmax(1).float().numpy(), strict=True):
            row = {"prediction": names[best], "confidence": probabilities[best]}
            if len(names) <= MOST_CLASS_COLUMNS:
                row |= {f"p_{name}": p for name, p in zip(names, probabilities, strict=True)}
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
        if training and self.hints.integers and target.is_floating_point():
            raise InputError("an augmentation has blended their targets")
        logits, shifted, labels = self._scored(output, target)
        describe = by_sample.of_classes if labels.ndim == 1 else by_sample.of_positions
        return describe(logits, shifted.argmax(1), labels)

    def class_names(self) -> Sequence[str]:
        count = max(self.options.width or 0, 2)
        return () if self._position_axes and count > MOST_CLASS_COLUMNS else self._names(count)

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
            if self.holds_probabilities(target) and target.is_floating_point():
                return None
            labels = self._labels(target, binary=self.options.width == 1).cpu()
            found = labels[labels >= 0].unique(return_counts=True)
            counts.update(dict(zip(*(each.tolist() for each in found), strict=True)))
        return max(counts.values()) / counts.total() if counts else None

    def count_tokens(self, batch: Batch) -> Tensor | None:
        target = batch.target
        if self.name != "tokens" or not isinstance(target, Tensor) or target.is_floating_point():
            return None
        labels = self._labels(target[:, 1:] if self.stated.shift else target, binary=False)
        return (labels >= 0).reshape(batch.size, -1).sum(1)

    def _chosen(self, output: Any, size: int) -> Tensor:
        return self._at_threshold(self._new_logits(output, size)).argmax(1)

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        chosen = self._table(self._chosen(output, size), size)
        names = self._names(int(chosen.max()) + 1)
        return [{"prediction": joined((names[at] for at in row), " ")} for row in chosen.tolist()]


def positive_by_name(names: Sequence[str]) -> int | None:
    """Of two classes, the one that says yes or is 1. None if their names do not tell."""
    yes = [bool(_YES.fullmatch(name)) - bool(_NO.fullmatch(name)) for name in names[:2]]
    return None if yes[0] == yes[1] else int(yes[1] > yes[0])
