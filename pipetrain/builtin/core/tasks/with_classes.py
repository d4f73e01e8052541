"""What the tasks with classes share: names, the ignored label, and what metrics are given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pipetrain import Metric, Move
from pipetrain.builtin.core.metrics.by_sample import Accuracy
from pipetrain.builtin.core.tasks import outputs
from pipetrain.builtin.core.tasks.base import BuiltInTask, moved
from pipetrain.builtin.core.tasks.for_torchmetrics import class_inputs, library_of
from pipetrain.builtin.core.tasks.hints import TaskHints
from pipetrain.builtin.core.tasks.options import WHITE, Options, is_chosen


class WithClasses(BuiltInTask, ABC):
    """Metrics get one of two forms, whatever the model gives.

    With one class for each target: logits (samples, classes, ...) and class numbers (samples, ...).
    With several labels: log-odds, and zeros and ones of the same shape. An ignored target is -1.
    """

    def __init__(self, hints: TaskHints, stated: Options, options: Options) -> None:
        super().__init__(hints, stated, options)
        self.moves_target = self.name == "segmentation" or hints.spatial
        self.ignore_index = options.ignore_index

    @abstractmethod
    def logits(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _at_threshold(self, logits: Tensor) -> Tensor:
        """Shifted, so that the highest class, or each label above 0, is the prediction."""

    def default_metrics(self) -> dict[str, Metric]:
        return {"accuracy": Accuracy(1, None)}

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        if getattr(metric, "takes", None) == "values":
            return super().metric_inputs(metric, output, target)
        if not self._is_about_classes(metric):
            return output, target
        main = self.main_output(output, target).detach()
        return self._in_form(metric, *self.logits(main, outputs.tensor_target(target)))

    def _is_about_classes(self, metric: Metric) -> bool:
        takes = getattr(metric, "takes", None)
        return takes != "values" and (takes is not None or library_of(metric) == "classification")

    def _in_form(self, metric: Metric, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        takes = getattr(metric, "takes", None)
        if takes is None:
            return class_inputs(metric, logits, labels, self.positive)
        return self._at_threshold(logits) if takes == "scores" else logits, labels

    def _scored(self, output: Any, target: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the same at the threshold, and the labels."""
        main = self.main_output(output, target)
        logits, labels = self.logits(main, outputs.tensor_target(target))
        return logits, self._at_threshold(logits), labels

    def _numbers(self, output: Tensor) -> Tensor:
        """An error such as `mse` is that of the probabilities, and NaN if a label is left out."""
        if self.options.outputs == "probabilities":
            return output
        return outputs.as_log_odds(output, self.options.outputs).sigmoid()

    def in_own_units(self, values: Tensor) -> Tensor:
        if self.hints.version < 3:
            return super().in_own_units(values)
        return self.as_shares(values.float()).masked_fill(~self.counted(values), torch.nan)

    def counted(self, target: Tensor) -> Tensor:
        """False for what no loss or score counts: the ignored label, negative ones, and NaN."""
        target = target if target.is_floating_point() else target.long()
        counted = target >= (-1 if self.options.signed else 0)
        return counted & (target != self.ignore_index) if is_chosen(self.ignore_index) else counted

    def as_shares(self, target: Tensor) -> Tensor:
        """Two classes' labels, or blends of them, on the scale from 0 to 1."""
        if self.options.signed:
            return (target + 1) / 2
        return target / WHITE if self.options.white else target

    def _labels(self, target: Tensor, binary: bool) -> Tensor:
        """Whole numbers, with -1 for what is ignored. A blend goes to the nearer class."""
        has_two = binary or self.options.signed or self.options.white
        labels = self.as_shares(target) > 0.5 if has_two else target
        return labels.long().masked_fill(~self.counted(target), -1)

    def misread(self, values: Tensor) -> Tensor | None:
        options, values = self.options, values if values.is_floating_point() else values.long()
        if options.signed:
            wrong = (values > 1) | (values == 0) if not self.hints.augmented else values > 1
        elif options.width not in (None, 1):
            if self.hints.is_built_in:
                return None  # It raises an error itself.
            wrong = values >= options.width
        elif options.white:
            wrong = (values > 0) & (values != WHITE) if not self.hints.augmented else values > WHITE
        else:
            # Until a 0 has been seen, a -1 may be either a class or a label that was not judged.
            wrong = values > 1 if options.signed is False else (values > 1) | (values == -1)
        return wrong & (values != self.ignore_index) if is_chosen(self.ignore_index) else wrong

    def mixable(self, target: Any) -> Tensor:
        floats = super().mixable(target)
        if self.hints.version < 3 or self.hints.loss == "classes" or not self.hints.is_built_in:
            return floats
        # A blend with a label that does not count is NaN, and does not count either.
        return floats.masked_fill(~self.counted(floats), torch.nan)

    def _threshold_as_log_odds(self) -> float:
        threshold = self.options.threshold
        return 0.0 if threshold is None else math.log(threshold / (1 - threshold))

    def _details(self) -> list[str]:
        options, details = self.options, []
        if options.outputs is not None:
            details.append(f"from {options.outputs.replace('_', '-')}")
        if options.output is not None and options.output not in outputs.USUAL_KEYS:
            details.append(f"in part {options.output!r} of the output")
        if options.threshold is not None:
            details.append(f"at a threshold of {options.threshold:g}")
        if is_chosen(self.ignore_index):
            details.append(f"ignoring the label {self.ignore_index}")
        return details

    def move_target(self, target: Any, move: Move) -> Any:
        if not self.moves_target or target is None:
            return target
        # Class probabilities have no ignored label: zeros leave a pixel out.
        soft = target.is_floating_point() and self.hints.loss == "classes"
        background = -1 if self.options.signed and self.hints.version >= 3 else 0
        fill = background if soft or self.ignore_index is None else self.ignore_index
        return moved(target, move, fill)


def joined(names: Iterable[str], separator: str) -> str:
    """A name that holds the separator is quoted, as in a CSV file."""
    escaped = (name.replace('"', '""') if separator in name else name for name in names)
    return separator.join(f'"{name}"' if separator in name else name for name in escaped)
