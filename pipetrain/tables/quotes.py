"""Splits delimited text into rows, and keeps a stray quote from swallowing the rows below it."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule

_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_LONGEST_CELL = 2**24
_ROWS_SAMPLED = 100
_ADVICE = 'inside a quoted cell, write "" for each "'


class Splitter:
    """Gives the cells of each row, and keeps the place and count of the lines that it has read."""

    def __init__(self, text: str, separator: str) -> None:
        self.text, self.separator = text, separator
        self.end = self.lines = 0
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))

    def rows(self, strict: bool = False) -> Iterator[list[str]]:
        """From `end` on. Raises csv.Error at a row that cannot be split."""
        return csv.reader(
            self._lines(), delimiter=self.separator, skipinitialspace=True, strict=strict
        )

    def first(self, count: int) -> list[list[str]]:
        """Up to `count` rows, as far as they can be split."""
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(self.rows(), count))
        return rows

    def _lines(self) -> Iterator[str]:
        for match in _LINE.finditer(self.text, self.end):
            self.end, self.lines = match.end(), self.lines + 1
            yield match.group()


class CheckedRows:
    """The rows of a table of `width` columns, whose quotes must enclose whole cells.

    A line with a stray quote is an error, or with `problems` is entered there. Between tabs it is
    read as it stands, since many programs write those files with no quoting.
    """

    def __init__(
        self,
        source: str,
        splitter: Splitter,
        width: int,
        problems: dict[int, str] | None,
        trusting: bool,
    ) -> None:
        """`trusting` takes any two quotes for a pair, as reading version 1 does."""
        self._source, self._splitter, self._width = source, splitter, width
        self._problems, self._trusting = problems, trusting
        self._tabs = splitter.separator == "\t"
        self._as_written: list[int] = []
        self._doubtful: list[int] = []
        self._cells_span_lines = False

    def __iter__(self) -> Iterator[list[str]]:
        splitter, row = self._splitter, 1
        while True:
            start, lines = splitter.end, splitter.lines
            try:
                for cells in splitter.rows(strict=True):
                    if splitter.lines > lines + 1 and self._swallows(start, cells, row):
                        fault = (
                            "a quote opens here and closes in a later row, so rows would be lost"
                        )
                        break
                    yield cells
                    start, lines, row = splitter.end, splitter.lines, row + 1
                else:
                    return
            except csv.Error as error:
                fault = f"a cell opens a quote but does not end with one ({error})"
            yield self._line_alone(start, row, fault)
            row += 1

    def _line_alone(self, start: int, row: int, fault: str) -> list[str]:
        splitter = self._splitter
        line = next(_LINE.finditer(splitter.text, start))
        cells = line.group().rstrip("\r\n").split(splitter.separator)
        splitter.end = line.end()
        if self._tabs and not self._trusting and fills(cells, self._width):
            self._as_written.append(row)
        elif self._problems is None:
            raise InputError(f"{self._source}: row {row}: {fault}; {_ADVICE}")
        else:
            self._problems[row] = f"row {row}: {fault}; {_ADVICE}"
        return cells

    def _swallows(self, start: int, cells: Sequence[str], row: int) -> bool:
        """Whether the lines of this one row are rather rows of their own."""
        if self._trusting:
            return False
        splitter = self._splitter
        lines = [line.strip("\r\n") for line in _LINE.findall(splitter.text, start, splitter.end)]
        split = [self._cells_as_a_row(line) for line in lines if line.strip()]
        whole = [each for each in split if fills(each, self._width)]
        if len(whole) < 2 or 2 * len(whole) <= len(split):
            self._cells_span_lines = True
            return False
        if self._width > 1 and (self._tabs or not fills(cells, self._width)):
            return True
        # Prose has commas too, so the pieces must also look like the cells of their columns.
        if not self._cells_span_lines and self._resemble_rows(whole, cells):
            return True
        self._doubtful.append(row)
        return False

    def _cells_as_a_row(self, line: str) -> list[str]:
        """The cells that a line would have if its unpaired quotes were text."""
        separator = self._splitter.separator
        cells = line.split(separator)
        if fills(cells, self._width) or not Rule.STRAY_QUOTES_BESIDE_QUOTED.applies():
            return cells
        quoted = rf' *"(?:[^"]|"")*"(?=[{separator}]|$)'
        return re.findall(rf"[{separator}]({quoted}|[^{separator}]*)", separator + line)

    def _resemble_rows(self, lines: Sequence[Sequence[str]], cells: Sequence[str]) -> bool:
        quoted = next(at for at, cell in enumerate(cells) if "\n" in cell or "\r" in cell)
        known = self._sampled_shapes | {(at, _shape(cell)) for at, cell in enumerate(cells)}
        enclosed = [
            (at, _shape(cell))
            for number, line in enumerate(lines)
            for at, cell in enumerate(line)
            if cell.strip()
            and at != quoted
            and (0, quoted) < (number, at) < (len(lines) - 1, quoted)
        ]
        return bool(enclosed) and 2 * sum(each in known for each in enclosed) >= len(enclosed)

    @cached_property
    def _sampled_shapes(self) -> set[tuple[int, str]]:
        sample = Splitter(self._splitter.text, self._splitter.separator).first(_ROWS_SAMPLED)
        return {(at, _shape(cell)) for cells in sample for at, cell in enumerate(cells)}

    def notes(self) -> list[str]:
        found = {
            "rows whose quotes enclose no cell, and are kept as text": self._as_written,
            "rows with a quoted cell of several lines that could be rows": self._doubtful,
        }
        return [
            f"{what}: {len(rows):,}, from row {rows[0]}" for what, rows in found.items() if rows
        ]


def fills(cells: Sequence[str], width: int) -> bool:
    """Whether there is a cell for each column, and nothing beyond."""
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _shape(cell: str) -> str:
    """The same for all numbers, and for codes that differ only in their digits."""
    return re.sub(r"-?[0-9][0-9.,]*", "0", cell.strip())
