"""Adds plugins' commands to the program, importing as few plugins as it can."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from typer.core import TyperCommand, TyperGroup

from pipetrain.api.errors import InputError
from pipetrain.cli.output import echo
from pipetrain.host import Host, Plugin, command_conflict


def add_plugin_commands(program: TyperGroup, arguments: Sequence[str]) -> None:
    """Add the command that `arguments` ask for, and only the names of the others, for `--help`."""
    wanted = next((argument for argument in arguments if not argument.startswith("-")), None)
    if wanted in program.commands:
        return
    host = Host()
    names_in_source = {
        namespace: host.commands_in_source(namespace) for namespace in host.namespaces
    }
    for namespace, names in names_in_source.items():
        for name in filter(None, names):
            if name != wanted and name not in program.commands:
                program.add_command(TyperCommand(name, help=f'From the plugin "{namespace}".'))
    if wanted and (plugin := _plugin_with_command(wanted, host, names_in_source)):
        program.add_command(plugin.command(wanted))


def _plugin_with_command(
    name: str, host: Host, names_in_source: dict[str, list[str | None]]
) -> Plugin | None:
    """Try the plugins whose source has the name, then those that compute names, then the rest."""
    likely = [namespace for namespace, names in names_in_source.items() if name in names]
    computing = [namespace for namespace, names in names_in_source.items() if None in names]
    for namespaces in (likely, computing, host.namespaces):
        with redirect_stdout(sys.stderr):  # What a plugin prints on import is no part of a result.
            plugins = [host.plugin(namespace) for namespace in namespaces]
        if offering := [plugin for plugin in plugins if name in plugin.commands]:
            if problem := command_conflict(name, offering):
                raise InputError(problem)
            return offering[0]
        problems = "\n".join(plugin.error_message for plugin in plugins if plugin.problem)
        if problems and namespaces is likely:
            raise InputError(problems)
    if problems:
        echo(problems, err=True)
    return None
