"""Which parameters an optimizer gets, and in which groups."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from pipetrain.api.errors import InputError, choices
from pipetrain.pipeline.plan import Ref
from pipetrain.toolkit import matches_pattern


def parameter_groups(models: Mapping[str, nn.Module], settings: Mapping[str, Any]) -> list[Any]:
    """What `params` selects (everything by default), each in the first of `groups` to match it.

    The parameters that no group matches come first, so `lr` in the records is the optimizer's own.
    """
    names: dict[Tensor, list[str]] = {}
    for model_name, model in models.items():
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(f"{model_name}.{name}")
    if "params" in settings:
        patterns = [
            pattern.name if isinstance(pattern, Ref) else pattern for pattern in settings["params"]
        ]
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
    found: set[Tensor] = set()
    for pattern in patterns:
        matches = {
            parameter
            for parameter, aliases in names.items()
            if any(matches_pattern(pattern, name, models) for name in aliases)
        }
        if not matches:
            hint = _hint(pattern, names, models)
            raise InputError(f'"{pattern}" matches no parameter; {hint}', option=option)
        found |= matches
    return {parameter: aliases for parameter, aliases in names.items() if parameter in found}


def _hint(pattern: str, names: Mapping[Tensor, list[str]], models: Mapping[str, nn.Module]) -> str:
    owners = (
        layer
        for model in models.values()
        for layer in model.modules()
        if any(parameter in names for parameter in layer.parameters(False))
    )
    types = dict.fromkeys(f"type:{type(owner).__name__}" for owner in owners)
    as_type = f"type:{pattern.rpartition('.')[2]}"
    if as_type in types:
        return f'for the layers of that class, write "{as_type}"'
    by_name = (aliases[0] for aliases in names.values())
    return choices(types if pattern.startswith("type:") else by_name)
