"""What the built-in tasks share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipetrain import Batch, DataInfo, InputError, Metric, Move, Task
from pipetrain.builtin.core.tasks import graph, outputs
from pipetrain.builtin.core.tasks.evidence import Evidence
from pipetrain.builtin.core.tasks.options import Options

if TYPE_CHECKING:
    from pipetrain.builtin.core.tasks.first_batch import FirstBatch

MOST_COLUMNS = 10_000


class BuiltInTask(Task):
    """`stated` is what `[task]` says, and `options` is that with all that has been worked out.

    Built-in losses follow `stated` alone where it changes training, so a guess never does.
    """

    def __init__(self, evidence: Evidence, stated: Options, options: Options) -> None:
        self.evidence, self.stated, self.options = evidence, stated, options

    @property
    def data(self) -> DataInfo:
        return self.evidence.data

    def adapt(self, data: DataInfo) -> DataInfo:
        if self.evidence.keeps_old_sizes:
            adapted = data if data.task == "classification" else replace(data, classes=())
        else:
            adapted = self._adapted(data)
        # The task itself keeps any names, since the first batch may yet show that they are labels.
        self.evidence = replace(self.evidence, data=replace(adapted, classes=data.classes))
        return adapted

    def _adapted(self, data: DataInfo) -> DataInfo:
        return data

    def settle(self, batch: Batch, output: Any, losses: Mapping[str, Tensor]) -> Task:
        from pipetrain.builtin.core.tasks.choose import after_first_batch

        return after_first_batch(self, batch, output, losses)

    def examine(self, first: FirstBatch) -> Options:
        """The options that the first batch tells."""
        return Options()

    def doubts(self) -> list[str]:
        """What looks wrong, now that the options are known."""
        return []

    def state_dict(self) -> dict[str, Any]:
        # A checkpoint has the names of classes already, but not those of float labels or counts.
        is_stored = self.data.task == "classification" and self.name != "regression"
        names = () if is_stored else self.evidence.named_classes
        return asdict(self.options) | ({"names": list(names)} if names else {})

    def restored(self, state: Mapping[str, Any]) -> Task:
        from pipetrain.builtin.core.tasks.choose import restored

        return restored(self, state)

    def main_output(self, output: Any, target: Any = None) -> Tensor:
        return outputs.main_output(output, self.options.output, target, self.expected_width)

    def expected_width(self) -> int:
        """How many numbers the model should give for each of the target's."""
        return 1

    def class_axis(self, output: Tensor) -> int:
        if self.options.class_axis is not None:
            return 1 if self.options.class_axis == 1 else -1
        is_last = not self.evidence.keeps_old_sizes and graph.ends_along_last_axis(output)
        return -1 if is_last else 1

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        takes = getattr(metric, "takes", None)
        if takes == "values":
            return self._values(self.main_output(output, target), outputs.tensor_target(target))
        if takes is not None:
            raise InputError(
                f"a metric needs classes, but the task is {self.describe()}; remove the metric, "
                "or set task.use"
            )
        return output, target

    def _values(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Of the same shape, and in the same units."""
        outputs.shaped_like(output, target)
        return self._numbers(output.detach().reshape(target.shape)), self._in_own_units(target)

    def _numbers(self, output: Tensor) -> Tensor:
        return self._in_own_units(output)

    def _in_own_units(self, values: Tensor) -> Tensor:
        if not (values.is_floating_point() or values.is_complex()):
            values = values.float()
        restore = getattr(self.data.preprocess, "restore", None)
        return values if restore is None else restore(values)

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        numbers = self._numbers(outputs.with_batch_axis(self.main_output(output), size))
        # NumPy has no bfloat16.
        rows = self._table(numbers.float() if numbers.itemsize < 4 else numbers, size).cpu().numpy()
        if rows.shape[1] == 1:
            return [{"prediction": value} for value in rows[:, 0]]
        return [{f"prediction_{at}": value for at, value in enumerate(row)} for row in rows]

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        return {}

    def _table(self, values: Tensor, size: int) -> Tensor:
        if values.numel() % size or values.numel() > size * MOST_COLUMNS:
            way = "give --out FOLDER" if self.moves_target else "call pipetrain.load_model"
            raise InputError(
                f"the model's output, of shape {list(values.shape)}, does not fit a table; {way}"
            )
        return values.reshape(size, -1)

    def mixable(self, target: Any) -> Tensor:
        if not isinstance(target, Tensor):
            raise InputError(f"a target that is a {type(target).__name__} cannot be mixed")
        return target.float()


class NoTask(BuiltInTask):
    """For data without a tensor target, or an output that is not about the target."""

    name = "none"

    def describe(self) -> str:
        return "none, so outputs and targets are passed on as they are"


def moved(target: Tensor, move: Move, fill: int | None) -> Tensor:
    """Masks or, without a `fill`, images: of any shape that ends in the height and the width."""
    images = target.reshape(len(target), -1, *target.shape[-2:])
    if fill is None:
        result = move.images(images)
    else:
        # Bytes and booleans have no room for a label such as -100.
        is_short = images.dtype == torch.int16 and abs(fill) < 2**15
        fits = images.is_floating_point() or is_short or fill == 0
        result = move.masks(images if fits else images.long(), fill)
    return result.reshape(*target.shape[:-2], *result.shape[-2:])
