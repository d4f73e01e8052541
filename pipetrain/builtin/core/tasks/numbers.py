"""The tasks whose targets are numbers: regression, and image to image."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipetrain import DataInfo, Metric, Move
from pipetrain.builtin.core.tasks import by_sample, outputs, own_metrics
from pipetrain.builtin.core.tasks.base import BuiltInTask, moved
from pipetrain.builtin.core.tasks.first_batch import FirstBatch
from pipetrain.builtin.core.tasks.for_torchmetrics import library_of
from pipetrain.builtin.core.tasks.options import Options

_LINKS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "logits": torch.sigmoid,
    "logarithms": torch.exp,
}


class Regression(BuiltInTask):
    """Numbers for each sample. Metrics and predictions have them in the target's own units."""

    name = "regression"

    def describe(self) -> str:
        squashed = f", from {self.options.outputs}" if self.options.outputs else ""
        shape = self.data.target_shape or ()
        count = f" of shape {list(shape)}" if math.prod(shape) > 1 else ""
        return f"{self.name}{count and ', with targets' + count}{squashed}"

    def _adapted(self, data: DataInfo) -> DataInfo:
        if data.task != "classification":
            return replace(data, classes=())
        return replace(data, classes=(), class_counts=(), output_shape=data.target_shape or (1,))

    def examine(self, first: FirstBatch) -> Options:
        # Such a loss fits values from 0 to 1, such as pixels, with the sigmoid of the output.
        if "BinaryCrossEntropyWithLogits" in first.path:
            return Options(outputs="logits")
        return Options(outputs="logarithms" if first.fits_logarithms() else None)

    def doubts(self) -> list[str]:
        if not (self.evidence.integers and self.evidence.renumbered):
            return []
        return [
            "The data has replaced its targets by class numbers, so losses, metrics and "
            'predictions are in those. For the values themselves, set task = "regression" under '
            "[data]."
        ]

    def _numbers(self, output: Tensor) -> Tensor:
        undo = _LINKS.get(self.options.outputs)
        return self._in_own_units(output if undo is None else undo(output))

    def to_target_units(self) -> Callable[[Tensor], Tensor] | None:
        is_scaled = hasattr(self.data.preprocess, "restore")
        return self._numbers if is_scaled or self.options.outputs in _LINKS else None

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        if hasattr(metric, "takes"):
            return super().metric_inputs(metric, output, target)
        if library_of(metric) in ("regression", "image") and isinstance(target, Tensor):
            main = self.main_output(output, target)
            if outputs.one_for_each(main, target):
                output, target = self._values(main, target)
                # Sums of squares in float32 lose the variance of targets that are far from zero.
                if output.dtype == torch.float64 and library_of(metric) == "regression":
                    metric.set_dtype(torch.float64)  # type: ignore[union-attr]
                return output, target.to(output.dtype)
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return output, target
        if hasattr(self.data.preprocess, "restore"):
            output, target = self._in_own_units(output), self._in_own_units(target)
        if output.shape != target.shape and outputs.one_for_each(output, target):
            if id(metric) not in self._broadcasting and len(target.unique()) > 1:
                self._broadcasting[id(metric)] = own_metrics.broadcasts(metric, output, target)
            if self._broadcasting.get(id(metric)):
                output = output.reshape(target.shape)
        return output, target

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        main = outputs.precise(self.main_output(output, target))
        values = self._values(main, outputs.tensor_target(target))
        return by_sample.of_numbers(*(each.reshape(size, -1) for each in values))

    @cached_property
    def _broadcasting(self) -> dict[int, bool]:
        return {}

    def name_targets(self, target: Any, size: int) -> list[Any] | None:
        if not isinstance(target, Tensor) or target.numel() != size:
            return None
        return self._in_own_units(target).flatten().tolist()


class ImageToImage(Regression):
    """An image for each sample, which moves with the input."""

    name = "image_to_image"
    moves_target = True

    def move_target(self, target: Any, move: Move) -> Any:
        return None if target is None else moved(target, move, None)

    def prediction_arrays(self, output: Any, size: int) -> Tensor:
        return self._numbers(outputs.with_batch_axis(self.main_output(output), size))
