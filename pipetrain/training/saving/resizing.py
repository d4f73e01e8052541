"""Fits a parent's weights into a model that has more inputs or classes.

New inputs and classes always come after the known ones. So the known ones keep their weights where
a tensor is simply longer, and nothing need be known about the model's structure.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.api.data import DataInfo
from pipetrain.api.errors import first_few

Sizes = tuple[int, int]
"""The parent's, and this run's."""


@dataclass(frozen=True)
class Growth:
    """How the data has changed in size. Each field is None where it has not changed in that way."""

    inputs: Sizes | None = None
    classes: Sizes | None = None
    other_classes: Sizes | None = None
    """For classes that do not begin with the parent's, so that no output keeps its meaning."""

    @classmethod
    def between(cls, then: Mapping[str, Any], now: DataInfo) -> "Growth":
        inputs = None
        old, new = list(then.get("input_shape") or ()), list(now.input_shape or ())
        # Only a preprocessor with `inherit` promises to put new inputs last.
        if len(old) == len(new) == 1 and old[0] != new[0] and now.preprocess_methods.inherit:
            inputs = old[0], new[0]
        known = list(then.get("classes", ()))
        classes = list(now.classes) if known else []
        if not classes or classes == known:
            return cls(inputs)
        sizes = len(known), len(classes)
        if classes[: len(known)] == known:
            return cls(inputs, sizes)
        # Mere numbers may well stand for the same classes as the other side's names.
        unnamed = [str(number) for number in range(len(known))] in (known, classes)
        return cls(inputs) if unnamed and sizes[0] == sizes[1] else cls(inputs, None, sizes)


def fitted_to(
    model: nn.Module, weights: Mapping[str, Any], growth: Growth
) -> tuple[Mapping[str, Any], list[str]]:
    """The weights to load, and what was done to them. Growth explains a misfit, or it is left."""
    if growth == Growth():
        return weights, []
    own = {
        key: value
        for key, value in model.state_dict().items()
        if isinstance(weights.get(key), Tensor) and not is_lazy(value)
    }
    misfits = [key for key, value in own.items() if value.shape != weights[key].shape]
    if growth.other_classes and len(set(growth.other_classes)) == 1:
        misfits += _output_layer(own, growth.other_classes[0])
    result: Any = copy.copy(weights)
    extended: list[str] = []
    reset: list[str] = []
    for key in dict.fromkeys(misfits):
        longer = _extended(weights[key], own[key], growth)
        result[key] = own[key] if longer is None else longer
        (reset if longer is None else extended).append(key)
    matrices = [key for key, value in own.items() if value.ndim > 1]
    if set(matrices) <= set(reset) and not growth.other_classes:
        return weights, []  # Nothing would be left of them, so this is another model.

    lines = []
    if extended:
        lines.append(f"the known inputs and classes keep their weights in {first_few(extended)}.")
    if reset:
        lines.append(f"these do not match the parent's and are reset: {first_few(reset)}.")
    return result, lines


def _extended(old: Tensor, fresh: Tensor, growth: Growth) -> Tensor | None:
    if old.ndim != fresh.ndim or old.shape == fresh.shape:
        return None
    result = fresh.clone()
    for axis, sizes in enumerate(zip(old.shape, fresh.shape, strict=True)):
        if sizes[0] != sizes[1]:
            if sizes not in (growth.inputs, growth.classes) or sizes[0] > sizes[1]:
                return None
            if axis and sizes == growth.inputs:
                # A new input has no say at first, so the model starts with the parent's answers.
                result.narrow(axis, sizes[0], sizes[1] - sizes[0]).zero_()
    result[tuple(map(slice, old.shape))] = old
    return result


def _output_layer(own: Mapping[str, Tensor], classes: int) -> list[str]:
    """The last layer that has a row of weights for each class."""
    for key in reversed(list(own)):
        if own[key].ndim > 1 and len(own[key]) == classes:
            layer = key.rpartition(".")[0]
            return [each for each in own if each.rpartition(".")[0] == layer]
    return []
