"""The flags and printing that commands share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from pipetrain.analysis.formatting import json_safe
from pipetrain.toolkit import atomic_write, escape_controls
from pipetrain.toolkit.disk_errors import local_path, writing

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change one key of the pipeline, as in optimizer.lr=3e-4. May be repeated.",
    ),
]


def out_option(metavar: str, help: str) -> Any:
    """Every command's `--out`."""

    def checked(out: Path | None) -> Path | None:
        if out is not None:
            with writing(out := local_path(out, "--out")):
                out.exists()  # Raises for a name that is too long, or under a forbidden folder.
        return out

    return typer.Option(metavar=metavar, help=help, callback=checked)


@contextmanager
def out_file(out: Path) -> Iterator[BinaryIO]:
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out) as file:
            yield file


def emit(result: Any, as_json: bool, text: str) -> None:
    """Print `text` for a person, or `result` as strict JSON."""
    if as_json:
        typer.echo(json.dumps(json_safe(result), indent=2, allow_nan=False, default=str))
    elif text:
        echo(text)


def echo(text: str, err: bool = False, nl: bool = True) -> None:
    """Print a message. The names in it come from users' files, and must not steer the terminal."""
    typer.echo(escape_controls(text), err=err, nl=nl)
