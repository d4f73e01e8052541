"""Turns `--set` strings and Python mappings into trees."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli

from pipetrain.pipeline.mistakes import Mistakes, Origin, PipelineError
from pipetrain.pipeline.signature import Option
from pipetrain.pipeline.tree import MAX_DEPTH, TOO_DEEP, Node, to_node

Overrides = Mapping[str, Any] | Sequence[str | Mapping[str, Any]]

RANGE_KEYS = ("low", "high", "log", "step")

_WHOLE = re.compile(r"[+-]?\d{1,100}")
_DECIMAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def entries(overrides: Overrides, source: str, mistakes: Mistakes) -> Iterator[Node]:
    """A tree for each entry, from the root down to the value that it sets."""
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            # A node is one of a sweep's values, and keeps the line on which it was written.
            origin = Origin(source, Path.cwd(), key=str(key))
            yield _nest_under_key(
                value if isinstance(value, Node) else to_node(value, origin), origin.key
            )
        return
    for setting in [overrides] if isinstance(overrides, str) else overrides:
        if isinstance(setting, Mapping):
            yield from entries(setting, source, mistakes)
            continue
        key, equals, text = (part.strip() for part in setting.partition("="))
        origin = Origin("--set", Path.cwd(), key=key)
        if equals and key:
            yield _nest_under_key(replace(to_node(guess(text), origin), text=text), key)
        else:
            mistakes.add(origin, "write KEY=VALUE, as in optimizer.lr=3e-4")


def dropped_by(overrides: Overrides) -> list[str]:
    """The keys that the overrides drop. Any mistakes are left for the merge to report."""
    keys: list[str] = []
    for entry in entries(overrides, "overrides", Mistakes()):
        if drop := entry.table.get("drop"):
            if isinstance(drop.value, str):
                keys += comma_separated(drop.value)
            keys += [key.value for key in drop.children.values() if isinstance(key.value, str)]
    return keys


def guess(text: str) -> Any:
    """The value that a `--set` text stands for, before the option's type is known."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _WHOLE.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    with suppress(ValueError, RecursionError):
        document = tomli.loads(f"value = {text}")
        if len(document) == 1 and not isinstance(document["value"], datetime.date | datetime.time):
            return document["value"]
    return text


def comma_separated(text: str) -> list[str]:
    """The items of `a,b`, or of `[a, b]` whose quotes the shell has taken."""
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    return [item.strip() for item in text.split(",") if item.strip()]


def interpretations(node: Node, option: Option) -> list[Node]:
    """What the node might mean, likeliest first. Only a `--set` has more than one meaning."""
    if node.text is None or node.table:
        return [node]
    as_text = Node(node.text, node.origin)
    items = comma_separated(node.text)
    as_arrays = [to_node([guess(item) for item in items], node.origin), to_node(items, node.origin)]
    if isinstance(node.value, list):
        return [node, as_text, as_arrays[1]]
    if isinstance(option.default, list | tuple) and "," in node.text:
        return [*as_arrays, node, as_text]
    if option.annotation is Any and isinstance(option.default, str):
        return [node if isinstance(node.value, str) else as_text]
    return [node, as_text, *as_arrays]


def split_key(key: str) -> list[str]:
    """The names in a dotted key. Under `sweep.values`, the rest is one name, dots and all."""
    swept = key.removeprefix("sweep.values.")
    return key.split(".") if swept == key else ["sweep", "values", swept.replace('"', "")]


def _nest_under_key(leaf: Node, key: str) -> Node:
    names = split_key(key)
    swept, _, last = names[-1].rpartition(".")
    if swept and last in RANGE_KEYS and isinstance(leaf.value, int | float):
        names[-1:] = swept, last
    if len(names) > MAX_DEPTH:
        raise PipelineError(f"{leaf.origin}: {TOO_DEEP}")
    node = leaf
    while names:
        name = names.pop()
        node = Node({name: node}, replace(leaf.origin, key=".".join(names)))
    return node
