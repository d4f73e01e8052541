"""The base class of the tasks with classes: decodes labels, and prepares the metrics' inputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pipetrain import Metric, MetricMethods, Move, members_of
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.metrics.sample_means import Accuracy
from pipetrain.builtin.core.tasks.base import BuiltInTask, Chooser, move_pixels, torchmetrics_domain
from pipetrain.builtin.core.tasks.hints import TaskHints
from pipetrain.builtin.core.tasks.options import DEFAULT_IGNORE_INDEX, WHITE, Options, is_explicit
from pipetrain.toolkit import Rule


class ClassTask(BuiltInTask, ABC):
    """Metrics get one of two forms, whatever the model gives.

    With one class for each target: logits (samples, classes, ...) and class numbers (samples, ...).
    With several labels: log-odds, and zeros and ones of the same shape. An ignored target is -1.
    """

    def __init__(self, chooser: Chooser, hints: TaskHints, options: Options) -> None:
        super().__init__(chooser, hints, options)
        self.moves_target = self.name == "segmentation" or hints.is_spatial
        self.ignore_index = options.ignore_index

    @abstractmethod
    def logits(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]: ...

    def _apply_threshold(self, logits: Tensor) -> Tensor:
        """Shifts logits so that the highest class, or each label above 0, is the prediction."""
        if (threshold := self.options.threshold) is None:
            return logits
        positive = 1 if self.positive is None else self.positive
        columns = slice(None) if self.name == "multilabel" else positive
        shifted = outputs.to_float64(logits).clone()
        shifted[:, columns] -= math.log(threshold / (1 - threshold))
        return shifted

    def default_metrics(self) -> dict[str, Metric]:
        return {"accuracy": Accuracy(1, None)}

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        if self._methods_of(metric).takes == "values":
            return super().metric_inputs(metric, output, target)
        if not self._is_class_metric(metric):
            return output, target
        main = self.main_output(output, target).detach()
        return self._class_metric_inputs(metric, *self.logits(main, outputs.tensor_target(target)))

    def _is_class_metric(self, metric: Metric) -> bool:
        takes = self._methods_of(metric).takes
        return takes != "values" and (
            takes is not None or torchmetrics_domain(metric) == "classification"
        )

    def _class_metric_inputs(
        self, metric: Metric, logits: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        takes = self._methods_of(metric).takes
        if takes is None:
            return _for_torchmetrics(metric, logits, labels, self.positive)
        return self._apply_threshold(logits) if takes == "scores" else logits, labels

    def _logits_and_labels(self, output: Any, target: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the logits shifted by the threshold, and the labels."""
        main = self.main_output(output, target)
        logits, labels = self.logits(main, outputs.tensor_target(target))
        return logits, self._apply_threshold(logits), labels

    def _predicted_values(self, output: Tensor) -> Tensor:
        """The probabilities, which a metric such as `mse` compares with the labels."""
        if self.options.outputs == "probabilities":
            return output
        return outputs.as_log_odds(output, self.options.outputs).sigmoid()

    def unscaled(self, values: Tensor) -> Tensor:
        if not self.hints.follows(Rule.TASK_DECODES_LABELS):
            return super().unscaled(values)
        return self.to_unit_range(values.float()).masked_fill(~self.counted(values), torch.nan)

    def counted(self, target: Tensor) -> Tensor:
        """A mask of the targets that count: all but the ignored label, negative labels and NaN."""
        target = target if target.is_floating_point() else target.long()
        counted = target >= (-1 if self.options.signed else 0)
        return (
            counted & (target != self.ignore_index) if is_explicit(self.ignore_index) else counted
        )

    def to_unit_range(self, target: Tensor) -> Tensor:
        """Maps the labels -1 and 1, or 0 and 255, to 0 and 1. Blends of them lie in between."""
        if self.options.signed:
            return (target + 1) / 2
        return target / WHITE if self.options.white else target

    def _labels(self, target: Tensor, binary: bool) -> Tensor:
        """Class numbers, with -1 for ignored targets. A blend goes to the nearer class."""
        has_two = binary or self.options.signed or self.options.white
        labels = self.to_unit_range(target) > 0.5 if has_two else target
        return labels.long().masked_fill(~self.counted(target), -1)

    def invalid_targets(self, values: Tensor) -> Tensor | None:
        options, values = self.options, values if values.is_floating_point() else values.long()
        may_blend = self.hints.is_augmented
        if options.signed:
            wrong = values > 1 if may_blend else (values > 1) | (values == 0)
        elif options.width not in (None, 1):
            if self.hints.has_built_in_loss:
                return None  # The loss raises an error itself.
            wrong = values >= options.width
        elif options.white:
            wrong = values > WHITE if may_blend else (values > 0) & (values != WHITE)
        else:
            # Until a 0 has been seen, a -1 may be either a class or a missing label.
            wrong = values > 1 if options.signed is False else (values > 1) | (values == -1)
        return wrong & (values != self.ignore_index) if is_explicit(self.ignore_index) else wrong

    def mixable(self, target: Any) -> Tensor:
        floats, hints = super().mixable(target), self.hints
        is_masked = hints.has_built_in_loss and hints.loss_kind != "classes"
        if not (is_masked and hints.follows(Rule.TASK_DECODES_LABELS)):
            return floats
        # A blend with a label that does not count is NaN, and does not count either.
        return floats.masked_fill(~self.counted(floats), torch.nan)

    def _details(self) -> list[str]:
        options, details = self.options, []
        if options.outputs is not None:
            details.append(f"from {options.outputs.replace('_', '-')}")
        if options.output is not None and options.output not in outputs.CONVENTIONAL_KEYS:
            details.append(f"in part {options.output!r} of the output")
        if options.threshold is not None:
            details.append(f"at a threshold of {options.threshold:g}")
        if is_explicit(self.ignore_index):
            details.append(f"ignoring the label {self.ignore_index}")
        return details

    def move_target(self, target: Any, move: Move) -> Any:
        if not self.moves_target or target is None:
            return target
        # Class probabilities have no ignored label: zeros leave a pixel out.
        soft = target.is_floating_point() and self.hints.loss_kind == "classes"
        background = (
            -1 if self.options.signed and self.hints.follows(Rule.TASK_DECODES_LABELS) else 0
        )
        fill = background if soft or self.ignore_index is None else self.ignore_index
        return move_pixels(target, move, fill)


def _for_torchmetrics(
    metric: Any, logits: Tensor, labels: Tensor, positive: int | None
) -> tuple[Tensor, Tensor]:
    """Probabilities, since torchmetrics would guess in each batch whether it has logits."""
    ignored = labels < 0
    if logits.ndim == labels.ndim:
        probabilities = logits.sigmoid()
    elif type(metric).__name__.startswith("Binary"):
        positive = 1 if positive is None else positive
        probabilities, labels = logits.softmax(1)[:, positive], (labels == positive).long()
    else:
        probabilities = logits.softmax(1)
    if members_of(metric, MetricMethods).ignore_index is None:
        metric.ignore_index = DEFAULT_IGNORE_INDEX
    return probabilities.float(), labels.masked_fill(ignored, metric.ignore_index)


def join_names(names: Iterable[str], separator: str) -> str:
    """A name that holds the separator is quoted, as in a CSV file."""
    escaped = (name.replace('"', '""') if separator in name else name for name in names)
    return separator.join(f'"{name}"' if separator in name else name for name in escaped)
