"""Describes the installed components and their options, from their signatures."""

import collections.abc
import enum
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pipetrain.api.errors import InputError, suggest
from pipetrain.api.monitor import Monitor
from pipetrain.api.span import Span
from pipetrain.hookspecs import PLURALS, STAGES
from pipetrain.host import CORE, Factory, Host, command_conflict
from pipetrain.pipeline.components import host_keys
from pipetrain.pipeline.docstrings import details_of, meanings_of, summary_of
from pipetrain.pipeline.signature import (
    REQUIRED,
    alternatives,
    read_signature,
    stage_of_class,
)
from pipetrain.pipeline.tree import as_toml_value

_TYPE_NAMES = {
    int: "integer",
    float: "number",
    bool: "boolean",
    str: "string",
    Path: "path",
    Span: "span",
    Monitor: "monitor",
    Any: "any",
    collections.abc.Callable: "component",
}
_HOST_KEY_TYPES = {
    "params": "pattern | ref | [pattern | ref, ...]",
    "groups": "[table, ...]",
    "optimizer": "string | ref",
    "every": "span",
}


@dataclass(frozen=True)
class OptionEntry:
    """One option of a component, as `pipetrain plugins` lists it."""

    name: str
    type: str
    required: bool = False
    default: Any = None
    meaning: str = ""


@dataclass(frozen=True)
class ComponentEntry:
    """One component, as `pipetrain plugins` lists it."""

    name: str
    stage: str
    namespace: str
    origin: str
    summary: str
    details: str
    options: list[OptionEntry]


@dataclass(frozen=True)
class PluginEntry:
    """One plugin, with the reason if it is broken."""

    namespace: str
    distribution: str
    version: str
    problem: str | None


@dataclass(frozen=True)
class CommandEntry:
    """One command of a plugin, with the reason if it cannot be run."""

    name: str
    origin: str
    summary: str
    problem: str | None


@dataclass(frozen=True)
class Catalogue:
    """What `plugins --json` prints, so the field names here and in the entries are public."""

    plugins: list[PluginEntry]
    components: list[ComponentEntry]
    commands: list[CommandEntry]


def catalogue(name: str | None = None, own_commands: Collection[str] = ()) -> Catalogue:
    """Everything installed, or only the namespace, stage or component that `name` names."""
    host = Host()
    stage_named = PLURALS.get(name or "", name)
    if name is None or stage_named in STAGES:
        namespaces = host.namespaces
    else:
        namespace = name.partition(".")[0]
        namespaces = [namespace] if namespace in host.namespaces else host.builtin_namespaces
    plugins = [plugin for namespace in namespaces for plugin in host.claimants(namespace)]
    offered = [
        ComponentEntry(
            use,
            stage,
            plugin.namespace,
            plugin.origin,
            summary_of(factory),
            details_of(factory),
            options_of(factory, stage),
        )
        for stage in STAGES
        for plugin in plugins
        for use, factory in plugin.factories.get(stage, {}).items()
    ]
    picked = [
        entry
        for entry in offered
        if name in (None, entry.namespace, entry.name, f"{CORE}.{entry.name}")
        or stage_named == entry.stage
    ]
    is_known = name in (None, *host.namespaces) or stage_named in STAGES
    if not (picked or is_known or any(plugin.problem for plugin in plugins)):
        hint = suggest(str(name), [*host.namespaces, *STAGES, *(entry.name for entry in offered)])
        raise InputError(f'"{name}" is not an installed namespace, stage or component; {hint}')
    in_use = {entry.namespace for entry in picked} | {name}
    taken = dict.fromkeys(own_commands, "pipetrain has its own command of this name; rename it")
    commands = [
        CommandEntry(
            command,
            plugin.origin,
            summary_of(function),
            taken.get(command) or command_conflict(command, plugins),
        )
        for plugin in plugins
        if name in (None, plugin.namespace)
        for command, function in plugin.commands.items()
    ]
    return Catalogue(
        [
            PluginEntry(plugin.namespace, plugin.distribution, plugin.version, plugin.problem)
            for plugin in plugins
            if name is None or plugin.problem or plugin.namespace in in_use
        ],
        picked,
        commands,
    )


def as_toml(value: Any) -> str:
    """A TOML value on one line."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {as_toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


def options_of(factory: Factory, stage: str | None = None) -> list[OptionEntry]:
    """A component's options, or those of a table of settings."""
    signature, meanings = read_signature(factory, stage), meanings_of(factory)
    options = [
        OptionEntry(
            name,
            _type_name(option.annotation),
            required=option.default is REQUIRED,
            default=as_toml_value(option.default),
            meaning=meanings.get(name, ""),
        )
        for name, option in signature.options.items()
    ]
    keys = host_keys(stage, signature) if stage else ()
    return options + [OptionEntry(key, _HOST_KEY_TYPES[key]) for key in keys]


def _type_name(annotation: Any) -> str:
    return " | ".join(dict.fromkeys(map(_member_name, alternatives(annotation))))


def _member_name(member: Any) -> str:
    """The type of one member of a union, as `pipetrain plugins` prints it."""
    kind, parts = get_origin(member) or member, get_args(member)
    if kind is Literal:
        return " | ".join(as_toml(as_toml_value(part)) for part in parts)
    if not isinstance(kind, type):
        return "any"
    if kind in _TYPE_NAMES:
        return _TYPE_NAMES[kind]
    if stage := stage_of_class(kind):
        return f"component ({stage})"
    if issubclass(kind, enum.Enum):
        return " | ".join(as_toml(as_toml_value(choice)) for choice in kind)
    if issubclass(kind, collections.abc.Mapping):
        return f"table of {_type_name(parts[1])}" if len(parts) == 2 else "table"
    if kind is tuple and parts and ... not in parts:
        return f"[{', '.join(map(_type_name, parts))}]"
    if issubclass(kind, collections.abc.Iterable):
        return f"[{_type_name(parts[0]) if parts else 'any'}, ...]"
    return kind.__name__
