"""`errors`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pipetrain.cli.output import JsonFlag, emit


def errors(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or its stats.h5.")],
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="valid or test [default: valid, or else test]."),
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="NAME", help="best or last [default: best, or else last].")
    ] = None,
    count: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many of the worst samples to list.")
    ] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Say which classes and samples a model gets wrong, and which training labels look wrong."""
    from pipetrain.analysis.errors import read_errors
    from pipetrain.analysis.output.errors import errors_text

    found = read_errors(run, split, checkpoint, count)
    emit(asdict(found), as_json, "" if as_json else errors_text(found))
