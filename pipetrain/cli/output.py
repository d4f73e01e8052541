"""The arguments, options and printing that commands share."""

import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from pipetrain.analysis.formatting import json_safe
from pipetrain.api.errors import InputError
from pipetrain.toolkit import atomic_write, escape_controls
from pipetrain.toolkit.disk_errors import local_path, writing

PipelineArgument = Annotated[Path, typer.Argument(help="A pipeline file.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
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
    """Every command's `--out`. It refuses a URL, and a path that cannot exist."""

    def validated(out: Path | None) -> Path | None:
        if out is not None:
            with writing(out := local_path(out, "--out")):
                out.exists()  # Raises for a name that is too long, or under a forbidden folder.
        return out

    return typer.Option(metavar=metavar, help=help, callback=validated)


def require_suffix(out: Path, *allowed: str) -> str:
    """The suffix of `--out` in lower case, which must be one of `allowed`."""
    if (suffix := out.suffix.lower()) not in allowed:
        raise InputError(f"--out {out}: the name must end in {' or '.join(allowed)}")
    return suffix


@contextmanager
def out_file(out: Path) -> Iterator[BinaryIO]:
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out) as file:
            yield file


def only_result_on_stdout(as_json: bool) -> AbstractContextManager[object]:
    """With `--json`, sends whatever the user's code prints to stderr."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def emit(result: Any, as_json: bool, text: str) -> None:
    """Print `text` for a person, or `result` as strict JSON."""
    if as_json:
        typer.echo(json.dumps(json_safe(result), indent=2, allow_nan=False, default=str))
    elif text:
        echo(text)


def echo(text: str, err: bool = False, nl: bool = True) -> None:
    """Print a message with its control characters escaped, since it may quote users' files."""
    typer.echo(escape_controls(text), err=err, nl=nl)
