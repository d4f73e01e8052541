"""Writes the pages of options from the signatures and docstrings in the code.

They are docs/settings.md, docs/components.md, and a components.md beside each plugin's README.
"""

from collections.abc import Sequence
from pathlib import Path

from pipetrain.hookspecs import STAGES
from pipetrain.host import Host
from pipetrain.pipeline.catalogue import ComponentEntry, OptionEntry, as_toml, catalogue, options_of
from pipetrain.pipeline.docstrings import details_of, summary_of
from pipetrain.pipeline.load import SETTINGS
from pipetrain.pipeline.sweep.settings import Halving, SweepSettings

ROOT = Path(__file__).parents[1]
GENERATED = "This page is generated from the code by `python docs/write_components.py`."
SETTINGS_HEAD = """\
# Settings

These are the keys of the tables that pipetrain reads itself. [Pipelines](pipelines.md#settings)
says where each is explained at length."""
COMPONENTS_HEAD = """\
# Components

These are the built-ins that `use` can name. `pipetrain plugins NAME` prints the same for any
installed plugin, and [Pipelines](pipelines.md#components) says how to write them. An option with no
default may be left out, unless it is marked as required. An optimizer's options mean what they do
in torch. The keys `params`, `groups`, `optimizer` and `every` are
[read by pipetrain itself](pipelines.md#keys-that-pipetrain-reads-itself)."""
PLUGIN_HEAD = """\
# The components of {name}

[The README](README.md) shows them in use. An option with no default may be left out, unless it is
marked as required."""


def pages() -> dict[Path, str]:
    """Each page's text. A plugin that is not installed has none."""
    host = Host()
    found = {
        ROOT / "docs/settings.md": [SETTINGS_HEAD, GENERATED, *_settings()],
        ROOT / "docs/components.md": [
            COMPONENTS_HEAD,
            GENERATED,
            *_stages(host.builtin_namespaces),
        ],
    }
    for folder in sorted(ROOT.glob("plugins/pipetrain-*")):
        if (namespace := folder.name.removeprefix("pipetrain-")) in host.namespaces:
            head = PLUGIN_HEAD.format(name=folder.name)
            found[folder / "components.md"] = [head, GENERATED, *_stages([namespace])]
    return {path: "\n\n".join(filter(None, parts)) + "\n" for path, parts in found.items()}


def _settings() -> list[str]:
    tables = {**SETTINGS, "sweep": SweepSettings, "sweep.halving": Halving}
    return [
        part
        for name, table in tables.items()
        for part in (
            f"## `[{name}]`",
            summary_of(table),
            details_of(table),
            _table(options_of(table)),
        )
    ]


def _stages(namespaces: Sequence[str]) -> list[str]:
    offered = [entry for name in namespaces for entry in catalogue(name).components]
    index, sections = ["| Stage | Components |", "|---|---|"], []
    for stage in STAGES:
        if components := [entry for entry in offered if entry.stage == stage]:
            names = ", ".join(f"`{entry.name}`" for entry in components)
            index.append(f"| [{stage}](#{stage}) | {names} |")
            sections += [f"## {stage.capitalize()}", *map(_component, components)]
    return ["\n".join(index), *sections]


def _component(component: ComponentEntry) -> str:
    parts = f"### `{component.name}`", component.summary, component.details
    return "\n\n".join(filter(None, [*parts, _table(component.options)]))


def _table(options: Sequence[OptionEntry]) -> str:
    width = 4 if any(option.meaning for option in options) else 3
    rows = [["Option", "Type", "Default", "Meaning"], ["---"] * 4, *map(_cells, options)]
    lines = (" | ".join(cell.replace("|", "\\|") for cell in row[:width]) for row in rows)
    return "\n".join(f"| {line} |" for line in lines) if options else ""


def _cells(option: OptionEntry) -> list[str]:
    default = "" if option.default is None else f"`{as_toml(option.default)}`"
    stated = "required" if option.required else default
    return [f"`{option.name}`", f"`{option.type}`", stated, option.meaning]


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
