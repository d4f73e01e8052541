"""Reads [sweep.values]: the lists and ranges, before any is tried on its option."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

from pipetrain.api.errors import suggest
from pipetrain.api.reading import Rule
from pipetrain.pipeline.merge import plural_key
from pipetrain.pipeline.mistakes import Mistakes
from pipetrain.pipeline.overrides import RANGE_KEYS, comma_separated, guess
from pipetrain.pipeline.read import named_file
from pipetrain.pipeline.sweep.settings import Range
from pipetrain.pipeline.tree import Node, as_toml_value, plain, to_node
from pipetrain.pipeline.validation import describe_value

MAX_KEYS = 100
MAX_CHOICES = 1000
MAX_CHECKS = 10_000
"""The most trials that `check` tries, which is about one for each choice."""

KeyPath = tuple[str, ...]
_FORMS = "a list of choices, or a range such as { low = 0.1, high = 0.5 }"


@dataclass(frozen=True, eq=False)
class SweptKey:
    """One key of [sweep.values]."""

    key: str
    node: Node
    probes: list[Node]
    """The values to try on the option: each choice, or a range's ends and first step."""

    @cached_property
    def path(self) -> KeyPath:
        return tuple(plural_key(self.key))

    @property
    def is_range(self) -> bool:
        return isinstance(self.node.value, dict)

    def chooses_component_of(self, other: "SweptKey") -> bool:
        """Whether this key chooses the component of which `other` is an option."""
        table = self.path[:-1] if self.path[-1] == "use" else self.path
        return other is not self and other.path[: len(table)] == table

    def with_choosers(self, values: "Sequence[SweptKey]") -> "list[SweptKey]":
        """The keys that choose this option's component, and then this key itself."""
        return [*(swept for swept in values if swept.chooses_component_of(self)), self]

    @cached_property
    def leaves(self) -> frozenset[KeyPath]:
        """Every key that one of its values sets."""
        return frozenset(leaf for probe in self.probes for leaf in _leaves(probe, self.path))

    @cached_property
    def leaves_and_parents(self) -> frozenset[KeyPath]:
        return frozenset(leaf[: end + 1] for leaf in self.leaves for end in range(len(leaf)))

    def value(self, typed: Mapping[Node, Any]) -> list[Any] | Range:
        """`typed` has each probe as its option's type read it."""
        if not self.is_range:
            return [_absolute(probe, self.path[-1], typed) for probe in self.probes]
        whole = all(type(typed.get(probe)) is int for probe in self.probes)
        given = plain(self.node)
        log = given.pop("log", False)
        kind = int if whole else float
        return Range(**{name: kind(number) for name, number in given.items()}, log=log, whole=whole)


def read_values(table: Node, mistakes: Mistakes) -> list[SweptKey]:
    """The keys that are well formed. The others are added to `mistakes`."""
    if not isinstance(table.value, dict):
        mistakes.add(table.origin, f"must be a table, not {describe_value(table)}")
    found = []
    choices = 0
    for key, node in table.table.items():
        for swept in _read(key, node, mistakes):
            found.append(swept)
            choices += len(swept.probes)
            if len(found) > MAX_KEYS:
                mistakes.stop(table.origin, f"a sweep may have at most {MAX_KEYS} keys")
            if choices > MAX_CHECKS and Rule.SIZE_LIMITS.applies():
                mistakes.stop(
                    table.origin,
                    f"the lists may have {MAX_CHECKS:,} choices in all; shorten them, or write "
                    "a range",
                )
    overlapping = set()
    for first, second in combinations(found, 2):
        if first.leaves & second.leaves_and_parents or second.leaves & first.leaves_and_parents:
            mistakes.add(second.node.origin, f'overlaps with "{first.key}"; keep one of them')
            overlapping.add(second)
    return [swept for swept in found if swept not in overlapping]


def _read(key: str, node: Node, mistakes: Mistakes) -> Iterator[SweptKey]:
    if node.text is not None and isinstance(node.value, str) and {",", "["} & set(node.text):
        node = to_node([guess(item) for item in comma_separated(node.text)], node.origin)
    if node.table.keys() in ({"values"}, {"choices"}):
        mistakes.add(node.origin, f'write the list itself, as in "{key}" = [...]')
        return
    inner = node.table.values()
    if inner and all(isinstance(child.value, dict | list) for child in inner):
        for name, child in node.table.items():
            if not any(isinstance(deeper.value, dict | list) for deeper in child.table.values()):
                mistakes.add(child.origin, f'put the whole key in quotes: "{key}.{name}" = ...')
            yield from _read(f"{key}.{name}", child, mistakes)
        return
    if not all(key.split(".")):
        mistakes.add(node.origin, 'is not a key; write it as for --set, as in "optimizer.lr"')
    elif isinstance(node.value, list):
        if choices := _choices(node, mistakes):
            yield SweptKey(key, node, choices)
    elif not isinstance(node.value, dict) or node.is_component:
        mistakes.add(
            node.origin,
            f"must be {_FORMS}, not {describe_value(node)}; a value that stays the same "
            "belongs outside [sweep]",
        )
    elif ends := _range(node, mistakes):
        yield SweptKey(key, node, ends)


def _choices(node: Node, mistakes: Mistakes) -> list[Node]:
    if not 0 < len(node.value) <= MAX_CHOICES:
        mistakes.add(node.origin, f"must have 1 to {MAX_CHOICES} choices, not {len(node.value)}")
        return []
    distinct: dict[str, Node] = {}
    for choice in node.value:
        value = as_toml_value(plain(choice))
        if value is None:
            mistakes.add(
                choice.origin, f"must be a value that TOML holds, not {describe_value(choice)}"
            )
            continue
        # By way of JSON, 1 equals 1.0 but not true.
        same = json.loads(json.dumps(value, default=str), parse_int=_number)
        if distinct.setdefault(json.dumps(same, sort_keys=True), choice) is not choice:
            mistakes.add(
                choice.origin, f"{describe_value(choice)} is listed twice; for repeats, use seeds"
            )
    return list(distinct.values())


def _number(digits: str) -> float:
    return float(digits) if len(digits) < 16 else int(digits)


def _range(node: Node, mistakes: Mistakes) -> list[Node]:
    before = len(mistakes.found)
    for name, entry in node.table.items():
        if name not in RANGE_KEYS:
            meant = {"min": "low", "max": "high"}.get(name, name)
            mistakes.add(entry.origin, f"a range has no such key; {suggest(meant, RANGE_KEYS)}")
        elif name == "log":
            if not isinstance(entry.value, bool):
                mistakes.add(entry.origin, f"must be true or false, not {describe_value(entry)}")
        elif type(entry.value) not in (int, float) or not abs(entry.value) < 1e300:
            mistakes.add(entry.origin, f"must be a finite number, not {describe_value(entry)}")
    if len(mistakes.found) > before:
        return []
    if not {"low", "high"} <= node.table.keys():
        mistakes.add(node.origin, f"needs both low and high; it must be {_FORMS}")
        return []
    for name, problem in _range_problems(**plain(node)):
        mistakes.add(node.table[name].origin, problem)
    low, high, step = (node.table.get(name) for name in ("low", "high", "step"))
    ends = [replace(end, text=None) for end in (low, high) if end]
    if step and len(mistakes.found) == before:
        ends.append(Node(ends[0].value + step.value, step.origin))
    return ends


def _range_problems(
    low: float, high: float, log: bool = False, step: float | None = None
) -> Iterator[tuple[str, str]]:
    if low >= high:
        yield "low", f"must be below high, which is {high}"
    if log and low <= 0:
        yield "low", "must be more than 0 with log = true; to try 0 as well, list the choices"
    if step is None:
        return
    if log:
        yield "step", "a range has either a step or log = true"
    elif step <= 0:
        yield "step", f"must be more than 0, not {step}"
    elif low < high and not is_multiple(high - low, step):
        yield "step", f"steps of {step} from {low} do not end at {high}"


def is_multiple(amount: float, unit: float) -> bool:
    """Allowing for rounding, so that 0.3 is a multiple of 0.1."""
    ratio = amount / unit
    return 0.5 < ratio < math.inf and math.isclose(ratio, round(ratio), rel_tol=1e-9)


def _leaves(node: Node, path: KeyPath) -> Iterator[KeyPath]:
    if not node.table:
        yield path
    for name, child in node.table.items():
        yield from _leaves(child, (*path, name))


def _absolute(node: Node, name: str, typed: Mapping[Node, Any]) -> Any:
    """The choice with absolute paths, so that it means the same from any folder."""
    if isinstance(node.value, dict):
        return {key: _absolute(child, key, typed) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_absolute(child, "", typed) for child in node.value]
    file, _, attribute = str(node.value).rpartition(":")
    if name == "use" and file.endswith(".py"):
        return f"{os.path.normpath(named_file(node.origin.folder, file))}:{attribute}"
    return str(typed[node]) if isinstance(typed.get(node), Path) else node.value
