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
from pipetrain.builtin.core.tasks import by_sample, outputs
from pipetrain.builtin.core.tasks.base import BuiltInTask, moved
from pipetrain.builtin.core.tasks.for_torchmetrics import library_of
from pipetrain.builtin.core.tasks.options import UNKNOWN

_LINKS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "logits": torch.sigmoid,
    "log1p": torch.expm1,
    **dict.fromkeys(("logarithms", "log_probabilities"), torch.exp),
}


class Regression(BuiltInTask):
    """Numbers for each sample. Metrics and predictions have them in the target's own units."""

    name = "regression"

    def describe(self) -> str:
        shape, form = self.data.target_shape or (), self.options.outputs
        parts = [self.name, f"with targets of shape {list(shape)}" if math.prod(shape) > 1 else ""]
        parts += [f"from {form}" if form in _LINKS else "from unknown outputs" * (form == UNKNOWN)]
        return ", ".join(filter(None, parts))

    def _adapted(self, data: DataInfo) -> DataInfo:
        if data.task != "classification":
            return replace(data, classes=())
        is_exact = self.hints.loss and self.hints.version >= 3  # torch's losses would broadcast.
        shape = data.target_shape or (() if is_exact else (1,))
        return replace(data, classes=(), class_counts=(), output_shape=shape)

    def misread(self, values: Tensor) -> Tensor | None:
        are_shares = self.hints.loss == "binary" and self.options.outputs != UNKNOWN
        return (values < 0) | (values > 1) if are_shares else None

    def _numbers(self, output: Tensor) -> Tensor:
        undo = _LINKS.get(self.options.outputs)
        return self.in_own_units(output if undo is None else undo(output))

    def to_target_units(self) -> Callable[[Tensor], Tensor] | None:
        if self.data.task == "classification" and self.hints.renumbered:
            first, step = _spacing(self.hints.named_classes)
            return lambda output: self._numbers(output) * step + first
        is_scaled = hasattr(self.data.preprocess, "restore")
        return self._numbers if is_scaled or self.options.outputs in _LINKS else None

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        if hasattr(metric, "takes") or (self.options.outputs == UNKNOWN and library_of(metric)):
            return super().metric_inputs(metric, output, target)
        if library_of(metric) in ("regression", "image") and isinstance(target, Tensor):
            main = self.main_output(output, target)
            if outputs.is_elementwise(main, target):
                output, target = self._values(main, target)
                # Sums of squares in float32 lose the variance of targets that are far from zero.
                if output.dtype == torch.float64 and library_of(metric) == "regression":
                    metric.set_dtype(torch.float64)  # type: ignore[union-attr]
                return output, target.to(output.dtype)
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return output, target
        if hasattr(self.data.preprocess, "restore"):
            output, target = self.in_own_units(output), self.in_own_units(target)
        if output.shape != target.shape and outputs.is_elementwise(output, target):
            # Only a function is tried out, since an object may count its calls.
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
        main = outputs.precise(self.main_output(output, target))
        values = self._values(main, outputs.tensor_target(target))
        return by_sample.of_numbers(*(each.reshape(size, -1) for each in values))

    @cached_property
    def _broadcasting(self) -> dict[Any, bool]:
        return {}

    def name_targets(self, target: Any, size: int) -> list[Any] | None:
        if not isinstance(target, Tensor) or target.numel() != size:
            return None
        return self.in_own_units(target).flatten().tolist()


def _spacing(labels: Sequence[str]) -> tuple[float, float]:
    """The first label and the step to the next, for a stored run that learnt their positions."""
    with suppress(ValueError):
        first, second, *_ = values = [float(label) for label in labels]
        if values == [first + at * (second - first) for at in range(len(values))]:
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
        return None if target is None else moved(target, move, None)

    def prediction_arrays(self, output: Any, size: int) -> Tensor:
        return self._numbers(outputs.with_batch_axis(self.main_output(output), size))
