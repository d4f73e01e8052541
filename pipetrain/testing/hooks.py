"""What can be checked of a plugin without calling a factory."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from pipetrain.api.errors import InputError, suggest
from pipetrain.host import Factory, Host, Plugin
from pipetrain.pipeline.docstrings import summary_of
from pipetrain.pipeline.mistakes import Origin
from pipetrain.pipeline.signature import (
    Option,
    Placeholder,
    read_signature,
    stage_of_class,
)
from pipetrain.pipeline.tree import as_toml_value, to_node
from pipetrain.pipeline.validation import Validator, explain
from pipetrain.testing.short_runs import assert_no_faults


class _ContainsAnyName(list[str]):
    """A default may name a model or a metric, and only a pipeline can say if there is one."""

    def __contains__(self, name: object) -> bool:
        return True


_CONTEXT: dict[str, list[str]] = dict.fromkeys(
    ("models", "losses", "optimizers", "monitors"), _ContainsAnyName()
)


def check_hooks(namespace: str) -> None:
    """The plugin loads, and each factory is described and has options that can be checked."""
    __tracebackhide__ = True
    offered = offered_by(namespace)
    faults = [
        f'"{use}" ({stage}): {fault}'
        for stage, use, factory in offered
        for fault in _faults(stage, use, factory)
    ]
    plugin = Host().plugin(namespace)
    faults += _command_faults(plugin)
    if not (offered or plugin.commands or plugin.starters or plugin.domains):
        faults.append("it offers no component; its entry point must name the module with the hooks")
    assert_no_faults(f'The plugin "{namespace}" ({plugin.origin}) has faults', faults)


def offered_by(namespace: str) -> list[tuple[str, str, Factory]]:
    """The stage, name and factory of each component."""
    __tracebackhide__ = True
    host = Host()
    if namespace not in host.namespaces:
        raise AssertionError(
            f'No installed plugin has the namespace "{namespace}"; run `pip install -e .`, also '
            f"after changing an entry point, or {suggest(namespace, host.namespaces)}"
        )
    plugin = host.plugin(namespace)
    if plugin.problem:
        raise AssertionError(plugin.error_message)
    return [
        (stage, use, factory)
        for stage, factories in plugin.factories.items()
        for use, factory in factories.items()
    ]


def _command_faults(plugin: Plugin) -> Iterator[str]:
    for name in plugin.commands:
        try:
            if not plugin.command(name).help:
                yield f'the command "{name}" has no docstring, which its --help would show'
        except InputError as error:
            yield str(error)


def _faults(stage: str, use: str, factory: Factory) -> Iterator[str]:
    if not re.fullmatch(r"[\w.-]+", use) or use.endswith((".", ".py")):
        yield "`use` cannot take this name; keep to letters, digits, _ and -"
    if not summary_of(factory):
        yield "it has no docstring, whose first line `pipetrain plugins` would show"
    signature = read_signature(factory, stage)
    parameters = list(inspect.signature(factory).parameters.values())
    if signature.gets_host_arg and (
        not parameters or parameters[0].kind is parameters[0].KEYWORD_ONLY
    ):
        yield "pipetrain fills its first parameter by position, so that must come before the *"
    for parameter in parameters[signature.positional :]:
        if parameter.kind is parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
            yield f"{parameter.name} is passed by name, so it must come after the /"
        elif parameter.name in signature.options:
            option = signature.options[parameter.name]
            yield from (f"{parameter.name} {fault}" for fault in _option_faults(parameter, option))


def _option_faults(parameter: inspect.Parameter, option: Option) -> Iterator[str]:
    if parameter.name in ("use", "ref"):
        yield "is a key that pipelines keep for themselves; rename the option"
    if option.annotation is Any and parameter.annotation is parameter.empty:
        yield "has no annotation; give it a type, or DataInfo or RunView for pipetrain to fill it"
    for name in _unresolved(option.annotation):
        yield f"is not checked: {name} is unknown at run time; import it outside TYPE_CHECKING"
    if as_toml_value(option.default) is not None:
        default = to_node(option.default, Origin("default", Path.cwd()))
        try:
            Validator(_CONTEXT).validate(default, option.annotation)
        except ValidationError as error:
            for _, problem in explain(error, default):
                yield f"has a default that its annotation refuses: it {problem}"


def _unresolved(annotation: Any) -> Iterator[str]:
    if isinstance(annotation, Placeholder) and not stage_of_class(annotation):
        yield annotation.__name__
    for part in get_args(annotation):
        yield from _unresolved(part)
