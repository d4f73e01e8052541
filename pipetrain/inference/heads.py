"""The parts of a model's output that its task says nothing about, such as a second head."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from pipetrain.api.task import Task
from pipetrain.torch_utils import nested

_MOST_COLUMNS = 10_000

Heads = dict[str, Any]
"""By name, one sample's tensors, numbers and texts."""


class OtherHeads:
    """Cuts them up by sample. `model` gives the output for a batch's input."""

    def __init__(self, model: Callable[[Any], Any]) -> None:
        self._model = model
        self._are_batch_first: bool | None = None

    def __call__(self, task: Task, inputs: Any, output: Any, size: int) -> list[Heads]:
        heads = _other_parts(task, output)
        if not heads:
            return [{}] * size
        if size == 1:
            return [_of_lone_sample(heads)]

        def alone(row: int) -> Heads:
            one = self._model(nested.cut(inputs, slice(row, row + 1), size))
            return _of_lone_sample(_other_parts(task, one))

        if all(isinstance(it, Tensor) and it.shape[:1] == (size,) for it in heads.values()):
            rows = [{name: it[row] for name, it in heads.items()} for row in range(size)]
            if self._are_batch_first is None:  # A first axis may have that length by chance.
                self._are_batch_first = _shapes(alone(0)) == _shapes(rows[0])
            if self._are_batch_first:
                return rows
        # Such as a mean over the batch, or an RNN's state, which has its layers first.
        return [alone(row) for row in range(size)]


def as_columns(heads: Heads, taken: Mapping[str, Any]) -> dict[str, Any]:
    """`NAME` for one value, and `NAME_0`, `NAME_1` and so on for several."""
    columns: dict[str, Any] = {}
    for name, value in heads.items():
        cells = dict(_cells(name, value))
        while any(it in taken or it in columns or it in ("name", "problem") for it in cells):
            cells = {f"output_{column}": cell for column, cell in cells.items()}
        columns |= cells
    return columns


def as_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_short = value.is_floating_point() and value.itemsize < 4  # NumPy has no bfloat16.
    return (value.float() if is_short else value).detach().to_dense().cpu().numpy()


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    array = as_array(value)
    if not isinstance(value, Tensor):
        yield name, value
    elif array.size == 1:
        yield name, array.flat[0]
    elif array.size <= _MOST_COLUMNS:
        yield from ((f"{name}_{at}", cell) for at, cell in enumerate(array.flat))
    else:
        yield name, json.dumps(array.tolist(), default=str)


def _other_parts(task: Task, output: Any) -> Heads:
    if isinstance(output, Tensor) or (main := task.main_output(output)) is output:
        return {}
    used = {id(tensor) for tensor in nested.tensors_in(main)}
    is_container = isinstance(output, Mapping | tuple | list) or dataclasses.is_dataclass(output)
    parts = _leaves("", output if is_container else getattr(output, "__dict__", {}))
    return {name: part for name, part in parts if id(part) not in used}


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | int | float | str):
        yield name, value
    for own_name, item in named_parts(name, value):
        yield from _leaves(own_name, item)


def named_parts(name: str, value: Any) -> list[tuple[str, Any]]:
    """What a container holds. Anything else has none."""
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
        items = {it.name: getattr(value, it.name, None) for it in dataclasses.fields(value)}
    return [(f"{name}_{key}" if name else str(key), item) for key, item in items.items()]


def _of_lone_sample(heads: Heads) -> Heads:
    return {name: it.squeeze(0) if isinstance(it, Tensor) else it for name, it in heads.items()}


def _shapes(heads: Heads) -> dict[str, Any]:
    return {name: it.shape if isinstance(it, Tensor) else None for name, it in heads.items()}
