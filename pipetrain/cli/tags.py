"""`tag` and `note`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pipetrain.api.errors import InputError
from pipetrain.cli.output import JsonFlag, echo, emit
from pipetrain.records.paths import STATS_FILE

RunOrSweep = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or a sweep's.")]


def tag(
    run: RunOrSweep,
    tags: Annotated[list[str], typer.Argument(metavar="TAG...", help="As in baseline.")],
    remove: Annotated[bool, typer.Option("--remove", help="Remove these tags.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add tags to a run, by which `show`, `read_runs` and the dashboard can filter."""
    from pipetrain.records.tags import change_tags, read_tags

    folder = _folder(run)
    if remove and (absent := [name for name in tags if not read_tags(folder).has([name])]):
        echo(f'{run} did not have the tag "{absent[0]}".', err=True)
    tagged = change_tags(folder, remove=tags) if remove else change_tags(folder, add=tags)
    emit(asdict(tagged), as_json, f"Tags: {', '.join(tagged.tags) or 'none'}")


def note(
    run: RunOrSweep,
    text: Annotated[str, typer.Argument(metavar="TEXT", help='With "", the note is removed.')],
    as_json: JsonFlag = False,
) -> None:
    """Set a run's note, replacing any earlier one."""
    from pipetrain.analysis.formatting import printable
    from pipetrain.records.tags import change_tags, read_tags

    folder = _folder(run)
    if earlier := read_tags(folder).note:
        echo(f"The note was: {printable(earlier)}", err=True)
    emit(asdict(change_tags(folder, note=text)), as_json, "")


def _folder(run: Path) -> Path:
    from pipetrain.records.reader import has_record
    from pipetrain.records.sweep import is_sweep

    folder = run.parent if run.name == STATS_FILE else run
    if not (has_record(folder) or is_sweep(folder)):
        raise InputError(f"{run} is not the folder of a run or a sweep")
    return folder
