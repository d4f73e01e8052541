"""Hashes the components' attributes, to find state that a checkpoint did not restore."""

import hashlib
import random
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pipetrain.api.data import DataInfo
from pipetrain.build.view import View
from pipetrain.torch_utils.compat import MODULE_CONTAINERS
from pipetrain.torch_utils.nested import stored_values
from pipetrain.training.state import RunState

_MAX_ITEMS = 256
_MAX_DEPTH = 40
_MAX_VALUES = 2**20


def attribute_digests(state: RunState) -> dict[str, str]:
    """A digest of each value that a component holds, by the component and the attribute's path."""
    components = state.parts.components
    # A component that another refers to is listed only under its own key.
    seen = set(map(id, [*components.values(), state.view.data.preprocess]))
    return {
        f"{component.label}: {path.lstrip('.')}": digest
        for component, built in components.items()
        if component.section not in ("reporters", "metrics", "optimizers")
        for path, digest in _leaves(built, "", seen, 0)
    }


def _leaves(value: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, bool | int | float | str | np.generic | None):
        yield path, repr(value)
    elif is_lazy(value):
        yield path, "lazy"
    elif isinstance(value, Tensor):
        head = stored_values(value).detach().flatten()[:_MAX_VALUES].cpu().contiguous()
        yield path, hashlib.sha256(head.view(torch.uint8).numpy().data).hexdigest()
    elif isinstance(value, np.ndarray):
        yield path, hashlib.sha256(value.flat[:_MAX_VALUES].tobytes()).hexdigest()
    elif isinstance(value, torch.Generator):
        yield from _leaves(value.get_state(), path, seen, depth)
    elif isinstance(value, np.random.Generator):
        yield path, repr(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        yield path, repr([np.asarray(part).tolist() for part in value.get_state()])
    elif isinstance(value, random.Random):
        yield path, repr(value.getstate())
    elif depth < _MAX_DEPTH and (depth == 0 or id(value) not in seen):
        seen.add(id(value))
        for name, item in _children(value):
            item_path = path if name in MODULE_CONTAINERS else f"{path}.{name}"
            yield from _leaves(item, item_path, seen, depth + 1)


def _children(value: Any) -> list[tuple[Any, Any]]:
    # `DataInfo` fills in lazily, and none of these is a component's state.
    if isinstance(value, View | DataInfo | ModuleType | type):
        return []
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [(name, cell.cell_contents) for name, cell in cells]
    if isinstance(value, Mapping):
        return list(islice(value.items(), _MAX_ITEMS))
    if isinstance(value, list | tuple | deque):
        return [("length", len(value)), *islice(enumerate(value), _MAX_ITEMS)]
    return list(getattr(value, "__dict__", {}).items())
