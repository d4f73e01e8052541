"""From a pipeline file or dict to a plan, or to all of its mistakes."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import tomli_w

from pipetrain.api.columns import is_reserved
from pipetrain.api.errors import suggest
from pipetrain.api.span import Span
from pipetrain.hookspecs import PLURALS
from pipetrain.pipeline.components import ComponentChecker
from pipetrain.pipeline.factories import FactoryFinder
from pipetrain.pipeline.merge import (
    DEFAULT_STEP,
    DEFAULT_TABLES,
    Layers,
    default_tree,
    merged_tree,
    read_layers,
)
from pipetrain.pipeline.mistakes import Mistakes
from pipetrain.pipeline.options import INVALID, Checked, as_table
from pipetrain.pipeline.overrides import Overrides
from pipetrain.pipeline.plan import SECTIONS, Component, Plan
from pipetrain.pipeline.settings import LoaderSettings, RunSettings, SplitSettings, conflicts
from pipetrain.pipeline.signature import read_signature
from pipetrain.pipeline.tree import Node
from pipetrain.pipeline.validation import describe_value

SETTINGS: dict[str, type] = {"run": RunSettings, "split": SplitSettings, "loader": LoaderSettings}

_TABLES = ("run", "data", "task", "split", "loader", "step", *SECTIONS)
_WHERE_KEYS_BELONG = {
    setting.name: f"{setting.name} in [{table}]"
    for table in ("split", "loader", "run")
    for setting in fields(SETTINGS[table])
} | {
    **dict.fromkeys(("epochs", "max_epochs", "steps"), 'length = "10 epochs" in [run]'),
    **dict.fromkeys(("lr", "learning_rate"), "lr in [optimizer]"),
}


def load_plan(source: Path | str | Mapping[str, Any], overrides: Overrides = ()) -> Plan:
    """Read, merge and check a pipeline. Raises PipelineError with every mistake that it has.

    `overrides` are `--set` strings, or Python values under dotted keys. [sweep] is ignored.
    """
    mistakes = Mistakes()
    draft = Draft(read_layers(source, overrides, mistakes), mistakes)
    mistakes.raise_any()
    return draft.plan()


def load_data_table(table: Mapping[str, Any], overrides: Overrides) -> Component:
    """Check a [data] table that has no pipeline around it yet. Raises PipelineError."""
    mistakes = Mistakes()
    layers = read_layers({"data": table}, overrides, mistakes)
    tree = merged_tree(layers, default_tree(layers.origin), mistakes)
    no_tables: dict[str, list[str]] = {section: [] for section in SECTIONS}
    checker = ComponentChecker(no_tables, FactoryFinder(layers.origin.folder), mistakes)
    data: Component = checker.component(tree.table["data"], "data", ["data"]).value
    mistakes.raise_any()
    return data


class Draft:
    """A merged and checked pipeline. Whatever is wrong with it has been added to `mistakes`."""

    def __init__(
        self, layers: Layers, mistakes: Mistakes, factories: FactoryFinder | None = None
    ) -> None:
        self._name, self._defaults = layers.name, default_tree(layers.origin)
        self.tree = tree = merged_tree(layers, self._defaults, mistakes)
        _check_outline(tree, mistakes)
        tables = {section: _named_tables(tree, section, mistakes) for section in SECTIONS}

        self.factories = factories or FactoryFinder(layers.origin.folder)
        names = {section: list(nodes) for section, nodes in tables.items()}
        self.checker = checker = ComponentChecker(names, self.factories, mistakes)

        self.parts = {table: _settings(tree, table, checker, mistakes) for table in SETTINGS}
        for key, stage in {"data": "data", "task": "tasks", "step": "steps"}.items():
            self.parts[key] = self._component(tree.table.get(key), key, stage)
        for section, nodes in tables.items():
            self.parts[section] = as_table(
                {
                    name: self._component(node, f"{section}.{name}", section)
                    for name, node in nodes.items()
                }
            )
        checker.check_refs()

    def plan(self) -> Plan:
        """The draft must have no mistakes."""
        parts, tree = self.parts, self.tree
        return Plan(
            name=self._name,
            folder=self._defaults.origin.folder,
            run=RunSettings(**parts["run"].value),
            split=SplitSettings(**parts["split"].value),
            loader=LoaderSettings(**parts["loader"].value),
            data=parts["data"].value,
            task=parts["task"].value,
            step=parts["step"].value,
            sections={section: parts[section].value for section in SECTIONS},
            resolved=_resolved(parts),
            defaults=self.checker.options.defaults,
            code=self.factories.code,
            plugins=self.factories.plugins,
            live=self.checker.live,
            stated_loader=frozenset(tree.table["loader"].table if "loader" in tree.table else ()),
            spans=[
                value for value in self.checker.options.typed.values() if isinstance(value, Span)
            ],
            locate=lambda key: str(tree.nearest(key).origin),
        )

    def _component(self, node: Node | None, key: str, stage: str) -> Checked:
        if node is None:
            return INVALID
        checked = self.checker.component(node, key, [stage])
        if checked is not INVALID and node is self._defaults.nearest(key):
            # Written out, the default metric would count as stated, and be refused for data with
            # no classes. The default task is left out too, since the oldest stored runs have none.
            written = None if stage in ("metrics", "tasks") else checked.written
            return Checked(replace(checked.value, implicit=True), written)
        return checked


def dump(resolved: Mapping[str, Any]) -> str:
    """A plan's `resolved` as the text of a pipeline file."""
    return tomli_w.dumps(resolved)


def _check_outline(tree: Node, mistakes: Mistakes) -> None:
    """Refuse unknown top-level keys, and ask for the tables that every pipeline needs."""
    hints = []
    for name, node in tree.table.items():
        if name == "extends":
            mistakes.add(node.origin, "cannot be overridden; write it in the pipeline")
        elif name in _WHERE_KEYS_BELONG and not node.table:
            mistakes.add(node.origin, f"does not belong here; write {_WHERE_KEYS_BELONG[name]}")
        elif name not in (*_TABLES, "sweep"):
            hints.append(suggest(name, [*_TABLES, *PLURALS, "sweep", "extends", "drop"]))
            mistakes.add(node.origin, f"a pipeline has no such table; {hints[-1]}")

    step = tree.nearest("step.use").value
    for name in ["data", "model", "optimizer", *(["loss"] if step == DEFAULT_STEP else [])]:
        plural = PLURALS.get(name, name)
        is_misspelt = any(hint.endswith((f'"{name}"?', f'"{plural}"?')) for hint in hints)
        node = tree.table.get(plural, Node({}, tree.origin))
        if node.value == {} and not is_misspelt and not (name == "data" and name in tree.table):
            mistakes.add(tree.origin.child(name), f'is missing; add [{name}] with use = "NAME"')


def _named_tables(tree: Node, section: str, mistakes: Mistakes) -> dict[str, Node]:
    node = tree.table.get(section, Node({}, tree.origin))
    use = node.table.get("use")
    if not isinstance(node.value, dict) or (use and not use.table):
        mistakes.add((use or node).origin, f"each table needs a name; write [{section}.NAME]")
        return {}
    for name, table in node.table.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            mistakes.add(table.origin, "a table's name may hold only A-Z, a-z, 0-9, _ and -")
        elif section == "metrics" and is_reserved(name):
            mistakes.add(table.origin, "the records keep this column's name; choose another")
        elif section == "losses" and name == "total":
            mistakes.add(table.origin, "loss_total is the sum of the losses; choose another name")
    return node.table


def _settings(tree: Node, table: str, checker: ComponentChecker, mistakes: Mistakes) -> Checked:
    node = tree.table.get(table, Node({}, tree.origin.child(table)))
    if not isinstance(node.value, dict):
        mistakes.add(node.origin, f"must be a table, not {describe_value(node)}")
    signature = read_signature(SETTINGS[table])
    stages = ["transforms"] if table == "loader" else []
    given = {}
    for name, entry in node.table.items():
        if name in signature.options:
            option = signature.options[name]
            given[name] = checker.options.option(entry, option, f"{table}.{name}", stages)
        elif name in _WHERE_KEYS_BELONG:
            mistakes.add(entry.origin, f"does not belong here; write {_WHERE_KEYS_BELONG[name]}")
        elif name in ("extends", "drop"):
            mistakes.add(entry.origin, "belongs at the top of the file, before any table")
        else:
            hint = suggest(name, signature.options)
            mistakes.add(entry.origin, f"[{table}] has no such key; {hint}")
    for name, problem in conflicts(table, as_table(given).value):
        mistakes.add(node.table[name].origin, problem)
    return checker.options.completed(given, signature, table, node.origin, f"[{table}]")


def _resolved(parts: Mapping[str, Checked]) -> dict[str, Any]:
    # A default table is first in its section unless it was dropped. A later namesake is the user's.
    drop = [
        f"{section}.{name}"
        for section, name in DEFAULT_TABLES.items()
        if next(iter(parts[section].value), None) != name
    ]
    written = {"drop": drop} | {table: parts[table].written for table in _TABLES}
    return {key: value for key, value in written.items() if value}
