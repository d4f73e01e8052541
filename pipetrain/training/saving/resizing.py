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
"""The parent's size, and this run's."""


@dataclass(frozen=True)
class SizeChange:
    """How the data has changed in size. Each field is None where it has not changed in that way."""

    inputs: Sizes | None = None
    classes: Sizes | None = None
    other_classes: Sizes | None = None
    """For classes that do not begin with the parent's, so that no output keeps its meaning."""

    @classmethod
    def between(cls, parent: Mapping[str, Any], current: DataInfo) -> "SizeChange":
        inputs = None
        old, new = list(parent.get("input_shape") or ()), list(current.input_shape or ())
        # Only a preprocessor with `inherit` promises to put new inputs last.
        if len(old) == len(new) == 1 and old[0] != new[0] and current.preprocess_methods.inherit:
            inputs = old[0], new[0]
        known = list(parent.get("classes", ()))
        classes = list(current.classes) if known else []
        if not classes or classes == known:
            return cls(inputs)
        sizes = len(known), len(classes)
        if classes[: len(known)] == known:
            return cls(inputs, sizes)
        # Mere numbers may well stand for the same classes as the other side's names.
        unnamed = [str(number) for number in range(len(known))] in (known, classes)
        return cls(inputs) if unnamed and sizes[0] == sizes[1] else cls(inputs, None, sizes)


def resize_weights(
    model: nn.Module, weights: Mapping[str, Any], change: SizeChange
) -> tuple[Mapping[str, Any], list[str]]:
    """The weights to load, and messages on them. A tensor that cannot be extended is reset."""
    if change == SizeChange():
        return weights, []
    fresh_weights = {
        key: value
        for key, value in model.state_dict().items()
        if isinstance(weights.get(key), Tensor) and not is_lazy(value)
    }
    mismatched = [key for key, value in fresh_weights.items() if value.shape != weights[key].shape]
    if change.other_classes and len(set(change.other_classes)) == 1:
        mismatched += _output_layer(fresh_weights, change.other_classes[0])
    result: Any = copy.copy(weights)
    extended: list[str] = []
    reset: list[str] = []
    for key in dict.fromkeys(mismatched):
        longer = _extended(weights[key], fresh_weights[key], change)
        result[key] = fresh_weights[key] if longer is None else longer
        (reset if longer is None else extended).append(key)
    matrices = [key for key, value in fresh_weights.items() if value.ndim > 1]
    if set(matrices) <= set(reset) and not change.other_classes:
        return weights, []  # No weight would be left, so this is another model.

    lines = []
    if extended:
        lines.append(f"the known inputs and classes keep their weights in {first_few(extended)}.")
    if reset:
        lines.append(f"these do not match the parent's and are reset: {first_few(reset)}.")
    return result, lines


def _extended(old: Tensor, fresh: Tensor, change: SizeChange) -> Tensor | None:
    if old.ndim != fresh.ndim or old.shape == fresh.shape:
        return None
    result = fresh.clone()
    for axis, sizes in enumerate(zip(old.shape, fresh.shape, strict=True)):
        if sizes[0] != sizes[1]:
            if sizes not in (change.inputs, change.classes) or sizes[0] > sizes[1]:
                return None
            if axis and sizes == change.inputs:
                # New inputs get zero weights, so the model starts with the parent's predictions.
                result.narrow(axis, sizes[0], sizes[1] - sizes[0]).zero_()
    result[tuple(map(slice, old.shape))] = old
    return result


def _output_layer(fresh_weights: Mapping[str, Tensor], classes: int) -> list[str]:
    """The last layer that has a row of weights for each class."""
    for key in reversed(list(fresh_weights)):
        if fresh_weights[key].ndim > 1 and len(fresh_weights[key]) == classes:
            layer = key.rpartition(".")[0]
            return [name for name in fresh_weights if name.rpartition(".")[0] == layer]
    return []
