"""The hook by which a model from `load_model` answers in the target's units.

A run converts its models' outputs itself, so such a model trains without the hook.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pipetrain.api.task import Task
from pipetrain.torch_utils import nested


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
        return nested.map_tensors(
            lambda tensor: self.convert(nested.widened(tensor)) if tensor is main else tensor,
            output,
        )

    def fits(self, main: Any) -> bool:
        return isinstance(main, Tensor) and self.width in (None, math.prod(main.shape[1:]))

    def __deepcopy__(self, memo: Any) -> "ToTargetUnits":
        return self


def remove_hook(model: nn.Module, task: Task) -> None:
    """Keeps the hook if the task takes outputs as they are, which must then be in those units."""
    if (keys := list(_hooks(model))) and task.to_target_units() is not None:
        for key in keys:
            del model._forward_hooks[key]


class LiveModelHooks:
    """Remembers the hooks of a run's live models, to give them back after training."""

    def __init__(self, objects: Iterable[Any]) -> None:
        models = (live for live in objects if isinstance(live, nn.Module))
        self._hooks = {model: hook for model in models for hook in _hooks(model).values()}

    def restore(self, trained_for: Task | None) -> None:
        """Uses the new run's scaling, if that run has got as far as training."""
        for model, hook in self._hooks.items():
            if _hooks(model):
                continue
            if trained_for is not None and (convert := trained_for.to_target_units()):
                model.register_forward_hook(ToTargetUnits(trained_for, convert, hook.width))
            else:
                model.register_forward_hook(hook)


def _hooks(model: nn.Module) -> dict[int, ToTargetUnits]:
    return {
        key: hook for key, hook in model._forward_hooks.items() if isinstance(hook, ToTargetUnits)
    }
