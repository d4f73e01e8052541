"""Lets the task probe the losses and the models after the first batch, with no side effects."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.members import is_stateful
from pipetrain.api.reading import Rule
from pipetrain.api.task import FirstStep
from pipetrain.distributed.strategy import Strategy
from pipetrain.torch_utils import nested, rng
from pipetrain.torch_utils.index_checks import checking_indices
from pipetrain.torch_utils.modes import not_training
from pipetrain.torch_utils.reachable_state import restore_later

# These packages' layers give the same kind of output in training and evaluation mode.
_TRUSTED_PACKAGES = ("torch", "torchvision", "timm", "transformers", "pipetrain", "builtins")


@dataclass(frozen=True)
class Prober:
    """Makes the `FirstStep` that a task examines. Its dicts fill as the components are built."""

    models: Mapping[str, nn.Module]
    losses: Mapping[str, Any]
    device: torch.device
    strategy: Strategy
    losses_are_applied: bool
    is_compiled: bool

    def first_step(
        self,
        batch: Batch,
        output: Any,
        values: Mapping[str, Tensor],
        objective: Callable[[Batch], Any] | None,
    ) -> FirstStep:
        if objective is None or not self.losses_are_applied:
            return FirstStep(batch, output, values)
        probes = {name: partial(self._loss_with, self.losses[name], output) for name in values}
        return FirstStep(batch, output, values, probes, self._eval_output(objective, batch))

    def _loss_with(
        self, loss: Any, output: Any, part: Tensor, value: Tensor, target: Tensor
    ) -> tuple[float, Tensor] | None:
        value = value.detach().requires_grad_()
        output = nested.map_tensors(lambda old: value if old is part else old.detach(), output)
        # A loss that the model computed has no gradient here, and another may refuse the values.
        with suppress(Exception), self._without_side_effects([loss]), checking_indices(self.device):
            total = loss(output, target).sum()
            return float(total.detach()), torch.autograd.grad(total, value)[0]
        return None

    def _eval_output(self, objective: Callable[[Batch], Any], batch: Batch) -> Any:
        layers = [layer for model in self.models.values() for layer in model.modules()]
        may_differ = self.is_compiled or any(map(_reads_mode, {type(layer) for layer in layers}))
        if not may_differ or not Rule.EVAL_OUTPUT_CHECK.applies():
            return None
        eager = torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext()
        everything = [*self.models.values(), *self.losses.values()]
        # If this fails, so will the first validation, which reports the error properly.
        with (
            suppress(Exception),
            not_training(self.models),
            self._without_side_effects(everything),
            eager,
        ):
            return objective(batch)[1]
        return None

    @contextmanager
    def _without_side_effects(self, components: Iterable[Any]) -> Iterator[None]:
        with (
            ExitStack() as undo,
            rng.fork_rng(self.device),
            self.strategy.hide_process_group(),
            columns.collecting(None),
            warnings.catch_warnings(action="ignore"),
            torch.enable_grad(),
        ):
            if self.strategy.world_size > 1:
                # Ranks make different probes, so a collective call must fail rather than hang.
                undo.callback(setattr, dist.group, "WORLD", dist.group.WORLD)
                dist.group.WORLD = None
            for component in components:
                if not isinstance(component, nn.Module) and is_stateful(component):
                    undo.callback(component.load_state_dict, copy.deepcopy(component.state_dict()))
                else:
                    restore_later(component, undo)
            yield


def _reads_mode(layer_class: type) -> bool:
    """Whether the user's code in this class reads `self.training`."""
    custom = [
        base
        for base in layer_class.__mro__
        if base.__module__.split(".")[0] not in _TRUSTED_PACKAGES
    ]
    methods = [
        method for base in custom for method in vars(base).values() if inspect.isfunction(method)
    ]
    inner = filter(inspect.isfunction, map(inspect.unwrap, methods))
    return any("training" in method.__code__.co_names for method in inner)
