"""Detects what a run's code sets on a dataset or a sampler, such as a curriculum's stage.

Workers must then restart, and a resume must set the value again. Changes made by reading a sample
are ignored: they are caches or open files, and restoring half of one would give wrong samples.
"""

import copy
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from operator import is_
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain.torch_utils import compat

AttributePath = tuple[Any, ...]
"""The name of a watched object, and the attributes and keys that lead on from it."""
Values = dict[AttributePath, tuple[Literal["plain", "moved", "object", "opaque"], Any]]
"""By path: a copy of a "plain" value, the first path of an object that has "moved", or a type's
name. The contents of an "object" have entries too. An "opaque" object cannot be described."""

_MAX_DEPTH = 7
_MAX_CONTAINERS = 300
_MAX_ITEMS = 32
_MAX_BYTES = 2**23
_SCALARS = {NoneType, bool, int, float, str, bytes}
_MODULE_INTERNALS = set(vars(nn.Module())) - {"_modules", "_buffers", "training"}
_KNOWN_BY_NAME = FunctionType | BuiltinFunctionType | type | Enum | torch.dtype
_ABSENT = object()


class AttributeChanges:
    """Keeps a shallow copy of each object reachable from the watched ones, to compare with."""

    def __init__(self) -> None:
        self.originals: Values = {}
        """The plain values that the changed paths held at first, where those are known."""
        self._roots: dict[str, Any] = {}
        self._containers: list[tuple[AttributePath, Any, dict[Any, Any]]] = []
        self._digests_seen: dict[AttributePath, Any] = {}
        self._first_objects: dict[AttributePath, Any] = {}
        self._changed: dict[AttributePath, bool] = {}
        """For each changed path, whether this process saw the change, and did not only load it."""
        self._changed_by_reading: set[AttributePath] = set()
        self._has_read = False

    def watch(self, name: str, root: Any) -> None:
        self.detect()
        self._roots[name] = root
        self._rescan()
        for path, _, contents in self._containers:
            if path[0] == name:
                self._first_objects |= {
                    (*path, key): value for key, value in contents.items() if _is_object(value)
                }

    def detect(self, in_place: bool = True, plain_only: bool = False) -> bool:
        """Whether anything changed since the last call. Finding changes `in_place` costs more."""
        changed = dict(self._assigned())
        if in_place:
            before, self._digests_seen = self._digests_seen, self._digests()
            if not self._has_read:
                differ = (
                    where
                    for where, digest in self._digests_seen.items()
                    if before.get(where, digest) != digest
                )
                changed = dict.fromkeys(differ, _ABSENT) | changed
            self._has_read = False
        for path, old in changed.items():
            if path in self._changed_by_reading or (
                plain_only and _is_object(self._value_at(path))
            ):
                continue
            if path not in self._changed:
                with suppress(TypeError):
                    self.originals[path] = "plain", _plain_copy(old)
            self._changed[path] = True
        if changed:
            self._containers = list(_walk(self._roots))
            self._digests_seen = self._digests() if in_place else self._digests_seen
        return bool(changed)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Paths that change in this block belong to the dataset, and are ignored from then on."""
        self.detect(in_place=False)
        try:
            yield
        finally:
            self._has_read = True
            if changed := dict(self._assigned()):
                self._changed_by_reading.update(changed)
                for path in changed:
                    self._changed.pop(path, None)
                    self.originals.pop(path, None)
                self._containers = list(_walk(self._roots))

    def values(self) -> Values:
        """The current values at the paths that have changed."""
        self.detect()
        values: Values = {}
        moved = (
            {id(original): first_path for first_path, original in self._first_objects.items()}
            if self._changed
            else {}
        )
        for path in self._changed:
            if (value := self._value_at(path)) is not _ABSENT:
                try:
                    values |= _described(path, value, moved)
                except TypeError:
                    values[path] = "opaque", _type_name(value)
        return values

    def load(self, values: Values) -> dict[AttributePath, str]:
        """Restores `values`, without constructing any object.

        Returns the paths whose objects could not be restored, with their types' names.
        """
        self.detect()
        unrestored = {}
        for path in sorted(values, key=len):
            (tag, value), container, current = (
                values[path],
                self._value_at(path[:-1]),
                self._value_at(path),
            )
            is_inside = any(path[:end] in unrestored for end in range(len(path)))
            if container is _ABSENT or is_inside or path in self._changed_by_reading:
                continue
            if tag == "plain":
                _put(container, path[-1], current, _plain_copy(value))
            elif tag == "moved":
                _put(container, path[-1], current, self._first_objects.get(value, current))
            elif tag == "opaque" or _type_name(current) != value:
                unrestored[path] = value
            elif not isinstance(current, _KNOWN_BY_NAME):
                # A copy, since another split may share the object.
                _put(container, path[-1], current, _shallow_copy(current))
            self._changed.setdefault(path, False)
        self._rescan()
        return unrestored

    def was_set_again(self, path: AttributePath, type_name: str | None) -> bool:
        """Whether this process has itself set the path, to an object of that type if given."""
        self.detect()
        is_set = any(self._changed.get(path[: end + 1]) for end in range(len(path)))
        return is_set and type_name in (None, _type_name(self._value_at(path)))

    def reaches(self, is_wanted: Callable[[Any], bool]) -> bool:
        return any(
            is_wanted(value) for *_, contents in self._containers for value in contents.values()
        )

    def _assigned(self) -> Iterator[tuple[AttributePath, Any]]:
        """The paths that have been assigned to, each with its old value."""
        for path, container, old in self._containers:
            new = _contents_of(container)
            if len(new) == len(old) and all(map(is_, new.values(), old.values())):
                continue
            if isinstance(container, list) and len(new) != len(old):
                yield path, list(old.values())
                continue
            for key, value in new.items():
                before = old.get(key, getattr(type(container), str(key), _ABSENT))
                is_scalar = type(value) in _SCALARS and type(before) is type(value)
                if not (value is before or (is_scalar and value == before)):
                    yield (*path, key), before

    def _rescan(self) -> None:
        self._containers = list(_walk(self._roots))
        self._digests_seen = self._digests()

    def _digests(self) -> dict[AttributePath, Any]:
        return {
            (*path, key): digest
            for path, _, contents in self._containers
            for key, value in contents.items()
            if (digest := _digest(value)) is not None
        }

    def _value_at(self, path: AttributePath) -> Any:
        value = self._roots.get(path[0], _ABSENT)
        for key in path[1:]:
            value = _ABSENT if value is _ABSENT else _contents_of(value).get(key, _ABSENT)
        return value


def _walk(roots: Mapping[str, Any]) -> Iterator[tuple[AttributePath, Any, dict[Any, Any]]]:
    waiting = deque[tuple[AttributePath, Any]](((name,), root) for name, root in roots.items())
    seen = set[int]()
    while waiting and len(seen) < _MAX_CONTAINERS:
        path, value = waiting.popleft()
        if id(value) not in seen and len(path) <= _MAX_DEPTH and _is_container(value):
            seen.add(id(value))
            contents = _contents_of(value)
            yield path, value, contents
            waiting.extend(((*path, key), item) for key, item in contents.items())


def _is_container(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return len(value) <= _MAX_ITEMS
    if type(value) in _SCALARS or isinstance(value, Tensor | FunctionType | ModuleType | Enum):
        return False
    if isinstance(value, type):
        return value.__module__.partition(".")[0] not in ("torch", "torchvision", "builtins")
    if not isinstance(attributes := getattr(value, "__dict__", None), dict) or _is_model(value):
        return False
    # Any other object that holds a model, such as a trainer, would lead to the whole run.
    is_data = callable(value) or isinstance(value, Iterable | Sized)
    return is_data or not any(map(_is_model, attributes.values()))


def _is_model(value: Any) -> bool:
    """A model is not watched, since the checkpoint has its state already."""
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _contents_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    if isinstance(container, dict):
        return {key: value for key, value in container.items() if type(key) in _SCALARS}
    if isinstance(container, MethodType):
        return {"__self__": container.__self__}
    if isinstance(container, partial):
        return {"func": container.func, "args": container.args, "keywords": container.keywords}
    attributes = getattr(container, "__dict__", {})
    if isinstance(container, type):
        return {
            key: value
            for key, value in attributes.items()
            if type(value) in _SCALARS and key[:1] != "_"
        }
    if isinstance(container, nn.Module):
        return {key: value for key, value in attributes.items() if key not in _MODULE_INTERNALS}
    return {**attributes, "__class__": type(container)}


def _digest(value: Any) -> Any:
    """A value that a change in place alters. None if it is compared item by item, or not at all."""
    if isinstance(value, Tensor):
        return compat.version_counter(value)
    if type(value) is np.ndarray and value.nbytes <= _MAX_BYTES:
        return zlib.crc32(value.tobytes())
    if isinstance(value, set) or (isinstance(value, list | dict) and len(value) > _MAX_ITEMS):
        return hash(tuple(map(id, value.values() if isinstance(value, dict) else value)))
    return None


def _described(path: AttributePath, value: Any, moved: Mapping[int, AttributePath]) -> Values:
    """Raises TypeError if the value cannot be described."""
    with suppress(TypeError):
        return {path: ("plain", _plain_copy(value))}
    if id(value) in moved:
        return {path: ("moved", moved[id(value)])}
    values: Values = {path: ("object", _type_name(value))}
    if isinstance(value, _KNOWN_BY_NAME) and not getattr(value, "__closure__", None):
        return values
    if not _is_container(value) or len(path) > 2 * _MAX_DEPTH:
        raise TypeError
    for key, item in _contents_of(value).items():
        values |= {} if key == "__class__" else _described((*path, key), item, moved)
    return values


def _is_object(value: Any) -> bool:
    """Neither a plain value nor a container."""
    plain = (Tensor, np.ndarray, np.generic, PurePath, list, tuple, set, dict)
    return not (type(value) in _SCALARS or isinstance(value, plain))


def _plain_copy(value: Any) -> Any:
    if type(value) in _SCALARS or isinstance(value, PurePath):
        return value
    if type(value) in (list, tuple, set):
        return type(value)(map(_plain_copy, value))
    if type(value) is dict:
        return dict(map(_plain_copy, value.items()))
    if isinstance(value, Tensor):
        return value.detach().clone()
    is_numpys = type(value) is np.ndarray or isinstance(value, np.generic)
    if is_numpys and value.dtype.kind in "biufcU":
        return value.copy()
    raise TypeError


def _type_name(value: Any) -> str:
    if isinstance(value, Enum | torch.dtype):
        return str(value)
    if isinstance(value, FunctionType | BuiltinFunctionType | MethodType | type):
        return value.__qualname__
    size = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return type(value).__qualname__ + size


def _shallow_copy(value: Any) -> Any:
    if isinstance(value, partial):
        return partial(value.func, *value.args, **value.keywords)
    return copy.copy(value)


def _put(container: Any, key: Any, old: Any, new: Any) -> None:
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.is_shared():
        with suppress(RuntimeError):  # Workers see a shared tensor only if it is changed in place.
            new = old.copy_(new)
    if isinstance(container, list | dict):
        with suppress(IndexError):
            container[key] = new
    elif isinstance(container, type):
        setattr(container, key, new)
    elif hasattr(container, "__dict__") and not isinstance(container, partial | MethodType):
        vars(container)[key] = new
