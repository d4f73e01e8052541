"""`pipetrain check`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from pipetrain.api.errors import InputError
from pipetrain.cli.output import JsonFlag, SetOption, emit


def check(
    pipelines: Annotated[list[Path], typer.Argument(metavar="PIPELINE...", help="TOML files.")],
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Report every mistake in pipelines, without training.

    This needs no data on disk, but it does import the code that a pipeline names.
    """
    checked = [(path, _mistakes_in(path, overrides or [])) for path in pipelines]
    emit(
        [{"pipeline": str(path), "ok": not lines, "mistakes": lines} for path, lines in checked],
        as_json,
        "\n".join(f"{path}: ok" for path, lines in checked if not lines),
    )
    # Pipelines that share a parent share its mistakes.
    if mistakes := dict.fromkeys(line for _, lines in checked for line in lines):
        raise InputError("\n".join(mistakes))


def _mistakes_in(path: Path, overrides: list[str]) -> list[str]:
    from pipetrain.pipeline.mistakes import PipelineError
    from pipetrain.pipeline.sweep.load import check_pipeline

    try:
        # What the user's code prints on import must not spoil the JSON.
        with redirect_stdout(sys.stderr):
            check_pipeline(path, overrides)
    except PipelineError as error:
        return list(error.mistakes)
    return []
