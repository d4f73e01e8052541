"""What the tasks with classes share: names, the ignored label, and what metrics are given."""

import math
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from pipetrain import Metric, Move
from pipetrain.builtin.core.metrics.by_sample import Accuracy
from pipetrain.builtin.core.tasks import for_torchmetrics, outputs
from pipetrain.builtin.core.tasks.base import BuiltInTask, moved
from pipetrain.builtin.core.tasks.evidence import Evidence
from pipetrain.builtin.core.tasks.first_batch import FirstBatch
from pipetrain.builtin.core.tasks.options import Options, is_chosen


class WithClasses(BuiltInTask, ABC):
    """Metrics get one of two forms, whatever the model gives.

    With one class for each target: logits (samples, classes, ...) and class numbers (samples, ...).
    With several labels: log-odds, and zeros and ones of the same shape. An ignored target is -1.
    """

    def __init__(self, evidence: Evidence, stated: Options, options: Options) -> None:
        super().__init__(evidence, stated, options)
        self.moves_target = self.name == "segmentation" or evidence.spatial

    @property
    def ignore_index(self) -> int | None:  # type: ignore[override]
        return self.options.ignore_index

    @abstractmethod
    def _logits(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]: ...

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
        return self._in_form(metric, *self._logits(main, outputs.tensor_target(target)))

    def _is_about_classes(self, metric: Metric) -> bool:
        takes = getattr(metric, "takes", None)
        if takes is None:
            return for_torchmetrics.library_of(metric) == "classification"
        return bool(takes != "values")

    def _in_form(self, metric: Metric, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        takes = getattr(metric, "takes", None)
        if takes is None:
            return for_torchmetrics.class_inputs(metric, logits, labels, self.positive)
        return self._at_threshold(logits) if takes == "scores" else logits, labels

    def _scored(self, output: Any, target: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the same at the threshold, and the labels."""
        logits, labels = self._logits(
            self.main_output(output, target), outputs.tensor_target(target)
        )
        return logits, self._at_threshold(logits), labels

    def _numbers(self, output: Tensor) -> Tensor:
        """An error such as `mse` is that of the probabilities."""
        if self.options.outputs == "probabilities":
            return output
        return outputs.as_log_odds(output, self.options.outputs).sigmoid()

    def _labels(self, target: Tensor, binary: bool) -> Tensor:
        """Whole numbers, with -1 for what is ignored. A blend goes to the nearer of 0 and 1."""
        if self.options.signed:
            return (target > 0).long()
        labels = (target > 0.5).long() if binary else target.long()
        ignored = ~(target >= 0)
        if self.ignore_index is not None and self.ignore_index >= 0:
            ignored |= target == self.ignore_index
        return labels.masked_fill(ignored, -1)

    def _of_one_score(self, first: FirstBatch) -> Options:
        """Where each output stands for one class against the rest."""
        self._check_range(first)
        signed, loss = self._are_signed(first), self.evidence.loss
        # Fitted to -1 and 1, the outputs part at 0, as logits do.
        form = first.form(None, None if signed and loss == "error" else loss)
        return Options(outputs=form, signed=signed)

    def _are_signed(self, first: FirstBatch) -> bool | None:
        target = first.target
        if self.ignore_index == -1 or not ((target.abs() == 1).all() and (target < 0).any()):
            return None
        first.notes.append(
            "The first labels are all -1 or 1, so -1 is taken for a class. If that is wrong, "
            "set task.ignore_index = -1."
        )
        return True

    def _check_range(self, first: FirstBatch) -> None:
        target = first.target
        if self.evidence.loss == "binary" and ((target > 1) & (target != self.ignore_index)).any():
            largest = f"{float(target.max()):g}"
            harm = (
                "every one above 0.5 is scored as 1" if first.has_own_loss else "it learns wrongly"
            )
            first.notes.append(
                f"The loss expects targets from 0 to 1, but some are {largest}, so {harm}. Scale "
                f"them or, to leave those out, set task.ignore_index = {largest}."
            )

    def _threshold_as_log_odds(self) -> float:
        threshold = self.options.threshold
        return 0.0 if threshold is None else math.log(threshold / (1 - threshold))

    def _details(self) -> list[str]:
        options, details = self.options, []
        if options.outputs is not None:
            details.append(f"from {options.outputs.replace('_', '-')}")
        if options.threshold is not None:
            details.append(f"at a threshold of {options.threshold:g}")
        if is_chosen(self.ignore_index):
            details.append(f"ignoring the label {self.ignore_index}")
        return details

    def move_target(self, target: Any, move: Move) -> Any:
        if not self.moves_target or target is None:
            return target
        # Class probabilities have no ignored label: zeros leave a pixel out.
        soft = target.is_floating_point() and self.evidence.loss == "classes"
        return moved(target, move, 0 if soft or self.ignore_index is None else self.ignore_index)
