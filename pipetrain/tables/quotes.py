"""Splits delimited text into rows, and keeps a stray quote from swallowing the rows below it."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Literal

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule

_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_QUOTED = r' *"(?:[^"]|"")*"'
_MAX_CELL_LENGTH = 2**24
_ROWS_SAMPLED = 100
_UNCLOSED = (
    'a cell opens a quote but does not end with one ({}); inside a quoted cell, write "" for each '
    '", or set multiline = false to keep such quotes as text'
)
_CLOSED_LATER = (
    "a quote opens here and closes in a later row, so rows may be lost; set multiline = true if "
    "the lines are one cell, or multiline = false if each line is a row"
)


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

    A line with a stray quote is an error, or an entry in `problems` if that is given. The quote is
    kept as text if `multiline` is False, and by default in a TSV file, since many programs write
    those with no quoting. If `multiline` is True, any two quotes that can enclose a cell do.
    """

    def __init__(
        self,
        source: str,
        splitter: Splitter,
        width: int,
        problems: dict[int, str] | None,
        multiline: bool | None,
    ) -> None:
        self._source, self._splitter, self._width = source, splitter, width
        self._problems = problems
        pairs_any_quotes = problems is None and not Rule.STRAY_QUOTES.applies()
        self._multiline = True if multiline is None and pairs_any_quotes else multiline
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
                    if splitter.lines > lines + 1:
                        reading = self._judge_lines(start, cells, row)
                        if reading != "one row":
                            fault, is_stray = _CLOSED_LATER, reading == "several rows"
                            break
                    yield cells
                    start, lines, row = splitter.end, splitter.lines, row + 1
                else:
                    return
            except csv.Error as error:
                fault, is_stray = _UNCLOSED.format(error), True
            yield self._split_one_line(start, row, fault, is_stray)
            row += 1

    def _split_one_line(self, start: int, row: int, fault: str, is_stray: bool) -> list[str]:
        """The cells of the line at `start`, with its stray quote as text if that is allowed."""
        splitter = self._splitter
        match = next(_LINE.finditer(splitter.text, start))
        line, splitter.end = match.group().rstrip("\r\n"), match.end()
        if self._multiline is False:
            self._literal_quote_rows.append(row)
            return [_unquoted(cell) for cell in self._split_around_quoted(line)]
        cells = line.split(splitter.separator)
        if is_stray and self._is_tsv and not self._multiline and has_width(cells, self._width):
            self._literal_quote_rows.append(row)
        elif self._problems is None:
            raise InputError(f"{self._source}: row {row}: {fault}", option="multiline")
        else:
            self._problems[row] = f"row {row}: {fault}"
        return cells

    def _judge_lines(
        self, start: int, cells: Sequence[str], row: int
    ) -> Literal["one row", "several rows", "unclear"]:
        """Whether the lines that two quotes join are one row, or rows with stray quotes."""
        if self._multiline is not None:
            return "one row" if self._multiline else "several rows"
        splitter = self._splitter
        lines = [line.strip("\r\n") for line in _LINE.findall(splitter.text, start, splitter.end)]
        split_lines = [self._cells_as_a_row(line) for line in lines if line.strip()]
        row_like = [pieces for pieces in split_lines if has_width(pieces, self._width)]
        if len(row_like) < 2 or 2 * len(row_like) <= len(split_lines):
            self._cells_span_lines = True
            return "one row"
        if self._width > 1 and not has_width(cells, self._width):
            return "several rows"
        if Rule.SEPARATORS_IN_CELLS.applies() and all(map(self._is_one_line, cells)):
            self._ambiguous_rows.append(row)
            return "one row"
        if self._width > 1 and self._is_tsv:
            is_unquoted_file = self._literal_quote_rows or not Rule.SEPARATORS_IN_CELLS.applies()
            if is_unquoted_file or (not self._cells_span_lines and self._resemble(row_like, cells)):
                return "several rows"
            return "unclear"
        # Prose has commas too, so the pieces must also look like the cells of their columns.
        if not self._cells_span_lines and self._resemble(row_like, cells):
            return "unclear"
        self._ambiguous_rows.append(row)
        return "one row"

    def _is_one_line(self, cell: str) -> bool:
        """Whether a cell has line breaks only at its ends, as a pasted value often has.

        A separator at an end is a sign of two ditto marks, which are stray quotes.
        """
        text = cell.strip("\r\n")
        has_ditto = text != cell and text != text.strip(self._splitter.separator)
        return not has_ditto and "\n" not in text and "\r" not in text

    def _cells_as_a_row(self, line: str) -> list[str]:
        """The cells that a line would have if its unpaired quotes were text."""
        cells = line.split(self._splitter.separator)
        if has_width(cells, self._width) or not Rule.STRAY_QUOTES_BESIDE_QUOTED.applies():
            return cells
        return self._split_around_quoted(line)

    def _split_around_quoted(self, line: str) -> list[str]:
        """Splits at each separator that is not inside a well-formed quoted cell."""
        separator = self._splitter.separator
        cell = rf"{_QUOTED}(?=[{separator}]|$)|[^{separator}]*"
        return re.findall(rf"[{separator}]({cell})", separator + line)

    def _resemble(self, lines: Sequence[Sequence[str]], cells: Sequence[str]) -> bool:
        """Whether half the pieces between the quotes look like other cells of their columns."""
        quoted = next(
            position for position, cell in enumerate(cells) if "\n" in cell or "\r" in cell
        )
        known = self._sampled_patterns | {
            (position, _pattern(cell)) for position, cell in enumerate(cells)
        }
        enclosed = [
            (position, _pattern(cell)) in known and not self._is_prose(cell)
            for number, line in enumerate(lines)
            for position, cell in enumerate(line)
            if cell.strip()
            and position != quoted
            and (0, quoted) < (number, position) < (len(lines) - 1, quoted)
        ]
        return bool(enclosed) and 2 * sum(enclosed) >= len(enclosed)

    def _is_prose(self, piece: str) -> bool:
        """Prose has a space after each comma, as in "Feb 1, 2024", and most tables have none."""
        return piece[0] == " " and not self._pads_cells and Rule.SEPARATORS_IN_CELLS.applies()

    @cached_property
    def _pads_cells(self) -> bool:
        """Whether a cell of the first rows has a space before it, outside any quotes."""
        lines = islice(_LINE.finditer(self._splitter.text), _ROWS_SAMPLED)
        top = "".join(line.group() for line in lines)
        return f"{self._splitter.separator} " in "".join(top.split('"')[::2])

    @cached_property
    def _sampled_patterns(self) -> set[tuple[int, str]]:
        sample = Splitter(self._splitter.text, self._splitter.separator).first(_ROWS_SAMPLED)
        return {
            (position, _pattern(cell)) for cells in sample for position, cell in enumerate(cells)
        }

    def notes(self) -> list[str]:
        literal = "rows whose quotes enclose no cell, and are kept as text"
        ambiguous = "rows with a quoted cell of several lines that could be rows"
        advice = "; `multiline` says whether a cell may have several lines"
        return [
            f"{note}: {len(rows):,}, from row {rows[0]}" + advice * (self._multiline is None)
            for note, rows in (
                (literal, self._literal_quote_rows),
                (ambiguous, self._ambiguous_rows),
            )
            if rows
        ]


def has_width(cells: Sequence[str], width: int) -> bool:
    """Whether there is a cell for each column, and nothing beyond."""
    return len(cells) >= width and not any(map(str.strip, cells[width:]))


def _unquoted(cell: str) -> str:
    return cell.lstrip()[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, cell) else cell


def _pattern(cell: str) -> str:
    """A cell with each number replaced by 0, so that similar codes compare equal."""
    return re.sub(r"-?[0-9][0-9.,]*", "0", cell.strip())
