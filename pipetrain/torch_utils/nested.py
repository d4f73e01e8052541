"""Inputs, targets and outputs: tensors inside any tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

HALF_TYPES = (torch.bfloat16, torch.float16)
_SCALAR_TYPES = frozenset({int, float, bool, str, type(None)})


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if _is_container(value):
        return rebuild(value, [map_tensors(function, item) for item in _items(value)])
    return value


def move_tensors(
    move: Callable[[Tensor], Tensor], value: Any, device: torch.device | None = None
) -> Any:
    """`map_tensors` for a change of device. Given `device`, other objects go by their own `to`."""
    if isinstance(value, Tensor):
        return move(value)
    if isinstance(value, PackedSequence):  # torch needs its lengths on the CPU.
        data, lengths, *orders = value
        return rebuild(value, [move(data), lengths, *map_tensors(move, orders)])
    if _is_container(value):
        return rebuild(value, [move_tensors(move, item, device) for item in _items(value)])
    return value.to(device) if device and callable(getattr(value, "to", None)) else value


def detached(value: Any) -> Any:
    return map_tensors(Tensor.detach, value)


def widened(value: Any) -> Any:
    """Cast 16-bit floats to float32."""
    return map_tensors(
        lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor, value
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_floats(value: Any, dtype: torch.dtype) -> Any:
    """Cast floating-point tensors to `dtype`, and complex ones to the nearest complex type."""
    complex_dtype = torch.promote_types(dtype, torch.complex64)

    def converted(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return tensor.to(complex_dtype)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return map_tensors(converted, value)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors at any depth, in the order in which `map_tensors` visits them."""
    if isinstance(value, Tensor):
        return [value]
    if _is_container(value):
        return [tensor for item in _items(value) for tensor in tensors_in(item)]
    return []


def cut(value: Any, rows: slice | list[int], size: int, axis: int = 0) -> Any:
    """Select `rows` of `size` samples in a value that has no `Layout`, such as a model's output."""
    if isinstance(value, Tensor):
        dim = next((dim for dim in (axis, 0) if value.shape[dim : dim + 1] == (size,)), None)
        return value if dim is None else take(value, rows, dim)
    if _is_list_of_samples(value, size):
        return select_items(value, rows)
    if _is_container(value):
        return rebuild(value, [cut(item, rows, size, axis) for item in _items(value)])
    return value


def take(values: Any, rows: slice | list[int] | Tensor, axis: int = 0) -> Any:
    """Index an array or tensor along `axis`. This also works for sparse tensors."""
    if not is_sparse(values):
        return values[(slice(None),) * axis + (rows,)]
    indices = torch.arange(values.shape[axis], device=values.device)[rows]
    taken = values.to_sparse_coo().index_select(axis, indices).coalesce()
    return taken.to_sparse(layout=values.layout)


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout not in (torch.strided, torch.jagged)


def stored_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse tensor. A dense tensor is returned as it is."""
    return tensor.detach().to_sparse_coo().coalesce().values() if is_sparse(tensor) else tensor


def equal(first: Tensor, second: Tensor) -> bool:
    """As `torch.equal`, which takes no sparse tensors."""
    if is_sparse(first) and is_sparse(second) and first.shape == second.shape:
        # Repeated entries are added up first, or their difference could round to more than 0.
        difference = first.to_sparse_coo().coalesce() - second.to_sparse_coo().coalesce()
        return not stored_values(difference).any()
    return torch.equal(first, second)


def select_items(items: Sequence[Any], rows: slice | list[int]) -> Sequence[Any]:
    return items[rows] if isinstance(rows, slice) else [items[row] for row in rows]


def join(parts: Sequence[Any], sizes: Sequence[int], axis: int, has_lists: bool) -> Any:
    """Concatenate the outputs of micro-batches. A value with no sample axis comes from the last.

    `axis` is the batch's sample axis, and `has_lists` says that the batch holds lists of samples.
    """
    last, pairs = parts[-1], list(zip(parts, sizes, strict=True))
    if isinstance(last, Tensor):
        if any(size > 1 and not part.ndim for part, size in pairs):
            return last
        # A model that ends in squeeze() has dropped the axis from parts of one sample.
        ndim = max(part.ndim for part in parts)
        if max(sizes) == 1 and last.ndim < 2 and last.shape != (1,):
            ndim += 1
        unsqueezed = [
            part if part.ndim == ndim else part.unsqueeze(min(axis, part.ndim)) for part in parts
        ]
        fits = all(
            part.shape[axis : axis + 1] == (size,)
            for part, size in zip(unsqueezed, sizes, strict=True)
        )
        return torch.cat(unsqueezed, axis if fits else 0)
    is_list = has_lists and all(type(part) is list and len(part) == size for part, size in pairs)
    if is_list or all(map(_is_list_of_samples, parts, sizes)):
        return [sample for part in parts for sample in part]
    if _is_container(last):
        columns = zip(*map(_items, parts), strict=True)
        return rebuild(last, [join(column, sizes, axis, has_lists) for column in columns])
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


def _is_container(value: Any) -> bool:
    if type(value) in _SCALAR_TYPES:  # For speed: a checkpoint holds thousands of these.
        return False
    return isinstance(value, Mapping | tuple | list) or bool(_fields(value))


def _fields(value: Any) -> list[str]:
    if isinstance(value, SimpleNamespace):
        return list(vars(value))
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    names = [field.name for field in dataclasses.fields(value)] if is_instance else []
    return [name for name in names if hasattr(value, name)]


def _items(container: Any) -> Any:
    if isinstance(container, tuple | list):
        return container
    if isinstance(container, Mapping):
        return container.values()
    return [getattr(container, name) for name in _fields(container)]


def rebuild(container: Any, items: list[Any]) -> Any:
    """A container of the same kind and keys, with these items."""
    if isinstance(container, UserDict):  # Such as a tokenizer's, whose attributes a model may use.
        changed = copy.copy(container)
        changed.update(zip(container, items, strict=True))
        return changed
    if isinstance(container, Mapping):
        return dict(zip(container, items, strict=True))
    if hasattr(container, "_make"):
        return container._make(items)
    if isinstance(container, tuple | list):
        return tuple(items) if isinstance(container, tuple) else items
    changed = copy.copy(container)
    for name, item in zip(_fields(container), items, strict=True):
        object.__setattr__(changed, name, item)  # Also where the dataclass is frozen.
    return changed
