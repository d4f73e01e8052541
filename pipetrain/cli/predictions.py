"""Writes `predict`'s rows as CSV, and warns of samples that got no answer."""

import csv
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import typer

Row = Mapping[str, Any]


def with_warning(rows: Iterable[Row]) -> Iterator[Row]:
    first, failed, count = None, 0, 0
    for row in rows:
        count += 1
        if "problem" in row:
            first, failed = first or row, failed + 1
        yield row
    if first is not None:
        count = getattr(rows, "samples", count)  # A sample may have many rows, or none.
        typer.echo(
            f"{failed:,} of {count:,} samples have no prediction. The first is {first['name']}: "
            f"{first['problem']}",
            err=True,
        )


def write_csv(rows: Iterable[Row], file: IO[str], usual_columns: Callable[[], list[str]]) -> int:
    """There is a column `problem` only if some row has one, so the header is written last."""
    header: dict[str, None] = {}
    count = 0
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as body:
        write = _writer(body)
        for row in rows:
            count += 1
            if len(row) > len(header):
                header = dict.fromkeys(row)
            write(list(map(_inert, row.values())))
        body.seek(0)
        write = _writer(file)
        if columns := list(header) or usual_columns():
            write(columns)
        if "problem" in header:
            for cells in csv.reader(body):
                write(cells + [""] * (len(header) - len(cells)))
        else:
            shutil.copyfileobj(body, file)
    return count


def _writer(file: IO[str]) -> Callable[[list[Any]], None]:
    plain = csv.writer(file, lineterminator="\n")
    # The first writer would leave a carriage return unquoted, and readers end a row at one.
    quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)

    def write(cells: list[Any]) -> None:
        has_return = any(isinstance(cell, str) and "\r" in cell for cell in cells)
        (quoting if has_return else plain).writerow(cells)

    return write


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a name that begins like a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not cell[1:].replace(".", "", 1).isdecimal() else cell
