"""`pipetrain.read_table`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import pandas as pd

from pipetrain.api.errors import InputError, choices
from pipetrain.tables.dates import dates, likely_dates
from pipetrain.tables.formats import open_sheet
from pipetrain.tables.numbers import Mark, Numbers
from pipetrain.tables.sheet import Column, Sheet

Kind = Literal["auto", "number", "date", "category", "text", "skip"]

# Among numbers and dates only: as a label, NA is Namibia or North America.
_NO_VALUE = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "\u2013", "?")
_TOTAL = r"(?i)(?:grand )?(?:totals?|sum):?"


def read_table(
    path: str | PathLike[str],
    columns: Mapping[str, Kind],
    *,
    others: Kind = "skip",
    sheet: str | None = None,
    encoding: str = "utf-8",
    decimal: Mark | None = None,
    date_format: str | None = None,
    missing: Collection[str] = (),
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet or xlsx file, or raise InputError with the row, column and cause.

    `columns` gives the kind of at least one column, by which the header is found; `others` is the
    kind of the rest. Numbers are float64, dates are in UTC, categories are categorical and text is
    `str`. The index has the file's row numbers, and `attrs["notes"]` says what was left out.
    """
    if not columns:
        raise ValueError("name at least one column, by which to find the header")
    if unknown := {*columns.values(), others} - set(get_args(Kind)):
        raise ValueError(f"{unknown.pop()!r} is not a kind of column; {choices(get_args(Kind))}")
    found = open_sheet(Path(path), list(columns), sheet, encoding)
    notes = list(found.notes)
    chosen = _chosen(found, columns, others)
    _check_unnamed(found, notes)
    rows = found.rows
    if _ends_in_totals(found):
        notes.append(f"row {rows[-1]} holds totals, and is left out")
        rows = rows[:-1]
    if rows.empty:
        raise InputError(f"{found.source}: there are no rows below the header")

    values: dict[str, pd.Series[Any]] = {}
    numeric: dict[str, tuple[Numbers, str]] = {}
    for name, (position, kind) in chosen.items():
        column = found.column(position)
        cells = column.cells.iloc[: len(rows)]
        column = _only(column, cells[~cells.isin(["", *missing])])
        filled = _only(column, column.cells[~column.cells.str.lower().isin(_NO_VALUE)])
        advice = f', or set categories = ["{name}"]' if kind == "auto" else ""
        numbers = Numbers(filled) if kind in ("auto", "number") else None
        if numbers and (kind == "number" or numbers.likely):
            numeric[name] = numbers, advice
        elif kind == "date" or (kind == "auto" and likely_dates(filled, date_format)):
            values[name] = dates(filled, date_format, advice)
        else:
            values[name] = column.cells if kind == "text" else _categories(column.cells)
    # A column of 1,234 and the like takes its decimal mark from the rest of the file.
    marks = {numbers.evident_mark for numbers, _ in numeric.values() if numbers.evident_mark}
    for name, (numbers, advice) in numeric.items():
        values[name] = numbers.values(decimal, marks, found.point_is_usual, advice)

    table = pd.DataFrame({name: values[name].reindex(rows) for name in chosen}, index=rows)
    table.attrs["notes"] = [f"{Path(path).name}: {note}." for note in notes]
    return table


def _chosen(sheet: Sheet, columns: Mapping[str, Kind], others: Kind) -> dict[str, tuple[int, Kind]]:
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
    for position in headings.filled:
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
    filled = sheet.headings.filled
    for position in sorted(set(range(filled[-1])) - set(filled)):
        cells = sheet.column(position).cells
        for row, cell in cells[cells != ""].head(1).items():
            if position > filled[0]:
                raise InputError(
                    f"{sheet.source}: row {row}: {cell!r:.60} is in column {position + 1}, which "
                    "has no heading"
                )
            notes.append(f"column {position + 1} has no heading, and is left out")


def _ends_in_totals(sheet: Sheet) -> bool:
    first = sheet.column(sheet.headings.filled[0]).cells
    says_total = first.str.fullmatch(_TOTAL)
    if len(first) < 3 or not says_total.iloc[-1] or says_total.sum() > 1:
        return False
    rest = (sheet.column(position).cells.iloc[-1] for position in sheet.headings.filled[1:])
    filled = [cell for cell in rest if cell]
    return bool(filled) and not any(cell[0].isalpha() for cell in filled)


def _only(column: Column, cells: "pd.Series[str]") -> Column:
    if len(cells) == len(column.cells):
        return column
    native = column.native if isinstance(column.native, bool) else column.native[cells.index]
    return replace(column, cells=cells, native=native)


def _categories(cells: "pd.Series[str]") -> "pd.Series[Any]":
    """Spellings that only a program would tell apart become one: 1.0 and 1, TRUE and true."""
    codes, spellings = cells.factorize()
    labels = pd.Series(spellings, dtype="str").str.normalize("NFC")
    labels = labels.str.replace("[\\s\u00a0]+", " ", regex=True)
    labels = labels.str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True)
    labels = labels.mask(labels.str.fullmatch("(?i)true|false"), labels.str.lower())
    return labels.take(codes).set_axis(cells.index).astype("category")
