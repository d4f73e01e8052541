"""Makes a trained model answer in the target's units, as `predict` does."""

import math

from torch import nn

from pipetrain.build.builder import Builder
from pipetrain.build.units_hook import ToTargetUnits
from pipetrain.pipeline.merge import DEFAULT_STEP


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
