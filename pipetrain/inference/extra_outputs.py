"""The parts of a model's output that its task does not use, such as a second head's."""

import dataclasses
import json
from collections.abc import Callable, Container, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.api.task import Task
from pipetrain.torch_utils import nested

_MAX_COLUMNS = 10_000
_RESERVED_COLUMNS = ("name", "problem")

NamedValues = dict[str, Any]
"""Tensors, numbers and texts, by name."""


class ExtraOutputs:
    """Splits those parts by sample, and remembers whether their first axis is the batch's."""

    def __init__(self) -> None:
        self._are_batch_first: bool | None = None

    def by_sample(
        self, task: Task, forward: Callable[[Any], Any], batch: Batch, output: Any
    ) -> list[NamedValues]:
        """`output` is `forward(batch.input)`. Parts that cannot be split are computed again."""
        extras, size = _unused_parts(task, output), batch.size
        if not extras:
            return [{}] * size
        if size == 1:
            return [_without_batch_axis(extras)]

        def computed_alone(row: int) -> NamedValues:
            sample = nested.cut(batch.input, slice(row, row + 1), size)
            return _without_batch_axis(_unused_parts(task, forward(sample)))

        if all(isinstance(part, Tensor) and part.shape[:1] == (size,) for part in extras.values()):
            rows = [{name: part[row] for name, part in extras.items()} for row in range(size)]
            if self._are_batch_first is None:  # A first axis may have that length by chance.
                self._are_batch_first = _shapes(computed_alone(0)) == _shapes(rows[0])
            if self._are_batch_first:
                return rows
        # Such as a mean over the batch, or an RNN's state, whose first axis is its layers.
        return [computed_alone(row) for row in range(size)]


def as_columns(values: NamedValues, taken: Container[str] = ()) -> dict[str, Any]:
    """The column `NAME` for a single value, and `NAME_0`, `NAME_1` and so on for several.

    Columns whose names are taken get the prefix `output_`.
    """
    columns: dict[str, Any] = {}
    for name, value in values.items():
        cells = dict(_cells(name, value))
        while any(key in taken or key in columns or key in _RESERVED_COLUMNS for key in cells):
            cells = {f"output_{column}": cell for column, cell in cells.items()}
        columns |= cells
    return columns


def as_array(value: Any) -> Any:
    """A tensor as a NumPy array. Any other value is returned as it is."""
    if not isinstance(value, Tensor):
        return value
    is_half = value.is_floating_point() and value.itemsize < 4  # NumPy has no bfloat16.
    return (value.float() if is_half else value).detach().to_dense().cpu().numpy()


def named_children(name: str, value: Any) -> list[tuple[str, Any]]:
    """A container's items, each named `NAME_KEY`. Any other value has none."""
    items: Mapping[Any, Any] = {}
    if isinstance(value, Mapping):
        items = value
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        items = value._asdict()
    elif isinstance(value, tuple | list):
        name, items = name or "output", dict(enumerate(value))
    elif isinstance(value, SimpleNamespace):
        items = vars(value)
    elif dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        items = {field.name: getattr(value, field.name, None) for field in fields}
    return [(f"{name}_{key}" if name else str(key), item) for key, item in items.items()]


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    array = as_array(value)
    if not isinstance(value, Tensor):
        yield name, value
    elif array.size == 1:
        yield name, array.flat[0]
    elif array.size <= _MAX_COLUMNS:
        yield from ((f"{name}_{index}", cell) for index, cell in enumerate(array.flat))
    else:
        yield name, json.dumps(array.tolist(), default=str)


def _unused_parts(task: Task, output: Any) -> NamedValues:
    if isinstance(output, Tensor) or (main := task.main_output(output)) is output:
        return {}
    used = {id(tensor) for tensor in nested.tensors_in(main)}
    is_container = isinstance(output, Mapping | tuple | list) or dataclasses.is_dataclass(output)
    parts = _leaves("", output if is_container else getattr(output, "__dict__", {}))
    return {name: part for name, part in parts if id(part) not in used}


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | int | float | str):
        yield name, value
    for child_name, child in named_children(name, value):
        yield from _leaves(child_name, child)


def _without_batch_axis(parts: NamedValues) -> NamedValues:
    return {
        name: part.squeeze(0) if isinstance(part, Tensor) else part for name, part in parts.items()
    }


def _shapes(parts: NamedValues) -> dict[str, Any]:
    return {name: part.shape if isinstance(part, Tensor) else None for name, part in parts.items()}
