"""What the built-in tasks share."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor

from pipetrain import DataInfo, FirstStep, InputError, Metric, Move, Targets, Task
from pipetrain.builtin.core.tasks import outputs
from pipetrain.builtin.core.tasks.for_torchmetrics import library_of
from pipetrain.builtin.core.tasks.hints import TaskHints
from pipetrain.builtin.core.tasks.options import UNKNOWN, Options

MOST_COLUMNS = 10_000
UNCONFIRMED = (
    "the loss does not confirm what the model's outputs mean. Set task.outputs: "
    '"logits" or "probabilities" if the highest is the predicted class, "values" if they '
    "estimate the target itself. For anything else, write a task of your own"
)


class BuiltInTask(Task):
    """`stated` is what `[task]` says, and `options` is that with all that has been worked out."""

    def __init__(self, hints: TaskHints, stated: Options, options: Options) -> None:
        self.hints, self.stated, self.options = hints, stated, options

    @property
    def data(self) -> DataInfo:
        return self.hints.data

    def adapt(self, data: DataInfo) -> DataInfo:
        plain = data if data.task == "classification" else replace(data, classes=())
        adapted = plain if self.hints.version < 2 else self._adapted(data)
        # The task itself keeps any names, since the first batch may yet show that they are labels.
        self.hints = replace(self.hints, data=replace(adapted, classes=data.classes))
        return adapted

    def _adapted(self, data: DataInfo) -> DataInfo:
        return data

    @property
    def is_strict(self) -> bool:
        # A stored run meets no new refusal.
        return self.stated.strict is not False and self.hints.version >= 3

    def with_targets(self, targets: Targets) -> Task:
        from pipetrain.builtin.core.tasks.choose import with_targets

        return with_targets(self, targets)

    def examine(self, step: FirstStep) -> Task:
        from pipetrain.builtin.core.tasks.settle import after_first_step

        return after_first_step(self, step)

    def unexpected(self, target: Any) -> Tensor | None:
        is_watched = self.is_strict and not self.hints.facts.complete and self.hints.is_applied
        return self.misread(target) if is_watched and isinstance(target, Tensor) else None

    def misread(self, values: Tensor) -> Tensor | None:
        """Which of these target values it has no right reading for."""
        return None

    def misread_target(self) -> float | None:
        facts = self.hints.facts
        values = torch.tensor([*facts.counts] or [facts.low, facts.high]).double()
        wrong = self.misread(values) if facts.low <= facts.high else None
        return None if wrong is None or not wrong.any() else float(values[wrong].max())

    def but(self, **changes: Any) -> Self:
        return type(self)(self.hints, self.stated, replace(self.options, **changes))

    def state_dict(self) -> dict[str, Any]:
        # A checkpoint has the names of classes already, but not those of float labels or counts.
        is_stored = self.data.task == "classification" and self.name != "regression"
        names = () if is_stored else self.hints.named_classes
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
        usual = -1 if self.name == "tokens" and self.hints.version > 1 else 1
        return 1 if (self.options.class_axis or usual) == 1 else -1

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        takes = getattr(metric, "takes", None)
        if self.options.outputs == UNKNOWN and (takes or library_of(metric)):
            raise InputError(f"a metric cannot be computed, since {UNCONFIRMED}")
        if takes == "values":
            return self._values(self.main_output(output, target), outputs.tensor_target(target))
        if takes is not None:
            problem = f"a metric needs classes, but the task is {self.describe()}"
            raise InputError(f"{problem}; remove the metric, or set task.use")
        return output, target

    def _values(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Of the same shape, and in the same units."""
        outputs.shaped_like(output, target)
        return self._numbers(output.detach().reshape(target.shape)), self.in_own_units(target)

    def _numbers(self, output: Tensor) -> Tensor:
        return self.in_own_units(output)

    def in_own_units(self, values: Tensor) -> Tensor:
        if not (values.is_floating_point() or values.is_complex()):
            values = values.float()
        restore = getattr(self.data.preprocess, "restore", None)
        return values if restore is None else restore(values)

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        convert = self.to_target_units() or self._numbers
        numbers = convert(outputs.with_batch_axis(self.main_output(output), size))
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
            what = f"the model's output, of shape {list(values.shape)},"
            raise InputError(f"{what} does not fit a table; {way}")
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

    def to_target_units(self) -> Callable[[Tensor], Tensor] | None:
        return getattr(self.data.preprocess, "restore", None)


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
