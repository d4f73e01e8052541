"""The tasks with one class for each sample, or for each position of a sequence."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch, DataInfo, InputError
from pipetrain.builtin.core.tasks import by_sample, gradient, outputs
from pipetrain.builtin.core.tasks.by_sample import MOST_CLASS_COLUMNS
from pipetrain.builtin.core.tasks.first_batch import FirstBatch
from pipetrain.builtin.core.tasks.options import Options, is_chosen
from pipetrain.builtin.core.tasks.with_classes import WithClasses
from pipetrain.builtin.shared import first_few

_USUAL_VOID = 255


class Classification(WithClasses):
    """One class for each sample. The model gives a score for each class, or one for the second."""

    name = "classification"
    _position_axes = 0

    def _names(self, count: int) -> Sequence[str]:
        named = ["-1", "1"] if self.options.signed else self.evidence.named_classes
        return [*named[:count], *map(str, range(len(named), count))]

    @property
    def positive(self) -> int | None:  # type: ignore[override]
        wanted = self.options.positive
        if wanted is None:
            return None
        names = self._names(max(self.data.num_classes, 2))
        for spell in (str, lambda name: str(name).lower()):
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
            parts.append(f'with "{self._names(positive + 1)[positive]}" as the positive one')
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
        one_output = data.task == "classification" and self.evidence.loss in ("binary", "error")
        scalar = data.target_shape in ((), (1,)) or self._position_axes > 0
        if one_output and scalar and len(self.evidence.named_classes or data.classes) <= 2:
            return replace(data, output_shape=(1,))
        return data

    def expected_width(self) -> int:
        one_each = self.data.output_shape == (1,) or not self.evidence.integers
        return 1 if one_each else self.data.num_classes

    def examine(self, first: FirstBatch) -> Options:
        output, target, loss = first.output, first.target, self.evidence.loss
        if outputs.one_for_each(output, target) and not self._holds_probabilities(target):
            found = replace(self._of_one_score(first), width=1)
            # A mask of 0 and 255 is how images store two classes.
            is_black_and_white = ((target == 0) | (target == _USUAL_VOID)).all()
            return (
                found if is_black_and_white else replace(found, ignore_index=self._void(first, 2))
            )
        if outputs.one_for_each(output, target):
            axis, shift = -1 if self.name == "tokens" else 1, False
            scores = output.reshape(target.shape).movedim(axis, 1)
        else:
            axis, shift = first.alignment(self.name == "tokens", self.ignore_index)
            scores, _ = outputs.lined_up(output, target, axis, shift)
        width = scores.shape[1]
        self._count_outputs(first, width)
        found = Options(outputs=first.form(scores, loss), class_axis=axis, shift=shift, width=width)
        found = replace(found, ignore_index=self._void(first, width))
        if first.has_own_loss and not outputs.one_for_each(output, target):
            return self._by_gradient(first, found)
        return found

    def _by_gradient(self, first: FirstBatch, found: Options) -> Options:
        """A loss of the user's own may read the labels in its own way."""
        output = first.output if first.gradient is None else first.gradient
        pushes, target = outputs.lined_up(output, first.target, found.class_axis, found.shift)
        labels = self._labels(target, binary=False)
        if found.ignore_index is not None:
            labels = labels.masked_fill(labels == found.ignore_index, -1)
        if first.gradient is not None:
            first.misfit = gradient.misreading(pushes, labels)
            is_open = self._position_axes and not is_chosen(self.ignore_index)
            if is_open and (label := gradient.ignored_label(pushes, labels)) is not None:
                first.notes.append(
                    f"The loss takes no notice of the label {label}, so it is left out of the "
                    "scores. If that is wrong, set task.ignore_index."
                )
                found, labels = replace(found, ignore_index=label), labels[labels != label]
        if first.misfit is None and (largest := int(labels.max())) >= pushes.shape[1]:
            first.misfit = (
                f"it has {pushes.shape[1]:,} scores, which is too few for the label {largest:,}"
            )
        return found

    def _holds_probabilities(self, target: Tensor) -> bool:
        """As opposed to class numbers: it has an axis of classes, like the output."""
        return target.ndim > 1 + self._position_axes and target[0].squeeze().ndim > (
            self._position_axes
        )

    def _void(self, first: FirstBatch, width: int) -> int | None:
        """A loss that did not fail on a label without an output must be ignoring it."""
        if is_chosen(self.ignore_index) or self.evidence.loss is not None:
            return None
        beyond = first.target[first.target >= width].unique().tolist()
        if len(beyond) == 1 and beyond[0] > width:
            first.notes.append(
                f"The model has no output for the label {beyond[0]:g}, so it is left out of the "
                "scores. If that is wrong, set task.ignore_index."
            )
            return int(beyond[0])
        return _USUAL_VOID if self.name == "segmentation" and width < _USUAL_VOID else None

    def _count_outputs(self, first: FirstBatch, width: int) -> None:
        named = self.evidence.named_classes
        unscored = [at for at in range(width, len(named)) if at != self.ignore_index]
        if unscored and self.evidence.renumbered:
            first.notes.append(
                f"The model gives {width:,} outputs, but the data has {len(named):,} classes."
            )

    def doubts(self) -> list[str]:
        named, label, doubts = list(self.evidence.named_classes), self.ignore_index, []
        if label is not None and str(label) in named and named.index(str(label)) != label:
            doubts.append(
                f'The data gives the label "{label}" the class number {named.index(str(label))}, '
                "so it is not what is ignored. Set ignore_index to that number."
            )
        matters = self.options.threshold or "average_precision" in self.evidence.metric_uses
        if matters and self.options.positive is None and self.options.width in (1, 2):
            doubts.append(
                f'The positive class is taken to be "{self._names(2)[1]}". To choose the other, '
                "set task.positive."
            )
        return doubts

    def _logits(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        options = self.options
        if not outputs.one_for_each(output, target):
            scores, target = outputs.lined_up(output, target, options.class_axis, options.shift)
            return outputs.as_logits(scores, options.outputs), self._labels(target, binary=False)
        scores = output.reshape(target.shape)
        if self._holds_probabilities(target):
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
        if training and self.evidence.integers and target.is_floating_point():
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
            return target.float()
        classes = torch.arange(self.data.num_classes, device=target.device)
        return (target.view(-1, 1) == classes).float()


class Tokens(Classification):
    """A class for each position of a sequence."""

    name = "tokens"
    _position_axes = 1

    def chance_accuracy(self, targets: Iterable[Any]) -> float | None:
        counts: Counter[int] = Counter()
        for target in targets:
            if self._holds_probabilities(target) and target.is_floating_point():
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
        return [{"prediction": " ".join(names[at] for at in row)} for row in chosen.tolist()]
