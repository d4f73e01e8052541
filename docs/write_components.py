"""Writes components.md from the signatures and docstrings of the built-ins."""

import inspect
from pathlib import Path

from pipetrain.hookspecs import STAGES
from pipetrain.host import Host
from pipetrain.pipeline.catalogue import ComponentEntry, OptionEntry, as_toml, catalogue

PAGE = Path(__file__).with_name("components.md")
HEAD = """\
# Components

Every built-in that `use` can name, with its options. `pipetrain plugins NAME` prints the same for
any installed plugin, and [Pipelines](pipelines.md#components) says how to write them. An option
with no default may be left out, unless it is marked as required.

This page is generated from the code by `python docs/write_components.py`."""


def page() -> str:
    host = Host()
    built_in = [each for name in host.builtin_namespaces for each in catalogue(name).components]
    by_stage = {stage: [each for each in built_in if each.stage == stage] for stage in STAGES}
    index = ["| Stage | Components |", "|---|---|"]
    sections = []
    for stage, components in by_stage.items():
        names = ", ".join(f"`{each.name}`" for each in components)
        index.append(f"| [{stage}](#{stage}) | {names} |")
        sections += [f"## {stage.capitalize()}", *(_section(each, host) for each in components)]
    return "\n\n".join([HEAD, "\n".join(index), *sections]) + "\n"


def _section(component: ComponentEntry, host: Host) -> str:
    factory = host.plugin(component.namespace).factories[component.stage][component.name]
    parts = [f"### `{component.name}`", inspect.getdoc(factory) or ""]
    if component.options:
        rows = ["| Option | Type | Default |", "|---|---|---|", *map(_row, component.options)]
        parts.append("\n".join(rows))
    return "\n\n".join(parts)


def _row(option: OptionEntry) -> str:
    default = "" if option.default is None else f"`{as_toml(option.default)}`"
    cells = [f"`{option.name}`", f"`{option.type}`", "required" if option.required else default]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
