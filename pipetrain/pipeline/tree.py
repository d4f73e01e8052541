"""A pipeline as a tree in which every value remembers where it was written."""

import datetime
import enum
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any

from pipetrain.api.monitor import Monitor
from pipetrain.api.span import Span
from pipetrain.pipeline.lines import KeyPath
from pipetrain.pipeline.mistakes import Origin, PipelineError

MAX_DEPTH = 32
TOO_DEEP = f"tables and arrays are nested more than {MAX_DEPTH} deep"
MAX_VALUES = 1_000_000
LIVE = "<live>"
"""How a resolved pipeline's `use` begins where a Python object stood."""

_SCALARS = (str, numbers.Real, datetime.date, datetime.time, PurePath, Span, Monitor, enum.Enum)


@dataclass(frozen=True, eq=False)
class Live:
    """A Python object that TOML cannot hold."""

    object: Any

    def __str__(self) -> str:
        return f"{LIVE} {getattr(self.object, '__name__', type(self.object).__name__)}"


@dataclass(frozen=True, eq=False)
class Node:
    """One value of a pipeline, with the place where it was written."""

    value: Any
    """A dict or list of nodes, a TOML scalar, a `Live` or None."""
    origin: Origin
    text: str | None = None
    """What followed `=` in a `--set`. Until the option's type is known, `value` is a guess."""

    @property
    def table(self) -> dict[str, "Node"]:
        return self.value if isinstance(self.value, dict) else {}

    @cached_property
    def children(self) -> Mapping[str, "Node"]:
        """A table's entries, or an array's by position."""
        if isinstance(self.value, list):
            return {str(position): item for position, item in enumerate(self.value)}
        return self.table

    @property
    def is_component(self) -> bool:
        return isinstance(self.value, Live) or "use" in self.table

    @property
    def is_ref(self) -> bool:
        return "ref" in self.table and "use" not in self.table

    def nearest(self, key: str) -> "Node":
        """The node at a dotted key, or its closest ancestor."""
        node = self
        for name in key.split("."):
            if name not in node.children:
                break
            node = node.children[name]
        return node


def to_node(
    value: Any, origin: Origin, lines: Mapping[KeyPath, int] | None = None, path: KeyPath = ()
) -> Node:
    """The tree of a TOML or Python value."""
    if lines and path in lines:
        origin = replace(origin, line=lines[path])
    if len(path) > MAX_DEPTH:
        raise PipelineError(f"{origin}: {TOO_DEEP}")

    def branch(name: str | int, item: Any) -> Node:
        return to_node(item, origin.child(name), lines, (*path, name))

    if origin.key == "data" and _is_live_data(value):
        return Node(Live(value), origin)
    # Python values may share parts, as YAML's aliases do, and so stand for a far larger tree.
    if not path and lines is None and count_values(value) > MAX_VALUES:
        raise PipelineError(
            f"{origin}: has over {MAX_VALUES:,} values; pass data as an array or a dataset"
        )
    if isinstance(value, Mapping):
        return Node({str(name): branch(str(name), item) for name, item in value.items()}, origin)
    if _is_array(value) and not _is_list_of_samples(value):
        return Node([branch(position, item) for position, item in enumerate(value)], origin)
    return Node(_scalar(value), origin)


def count_values(value: Any) -> int:
    """The size of a node, or of a Python value's tree. A shared part counts at each use."""
    counted: dict[int, tuple[Any, int]] = {}

    def count(value: Any, depth: int) -> int:
        value = value.value if isinstance(value, Node) else value
        is_array = _is_array(value) and not _is_list_of_samples(value)
        if depth > MAX_DEPTH or not (is_array or isinstance(value, Mapping)):
            return 1
        if id(value) not in counted:
            counted[id(value)] = value, 0  # It may hold itself.
            items = value if is_array else value.values()
            counted[id(value)] = value, 1 + sum(count(item, depth + 1) for item in items)
        return counted[id(value)][1]

    return count(value, 0)


def as_toml_value(value: Any) -> Any:
    """A Python value as TOML holds it, or None if TOML cannot."""
    if isinstance(value, Mapping):
        table = {name: as_toml_value(item) for name, item in value.items()}
        fits = all(isinstance(name, str) for name in table) and None not in table.values()
        return table if fits else None
    if _is_array(value):
        items = [as_toml_value(item) for item in value]
        return None if None in items else items
    scalar = _scalar(value)
    is_nan = isinstance(scalar, float) and math.isnan(scalar)
    return None if is_nan or isinstance(scalar, Live) else scalar


def plain(node: Node) -> Any:
    """The value without its origins."""
    if isinstance(node.value, dict):
        return {name: plain(child) for name, child in node.value.items()}
    if isinstance(node.value, list):
        return [plain(child) for child in node.value]
    return node.value


def _scalar(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _scalar(value.value)
    if value is None or isinstance(value, bool | datetime.date | datetime.time):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, PurePath):
        return os.fspath(value)
    return str(value) if isinstance(value, str | Span | Monitor) else Live(value)


def _is_array(value: Any) -> bool:
    # A subclass, such as a named tuple, is passed on as a live object.
    return type(value) in (list, tuple)


def _is_list_of_samples(items: list[Any] | tuple[Any, ...]) -> bool:
    if not items or not isinstance(items[0], tuple):
        return False
    return any(hasattr(part, "shape") and not isinstance(part, _SCALARS) for part in items[0])


def _is_live_data(value: Any) -> bool:
    """Tells `{"train": dataset}` from a table of options that has one named `train`."""
    if not isinstance(value, Mapping):
        return _is_array(value) and bool(value) and not _is_list_of_tables(value)
    train = value.get("train")
    if "use" in value or train is None or isinstance(train, (Mapping, *_SCALARS)):
        return False
    return not (_is_array(train) and all(isinstance(item, _SCALARS) for item in train))


def _is_list_of_tables(items: list[Any] | tuple[Any, ...]) -> bool:
    return isinstance(items[0], Mapping) and "use" in items[0]
