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
_MAX_CELL_LENGTH = 2**24
_ROWS_SAMPLED = 100
_ADVICE = 'inside a quoted cell, write "" for each "'


class Splitter:
    """Splits text into rows of cells. `end` is the offset reached, and `lines` the lines read."""

    def __init__(self, text: str, separator: str) -> None:
        self.text, self.separator = text, separator
        self.end = self.lines = 0
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))

    def rows(self, strict: bool = False) -> Iterator[list[str]]:
        """The rows from the offset `end` on. Raises csv.Error at a row that cannot be split."""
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

    A line with a stray quote is an error, or an entry in `problems` if that is given. In a TSV file
    the quote is kept as text, since many programs write those files with no quoting.
    """

    def __init__(
        self,
        source: str,
        splitter: Splitter,
        width: int,
        problems: dict[int, str] | None,
    ) -> None:
        self._source, self._splitter, self._width = source, splitter, width
        self._problems = problems
        self._pairs_any_quotes = problems is None and not Rule.STRAY_QUOTES.applies()
        self._is_tsv = splitter.separator == "\t"
        self._literal_quote_rows: list[int] = []
        self._ambiguous_rows: list[int] = []
        self._cells_span_lines = False

    def __iter__(self) -> Iterator[list[str]]:
        splitter, row = self._splitter, 1
        while True:
            start, lines = splitter.end, splitter.lines
            try:
                for cells in splitter.rows(strict=True):
                    if splitter.lines > lines + 1 and self._joins_rows(start, cells, row):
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
            yield self._split_ignoring_quotes(start, row, fault)
            row += 1

    def _split_ignoring_quotes(self, start: int, row: int, fault: str) -> list[str]:
        splitter = self._splitter
        line = next(_LINE.finditer(splitter.text, start))
        cells = line.group().rstrip("\r\n").split(splitter.separator)
        splitter.end = line.end()
        if self._is_tsv and not self._pairs_any_quotes and has_width(cells, self._width):
            self._literal_quote_rows.append(row)
        elif self._problems is None:
            raise InputError(f"{self._source}: row {row}: {fault}; {_ADVICE}")
        else:
            self._problems[row] = f"row {row}: {fault}; {_ADVICE}"
        return cells

    def _joins_rows(self, start: int, cells: Sequence[str], row: int) -> bool:
        """Whether the lines of a multi-line row are separate rows, joined by stray quotes."""
        if self._pairs_any_quotes:
            return False
        splitter = self._splitter
        lines = [line.strip("\r\n") for line in _LINE.findall(splitter.text, start, splitter.end)]
        split_lines = [self._cells_as_a_row(line) for line in lines if line.strip()]
        row_like = [pieces for pieces in split_lines if has_width(pieces, self._width)]
        if len(row_like) < 2 or 2 * len(row_like) <= len(split_lines):
            self._cells_span_lines = True
            return False
        if self._width > 1 and (self._is_tsv or not has_width(cells, self._width)):
            return True
        # Prose has commas too, so the pieces must also look like the cells of their columns.
        if not self._cells_span_lines and self._resemble_rows(row_like, cells):
            return True
        self._ambiguous_rows.append(row)
        return False

    def _cells_as_a_row(self, line: str) -> list[str]:
        """The cells that a line would have if its unpaired quotes were text."""
        separator = self._splitter.separator
        cells = line.split(separator)
        if has_width(cells, self._width) or not Rule.STRAY_QUOTES_BESIDE_QUOTED.applies():
            return cells
        quoted = rf' *"(?:[^"]|"")*"(?=[{separator}]|$)'
        return re.findall(rf"[{separator}]({quoted}|[^{separator}]*)", separator + line)

    def _resemble_rows(self, lines: Sequence[Sequence[str]], cells: Sequence[str]) -> bool:
        """Whether half the pieces between the quotes look like other cells of their columns."""
        quoted = next(
            position for position, cell in enumerate(cells) if "\n" in cell or "\r" in cell
        )
        known = self._sampled_patterns | {
            (position, _pattern(cell)) for position, cell in enumerate(cells)
        }
        enclosed = [
            (position, _pattern(cell))
            for number, line in enumerate(lines)
            for position, cell in enumerate(line)
            if cell.strip()
            and position != quoted
            and (0, quoted) < (number, position) < (len(lines) - 1, quoted)
        ]
        return bool(enclosed) and 2 * sum(pattern in known for pattern in enclosed) >= len(enclosed)

    @cached_property
    def _sampled_patterns(self) -> set[tuple[int, str]]:
        sample = Splitter(self._splitter.text, self._splitter.separator).first(_ROWS_SAMPLED)
        return {
            (position, _pattern(cell)) for cells in sample for position, cell in enumerate(cells)
        }

    def notes(self) -> list[str]:
        rows_by_note = {
            "rows whose quotes enclose no cell, and are kept as text": self._literal_quote_rows,
            "rows with a quoted cell of several lines that could be rows": self._ambiguous_rows,
        }
        return [
            f"{note}: {len(rows):,}, from row {rows[0]}"
            for note, rows in rows_by_note.items()
            if rows
        ]


def has_width(cells: Sequence[str], width: int) -> bool:
    """Whether there is a cell for each column, and nothing beyond."""
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _pattern(cell: str) -> str:
    """A cell with each number replaced by 0, so that similar codes compare equal."""
    return re.sub(r"-?[0-9][0-9.,]*", "0", cell.strip())
