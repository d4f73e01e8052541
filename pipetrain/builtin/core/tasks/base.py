"""The base class of the built-in tasks, and the task that knows nothing."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from pipetrain import (
    DataInfo,
    FirstStep,
    InputError,
    Metric,
    MetricMethods,
    Move,
    Targets,
    Task,
    members_of,
)
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks.hints import TaskHints
from pipetrain.builtin.core.tasks.options import UNKNOWN, Options
from pipetrain.toolkit import Rule

_MAX_COLUMNS = 10_000
UNCONFIRMED = (
    "the loss does not confirm what the model's outputs mean. Set task.outputs: "
    '"logits" or "probabilities" if the highest is the predicted class, "values" if they '
    "estimate the target itself. For anything else, write a task of your own"
)


class Chooser(Protocol):
    """Replaces a task by a better informed one, which may be of another class."""

    @property
    def stated(self) -> Options: ...

    def with_targets(self, task: "BuiltInTask", targets: Targets) -> Task: ...

    def examine(self, task: "BuiltInTask", step: FirstStep) -> Task: ...

    def restored(self, task: "BuiltInTask", state: Mapping[str, Any]) -> Task: ...


class BuiltInTask(Task):
    """`stated` has the options of `[task]`, and `options` has the guessed ones as well."""

    def __init__(self, chooser: Chooser, hints: TaskHints, options: Options) -> None:
        self._chooser, self.stated = chooser, chooser.stated
        self.hints, self.options = hints, options
        self._metric_methods: dict[int, MetricMethods] = {}

    @property
    def data(self) -> DataInfo:
        return self.hints.data

    def adapt(self, data: DataInfo) -> DataInfo:
        plain = data if data.task == "classification" else replace(data, classes=())
        adapted = self._adapt(data) if self.hints.follows(Rule.TASK_SETS_SHAPES) else plain
        # The task itself keeps any names, since the first batch may yet show that they are labels.
        self.hints = replace(self.hints, data=replace(adapted, classes=data.classes))
        return adapted

    def _adapt(self, data: DataInfo) -> DataInfo:
        return data

    @property
    def is_strict(self) -> bool:
        return self.stated.strict is not False and self.hints.follows(Rule.TASK_CHECKS)

    def with_targets(self, targets: Targets) -> Task:
        return self._chooser.with_targets(self, targets)

    def examine(self, step: FirstStep) -> Task:
        return self._chooser.examine(self, step)

    def unexpected(self, target: Any) -> Tensor | None:
        hints = self.hints
        is_watched = self.is_strict and not hints.facts.complete and hints.step_applies_losses
        return self.invalid_targets(target) if is_watched and isinstance(target, Tensor) else None

    def invalid_targets(self, values: Tensor) -> Tensor | None:
        """A mask of the target values that the task would misinterpret."""
        return None

    def largest_invalid_target(self) -> float | None:
        facts = self.hints.facts
        values = torch.tensor([*facts.counts] or [facts.low, facts.high]).double()
        wrong = self.invalid_targets(values) if facts.low <= facts.high else None
        return None if wrong is None or not wrong.any() else float(values[wrong].max())

    def with_options(self, **changes: Any) -> Self:
        return type(self)(self._chooser, self.hints, replace(self.options, **changes))

    def state_dict(self) -> dict[str, Any]:
        # A checkpoint has the names of integer classes already, but not of float labels or counts.
        is_stored = self.data.task == "classification" and self.name != "regression"
        names = () if is_stored else self.hints.class_names
        return asdict(self.options) | ({"names": list(names)} if names else {})

    def restored(self, state: Mapping[str, Any]) -> Task:
        return self._chooser.restored(self, state)

    def main_output(self, output: Any, target: Any = None) -> Tensor:
        return outputs.main_output(output, self.options.output, target, self.expected_width)

    def expected_width(self) -> int:
        """How many numbers the model should give for each target value."""
        return 1

    def class_axis(self, output: Tensor) -> int:
        usual = -1 if self.name == "tokens" and self.hints.follows(Rule.TASK_SETS_SHAPES) else 1
        return 1 if (self.options.class_axis or usual) == 1 else -1

    def _methods_of(self, metric: Metric) -> MetricMethods:
        if id(metric) not in self._metric_methods:  # The view keeps the metric, and so its id.
            self._metric_methods[id(metric)] = members_of(metric, MetricMethods)
        return self._metric_methods[id(metric)]

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        takes = self._methods_of(metric).takes
        if self.options.outputs == UNKNOWN and (takes or torchmetrics_domain(metric)):
            raise InputError(f"a metric cannot be computed, since {UNCONFIRMED}")
        if takes == "values":
            main = self.main_output(output, target)
            return self._paired_values(main, outputs.tensor_target(target))
        if takes is not None:
            problem = f"a metric needs classes, but the task is {self.describe()}"
            raise InputError(f"{problem}; remove the metric, or set task.use")
        return output, target

    def _paired_values(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted and the true values, with one shape and in the target's original units."""
        outputs.reshape_target(output, target)
        return self._predicted_values(output.detach().reshape(target.shape)), self.unscaled(target)

    def _predicted_values(self, output: Tensor) -> Tensor:
        return self.unscaled(output)

    def unscaled(self, values: Tensor) -> Tensor:
        """Target values as floats, with any standardisation undone."""
        if not (values.is_floating_point() or values.is_complex()):
            values = values.float()
        restore = self.data.preprocess_methods.restore
        return values if restore is None else restore(values)

    def predictions(self, output: Any, size: int) -> list[dict[str, Any]]:
        convert = self.to_target_units() or self._predicted_values
        numbers = convert(outputs.with_batch_axis(self.main_output(output), size))
        # NumPy has no bfloat16.
        numbers = numbers.float() if numbers.itemsize < 4 else numbers
        rows = self._as_rows(numbers, size).cpu().numpy()
        if rows.shape[1] == 1:
            return [{"prediction": value} for value in rows[:, 0]]
        return [{f"prediction_{index}": value for index, value in enumerate(row)} for row in rows]

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        return {}

    def _as_rows(self, values: Tensor, size: int) -> Tensor:
        if values.numel() % size or values.numel() > size * _MAX_COLUMNS:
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
        return self.data.preprocess_methods.restore


def torchmetrics_domain(metric: Any) -> str | None:
    """The subpackage of torchmetrics that the metric is from. None for a user's subclass."""
    package, *rest = type(metric).__module__.split(".")
    return rest[0] if package == "torchmetrics" and rest else None


def move_pixels(target: Tensor, move: Move, fill: int | None) -> Tensor:
    """Flips or crops masks or, without a `fill`, images. The shape ends in height and width."""
    images = target.reshape(len(target), -1, *target.shape[-2:])
    if fill is None:
        result = move.images(images)
    else:
        # Bytes and booleans have no room for a label such as -100.
        is_short = images.dtype == torch.int16 and abs(fill) < 2**15
        fits = images.is_floating_point() or is_short or fill == 0
        result = move.masks(images if fits else images.long(), fill)
    return result.reshape(*target.shape[:-2], *result.shape[-2:])
