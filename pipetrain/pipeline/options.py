"""Checks a table of options against a signature, giving typed values and their TOML form."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from pipetrain.api.errors import suggest
from pipetrain.api.monitor import Monitor
from pipetrain.api.span import Span
from pipetrain.pipeline.mistakes import Mistakes, Origin
from pipetrain.pipeline.overrides import interpretations
from pipetrain.pipeline.signature import REQUIRED, Option, Signature, stages_in
from pipetrain.pipeline.tree import Node, as_toml_value, to_node
from pipetrain.pipeline.validation import Validator, explain


class Checked(NamedTuple):
    """A checked value in its two forms."""

    value: Any
    """What the factory gets. It must not be used once a mistake has been found."""
    written: Any
    """The TOML value for the resolved pipeline, or None to leave the key out."""


INVALID = Checked(None, None)

Nested = Callable[[Node, str, Sequence[str]], Checked]
"""Checks a component or a ref, given its key and the stages that would fit."""


def as_table(entries: Mapping[str, Checked]) -> Checked:
    return Checked(
        {name: entry.value for name, entry in entries.items()},
        {name: entry.written for name, entry in entries.items() if entry.written is not None},
    )


def as_array(items: Sequence[Checked]) -> Checked:
    return Checked([item.value for item in items], [item.written for item in items])


class OptionChecker:
    """Checks a factory's options, fills in its defaults and makes paths absolute."""

    def __init__(self, validator: Validator, nested: Nested, mistakes: Mistakes) -> None:
        self._validator, self._nested, self._mistakes = validator, nested, mistakes
        self.defaults: dict[str, Any] = {}
        self.typed: dict[Node, Any] = {}
        """What each valid scalar was read as: 1 may be a float, and text an absolute path."""

    def given(
        self,
        entries: Mapping[str, Node],
        signature: Signature,
        key: str,
        owner: str,
        host_keys: Sequence[str] = (),
    ) -> dict[str, Checked]:
        """The options that the pipeline writes. `owner` names the factory in messages."""
        checked = {}
        for name, node in entries.items():
            if name in signature.injected:
                self._mistakes.add(node.origin, f"pipetrain fills this in for {owner}; remove it")
            elif name in signature.options or signature.open_ended:
                option = signature.options.get(name, Option(Any))
                checked[name] = self.option(node, option, f"{key}.{name}")
            else:
                hint = suggest(name, [*signature.options, *host_keys])
                self._mistakes.add(node.origin, f"{owner} has no such option; {hint}")
        return checked

    def completed(
        self, given: dict[str, Checked], signature: Signature, key: str, origin: Origin, owner: str
    ) -> Checked:
        """The given options with the defaults filled in, in the signature's order."""
        entries = {}
        for name, option in signature.options.items():
            self.defaults[f"{key}.{name}"] = as_toml_value(option.default)
            if name in given:
                entries[name] = given[name]
            elif option.default is REQUIRED:
                self._mistakes.add(origin, f'{owner} needs the option "{name}"; add it')
            elif default := self._default(option, f"{key}.{name}", origin.child(name)):
                entries[name] = default
                self.defaults[f"{key}.{name}"] = default.written
        return as_table(entries | given)

    def option(self, node: Node, option: Option, key: str, stages: Sequence[str] = ()) -> Checked:
        if node.value is None and option.default is None:
            return Checked(None, None)
        stages = stages or stages_in(option.annotation)
        failures = []
        for candidate in interpretations(node, option):
            try:
                value = self._validator.validate(candidate, option.annotation)
            except ValidationError as error:
                failures.append((error, candidate))
                continue
            checked = self._finish(candidate, value, key, stages)
            if option.annotation is Any and isinstance(option.default, float):
                # With no annotation, only the default tells that the option takes fractions.
                self.typed[node] = float(value) if type(value) is int else value
            if isinstance(option.default, tuple):
                return checked._replace(value=_with_tuples(checked.value))
            return checked
        for invalid_node, problem in explain(
            *min(failures, key=lambda failure: _only_wants_array(failure[0]))
        ):
            self._mistakes.add(invalid_node.origin, problem)
        self._check_nested(node, key, stages)
        return INVALID

    def _default(self, option: Option, key: str, origin: Origin) -> Checked | None:
        """A default, read as if it were written, since the resolved pipeline will write it."""
        if as_toml_value(option.default) is None:
            return None
        node = to_node(option.default, origin)
        try:
            self._validator.validate(node, option.annotation)
        except ValidationError as error:
            # Leave a default of the wrong type to the factory, but report one that names no table.
            if all(detail["type"] != "value_error" for detail in error.errors()):
                return None
        return self.option(node, option, key)

    def _check_nested(self, node: Node, key: str, stages: Sequence[str]) -> None:
        """So that one invalid item of an array does not hide the mistakes in its neighbours."""
        if node.is_component:
            return
        for name, child in node.children.items():
            if child.is_component or child.is_ref:
                self._nested(child, f"{key}.{name}", stages)

    def _finish(self, node: Node, value: Any, key: str, stages: Sequence[str]) -> Checked:
        """Put nested components and absolute paths into the validated value of a node."""
        if node.is_component or node.is_ref:
            return self._nested(node, key, stages)
        if not isinstance(node.value, dict | list):
            checked = self._scalar(node, value)
            self.typed[node] = checked.value
            return checked
        if isinstance(value, set | frozenset) and any(isinstance(item, Path) for item in value):
            paths = as_array([self._path(child) for child in node.value])
            return paths._replace(value=type(value)(paths.value))

        children = node.children
        places = _locate_children(value, children)
        inner = {
            name: self._finish(
                child, _item(value, places.get(name), child), f"{key}.{name}", stages
            )
            for name, child in children.items()
        }
        written = as_table(inner).written
        value = _with_items(value, {places[name]: inner[name].value for name in places})
        return Checked(value, written if isinstance(node.value, dict) else [*written.values()])

    def _scalar(self, node: Node, value: Any) -> Checked:
        if node.value is None:
            self._mistakes.add(node.origin, "a pipeline cannot hold None here; leave the key out")
        elif isinstance(node.value, float) and math.isnan(node.value):
            self._mistakes.add(node.origin, "must be a number, not nan")
        elif isinstance(value, Path):
            return self._path(node)
        elif isinstance(value, Span | Monitor):
            return Checked(value, str(value))
        return Checked(value, node.value)

    def _path(self, node: Node) -> Checked:
        text = str(node.value)
        if any(character < " " for character in text):
            self._mistakes.add(
                node.origin,
                "the path holds a control character, as a backslash in double quotes starts an "
                "escape; put it in single quotes, as in 'C:\\data\\new'",
            )
            return INVALID
        # Unlike Path's methods, these leave links alone and take "~nobody" as a plain name.
        path = os.path.abspath(node.origin.folder / os.path.expanduser(text))  # noqa: PTH100, PTH111
        return Checked(Path(path), path)


def _only_wants_array(error: ValidationError) -> bool:
    return all(detail["type"] in ("list_type", "tuple_type") for detail in error.errors())


def _is_record(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(value)


def _locate_children(value: Any, children: Mapping[str, Node]) -> dict[str, Any]:
    """Where each child ended up in the validated value, as far as that can be told."""
    if isinstance(value, list | tuple) and len(value) == len(children):
        return {name: position for position, name in enumerate(children)}
    if isinstance(value, dict):
        return {str(place): place for place in value if str(place) in children}
    return {name: name for name in children if _is_record(value) and hasattr(value, name)}


def _item(value: Any, place: Any, child: Node) -> Any:
    if place is None:
        return child.value
    return getattr(value, place) if _is_record(value) else value[place]


def _with_items(value: Any, items: dict[Any, Any]) -> Any:
    if not items:
        return value
    if isinstance(value, BaseModel):
        return value.model_copy(update=items)
    if isinstance(value, dict):
        return value | items
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(items.values())
    return dataclasses.replace(value, **items)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
