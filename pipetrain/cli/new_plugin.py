"""`pipetrain new-plugin`."""

import re
import shutil
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.cli.output import echo, out_file
from pipetrain.cli.plugins import SCHEMA_FILE, schema_text

# The template is a working plugin with the namespace "acme", so linters and mypy read it too.
_TEMPLATE = Path(__file__).parents[1] / "template"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_MAX_NAME_LENGTH = 40


def new_plugin(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help='Its namespace, as in use = "NAME.wide".')
    ],
) -> None:
    """Write a working plugin package, with tests and a pipeline, into ./NAME."""
    from pipetrain.host import Host, read_plugin

    namespace, folder = _namespace(name), Path(name)
    host = Host()
    if namespace in host.namespaces:
        owner = host.plugin(namespace).origin
        raise InputError(f'{owner} already has the namespace "{namespace}"; choose another name')
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already exists; choose another name")

    distribution = f"pipetrain-{namespace.replace('_', '-')}"
    files = _template_files(namespace, distribution)
    template = import_module("pipetrain.template.pipetrain_acme")
    files[SCHEMA_FILE] = schema_text(read_plugin(template, namespace, distribution, "0.1.0"))
    try:
        for relative, text in files.items():
            with out_file(folder / relative) as file:
                file.write(text.encode())
    except (InputError, RunFailed):
        # The folder was empty, and half a plugin would be in the way of the next try.
        shutil.rmtree(folder, ignore_errors=True)
        raise
    echo(
        f"Wrote {distribution} into {folder}. Install, test and train it with:\n"
        f'  cd {folder}\n  pip install -e ".[dev]"\n  pytest\n  pipetrain run pipeline.toml'
    )


def _namespace(name: str) -> str:
    if len(name) > _MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise InputError(
            f"{name[:80]!r} cannot name a plugin; use up to {_MAX_NAME_LENGTH} letters and digits, "
            "starting with a letter, with - or _ between words"
        )
    return name.lower().replace("-", "_").removeprefix("pipetrain_")


def _template_files(namespace: str, distribution: str) -> dict[str, str]:
    def renamed(text: str) -> str:
        names = {"pipetrain-acme": distribution, "acme": namespace}
        return re.sub("|".join(names), lambda match: names[match[0]], text)

    return {
        renamed(file.relative_to(_TEMPLATE).as_posix()): renamed(file.read_text(encoding="utf-8"))
        for file in _TEMPLATE.rglob("*")
        if file.is_file() and file.parent.name != "__pycache__"
    }
