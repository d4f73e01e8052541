"""The commands that read records: show, compare, plot, report and records."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import typer

import pipetrain
from pipetrain.api.errors import InputError
from pipetrain.cli.output import JsonFlag, emit
from pipetrain.stats.files import atomic

Runs = Annotated[
    list[Path], typer.Argument(metavar="RUN...", help="Runs' folders, or their stats.h5 files.")
]


def show(
    runs: Runs,
    sort: Annotated[
        str | None,
        typer.Option(metavar="METRIC", help="Order many runs by this. By default, valid.loss."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Summarise a run and say what went wrong in it, or rank many runs."""
    from pipetrain.analysis import text
    from pipetrain.analysis.options import options, telling
    from pipetrain.analysis.overview import overviews, ranked

    opened = _open(runs)
    summaries = overviews(opened)
    settings = {summary.name: options(run) for summary, run in zip(summaries, opened, strict=True)}
    metric, ordered = ranked(summaries, sort)
    different = telling([settings[summary.name] for summary in ordered])
    result = [asdict(summary) | {"options": settings[summary.name]} for summary in ordered]
    if len(ordered) == 1:
        emit({"runs": result}, as_json, text.one_run(ordered[0]))
    else:
        emit({"runs": result}, as_json, text.many_runs(ordered, metric, different))


def compare(runs: Runs, as_json: JsonFlag = False) -> None:
    """List how runs differ, and the first step at which each parts from the first."""
    from pipetrain.analysis import text
    from pipetrain.analysis.compare import compare

    if len(runs) < 2:
        raise InputError("compare needs at least two runs; `pipetrain show` summarises one")
    result = compare(_open(runs))
    emit(asdict(result), as_json, text.comparison(result))


def plot(
    runs: Runs,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .svg or .pdf file.")],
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
            metavar="STEPS", min=0, help="Average over this many, 0 for none. By default, 2%."
        ),
    ] = None,
    log: Annotated[
        bool | None,
        typer.Option("--log/--linear", help="By default, only losses have a log scale."),
    ] = None,
) -> None:
    """Draw columns of one or more runs, raw and smoothed."""
    from pipetrain.analysis.plot import plot

    suffix = _suffix(out, ".png", ".svg", ".pdf")
    figure = plot(_open(runs), columns or (), axis=axis, window=smooth, log=log)
    with _writing(out) as file:
        figure.savefig(file, format=suffix.removeprefix("."))


def report(
    runs: Runs, out: Annotated[Path, typer.Option(metavar="FILE", help="An .html file.")]
) -> None:
    """Write one HTML page about one or more runs, which works offline."""
    from pipetrain.analysis.report import render

    _suffix(out, ".html", ".htm")
    page = render(_open(runs))
    with _writing(out) as file:
        file.write(page.encode(errors="replace"))


def records(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or its stats.h5.")],
    table: Annotated[
        str,
        typer.Option(metavar="NAME", help="train, valid, test, summary/SPLIT, system or events."),
    ] = "train",
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .csv or .parquet file. By default, CSV is printed."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Give every row of one table, as CSV or Parquet."""
    from pipetrain.analysis import tables

    if out is not None and as_json:
        raise InputError("--json prints and --out writes a file; give one of them")
    columns = tables.table_columns(pipetrain.open_run(run), table)
    if as_json:
        emit(columns, as_json, "")
    elif out is None:
        tables.write_csv(columns, typer.get_binary_stream("stdout"))
    else:
        is_csv = _suffix(out, ".csv", ".parquet") == ".csv"
        with _writing(out) as file:
            (tables.write_csv if is_csv else tables.write_parquet)(columns, file)


def _open(paths: Sequence[Path]) -> "list[pipetrain.Run]":
    return [pipetrain.open_run(path) for path in paths]


def _suffix(out: Path, *allowed: str) -> str:
    if (suffix := out.suffix.lower()) not in allowed:
        raise InputError(f"--out {out}: the name must end in {' or '.join(allowed)}")
    return suffix


@contextmanager
def _writing(out: Path) -> Iterator[BinaryIO]:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic(out) as file:
            yield file
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror or error}") from None
    typer.echo(f"Wrote {out}", err=True)
