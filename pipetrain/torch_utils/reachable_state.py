"""Undoes what a trial call of a component changes, such as a step counter or a queue of outputs."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain.torch_utils.own_generators import OwnGenerators

_MAX_DEPTH = 5
_MAX_ITEMS = 100
_MAX_TENSOR_SIZE = 2**22
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def restore_later(component: Any, undo: ExitStack) -> None:
    """Make `undo` restore the component's attributes, closures and globals, and what they hold.

    The search does not enter the objects of installed libraries.
    """
    waiting, seen = deque([(component, 0)]), dict[int, Any]()
    while waiting:
        value, depth = waiting.popleft()
        if id(value) not in seen and depth <= _MAX_DEPTH:
            seen[id(value)] = value
            if isinstance(value, nn.Module):
                waiting.extendleft((layer, depth) for layer in value.children())
            waiting.extend((held, depth + 1) for held in _save(value, value is component, undo))


def _save(value: Any, is_component: bool, undo: ExitStack) -> Iterable[Any]:
    """Register the value's restoration, and return the objects that it holds."""
    if isinstance(value, FunctionType):
        return _save_variables(value, undo)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, _GENERATORS):
        undo.enter_context(OwnGenerators([value]).forked())
    elif type(value) is Tensor:
        # A larger tensor, outside a module, is data that is only looked up.
        if value.numel() <= _MAX_TENSOR_SIZE:
            _save_tensor(value, undo)
    elif isinstance(value, dict):
        undo.callback(_refill_dict, value, dict(value))
        return list(islice(value.values(), _MAX_ITEMS))
    elif type(value) in (list, deque, tuple):
        undo.callback(_refill_sequence, value, list(value))
        return list(islice(value, _MAX_ITEMS))
    elif (
        is_component
        or isinstance(value, nn.Module | SimpleNamespace)
        or _is_users_class(type(value))
    ):
        return _save_attributes(value, undo)
    return ()


def _save_attributes(holder: Any, undo: ExitStack) -> Iterator[Any]:
    attributes = getattr(holder, "__dict__", {})
    buffers = attributes.get("_buffers")  # TorchScript's are no dict.
    for names in (attributes, buffers if isinstance(buffers, dict) else {}):
        undo.callback(_refill_dict, names, dict(names))
        for value in names.values():
            if type(value) is Tensor:
                _save_tensor(value, undo)
            elif value is not buffers:
                yield value
    for kind in filter(_is_users_class, holder.__class__.__mro__):
        methods = (member for name, member in vars(kind).items() if name != "__init__")
        yield from filter(inspect.isfunction, methods)


def _save_variables(function: FunctionType, undo: ExitStack) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
            yield cell.cell_contents
    names = function.__globals__
    if _is_users_module(str(names.get("__name__"))):
        for name in names.keys() & function.__code__.co_names:
            undo.callback(names.__setitem__, name, names[name])
            yield names[name]
        yield from _save_attributes(function, undo)


def _save_tensor(tensor: Tensor, undo: ExitStack) -> None:
    def restore(saved: Tensor) -> None:
        # An unchanged tensor may be mapped from a read-only file.
        if not ((tensor == saved) | (saved != saved)).all():
            tensor.data.copy_(saved)

    if tensor.layout == torch.strided and tensor.is_contiguous() and not tensor.is_meta:
        undo.callback(restore, tensor.detach().clone())


def _refill_dict(names: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if _differ(names, saved) or _differ(names.values(), saved.values()):
        names.clear()
        names.update(saved)


def _refill_sequence(items: Any, saved: list[Any]) -> None:
    if _differ(items, saved):
        items.clear()
        items.extend(saved)


def _differ(now: Iterable[Any], before: Iterable[Any]) -> bool:
    return list(map(id, now)) != list(map(id, before))


def is_users_code(value: Any) -> bool:
    """Whether the user wrote this function, or this object's class."""
    return _is_users_class(value if isinstance(value, FunctionType | type) else type(value))


def _is_users_class(kind: type | FunctionType) -> bool:
    return _is_users_module(str(kind.__module__))


def _is_users_module(module: str) -> bool:
    """Whether the module is from neither the standard library, pipetrain nor an installed one."""
    path = str(getattr(sys.modules.get(module), "__file__", ""))
    package = module.partition(".")[0]
    is_installed = "site-packages" in path or "dist-packages" in path
    return not (is_installed or package in sys.stdlib_module_names or package == "pipetrain")
