"""A table's cells as text, by column, and the way from loose rows to that."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import pandas as pd
import pyarrow as pa

from pipetrain.api.errors import InputError
from pipetrain.tables.headings import Header, Headings

MOST_COLUMNS = 20_000
MOST_CELLS = 500_000_000
_CELLS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Column:
    source: str
    name: str
    cells: "pd.Series[str]"
    """By row number; "" where empty."""
    native: "pd.Series[bool] | bool" = False
    """Which cells the file itself stores as numbers, so that their point is a decimal point."""

    def error(self, wrong: "pd.Series[bool]", cause: str, option: str | None = None) -> InputError:
        """About the first of the `wrong` cells."""
        row, others = wrong.index[wrong][0], int(wrong.sum()) - 1
        more = f" (and {others:,} more in this column)" if others else ""
        place = f'{self.source}: row {row}, column "{self.name}"'
        return InputError(f"{place}: {self.cells[row]!r:.60}{more} {cause}", option=option)


@dataclass(frozen=True)
class Sheet:
    source: str
    headings: Headings
    rows: "pd.Index[int]"
    column: Callable[[int], Column]
    notes: list[str] = field(default_factory=list)
    point_is_usual: bool = True
    """False with semicolons, which come from the countries where 1.234 is over a thousand."""


class NativeNumber(str):
    """The text of a cell that a workbook stores as a number."""

    __slots__ = ()


def refuse_if_huge(source: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise InputError(
            f"{source}: a table may have {MOST_COLUMNS:,} columns and {MOST_CELLS:,} cells, and "
            "this one has more; store it as arrays instead"
        )


def gather(
    source: str,
    header: Header,
    rows: Iterable[Sequence[str]],
    *,
    workbook: bool = False,
    point_is_usual: bool = True,
) -> Sheet:
    """The rows below the header, blank ones aside. `rows` starts at the top of the file."""
    if header.absent:
        raise InputError(f"{source}: {header.complaint}")
    width = header.headings.filled[-1] + 1
    refuse_if_huge(source, 1, width)
    body = _Body(source, header, width, workbook)
    kept = body.regular(islice(enumerate(rows, 1), header.row, None))
    texts, marks = [], []
    # Arrow holds text in a fraction of the memory that Python's strings take.
    while block := list(islice(kept, _CELLS_AT_ONCE // width)):
        refuse_if_huge(source, len(body.numbers), width)
        by_column = list(zip(*block, strict=True))
        texts.append([pa.array(cells, pa.large_string()) for cells in by_column])
        if workbook:
            marks.append([[type(cell) is NativeNumber for cell in cells] for cells in by_column])
    index = pd.Index(body.numbers, dtype="int64", name="row")

    def column(position: int) -> Column:
        cells = pa.chunked_array([block[position] for block in texts], pa.large_string())
        native = [mark for block in marks for mark in block[position]]
        return Column(
            source,
            header.headings.names[position],
            as_series(cells, index),
            pd.Series(native, index) if marks else False,
        )

    return Sheet(source, header.headings, index, column, body.notes(), point_is_usual)


def as_series(cells: pa.ChunkedArray, index: "pd.Index[int]") -> "pd.Series[str]":
    return pd.Series(pd.array(cells, dtype="str"), index).str.strip()


class _Body:
    def __init__(self, source: str, header: Header, width: int, workbook: bool) -> None:
        self.numbers: list[int] = []
        self._source, self._header, self._width, self._workbook = source, header, width, workbook
        self._names = header.headings.names[:width]
        self._repeated_headers = 0
        self._length: int | None = None

    def regular(self, rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Sequence[str]]:
        width = self._width
        for number, cells in rows:
            if not any(map(str.strip, cells)):
                continue
            if len(cells) != self._length or len(cells) > width:
                self._check_length(number, cells)
            cells = cells if len(cells) == width else [*cells[:width], *[""] * (width - len(cells))]
            if self._is_header_again(cells):
                self._repeated_headers += 1
                continue
            self.numbers.append(number)
            yield cells

    def _check_length(self, number: int, cells: Sequence[str]) -> None:
        place = f"{self._source}: row {number}"
        beyond = [cell for cell in cells[self._width :] if cell.strip()]
        if self._workbook:
            if beyond:
                raise InputError(f"{place}: {beyond[0]!r:.60} is in a column with no heading")
            return
        # Empty cells may end every row, but not just some: those have had a cell split in two.
        self._length = self._length or max(len(cells), self._width)
        if beyond or len(cells) != self._length:
            hint = "; put a cell that holds the separator in quotes" * (len(cells) > self._width)
            raise InputError(f"{place}: {len(cells)} cells under {self._width} headings{hint}")

    def _is_header_again(self, cells: Sequence[str]) -> bool:
        """As in files that were joined. Under a lone heading it may well be a value."""
        return (
            cells[-1].strip() == self._names[-1]
            and self._width > 1
            and Headings(cells).names == self._names
        )

    def notes(self) -> list[str]:
        notes = []
        if self._header.row > 1:
            notes.append(f"the header is row {self._header.row}; what is above it is left out")
        if self._repeated_headers:
            notes.append(f"rows that repeat the header are left out: {self._repeated_headers:,}")
        return notes
