"""Dates. Forms with one meaning are read as they are; 01/02/2024 needs a stated format."""

import re

import pandas as pd

from pipetrain.api.errors import InputError
from pipetrain.tables.sheet import Column
from pipetrain.toolkit.labels import looks_like_date

_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR_FIRST = r"[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}"
_YEAR_LAST = r"[0-9]{1,2}(?:[-/][0-9]{1,2}[-/](?:[0-9]{2}){1,2}|\.[0-9]{1,2}\.[0-9]{4})"
_WORDED = rf"(?:[0-9]{{1,2}}[ -]{_MONTH}|{_MONTH} [0-9]{{1,2}}),?[ -](?:[0-9]{{2}}){{1,2}}"
_ANY_DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_WORDED})(?:,?[ T][0-9]{{1,2}}:.*)?"
_CELLS_LOOKED_AT = 50
_CLEAR_FORMATS = [
    day + time
    for day in ("%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
    for time in ("", " %H:%M", " %H:%M:%S")
]


def likely_dates(column: Column, stated: str | None) -> bool:
    """Whether at least half the filled cells look like dates."""
    dated = column.cells.str.fullmatch(_ANY_DATE)
    if stated is not None:
        dated |= _parsed(column.cells, stated).notna()
    return bool(2 * dated.sum() >= len(dated))


def starts_with_dates(column: Column, stated: str | None) -> bool:
    """A quick look, at a column that is not read. A month, such as 2024-03, counts."""
    cells = column.cells.head(_CELLS_LOOKED_AT).tolist()
    cells = [each.strip() for each in cells if any(map(str.isdigit, each[:20]))]
    if stated is not None and cells and _parsed(pd.Series(cells[:10]), stated).notna().all():
        return True
    return bool(cells) and all(re.fullmatch(_ANY_DATE, it) or looks_like_date(it) for it in cells)


def dates(column: Column, stated: str | None, advice: str) -> "pd.Series[pd.Timestamp]":
    """In UTC, which a time without an offset is taken to be in."""
    cells = column.cells
    # One cell with nanoseconds would make pandas refuse the years past 2262 in the others.
    iso = cells.where(cells.str.match(_YEAR_FIRST)).str.replace(r"(\.\d{6})\d+", r"\1", regex=True)
    found = _parsed(iso, "ISO8601")
    if stated is not None:
        found = _parsed(cells, stated).fillna(found)
    for form in _CLEAR_FORMATS if stated is None else ():
        if found.isna().any():
            found = found.fillna(_parsed(cells[found.isna()], form))
    if not (wrong := found.isna()).any():
        return found
    if stated is not None:
        column.refuse(wrong, f'is not a date of the form "{stated}"', "date_format")
    column.refuse(
        wrong & cells.str.match(f"{_YEAR_LAST}|{_WORDED}"),
        'is a date whose form must be stated, as in date_format = "%d/%m/%Y" or "%m/%d/%Y"',
        "date_format",
    )
    column.refuse(wrong, f"is not a date; correct it or empty it{advice}")
    return found


def _parsed(cells: "pd.Series[str]", form: str) -> "pd.Series[pd.Timestamp]":
    cells = cells.mask(cells.isin(["now", "today"]))  # pandas would ask the clock.
    try:
        return pd.to_datetime(cells, format=form, utc=True, errors="coerce").dt.as_unit("us")
    except ValueError as error:
        raise InputError(f'"{form}" is not a date format: {error}', option="date_format") from None
