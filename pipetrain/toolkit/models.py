"""Sizing and calling a model, and picking its parameters by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule

if TYPE_CHECKING:
    from torch import nn

_BY_TYPE = "type:"
_MAX_WEIGHTS = 5_000_000_000


def check_widths(widths: Sequence[int], *, times: int = 1, option: str) -> None:
    """Refuse a chain of layers that would fill the memory while it is being built.

    Each layer has `times` weights for each pair of an input and an output, as 9 for a 3x3 kernel.
    """
    count = times * sum(inputs * outputs for inputs, outputs in pairwise(widths))
    if count > _MAX_WEIGHTS and Rule.SIZE_LIMITS.applies():
        raise InputError(
            f"these sizes come to {count:,} weights, and the limit is {_MAX_WEIGHTS:,}; make the "
            "layers narrower or fewer",
            option=option,
        )


def caller(model: nn.Module) -> Callable[[Any], Any]:
    """Calls the model, unpacking a tuple, list or dict unless `forward` takes it whole."""
    import torch

    parameters = inspect.signature(model.forward).parameters
    positional = [
        parameter for parameter in parameters.values() if parameter.kind < parameter.KEYWORD_ONLY
    ]
    required = [
        parameter
        for parameter in positional
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
    ]
    takes_one = len(required) == 1
    takes_any_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )

    def names_parameters(keys: Mapping[str, Any]) -> bool:
        return required[0].name in keys and (takes_any_keyword or keys.keys() <= parameters.keys())

    takes_var_args = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in positional)
    unpacks = None if takes_one else True

    def whole_or_unpacked(inputs: Sequence[Any]) -> Any:
        """`forward(x, mask=None)` may want either, and only the first call can tell."""
        nonlocal unpacks
        rng_state = torch.get_rng_state()
        try:
            output, unpacks = model(inputs), False
        except (TypeError, AttributeError):
            if len(inputs) > len(positional) and not takes_var_args:
                raise
            torch.set_rng_state(rng_state)
            output, unpacks = model(*inputs), True
        return output

    def call(inputs: Any) -> Any:
        if isinstance(inputs, (tuple, list)) and unpacks is not False:
            return model(*inputs) if unpacks else whole_or_unpacked(inputs)
        if isinstance(inputs, Mapping) and (not takes_one or names_parameters(inputs)):
            return model(**inputs)
        return model(inputs)

    return call


def matches_pattern(pattern: str, name: str, models: Collection[str]) -> bool:
    """Whether the parameter or module `name`, which starts with its model's, matches `pattern`.

    A module's name covers its submodules. A pattern may omit the model's name, but if it starts
    with one of `models`, it matches that model alone. "type:LayerNorm" matches the layers of a
    class and their direct parameters, and needs `models` to map names to modules.
    """
    # A model's own name may hold a dot, as "losses.main" does.
    model = next((prefix for prefix in models if name.startswith(f"{prefix}.")), None)
    inner = name.partition(".")[2] if model is None else name.removeprefix(f"{model}.")
    if pattern.startswith(_BY_TYPE) and isinstance(models, Mapping) and model is not None:
        wanted = pattern.removeprefix(_BY_TYPE).strip()
        return any(
            fnmatchcase(type_name, wanted) for type_name in _type_names(models[model], inner)
        )
    names = [name] if pattern.partition(".")[0] in models else [name, inner]
    return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*") for path in names)


def _type_names(model: nn.Module, path: str) -> list[str]:
    """The class and base classes of the layer that is at `path`, or owns the parameter there."""
    from torch import nn

    layer = model
    for part in path.split("."):
        child = getattr(layer, part, None) if part != "parametrizations" else None
        if not isinstance(child, nn.Module):
            break
        layer = child
    layer_type = getattr(layer, "cls_to_become", None) or type(layer)  # What a lazy layer will be.
    return [base.__name__ for base in layer_type.__mro__]
