"""Writes `predict`'s rows as CSV, and warns of samples that got no prediction."""

import csv
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

from pipetrain.cli.output import echo
from pipetrain.inference.predict import Predictions
from pipetrain.toolkit import escape_formula

_MAX_CELL_LENGTH = 2**31 - 1

Row = Mapping[str, Any]


def warn_of_failures(rows: Iterable[Row]) -> Iterator[Row]:
    """Passes the rows on, and then warns if any row has a `problem`."""
    first, failed, count = None, 0, 0
    for row in rows:
        count += 1
        if "problem" in row:
            first, failed = first or row, failed + 1
        yield row
    if first is not None:
        # A sample may have many rows, or none.
        samples = rows.sample_count if isinstance(rows, Predictions) else count
        echo(
            f"{failed:,} of {samples:,} samples have no prediction. The first is "
            f"{first['name']}: {first['problem']}",
            err=True,
        )


def write_csv(rows: Iterable[Row], file: IO[str], default_columns: Callable[[], list[str]]) -> int:
    """Some columns, such as `problem`, are only in some rows, so the header is written last."""
    header: dict[str, None] = {}
    count, is_ragged, first_escaped = 0, False, None
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as body:
        write = _writer(body)
        for row in rows:
            if not row.keys() <= header.keys():
                header, is_ragged = header | dict.fromkeys(row), count > 0
            cells = [row.get(column) for column in header]
            texts = [escape_formula(cell) if isinstance(cell, str) else cell for cell in cells]
            if first_escaped is None:
                pairs = zip(cells, texts, strict=True)
                first_escaped = next((cell for cell, text in pairs if text is not cell), None)
            write(texts)
            count += 1
        body.seek(0)
        write = _writer(file)
        if columns := list(header) or default_columns():
            write(list(map(escape_formula, columns)))
        if is_ragged:
            csv.field_size_limit(_MAX_CELL_LENGTH)
            for line in csv.reader(body):
                write(line + [""] * (len(header) - len(line)))
        else:
            shutil.copyfileobj(body, file)
    if first_escaped is not None:
        echo(
            f"A spreadsheet would run {first_escaped!r:.80} as a formula, so it and any such "
            "text have a ' in front. For the text as written, use --json without --out.",
            err=True,
        )
    return count


def _writer(file: IO[str]) -> Callable[[list[Any]], None]:
    plain = csv.writer(file, lineterminator="\n")
    # The first writer would leave a carriage return unquoted, and readers end a row at one.
    quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)

    def write(cells: list[Any]) -> None:
        has_return = any(isinstance(cell, str) and "\r" in cell for cell in cells)
        (quoting if has_return else plain).writerow(cells)

    return write
