"""Inputs, targets and outputs: tensors inside any tuples, lists and dicts."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping | tuple | list):
        return _like(value, [map_tensors(function, item) for item in _items(value)])
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def cut(value: Any, rows: slice, size: int) -> Any:
    """Some of the samples of a batch of `size`."""
    if isinstance(value, Tensor):
        return value[rows] if value.ndim and len(value) == size else value
    if _is_list_of_samples(value, size):
        return value[rows]
    if isinstance(value, Mapping | tuple | list):
        return _like(value, [cut(item, rows, size) for item in _items(value)])
    return value


def join(parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """The inverse of `cut`. What is not by sample is taken from the last part."""
    last = parts[-1]
    if isinstance(last, Tensor):
        return torch.cat(list(parts)) if last.ndim else last
    if all(map(_is_list_of_samples, parts, sizes)):
        return [sample for part in parts for sample in part]
    if isinstance(last, Mapping | tuple | list):
        columns = zip(*map(_items, parts), strict=True)
        return _like(last, [join(column, sizes) for column in columns])
    return last


def _is_list_of_samples(value: Any, size: int) -> bool:
    """Strings, or samples that could not be stacked, as opposed to a list of stacked fields."""
    return (
        isinstance(value, tuple | list)
        and len(value) == size
        and not all(
            (isinstance(item, Tensor) and item.shape[:1] == (size,))
            or (isinstance(item, tuple | list) and len(item) == size)
            for item in value
        )
    )


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container


def _like(container: Any, items: list[Any]) -> Any:
    if isinstance(container, UserDict):  # Such as a tokenizer's, whose attributes a model may use.
        changed = copy.copy(container)
        changed.update(zip(container, items, strict=True))
        return changed
    if isinstance(container, Mapping):
        return dict(zip(container, items, strict=True))
    if hasattr(container, "_make"):
        return container._make(items)
    return tuple(items) if isinstance(container, tuple) else items
