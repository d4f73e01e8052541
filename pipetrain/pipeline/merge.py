"""Merges the defaults, a file's ancestors, the file and the overrides, in that order."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipetrain.api.errors import suggest
from pipetrain.hookspecs import PLURALS
from pipetrain.pipeline.mistakes import Mistakes, Origin
from pipetrain.pipeline.overrides import Overrides, comma_separated, entries, split_key
from pipetrain.pipeline.read import named_file, read_file
from pipetrain.pipeline.tree import LIVE, Node, to_node

MAX_ANCESTORS = 32
# The only built-ins that a pipeline gets without naming them.
DEFAULT_STEP = "supervised"
DEFAULT_TASK = "auto"
DEFAULT_TABLES = {"metrics": "accuracy", "reporters": "progress", "savers": "checkpoint"}
"""The one table that each of these sections starts with. Its name is also its `use`."""


def default_tree(origin: Origin) -> Node:
    tables = {section: {name: {"use": name}} for section, name in DEFAULT_TABLES.items()}
    return to_node({"task": {"use": DEFAULT_TASK}, "step": {"use": DEFAULT_STEP}, **tables}, origin)


@dataclass(frozen=True)
class Layers:
    """A pipeline as it is written. It is read once, however many trials are made from it."""

    name: str
    origin: Origin
    files: Sequence[Node]
    """The file's ancestors, and then the file itself."""
    overrides: Sequence[Node] = ()

    def with_overrides(self, overrides: Overrides, mistakes: Mistakes) -> "Layers":
        new = [_plural(entry, mistakes) for entry in entries(overrides, "overrides", mistakes)]
        return replace(self, overrides=[*self.overrides, *new])


def read_layers(
    source: Path | str | Mapping[str, Any], overrides: Overrides, mistakes: Mistakes
) -> Layers:
    if isinstance(source, Mapping):
        name, origin = "pipeline", Origin("pipeline", Path.cwd())
    else:
        source = Path(source).expanduser()
        name, origin = source.stem, Origin(str(source), source.absolute().parent)
    layers = Layers(name, origin, _read_with_ancestors(source, origin, mistakes))
    return layers.with_overrides(overrides, mistakes)


def merged_tree(layers: Layers, defaults: Node, mistakes: Mistakes) -> Node:
    tree = defaults
    for file in layers.files:
        tree = _merge(_drop(tree, file, mistakes), _plural(_values(file), mistakes), mistakes)
    for override in layers.overrides:
        tree = _drop(tree, override, mistakes)
    tree = _merge(tree, _combine(map(_values, layers.overrides), tree.origin, mistakes), mistakes)
    always = {name: defaults.table[name] for name in ("task", "step")}
    return Node(always | tree.table, defaults.origin)


def plural_key(key: str) -> list[str]:
    """The names in a dotted key, with `model.x` as `models.main.x`."""
    first, *rest = split_key(key)
    return [PLURALS[first], "main", *rest] if first in PLURALS else [first, *rest]


def _read_with_ancestors(
    source: Path | Mapping[str, Any], origin: Origin, mistakes: Mistakes
) -> list[Node]:
    """The pipeline and its ancestors, outermost first."""
    if isinstance(source, Path):
        layers, seen = [read_file(source, None, mistakes)], [source.resolve()]
    else:
        layers, seen = [_combine(entries(source, origin.source, mistakes), origin, mistakes)], []
    while extends := layers[-1].table.pop("extends", None):
        if not isinstance(extends.value, str) or not extends.value.isprintable():
            mistakes.stop(extends.origin, "must name one file, as in extends = 'base.toml'")
        # Relative to the child's path as it was given, so that messages show short paths.
        child = Path(extends.origin.source)
        parent = named_file(child.parent, extends.value)
        layers.append(read_file(parent, extends.origin, mistakes))
        if parent.resolve() in seen:
            cycle = " -> ".join(path.name for path in [*seen, parent])
            mistakes.stop(extends.origin, f"the files extend each other in a cycle: {cycle}")
        if len(layers) - 1 > MAX_ANCESTORS:
            mistakes.stop(extends.origin, f"a pipeline may have at most {MAX_ANCESTORS} ancestors")
        seen.append(parent.resolve())
    return layers[::-1]


def _values(layer: Node) -> Node:
    return Node({name: node for name, node in layer.table.items() if name != "drop"}, layer.origin)


def _plural(layer: Node, mistakes: Mistakes) -> Node:
    table: dict[str, Node] = {}
    for name, node in layer.table.items():
        if name not in PLURALS:
            table[name] = node
        elif (plural := PLURALS[name]) in layer.table:
            mistakes.add(
                node.origin,
                f"one file may not use both [{name}] and [{plural}]; write [{plural}.main]",
            )
        else:
            table[plural] = Node({"main": node}, node.origin)
    return Node(table, layer.origin)


def _combine(trees: Iterable[Node], origin: Origin, mistakes: Mistakes) -> Node:
    """Join entries into one layer. A later `use` keeps the options of the earlier entries."""
    layer = Node({}, origin)
    for tree in trees:
        layer = _merge(layer, tree, mistakes, inheriting=False)
    return layer


def _merge(parent: Node, child: Node, mistakes: Mistakes, *, inheriting: bool = True) -> Node:
    if not isinstance(child.value, dict):
        return child
    if isinstance(parent.value, list) and child.table and all(map(str.isdecimal, child.table)):
        return _merge_positions(parent, child, mistakes, inheriting)
    if not isinstance(parent.value, dict) or (inheriting and _replaces(child, parent)):
        return child
    table = dict(parent.table)
    for name, node in child.table.items():
        inherited = table.get(name)
        table[name] = (
            _merge(inherited, node, mistakes, inheriting=inheriting) if inherited else node
        )
    keeps_origin = "use" not in child.table and parent.origin.line
    return Node(table, parent.origin if keeps_origin else child.origin)


def _merge_positions(array: Node, changes: Node, mistakes: Mistakes, inheriting: bool) -> Node:
    items = dict(array.children)
    for position, node in changes.table.items():
        if position in items:
            items[position] = _merge(items[position], node, mistakes, inheriting=inheriting)
        else:
            mistakes.add(node.origin, f"the array has {len(items)} items, counted from 0")
    return Node(list(items.values()), array.origin)


def _replaces(child: Node, parent: Node) -> bool:
    """Whether the child names another component, to which the inherited options do not belong."""
    if "use" not in child.table:
        return child.is_ref and parent.is_component
    if "use" not in parent.table:
        return parent.is_ref
    old, new = parent.table["use"], child.table["use"]
    if isinstance(old.value, str) and old.value.startswith(LIVE):
        return str(new.value) != old.value
    return _identity(old) != _identity(new)


def _identity(use: Node) -> object:
    """What a `use` stands for. A local file goes by its real path, however it is spelt."""
    if not isinstance(use.value, str):
        return getattr(use.value, "object", None)
    file, _, name = use.value.rpartition(":")
    if file.endswith(".py") and file.isprintable():
        return os.path.realpath(named_file(use.origin.folder, file)), name
    return use.value.removeprefix("core.")


def _drop(tree: Node, layer: Node, mistakes: Mistakes) -> Node:
    if (drop := layer.table.get("drop")) is None:
        return tree
    if isinstance(drop.value, str):
        drop = to_node(comma_separated(drop.value), drop.origin)
    keys = drop.value if isinstance(drop.value, list) else [drop]
    dropped: set[Node] = set()
    parents: set[Node] = set()
    for key in keys:
        origin = replace(key.origin, key="drop")
        if not isinstance(key.value, str):
            mistakes.add(origin, 'must list keys, as in drop = ["reporters.progress"]')
            continue
        node = tree
        for name in plural_key(key.value):
            if name not in node.children:
                hint = suggest(name, node.children)
                mistakes.add(origin, f'"{key.value}" is not inherited; for "{name}", {hint}')
                break
            parents.add(node)
            node = node.children[name]
        else:
            dropped.add(node)
    return _without(tree, dropped, parents)


def _without(node: Node, dropped: set[Node], parents: set[Node]) -> Node:
    """Untouched branches stay the same objects, as `Draft` recognises defaults by identity."""
    kept = {
        name: _without(child, dropped, parents) if child in parents else child
        for name, child in node.children.items()
        if child not in dropped
    }
    if kept == node.children:
        return node
    return Node(list(kept.values()) if isinstance(node.value, list) else kept, node.origin)
