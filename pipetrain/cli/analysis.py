"""The commands that read records: show, errors, compare, plot, report and records."""

import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, Literal

import typer

from pipetrain.api.errors import InputError
from pipetrain.cli.output import JsonFlag, echo, emit, out_option, require_suffix
from pipetrain.toolkit import OutputGuard

if TYPE_CHECKING:
    from pipetrain.analysis.selection import Selection
    from pipetrain.records.run import Run

OneRun = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or its stats.h5.")]
Runs = Annotated[
    list[Path], typer.Argument(metavar="RUN...", help="Runs' folders, or their stats.h5 files.")
]
RunsOrFolders = Annotated[
    list[Path],
    typer.Argument(
        metavar="RUN...", help="A run's folder or stats.h5, a folder of runs, or a sweep's folder."
    ),
]
SeparateFlag = Annotated[
    bool, typer.Option("--separate", help="Do not group runs that differ only in seed or fold.")
]


def show(
    runs: RunsOrFolders,
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="METRIC",
            help="Order many runs by this. By default, valid.loss or a sweep's monitor.",
        ),
    ] = None,
    separate: SeparateFlag = False,
    tags: Annotated[
        list[str] | None,
        typer.Option("--tag", metavar="TAG", help="Only runs with this tag. May be repeated."),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh until the runs stop, or Ctrl-C.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Summarise a run and say what went wrong in it, or rank many runs or a sweep's trials."""
    from pipetrain.analysis.output.show import show_json, show_text

    def render() -> "tuple[Selection, str]":
        selection = _select(runs, tags or ())
        return selection, show_text(selection, sort, separate)

    if watch and as_json:
        raise InputError("--json prints one result and --watch many; give one of them")
    if watch:
        from pipetrain.cli.watch import watch_runs

        watch_runs(runs, render)
    elif as_json:
        emit(show_json(_select(runs, tags or ()), sort), as_json, "")
    else:
        echo(render()[1])


def errors(
    run: OneRun,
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

    result = read_errors(run, split, checkpoint, count)
    emit(asdict(result), as_json, "" if as_json else errors_text(result))


def compare(runs: Runs, as_json: JsonFlag = False) -> None:
    """List how runs differ, and the first step at which each differs from the first run."""
    from pipetrain.analysis.comparison.differences import compare
    from pipetrain.analysis.output.compare import comparison_text
    from pipetrain.analysis.selection import open_readable

    if len(runs) < 2:
        raise InputError("compare needs at least two runs; `pipetrain show` summarises one")
    opened, unreadable = open_readable(runs, at_least=2)
    _warn_of_unreadable(unreadable)
    result = compare(opened)
    emit(asdict(result) | {"unreadable": unreadable}, as_json, comparison_text(result))


def plot(
    runs: RunsOrFolders,
    out: Annotated[Path, out_option("FILE", "A .png, .svg or .pdf file.")],
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--y",
            metavar="COLUMN",
            help="As in lr or valid.loss. May be repeated. By default, loss and accuracy.",
        ),
    ] = None,
    axis: Annotated[
        Literal["step", "samples", "time"], typer.Option("--x", help="The horizontal axis.")
    ] = "step",
    smooth: Annotated[
        int | None,
        typer.Option(
            metavar="STEPS",
            min=0,
            help="Average over this many steps, or 0 for none. The default is 2% of the run.",
        ),
    ] = None,
    log: Annotated[
        bool | None,
        typer.Option("--log/--linear", help="By default, only losses have a log scale."),
    ] = None,
    separate: SeparateFlag = False,
) -> None:
    """Draw columns of one or more runs, raw and smoothed."""
    from pipetrain.analysis.comparison.leaderboard import leaderboard
    from pipetrain.analysis.output.plot import plot

    suffix = require_suffix(out, ".png", ".svg", ".pdf")
    selection = _select_with_runs(runs)
    groups = leaderboard(selection)
    guard = _guard(out, selection.runs)
    ranked = groups if groups.has_repeats and not separate else None
    figure = plot(selection.runs, columns or (), axis=axis, window=smooth, log=log, ranked=ranked)
    with _writing(guard) as file:
        figure.savefig(file, format=suffix.removeprefix("."))


def report(
    runs: RunsOrFolders,
    out: Annotated[Path, out_option("FILE", "An .html file.")],
    separate: SeparateFlag = False,
) -> None:
    """Write one HTML page about one or more runs, which works offline."""
    from pipetrain.dashboard.report import render

    require_suffix(out, ".html", ".htm")
    selection = _select_with_runs(runs)
    guard, page = _guard(out, selection.runs), render(selection, separate)
    with _writing(guard) as file:
        file.write(page.encode(errors="replace"))


def records(
    run: OneRun,
    table: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="train, valid, test, summary/SPLIT, samples/SPLIT, system, events or splits.",
        ),
    ] = "train",
    out: Annotated[
        Path | None,
        out_option("FILE", "A .csv or .parquet file. By default, CSV is printed."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Export every row of one table, as CSV or Parquet."""
    from pipetrain.analysis.output import tables
    from pipetrain.records.run import open_run

    if out is not None and as_json:
        raise InputError("--json prints and --out writes a file; give one of them")
    opened = open_run(run)
    columns = tables.table_columns(opened, table)
    if as_json:
        emit(columns, as_json, "")
    elif out is None and sys.stdout.isatty():
        tables.write_csv(columns, shown := io.BytesIO())
        echo(shown.getvalue().decode(), nl=False)
    elif out is None:
        tables.write_csv(columns, typer.get_binary_stream("stdout"))
    else:
        is_csv = require_suffix(out, ".csv", ".parquet") == ".csv"
        # A table that is there already may be some other run's data.
        with _writing(_guard(out, [opened], only_own=True)) as file:
            (tables.write_csv if is_csv else tables.write_parquet)(columns, file)


def _select(paths: Sequence[Path], tags: Sequence[str] = ()) -> "Selection":
    from pipetrain.analysis.selection import open_selection

    selection = open_selection(paths, tags)
    _warn_of_unreadable(selection.unreadable)
    return selection


def _select_with_runs(paths: Sequence[Path]) -> "Selection":
    selection = _select(paths)
    if not selection.runs:
        raise InputError(f"{paths[0]}: the sweep has no runs to draw yet")
    return selection


def _warn_of_unreadable(unreadable: Mapping[str, str]) -> None:
    for problem in unreadable.values():
        echo(f"Left out {problem}", err=True)


def _guard(out: Path, runs: "Sequence[Run]", only_own: bool = False) -> OutputGuard:
    pipelines = (run.attributes.get("pipeline", "") for run in runs)
    return OutputGuard(out, *pipelines, *(run.folder for run in runs), only_own=only_own)


@contextmanager
def _writing(guard: OutputGuard) -> Iterator[BinaryIO]:
    with guard.file() as file:
        yield file
    echo(f"Wrote {guard.out}", err=True)
