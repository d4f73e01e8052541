"""The cells of an opened table, as text and by column."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa

from pipetrain.api.errors import InputError
from pipetrain.tables.headings import Header, Headings

MAX_COLUMNS = 20_000
MAX_CELLS = 500_000_000
_CELLS_PER_BLOCK = 1_000_000
_TEXT = pd.StringDtype("pyarrow", np.nan)

Problems = dict[int, str] | None
"""Why each faulty row cannot be read, by row number. With None, a faulty row raises an error."""


class MixedCellsError(InputError):
    """Some cells of a column are of another type than the rest, such as text among numbers."""

    def __init__(self, message: str, cells: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cells = cells
        """The distinct offending cells."""


@dataclass(frozen=True)
class Column:
    """One column's cells as text, with what an error needs to name a cell."""

    source: str
    name: str
    cells: "pd.Series[str]"
    """By row number; "" where empty."""
    native: "pd.Series[bool] | bool" = False
    """Which cells the file itself stores as numbers, so that their point is a decimal point."""
    problems: Problems = None

    def refuse(self, wrong: "pd.Series[bool]", cause: str, option: str | None = None) -> None:
        """Records the `wrong` cells in `problems`, or else raises an error about the first."""
        if not wrong.any():
            return
        cells = self.cells[wrong]
        for row, cell in zip(cells.index, cells, strict=True):
            place = f'row {row}, column "{self.name}": {cell!r:.60}'
            if self.problems is None:
                more = f" (and {len(cells) - 1:,} more in this column)" * (len(cells) > 1)
                raise InputError(f"{self.source}: {place}{more} {cause}", option=option)
            self.problems.setdefault(int(row), f"{place} {cause}")

    def refuse_mixed(self, wrong: "pd.Series[bool]", cause: str, advice: str) -> None:
        """As `refuse`, with an error that lets the caller read the column as categories."""
        try:
            self.refuse(wrong, f"{cause}; correct it or empty it{advice}")
        except InputError as error:
            raise MixedCellsError(str(error), self.cells[wrong].unique().tolist()) from None

    def select(self, kept: "pd.Series[bool] | np.typing.NDArray[np.bool]") -> "Column":
        if kept.all():
            return self
        native = self.native if isinstance(self.native, bool) else self.native[kept]
        return replace(self, cells=self.cells[kept], native=native)


@dataclass(frozen=True)
class Sheet:
    """An opened table of any format, whose columns are not yet parsed."""

    source: str
    headings: Headings
    rows: "pd.Index[int]"
    raw_column: Callable[[int], Column]
    """The column at a position, with the spaces around its cells."""
    notes: list[str] = field(default_factory=list)
    separator: str | None = None
    typed: Collection[int] = ()
    """The positions of columns whose stored type is neither text nor a date."""
    unsaved: Mapping[int, Collection[int]] = field(default_factory=dict)
    """By a column's position, the rows in which it has a formula with no saved value."""

    def column(self, position: int) -> Column:
        column = self.raw_column(position)
        return replace(column, cells=column.cells.str.strip())


class NativeNumber(str):
    """The text of a cell that a workbook stores as a number."""

    __slots__ = ()


def refuse_if_huge(source: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{source}: a table may have {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells, and "
            "this one has more; store it as arrays instead"
        )


def sheet_from_rows(
    source: str,
    header: Header,
    rows: Iterable[Sequence[str]],
    problems: Problems,
    separator: str | None = None,
    length: int | None = None,
) -> Sheet:
    """Collects the rows below the header. `rows` starts at the top of the file.

    A workbook has no `separator`. In other files each row must have `length` cells, by default as
    many as the first row.
    """
    width, is_workbook = header.width(source), separator is None
    refuse_if_huge(source, 1, width)
    checker = _RowChecker(source, header, is_workbook, problems, length)
    checked = checker.checked(islice(enumerate(rows, 1), header.row, None))
    texts, native_flags = [], []
    # Arrow holds text in a fraction of the memory that Python's strings take.
    while block := list(islice(checked, _CELLS_PER_BLOCK // width)):
        refuse_if_huge(source, len(checker.row_numbers), width)
        by_column = list(zip(*block, strict=True))
        texts.append([pa.array(cells, pa.large_string()) for cells in by_column])
        if is_workbook:
            native_flags.append(
                [[type(cell) is NativeNumber for cell in cells] for cells in by_column]
            )
    index = pd.Index(checker.row_numbers, dtype="int64", name="row")

    def column(position: int) -> Column:
        cells = pa.chunked_array([block[position] for block in texts], pa.large_string())
        native = [flag for block in native_flags for flag in block[position]]
        return Column(
            source,
            header.headings.names[position],
            as_series(cells, index),
            pd.Series(native, index) if native_flags else False,
        )

    return Sheet(source, header.headings, index, column, checker.notes(), separator)


def as_series(cells: pa.ChunkedArray, index: "pd.Index[int]") -> "pd.Series[str]":
    return pd.Series(pd.array(cells, dtype=_TEXT), index, copy=False)


class _RowChecker:
    """Checks the rows below the header as they are read, and keeps their row numbers."""

    def __init__(
        self, source: str, header: Header, is_workbook: bool, problems: Problems, length: int | None
    ) -> None:
        self.row_numbers: list[int] = []
        self._source, self._header, self._is_workbook = source, header, is_workbook
        self._width, self._problems, self._length = header.width(source), problems, length
        self._names = header.headings.names[: self._width]
        self._repeated_headers = 0
        self._blank_rows: list[int] = []

    def checked(self, rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Sequence[str]]:
        width = self._width
        for number, cells in rows:
            if not any(map(str.strip, cells)):
                # A blank line is no row, except where a row of empty cells would look the same.
                if self._problems is not None and (
                    self._is_workbook or max(len(cells), 1) >= width
                ):
                    self._blank_rows.append(number)
                continue
            if self._blank_rows:
                yield from self._empty_rows()
            if self._problems is not None and all(cell.strip() in ("", "-") for cell in cells):
                self._refuse(number, "every cell is empty or a dash")  # As in a row of units.
            if len(cells) != self._length or len(cells) > width:
                self._check_length(number, cells)
            cells = cells if len(cells) == width else [*cells[:width], *[""] * (width - len(cells))]
            if self._is_header_again(cells):
                self._repeated_headers += 1
                continue
            self.row_numbers.append(number)
            yield cells

    def _empty_rows(self) -> Iterator[Sequence[str]]:
        """Keeps the pending blank rows, since dropping them would shift the predictions below."""
        for number in self._blank_rows:
            self._refuse(number, "every cell is empty")
            self.row_numbers.append(number)
            yield [""] * self._width
        self._blank_rows = []

    def _check_length(self, number: int, cells: Sequence[str]) -> None:
        beyond = [cell for cell in cells[self._width :] if cell.strip()]
        if self._is_workbook:
            if beyond:
                self._refuse(number, f"{beyond[0]!r:.60} is in a column with no heading")
            return
        # Every row may end in empty cells. If only a few do, they have had a cell split in two.
        self._length = self._length or max(len(cells), self._width)
        if beyond or len(cells) != self._length:
            hint = "; put a cell that holds the separator in quotes" * (len(cells) > self._width)
            self._refuse(number, f"{len(cells)} cells under {self._width} headings{hint}")

    def _refuse(self, number: int, cause: str) -> None:
        if self._problems is None:
            raise InputError(f"{self._source}: row {number}: {cause}")
        self._problems.setdefault(number, f"row {number}: {cause}")

    def _is_header_again(self, cells: Sequence[str]) -> bool:
        """Concatenated files repeat their header. With one column, such a row may be a value."""
        return (
            cells[-1].strip() == self._names[-1]
            and self._width > 1
            and Headings(cells).names == self._names
        )

    def notes(self) -> list[str]:
        notes = self._header.notes
        if self._repeated_headers:
            notes.append(f"rows that repeat the header are left out: {self._repeated_headers:,}")
        if self._blank_rows:
            notes.append(f"the rows from {self._blank_rows[0]} on are empty, and are left out")
        return notes
