"""Makes a trained model answer in the target's units, as `predict` does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pipetrain.api.task import Task
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.training.building.builder import Builder
from pipetrain.training.torch_utils import nested


@dataclass(frozen=True, eq=False)
class ToTargetUnits:
    """A forward hook, so that the model keeps its class, its attributes and its state dict."""

    task: Task
    convert: Callable[[Tensor], Tensor]
    width: int | None
    """If given, an output with another number of values for each sample is left as it is."""

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        main = self.task.main_output(output)
        if not self.fits(main):
            return output
        return nested.map_tensors(lambda it: self.convert(it) if it is main else it, output)

    def fits(self, main: Any) -> bool:
        return isinstance(main, Tensor) and self.width in (None, math.prod(main.shape[1:]))

    def __deepcopy__(self, memo: Any) -> "ToTargetUnits":
        return self


def to_target_units(builder: Builder, name: str | None) -> ToTargetUnits | None:
    """For the model of that name, or for all that the step chains. None if it needs nothing."""
    task, step = builder.task.task, builder.plan.step
    if (convert := task.to_target_units()) is None:
        return None
    if name is None or name == [*(step.options.get("models") or builder.models)][-1]:
        return ToTargetUnits(task, convert, None)
    if step.use == DEFAULT_STEP:
        return None  # It feeds the next model, as an encoder does.
    return ToTargetUnits(task, convert, math.prod(builder.view.data.target_shape or ()))


def in_target_units(module: nn.Module, builder: Builder, name: str | None) -> nn.Module:
    if (hook := to_target_units(builder, name)) is not None:
        module.register_forward_hook(hook)
    return module
