"""`pipetrain plugins` and `pipetrain schema`."""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import groupby
from textwrap import fill, indent, wrap
from typing import TYPE_CHECKING, Annotated, cast

import typer
from typer.core import TyperGroup

from pipetrain.cli.output import JsonFlag, echo, emit

if TYPE_CHECKING:
    from pipetrain.host import Plugin
    from pipetrain.pipeline.catalogue import Catalogue, ComponentEntry, OptionEntry


SCHEMA_FILE = "pipeline.schema.json"


def plugins(
    context: typer.Context,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="Only this namespace, stage or component."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the installed components and their options, and plugins' commands."""
    from pipetrain.pipeline.catalogue import catalogue

    # What a plugin prints on import must not spoil the JSON.
    with redirect_stdout(sys.stderr):
        listing = catalogue(name, cast(TyperGroup, context.find_root().command).commands)
    emit(asdict(listing), as_json, _as_text(listing, in_detail=name is not None))


def schema() -> None:
    """Print a JSON Schema of the installed components, for editors."""
    typer.echo(schema_text(), nl=False)


def schema_text(*not_yet_installed: Plugin) -> str:
    from pipetrain.host import Host
    from pipetrain.pipeline.schema import pipeline_schema

    host = Host()
    with redirect_stdout(sys.stderr):
        installed = [host.plugin(namespace) for namespace in host.namespaces]
    for plugin in installed:
        if plugin.problem:
            echo(f"Left out of the schema: {plugin.error_message}", err=True)
    return json.dumps(pipeline_schema([*installed, *not_yet_installed]), indent=1) + "\n"


def _as_text(listing: Catalogue, in_detail: bool) -> str:
    lines = ["plugins"]
    for plugin in listing.plugins:
        state = f"  BROKEN: {plugin.problem}" if plugin.problem else ""
        lines.append(f"  {plugin.namespace}  ({plugin.distribution} {plugin.version}){state}")
    for stage, components in groupby(listing.components, lambda component: component.stage):
        lines += ["", stage]
        lines += [indent(_component(component, in_detail), "  ") for component in components]
    lines += ["", "commands"] if listing.commands else []
    for command in listing.commands:
        about = f"UNAVAILABLE: {command.problem}" if command.problem else command.summary
        lines.append(f"  {command.name}  ({command.origin})  {about}".rstrip())
    return "\n".join(lines)


def _component(component: ComponentEntry, in_detail: bool) -> str:
    lines = [f"{component.name}  ({component.origin})  {component.summary}".rstrip()]
    if in_detail:
        lines += _wrapped(component.details, 4)
        for option in component.options:
            lines += [
                f"    {option.name}: {option.type}{_default(option)}",
                *_wrapped(option.meaning, 8),
            ]
    elif component.options:
        # No-break spaces keep each option on one line.
        brief = [
            (option.name + _default(option)).replace(" ", "\xa0") for option in component.options
        ]
        lines.append(indent(fill(", ".join(brief), 92, break_on_hyphens=False), "    "))
    return "\n".join(lines).replace("\xa0", " ")


def _wrapped(text: str, margin: int) -> list[str]:
    return [" " * margin + line for line in wrap(text, 96 - margin, break_on_hyphens=False)]


def _default(option: OptionEntry) -> str:
    from pipetrain.pipeline.catalogue import as_toml

    if option.required:
        return " (required)"
    return "" if option.default is None else f" = {as_toml(option.default)}"
