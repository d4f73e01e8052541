"""The tasks whose targets are numbers: regression, and image to image."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pipetrain import DataInfo, InputError, Metric, Move
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks import sample_records
from pipetrain.builtin.core.tasks.base import BuiltInTask, move_pixels, torchmetrics_domain
from pipetrain.builtin.core.tasks.options import UNKNOWN
from pipetrain.toolkit import Rule

_INVERSE_LINKS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "logits": torch.sigmoid,
    "log1p": torch.expm1,
    **dict.fromkeys(("logarithms", "log_probabilities"), torch.exp),
}


class Regression(BuiltInTask):
    """Numbers for each sample. Metrics and predictions have them in the original units."""

    name = "regression"

    def describe(self) -> str:
        shape, form = self.data.target_shape or (), self.options.outputs
        parts = [self.name]
        if math.prod(shape) > 1:
            parts.append(f"with targets of shape {list(shape)}")
        if form in _INVERSE_LINKS or form == UNKNOWN:
            parts.append("from unknown outputs" if form == UNKNOWN else f"from {form}")
        return ", ".join(parts)

    def _adapt(self, data: DataInfo) -> DataInfo:
        if data.task != "classification":
            return replace(data, classes=())
        # torch's losses would broadcast an output of shape (N, 1) against a target of (N,).
        is_exact = self.hints.loss_kind and self.hints.follows(Rule.LOSS_DECIDES_TASK)
        shape = data.target_shape or (() if is_exact else (1,))
        return replace(data, classes=(), class_counts=(), output_shape=shape)

    def invalid_targets(self, values: Tensor) -> Tensor | None:
        is_bounded = self.hints.loss_kind == "binary" and self.options.outputs != UNKNOWN
        return (values < 0) | (values > 1) if is_bounded else None

    def _predicted_values(self, output: Tensor) -> Tensor:
        undo = _INVERSE_LINKS.get(self.options.outputs)
        return self.unscaled(output if undo is None else undo(output))

    def to_target_units(self) -> Callable[[Tensor], Tensor] | None:
        if self.data.task == "classification" and self.hints.is_label_encoded:
            first, step = _spacing(self.hints.class_names)
            return lambda output: self._predicted_values(output) * step + first
        is_scaled = self.data.preprocess_methods.restore is not None
        return (
            self._predicted_values if is_scaled or self.options.outputs in _INVERSE_LINKS else None
        )

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        domain = torchmetrics_domain(metric)
        if self._methods_of(metric).takes or (self.options.outputs == UNKNOWN and domain):
            return super().metric_inputs(metric, output, target)
        if domain in ("regression", "image") and isinstance(target, Tensor):
            main = self.main_output(output, target)
            if outputs.is_elementwise(main, target):
                output, target = self._paired_values(main, target)
                # Sums of squares in float32 lose the variance of targets that are far from zero.
                if output.dtype == torch.float64 and domain == "regression":
                    metric.set_dtype(torch.float64)  # type: ignore[union-attr]
                return output, target.to(output.dtype)
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return output, target
        if self.data.preprocess_methods.restore is not None:
            output, target = self.unscaled(output), self.unscaled(target)
        if output.shape != target.shape and outputs.is_elementwise(output, target):
            # Only a function is probed, since an object may count its calls.
            function: Any = metric
            is_function = inspect.isfunction(metric) or isinstance(metric, partial)
            if is_function and metric not in self._broadcasting and len(target.unique()) > 1:
                self._broadcasting[metric] = outputs.broadcasts(function, output, target)
            if is_function and self._broadcasting.get(metric):
                output = output.reshape(target.shape)
        return output, target

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        if self.options.outputs == UNKNOWN:
            return {}
        main = outputs.to_float64(self.main_output(output, target))
        values = self._paired_values(main, outputs.tensor_target(target))
        return sample_records.for_values(*(part.reshape(size, -1) for part in values))

    @cached_property
    def _broadcasting(self) -> dict[Any, bool]:
        """Whether each probed metric function would broadcast the output against the target."""
        return {}

    def name_targets(self, target: Any, size: int) -> list[Any] | None:
        if not isinstance(target, Tensor) or target.numel() != size:
            return None
        return self.unscaled(target).flatten().tolist()


def _spacing(labels: Sequence[str]) -> tuple[float, float]:
    """The first label and the step to the next, for a stored run that learnt label indices."""
    with suppress(ValueError):
        first, second, *_ = values = [float(label) for label in labels]
        if values == [first + index * (second - first) for index in range(len(values))]:
            return first, second - first
    raise InputError(
        "this run learnt the positions of its labels, which are not evenly spaced numbers, so its "
        "answers are in no units; train it again"
    )


class ImageToImage(Regression):
    """An image for each sample, which moves with the input."""

    name = "image_to_image"
    moves_target = True

    def move_target(self, target: Any, move: Move) -> Any:
        return None if target is None else move_pixels(target, move, None)

    def prediction_arrays(self, output: Any, size: int) -> Tensor:
        return self._predicted_values(outputs.with_batch_axis(self.main_output(output), size))
