"""Notices what a run's own code sets on a dataset or a sampler, such as a curriculum's stage.

Workers must then start again, and a resume must set it again. What reading a sample changes is
left out: it is a cache or an open file, and half of one would give wrong samples.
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

Place = tuple[Any, ...]
"""The name of a watched object, and the attributes and keys that lead on from it."""
Values = dict[Place, tuple[Literal["plain", "moved", "object", "opaque"], Any]]
"""A copy of a plain value, the place where an object was at first, or else an object's type.

What an "object" holds has entries of its own. An "opaque" one cannot be described.
"""

_DEEPEST = 7
_MOST_HOLDERS = 300
_MOST_ITEMS = 32
_MOST_BYTES = 2**23
_SCALARS = {NoneType, bool, int, float, str, bytes}
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"_modules", "_buffers", "training"}
_KNOWN_BY_NAME = FunctionType | BuiltinFunctionType | type | Enum | torch.dtype
_ABSENT = object()


class AttributeChanges:
    """Keeps a shallow copy of each object within reach of the watched ones, to compare with."""

    def __init__(self) -> None:
        self.originals: Values = {}
        """The plain values that changed places held at first, where they are known."""
        self._roots: dict[str, Any] = {}
        self._holders: list[tuple[Place, Any, dict[Any, Any]]] = []
        self._contents: dict[Place, Any] = {}
        self._first_objects: dict[Place, Any] = {}
        self._changed: dict[Place, bool] = {}
        """Whether this process saw it change, and did not only load it."""
        self._of_reading: set[Place] = set()
        self._has_read = False

    def watch(self, name: str, root: Any) -> None:
        self.note()
        self._roots[name] = root
        self._look_again()
        for place, _, held in self._holders:
            if place[0] == name:
                self._first_objects |= {(*place, k): it for k, it in held.items() if _is_object(it)}

    def note(self, in_place: bool = True, plain_only: bool = False) -> bool:
        """Whether anything was changed since the last look. Changes `in_place` cost more to see."""
        found = dict(self._assigned())
        if in_place:
            before, self._contents = self._contents, self._digests()
            if not self._has_read:
                differ = (at for at, now in self._contents.items() if before.get(at, now) != now)
                found = dict.fromkeys(differ, _ABSENT) | found
            self._has_read = False
        for place, old in found.items():
            if place in self._of_reading or (plain_only and _is_object(self._at(place))):
                continue
            if place not in self._changed:
                with suppress(TypeError):
                    self.originals[place] = "plain", _plain_copy(old)
            self._changed[place] = True
        if found:
            self._holders = list(_walk(self._roots))
            self._contents = self._digests() if in_place else self._contents
        return bool(found)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """What changes in this block is the dataset's own business, whoever changes it later."""
        self.note(in_place=False)
        try:
            yield
        finally:
            self._has_read = True
            if found := dict(self._assigned()):
                self._of_reading.update(found)
                for place in found:
                    self._changed.pop(place, None)
                    self.originals.pop(place, None)
                self._holders = list(_walk(self._roots))

    def values(self) -> Values:
        """Of the places that have changed."""
        self.note()
        found: Values = {}
        moved = {id(it): at for at, it in self._first_objects.items()} if self._changed else {}
        for place in self._changed:
            if (value := self._at(place)) is not _ABSENT:
                try:
                    found |= _described(place, value, moved)
                except TypeError:
                    found[place] = "opaque", _kind(value)
        return found

    def load(self, values: Values) -> dict[Place, str]:
        """Gives the places whose objects it cannot set, with their types. It calls no class."""
        self.note()
        unmet = {}
        for place in sorted(values, key=len):
            (tag, value), holder, now = values[place], self._at(place[:-1]), self._at(place)
            is_inside = any(place[:end] in unmet for end in range(len(place)))
            if holder is _ABSENT or is_inside or place in self._of_reading:
                continue
            if tag == "plain":
                _put(holder, place[-1], now, _plain_copy(value))
            elif tag == "moved":
                _put(holder, place[-1], now, self._first_objects.get(value, now))
            elif tag == "opaque" or _kind(now) != value:
                unmet[place] = value
            elif not isinstance(now, _KNOWN_BY_NAME):
                _put(holder, place[-1], now, _shallow_copy(now))  # Another split may share it.
            self._changed.setdefault(place, False)
        self._look_again()
        return unmet

    def was_set_again(self, place: Place, kind: str | None) -> bool:
        """Whether this process has itself set the place, to an object of that type if given."""
        self.note()
        is_set = any(self._changed.get(place[: end + 1]) for end in range(len(place)))
        return is_set and kind in (None, _kind(self._at(place)))

    def reaches(self, is_wanted: Callable[[Any], bool]) -> bool:
        return any(is_wanted(value) for *_, held in self._holders for value in held.values())

    def _assigned(self) -> Iterator[tuple[Place, Any]]:
        """Each with its old value."""
        for place, holder, old in self._holders:
            new = _held_by(holder)
            if len(new) == len(old) and all(map(is_, new.values(), old.values())):
                continue
            if isinstance(holder, list) and len(new) != len(old):
                yield place, list(old.values())
                continue
            for key, value in new.items():
                before = old.get(key, getattr(type(holder), str(key), _ABSENT))
                is_scalar = type(value) in _SCALARS and type(before) is type(value)
                if not (value is before or (is_scalar and value == before)):
                    yield (*place, key), before

    def _look_again(self) -> None:
        self._holders = list(_walk(self._roots))
        self._contents = self._digests()

    def _digests(self) -> dict[Place, Any]:
        return {
            (*place, key): digest
            for place, _, held in self._holders
            for key, value in held.items()
            if (digest := _digest(value)) is not None
        }

    def _at(self, place: Place) -> Any:
        value = self._roots.get(place[0], _ABSENT)
        for key in place[1:]:
            value = _ABSENT if value is _ABSENT else _held_by(value).get(key, _ABSENT)
        return value


def _walk(roots: Mapping[str, Any]) -> Iterator[tuple[Place, Any, dict[Any, Any]]]:
    waiting = deque[tuple[Place, Any]](((name,), root) for name, root in roots.items())
    seen = set[int]()
    while waiting and len(seen) < _MOST_HOLDERS:
        place, value = waiting.popleft()
        if id(value) not in seen and len(place) <= _DEEPEST and _is_holder(value):
            seen.add(id(value))
            held = _held_by(value)
            yield place, value, held
            waiting.extend(((*place, key), item) for key, item in held.items())


def _is_holder(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return len(value) <= _MOST_ITEMS
    if type(value) in _SCALARS or isinstance(value, Tensor | FunctionType | ModuleType | Enum):
        return False
    if isinstance(value, type):
        return value.__module__.partition(".")[0] not in ("torch", "torchvision", "builtins")
    if not isinstance(held := getattr(value, "__dict__", None), dict) or _is_model(value):
        return False
    # Anything else that holds a model, as a trainer does, leads to the whole run.
    is_data = callable(value) or isinstance(value, Iterable | Sized)
    return is_data or not any(map(_is_model, held.values()))


def _is_model(value: Any) -> bool:
    """It is in the checkpoint already."""
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _held_by(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    if isinstance(holder, dict):
        return {key: value for key, value in holder.items() if type(key) in _SCALARS}
    if isinstance(holder, MethodType):
        return {"__self__": holder.__self__}
    if isinstance(holder, partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    held = getattr(holder, "__dict__", {})
    if isinstance(holder, type):
        return {key: it for key, it in held.items() if type(it) in _SCALARS and key[:1] != "_"}
    if isinstance(holder, nn.Module):
        return {key: value for key, value in held.items() if key not in _OF_EVERY_MODULE}
    return {**held, "__class__": type(holder)}


def _digest(value: Any) -> Any:
    """It differs after a change in place. None for what is compared item by item, or not at all."""
    if isinstance(value, Tensor):
        return compat.times_written(value)
    if type(value) is np.ndarray and value.nbytes <= _MOST_BYTES:
        return zlib.crc32(value.tobytes())
    if isinstance(value, set) or (isinstance(value, list | dict) and len(value) > _MOST_ITEMS):
        return hash(tuple(map(id, value.values() if isinstance(value, dict) else value)))
    return None


def _described(place: Place, value: Any, moved: Mapping[int, Place]) -> Values:
    """Raises TypeError if that cannot be done."""
    with suppress(TypeError):
        return {place: ("plain", _plain_copy(value))}
    if id(value) in moved:
        return {place: ("moved", moved[id(value)])}
    found: Values = {place: ("object", _kind(value))}
    if isinstance(value, _KNOWN_BY_NAME) and not getattr(value, "__closure__", None):
        return found
    if not _is_holder(value) or len(place) > 2 * _DEEPEST:
        raise TypeError
    for key, item in _held_by(value).items():
        found |= {} if key == "__class__" else _described((*place, key), item, moved)
    return found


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


def _kind(value: Any) -> str:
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


def _put(holder: Any, key: Any, old: Any, new: Any) -> None:
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.is_shared():
        with suppress(RuntimeError):  # Workers see it for as long as it keeps its shape.
            new = old.copy_(new)
    if isinstance(holder, list | dict):
        with suppress(IndexError):
            holder[key] = new
    elif isinstance(holder, type):
        setattr(holder, key, new)
    elif hasattr(holder, "__dict__") and not isinstance(holder, partial | MethodType):
        vars(holder)[key] = new
