"""`pipetrain.read_table`: opens a file, picks its columns and parses them."""

import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import pandas as pd

from pipetrain.api.errors import InputError, choices
from pipetrain.api.reading import Rule
from pipetrain.tables.columns import TOTAL, ColumnReader
from pipetrain.tables.dates import starts_with_dates
from pipetrain.tables.delimited import open_delimited
from pipetrain.tables.numbers import DecimalSeparator
from pipetrain.tables.parquet import open_parquet
from pipetrain.tables.sheet import Column, Problems, Sheet
from pipetrain.tables.times import TimeFormat, starts_with_times

Kind = Literal["auto", "number", "date", "category", "text", "verbatim", "skip"]
_TEXT = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOK = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")
_MAX_BYTES = 2**32


class _SharedDict(dict[Any, Any]):
    """A dict that is never deep-copied. pandas would copy `attrs` for each column, slowly."""

    def __deepcopy__(self, memo: object) -> "_SharedDict":
        return self


def read_table(
    path: str | PathLike[str],
    columns: Mapping[str, Kind],
    *,
    others: Kind = "skip",
    sheet: str | None = None,
    encoding: str = "utf-8",
    multiline: bool | None = None,
    decimal: DecimalSeparator | None = None,
    date_format: str | None = None,
    time_format: TimeFormat | None = None,
    missing: Collection[str] = (),
    like: Mapping[str, Any] | None = None,
    by_row: bool = False,
    strict: bool = True,
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet or xlsx file, or raise InputError with the row, column and cause.

    `columns` gives the kind of at least one column, by which the header is found; `others` is the
    kind of the rest. Numbers are float64, as are durations and times of day, in seconds. Dates are
    in UTC, categories are categorical and text is `str`.

    The index has the file's row numbers, and `attrs["notes"]` says what was left out.
    `attrs["headings"]` names all of the file's columns, read or not, and `attrs["dated"]` and
    `attrs["timed"]` those that seem to hold dates or times but were not read as such.
    `attrs["row_dates"]` has each row's label as text, if those are dates in a first column with no
    heading, as pandas writes its index.

    `attrs["form"]` says how the file writes its numbers and dates; pass it as `like` to read
    another file in the same way. With `by_row`, empty and faulty rows are kept, and
    `attrs["problems"]` has a sentence for each by its number. With both, no row's values depend on
    another row. Without `strict`, an "auto" column with cells that are unlike the rest is read as
    categories, and `attrs["odd"]` lists those cells by column.
    """
    if not columns:
        raise ValueError("name at least one column, by which to find the header")
    if unknown := {*columns.values(), others} - set(get_args(Kind)):
        raise ValueError(f"{unknown.pop()!r} is not a kind of column; {choices(get_args(Kind))}")
    like = like or {}
    problems: Problems = _SharedDict() if by_row else None
    opened = _open_sheet(
        Path(path), list(columns), sheet, encoding, like.get("separator"), multiline, problems
    )
    notes = list(opened.notes)
    chosen = _select_columns(opened, columns, others)
    _check_unnamed(opened, notes)
    if _ends_in_totals(opened, like):
        notes.append(f"row {opened.rows[-1]} holds totals, and is left out")
        opened = replace(opened, rows=opened.rows[:-1])
    if opened.rows.empty:
        raise InputError(f"{opened.source}: there are no rows below the header")
    _refuse_unsaved(opened, chosen, problems)

    mixed_cells = None if strict else _SharedDict()
    reader = ColumnReader(
        opened, decimal, date_format, time_format, missing, like, problems, mixed_cells
    )
    table = reader.read(chosen, notes)
    table.attrs["notes"] = [f"{Path(path).name}: {note}." for note in notes]
    table.attrs["form"] = _SharedDict(separator=opened.separator, columns=reader.forms)
    table.attrs["headings"] = _SharedDict.fromkeys(
        opened.headings.names[position] for position in opened.headings.named
    )
    parsed = {
        position
        for (position, _), dtype in zip(chosen.values(), table.dtypes, strict=True)
        if dtype.kind in "fM"
    }
    table.attrs["dated"], table.attrs["timed"] = dated, timed = _SharedDict(), _SharedDict()
    if not by_row:
        for name, column in _unparsed_columns(opened, parsed):
            if starts_with_dates(column, date_format):
                dated[name] = None
            elif starts_with_times(column):
                timed[name] = None
    table.attrs["row_dates"] = _SharedDict({} if by_row else _row_dates(opened, date_format))
    if by_row:
        table.attrs["problems"] = problems
    if not strict:
        table.attrs["odd"] = mixed_cells
    return table


def _unparsed_columns(sheet: Sheet, parsed: Collection[int]) -> Iterator[tuple[str, Column]]:
    """Each column that is not known to hold numbers or dates."""
    for position in sheet.headings.named:
        if position not in parsed and position not in sheet.typed:
            with suppress(InputError):
                yield sheet.headings.names[position], sheet.raw_column(position)


def _refuse_unsaved(
    sheet: Sheet, chosen: Mapping[str, tuple[int, Kind]], problems: Problems
) -> None:
    for position, _ in chosen.values():
        if rows := sheet.unsaved.get(position):
            column = replace(sheet.raw_column(position), problems=problems)
            column.refuse(
                column.cells.index.to_series().isin(set(rows) & set(sheet.rows)),
                "is a formula with no saved value; open the workbook in a spreadsheet program and "
                "save it, or leave the column out",
            )


def _row_dates(sheet: Sheet, date_format: str | None) -> dict[Any, str]:
    if not sheet.headings.named[0] or not starts_with_dates(sheet.raw_column(0), date_format):
        return {}
    return {row: cell for row, cell in sheet.column(0).cells.items() if cell}


def _select_columns(
    sheet: Sheet, columns: Mapping[str, Kind], others: Kind
) -> dict[str, tuple[int, Kind]]:
    """The position and kind of each column to read, under the name that it was asked for by."""
    headings = sheet.headings
    asked: dict[int, tuple[str, Kind]] = {}
    for name, kind in columns.items():
        for position in headings.find(name):
            if position in asked:
                raise InputError(
                    f'{sheet.source}: "{asked[position][0]}" and "{name}" name the same column; '
                    "spell it one way"
                )
            asked[position] = name, kind
    chosen: dict[str, tuple[int, Kind]] = {}
    for position in headings.named:
        name, kind = asked.get(position, (headings.names[position], others))
        if name in chosen:
            raise InputError(
                f"{sheet.source}: columns {chosen[name][0] + 1} and {position + 1} are both "
                f'headed "{name}"; rename one'
            )
        if kind != "skip":
            chosen[name] = position, kind
    return chosen


def _check_unnamed(sheet: Sheet, notes: list[str]) -> None:
    """pandas and R write row labels under no heading. Anywhere else, a heading was lost."""
    named = sheet.headings.named
    for position in sorted(set(range(named[-1])) - set(named)):
        cells = sheet.column(position).cells
        for row, cell in cells[cells != ""].head(1).items():
            if position > named[0]:
                raise InputError(
                    f"{sheet.source}: row {row}: {cell!r:.60} is in column {position + 1}, which "
                    "has no heading"
                )
            notes.append(f"column {position + 1} has no heading, and is left out")


def _ends_in_totals(sheet: Sheet, like: Mapping[str, Any]) -> bool:
    first = sheet.raw_column(sheet.headings.named[0]).cells
    if len(first) < 3 or not first.tail(1).str.strip().str.fullmatch(TOTAL).item():
        return False
    labelled = (name for name, form in like.get("columns", {}).items() if form.get("total"))
    if first.str.strip().str.fullmatch(TOTAL).sum() > 1 or any(
        sheet.headings.named[0] in sheet.headings.find(name) for name in labelled
    ):
        return False
    rest = (sheet.column(position).cells.iloc[-1] for position in sheet.headings.named[1:])
    label = first.iloc[-1].strip()  # Cells that are merged with the label repeat it.
    filled = [
        cell for cell in rest if cell and (cell != label or not Rule.WORKBOOK_LAYOUT.applies())
    ]
    return bool(filled) and not any(cell[0].isalpha() for cell in filled)


def _open_sheet(
    path: Path,
    wanted: Collection[str],
    sheet: str | None,
    encoding: str,
    separator: str | None,
    multiline: bool | None,
    problems: Problems,
) -> Sheet:
    """`separator` is preferred where the header fits several separators."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if suffix not in (known := _TEXT + _WORKBOOK + _PARQUET):
        raise InputError(f"{path}: the name's ending gives a table's format; {choices(known)}")
    if sheet is not None and suffix not in _WORKBOOK:
        raise InputError(f"{path} is not a workbook, so it has no sheets", option="sheet")
    _check_size(path, path.stat().st_size)
    if suffix in _WORKBOOK:
        from pipetrain.tables.workbook import open_workbook  # openpyxl is slow to import.

        with _explaining_damage(path, "a workbook"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles and other things not read.
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
                return open_workbook(path, archive, wanted, sheet, problems)
    if suffix in _PARQUET:
        with _explaining_damage(path, "Parquet"):
            return open_parquet(path, wanted)
    return open_delimited(path, wanted, encoding, separator, multiline, problems)


def _check_size(path: Path, size: int) -> None:
    if size > _MAX_BYTES:
        raise InputError(f"{path} holds over 4 GiB, too much for a table; store it as arrays")


@contextmanager
def _explaining_damage(path: Path, format_name: str) -> Iterator[None]:
    """A damaged file fails inside its library, with an exception of almost any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as {format_name}: {error}") from None
