"""Which parameters an optimizer gets, in which groups, and how it is stepped."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from pipetrain.api.errors import InputError, choices
from pipetrain.pipeline.plan import Ref


def step_optimizer(optimizer: Optimizer) -> None:
    """torch wraps `step` for hooks and the profiler, which costs a small model a sixth of its time.

    So the wrapper is left out while nothing listens.
    """
    wrapped: Any = type(optimizer).step
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or "step" in vars(optimizer)  # A torch scheduler is watching.
        or not wrapped.__module__.startswith("torch.optim.")
        or torch._C._autograd._profiler_enabled()
    ):
        optimizer.step()
    else:
        wrapped.__wrapped__(optimizer)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_groups(models: Mapping[str, nn.Module], settings: Mapping[str, Any]) -> list[Any]:
    """What `params` selects (everything by default), each in the first of `groups` to match it.

    The parameters that no group matches come first, so `lr` in the records is the optimizer's own.
    """
    names: dict[Tensor, list[str]] = {}
    for model_name, model in models.items():
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).extend([f"{model_name}.{name}", name])
    if "params" in settings:
        patterns = [each.name if isinstance(each, Ref) else each for each in settings["params"]]
        names = _matching(names, patterns, "params", models)
    if not names:
        raise InputError("the models have no parameters to optimise")
    rest = dict(names)
    groups = []
    for number, group in enumerate(settings.get("groups", ())):
        matched = _matching(names, group["match"], f"groups.{number}.match", models)
        members = [parameter for parameter in matched if rest.pop(parameter, None)]
        if not members:
            raise InputError("earlier groups take all that it matches", option=f"groups.{number}")
        options = {key: value for key, value in group.items() if key != "match"}
        groups.append({"params": members, **options})
    if not groups:
        return list(rest)
    return [{"params": list(rest)}, *groups] if rest else groups


def _matching(
    names: Mapping[Tensor, list[str]],
    patterns: Sequence[str],
    option: str,
    models: Mapping[str, nn.Module],
) -> dict[Tensor, list[str]]:
    """A module's name covers all beneath it. A model's name never means a layer of another."""
    found: set[Tensor] = set()
    for pattern in patterns:
        stride = 2 if pattern.partition(".")[0] in models else 1
        matches = {
            parameter
            for parameter, known in names.items()
            for name in known[::stride]
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not matches:
            hint = choices(known[0] for known in names.values())
            raise InputError(f'"{pattern}" matches no parameter; {hint}', option=option)
        found |= matches
    return {parameter: known for parameter, known in names.items() if parameter in found}
