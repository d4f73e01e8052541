"""Checks the tables that have a `use`, and the refs between them."""

import graphlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipetrain.api.errors import InputError, suggest
from pipetrain.api.reading import Rule
from pipetrain.api.span import Span
from pipetrain.pipeline.factories import FactoryFinder
from pipetrain.pipeline.merge import plural_key
from pipetrain.pipeline.mistakes import Mistakes, Origin
from pipetrain.pipeline.options import INVALID, Checked, OptionChecker, as_array, as_table
from pipetrain.pipeline.overrides import comma_separated
from pipetrain.pipeline.plan import Component, Ref
from pipetrain.pipeline.signature import Option, Signature, read_signature
from pipetrain.pipeline.tree import MAX_DEPTH, Live, Node, to_node
from pipetrain.pipeline.validation import Validator, describe_value

MAX_REFS = 10_000


def host_keys(stage: str | None, signature: Signature) -> list[str]:
    """The keys of a component's table that the host reads, unless the factory has such options."""
    keys = []
    if stage == "optimizers":
        keys += ["params", "groups"]
    if stage == "schedules":
        keys += ["optimizer"]
    if stage in ("reporters", "savers") or (stage == "schedules" and signature.gets_host_arg):
        keys += ["every"]
    return [key for key in keys if key not in signature.options]


class ComponentChecker:
    """Turns each table that has a `use` into a `Component`, and notes its mistakes."""

    def __init__(
        self, names: Mapping[str, Sequence[str]], factories: FactoryFinder, mistakes: Mistakes
    ) -> None:
        """`names` are the tables of each section."""
        self.options = OptionChecker(Validator(_known_names(names)), self._nested, mistakes)
        self.live: dict[str, Any] = {}
        self._factories, self._mistakes = factories, mistakes
        self._tables = {f"{section}.{name}" for section in names for name in names[section]}
        self._refs: dict[str, dict[str, Origin]] = defaultdict(dict)
        self._ref_counts: Counter[tuple[str, str]] = Counter()

    def component(self, node: Node, key: str, stages: Sequence[str]) -> Checked:
        if isinstance(node.value, Live):
            return self._live_object(node.value, key)
        if "use" not in node.table:
            self._mistakes.add(*_missing_use(node))
            return INVALID
        entries = dict(node.table)
        use = entries.pop("use")
        try:
            found = self._factories.find(use, stages)
        except InputError as error:
            self._mistakes.add(use.origin, str(error))
            return INVALID
        if isinstance(use.value, Live):
            self.live[f"{key}.use"] = found.factory

        signature = read_signature(found.factory, found.stage, given=entries)
        for_host = host_keys(found.stage, signature)
        settings = as_table(
            {
                name: self._host_key(name, entries.pop(name), signature, key)
                for name in for_host
                if name in entries
            }
        )
        owner = f'"{use.value}"'
        given = self.options.given(entries, signature, key, owner, for_host)
        origin = replace(node.origin, folder=use.origin.folder)
        options = self.options.completed(given, signature, key, origin, owner)
        component = Component(
            key,
            found.use,
            found.factory,
            options.value,
            signature.injected,
            gets_host_arg=signature.gets_host_arg,
            is_plain_function=signature.is_plain_function,
            live=isinstance(use.value, Live),
            settings=settings.value,
        )
        return Checked(component, {"use": found.use, **options.written, **settings.written})

    def check_refs(self) -> None:
        try:
            tables = list(graphlib.TopologicalSorter(self._refs).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            self._mistakes.add(
                self._refs[cycle[0]][cycle[1]],
                f"the refs form a cycle, so none can be built first: {' -> '.join(cycle)}",
            )
            return
        if Rule.SIZE_LIMITS.applies():
            self._limit_refs(tables)

    def _limit_refs(self, tables: Sequence[str]) -> None:
        """In `tables`, each table comes after the tables that it refers to."""
        # A state dict lists a shared module once for each path to it, and the paths multiply.
        depths: Counter[str] = Counter()
        paths: Counter[str] = Counter()
        for table in tables:
            for target, origin in self._refs.get(table, {}).items():
                depths[table] = max(depths[table], depths[target] + 1)
                paths[table] += self._ref_counts[table, target] * (paths[target] + 1)
                if depths[table] > MAX_DEPTH:
                    self._mistakes.stop(origin, f"refs may lead through at most {MAX_DEPTH} tables")
                if paths[table] > MAX_REFS:
                    self._mistakes.stop(
                        origin,
                        f"written out, [{table}] would hold over {MAX_REFS:,} refs; repeat the "
                        "parts in a model of your own",
                    )

    def _live_object(self, live: Live, key: str) -> Checked:
        self.live[key] = live.object
        component = Component(key, str(live), lambda: live.object, live=True)
        return Checked(component, {"use": str(live)})

    def _nested(self, node: Node, key: str, stages: Sequence[str]) -> Checked:
        return self._ref(node, key) if node.is_ref else self.component(node, key, stages)

    def _ref(self, node: Node, key: str, section: str | None = None) -> Checked:
        target = node.table["ref"]
        for name, other in node.table.items():
            if name != "ref":
                self._mistakes.add(other.origin, "a ref takes no options; set them in its table")
        if not isinstance(target.value, str):
            self._mistakes.add(target.origin, 'must name a table, as in ref = "models.main"')
            return INVALID
        table = ".".join(plural_key(target.value))
        if not self._exists(table, target.origin, section):
            return INVALID
        owner = ".".join(key.split(".")[:2])
        self._refs[owner][table] = target.origin
        self._ref_counts[owner, table] += 1
        return Checked(Ref(*table.split(".", 1)), {"ref": table})

    def _exists(self, table: str, origin: Origin, section: str | None) -> bool:
        if section and not table.startswith(f"{section}."):
            self._mistakes.add(origin, f"must be one of the {section}, not [{table}]")
            return False
        if table not in self._tables:
            known = sorted(name for name in self._tables if name.startswith(section or ""))
            self._mistakes.add(origin, f"there is no [{table}]; {suggest(table, known)}")
        return table in self._tables

    def _host_key(self, name: str, node: Node, signature: Signature, key: str) -> Checked:
        key = f"{key}.{name}"
        if name == "every":
            return self.options.option(node, Option(Span), key)
        if name == "optimizer":
            return self._optimizer_name(node, key)
        if name == "params":
            return as_array(
                [
                    self._ref(item, key, "models") if item.is_ref else self._pattern(item)
                    for item in self._one_or_more(node)
                ]
            )
        groups = node.value if isinstance(node.value, list) else [node]
        return as_array(
            [self._group(group, signature, f"{key}.{index}") for index, group in enumerate(groups)]
        )

    def _optimizer_name(self, node: Node, key: str) -> Checked:
        if node.is_ref:
            ref = self._ref(node, key, "optimizers").value
            return Checked(ref.name, ref.name) if ref else INVALID
        if not isinstance(node.value, str):
            self._mistakes.add(node.origin, f"must name an optimizer, not {describe_value(node)}")
            return INVALID
        name = node.value.removeprefix("optimizers.")
        self._exists(f"optimizers.{name}", node.origin, "optimizers")
        return Checked(name, name)

    def _one_or_more(self, node: Node) -> list[Node]:
        if isinstance(node.value, str) and node.text is not None:
            node = to_node(comma_separated(node.value), node.origin)
        if node.value == []:
            self._mistakes.add(node.origin, "is empty, so it matches no parameter")
        return node.value if isinstance(node.value, list) else [node]

    def _pattern(self, node: Node) -> Checked:
        if not isinstance(node.value, str):
            self._mistakes.add(
                node.origin,
                f'must be a pattern of names, as in "*.bias", not {describe_value(node)}',
            )
        return Checked(node.value, node.value)

    def _group(self, node: Node, signature: Signature, key: str) -> Checked:
        entries = dict(node.table)
        if "match" not in entries:
            self._mistakes.add(
                node.origin, 'a group needs "match", as in { match = "*.bias", weight_decay = 0 }'
            )
            return INVALID
        match = as_array([self._pattern(item) for item in self._one_or_more(entries.pop("match"))])
        options = self.options.given(entries, signature, key, "the optimizer")
        return as_table({"match": match, **options})


def _known_names(names: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """What the option types `ModelName`, `LossName`, `OptimizerName` and `Monitor` may name."""
    each_loss = [f"loss_{name}" for name in names["losses"]] if len(names["losses"]) > 1 else []
    return {
        **{section: list(names[section]) for section in ("models", "losses", "optimizers")},
        "monitors": ["loss", *each_loss, "loss_total", *names["metrics"]],
    }


def _missing_use(node: Node) -> tuple[Origin, str]:
    if not isinstance(node.value, dict):
        name = node.value if isinstance(node.value, str) else "NAME"
        return (
            node.origin,
            f'must be a table, as in {{ use = "{name}" }}, not {describe_value(node)}',
        )
    for name, child in node.table.items():
        if name.lower() in ("use", "uses", "type", "class", "_target_"):
            return child.origin, 'the key that names a component is "use"'
    return node.origin, 'needs use = "NAME"; `pipetrain plugins` lists the names'
