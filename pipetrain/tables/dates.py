"""Dates and months. 01/02/2024 is read only if the file shows the order of day and month."""

import re
from functools import cached_property

import pandas as pd

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.tables import times
from pipetrain.tables.sheet import Column
from pipetrain.toolkit.labels import looks_like_date

_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR_FIRST = r"[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}"
_YEAR_LAST = r"[0-9]{1,2}(?:[-/][0-9]{1,2}[-/](?:[0-9]{2}){1,2}|\.[0-9]{1,2}\.[0-9]{4})"
_WORDED = rf"(?:[0-9]{{1,2}}[ -]{_MONTH}|{_MONTH} [0-9]{{1,2}}),?[ -](?:[0-9]{{2}}){{1,2}}"
_ANY_DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_WORDED})(?:,?[ T][0-9]{{1,2}}:.*)?"
_NEEDS_FORM = f"{_YEAR_LAST}|{_WORDED}"
_MONTH_FIRST = rf"{_MONTH} [0-9]{{1,2}},? [0-9]{{2}}\b"
_CELLS_LOOKED_AT = 50
_CLEAR_FORMATS = [
    day + time
    for day in ("%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
    for time in ("", " %H:%M", " %H:%M:%S")
]

_YEAR, _OF_YEAR, _DAY = "(?:1[6-9]|2[01])[0-9]{2}", "(?:0?[1-9]|1[0-2])", "[0-9]{1,2}"
_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WITH_TIME = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>.+?)(?:(?:,? +|T)"
    r"(?P<time>[0-9]{1,2}:[0-9:.]+(?:.?[ap]m)?)"
    r" ?(?:Z|UTC|GMT|(?P<offset>[-+][0-9]{2}:?[0-9]{2}))?)?"
)
# A month, a quarter or pandas' span of a week is the day on which it starts.
_ONE_MEANING = [
    rf"(?P<year>[0-9]{{4}})[-/.](?P<month>{_DAY})[-/.](?P<day>{_DAY})(?:/{_YEAR_FIRST})?",
    rf"(?P<day>{_DAY})(?:st|nd|rd|th)?[-/ ]?(?P<month>{_NAME})\.?,?[-/ ]?(?P<year>[0-9]{{4}})",
    rf"(?P<day>{_DAY})[-/ ](?P<month>{_NAME})[-/ ](?P<year>[0-9]{{2}})",
    rf"(?P<month>{_NAME})\.?[- ](?P<day>{_DAY})(?:st|nd|rd|th)?,?[- ](?P<year>[0-9]{{4}})",
    rf"(?P<year>{_YEAR})[-/M](?P<month>0[1-9]|1[0-2])",
    rf"(?P<year>{_YEAR})[-/ ](?P<month>{_NAME})",
    rf"(?P<month>{_OF_YEAR})[-/](?P<year>{_YEAR})",
    rf"(?P<month>{_NAME})\.?,?[-/ ](?P<year>{_YEAR})",
    rf"(?P<year>{_YEAR})[- ]?Q(?P<quarter>[1-4])",
    rf"Q(?P<quarter>[1-4])[- ]?(?P<year>{_YEAR})",
]
_DOTTED = rf"(?P<day>{_DAY})\.(?P<month>{_DAY})\.(?P<year>[0-9]{{4}})"
_COMPACT = rf"^({_YEAR})([01][0-9])([0-3][0-9])T([0-9]{{2}})([0-9]{{2}})([0-9]{{2}})(Z?)$"
_NUMBERED = r"(?P<a>[0-9]{1,2})(?P<mark>[-/.])(?P<b>[0-9]{1,2})[-/.](?P<c>(?:[0-9]{2}){1,2})"
_SHORT_DOTTED = r"[0-9]{2}\.[0-9]{2}\.[0-9]{2}\b"
_ORDERS = {
    "dmy": ("day", "month", "year"),
    "mdy": ("month", "day", "year"),
    "ymd": ("year", "month", "day"),
}
_CODES = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%y/%m/%d"}
# Written with two digits, these years are a century earlier to a spreadsheet than to Python.
_OPEN_CENTURY = (2030, 2068)


def likely_dates(column: Column, stated: str | None) -> bool:
    """Whether at least half the filled cells look like dates."""
    cells = column.cells
    dated = cells.str.fullmatch(_ANY_DATE)
    if stated is not None:
        dated |= _parsed(cells, stated).notna()
    if Rule.MORE_DATE_FORMATS.applies() and 2 * dated.sum() < len(dated):
        if _are_short_dotted(cells):
            return True
        written = cells[~dated & cells.str.contains("[0-9]{4}")]
        if 2 * (dated.sum() + len(written)) >= len(dated) and not _are_seasons(written):
            dated |= _Written(written).clear().notna().reindex(cells.index, fill_value=False)
    return bool(2 * dated.sum() >= len(dated))


def starts_with_dates(column: Column, stated: str | None) -> bool:
    """A quick look, at a column that is not read. A month, such as 2024-03, counts."""
    cells = column.cells.head(_CELLS_LOOKED_AT).tolist()
    cells = [each.strip() for each in cells if any(map(str.isdigit, each[:20]))]
    if stated is not None and cells and _parsed(pd.Series(cells[:10]), stated).notna().all():
        return True
    return bool(cells) and all(re.fullmatch(_ANY_DATE, it) or looks_like_date(it) for it in cells)


class Dates:
    """The filled cells of a column, in UTC, which a time without an offset is taken to be in."""

    def __init__(self, column: Column, stated: str | None) -> None:
        self.column, self._stated = column, stated
        cells = column.cells
        # One cell with nanoseconds would make pandas refuse the years past 2262 in the others.
        iso = cells.where(cells.str.match(_YEAR_FIRST))
        found = _parsed(iso.str.replace(r"(\.\d{6})\d+", r"\1", regex=True), "ISO8601")
        if stated is not None:
            found = _parsed(cells, stated).fillna(found)
        self._by_order: dict[str, pd.Series[pd.Timestamp]] = {}
        # A stored run's groups may be dates that it could not read.
        if not Rule.MORE_DATE_FORMATS.applies():
            for form in _CLEAR_FORMATS if stated is None else ():
                if found.isna().any():
                    found = found.fillna(_parsed(cells[found.isna()], form))
        elif found.isna().any():
            written = _Written(cells[found.isna()])
            found, self._by_order = found.fillna(written.clear(stated)), written.by_order()
        self._found = found

    @cached_property
    def orders(self) -> list[str]:
        """The orders of day and month in which most cells are dates. None, if no cell needs one."""
        counts = {order: int(found.count()) for order, found in self._by_order.items()}
        return [order for order, count in counts.items() if count == max(counts.values()) > 0]

    def values(self, order: str | None, advice: str) -> "pd.Series[pd.Timestamp]":
        """With no `order`, a cell is read only if it has one meaning."""
        column, found = self.column, self._found
        if self._by_order:
            readings = pd.DataFrame(self._by_order).reindex(found.index)
            earliest, latest = readings.min(axis=1), readings.max(axis=1)
            if order is not None:
                found = found.fillna(readings[order])
                cause = f"is not a date in the order {'/'.join(_ORDERS[order])}, as others are"
                column.refuse(found.isna() & earliest.notna(), cause, "date_format")
            else:
                self._refuse_doubtful(earliest < latest, readings)
                found = found.fillna(earliest.where(earliest == latest))
        if self._stated is not None:
            cause = f'is not a date of the form "{self._stated}"'
            column.refuse(found.isna(), cause, "date_format")
        wrong, cells = found.isna(), column.cells
        if self._stated is None:
            column.refuse(
                found.dt.year.between(*_OPEN_CENTURY) & ~cells.str.contains("20[3-6][0-9]"),
                "may be in the 1900s or the 2000s; write its year in full, or exclude the "
                'column. A date_format with "%y" reads the years as 1969 to 2068',
                "date_format",
            )
        column.refuse(
            wrong
            & cells.str.match(_MONTH_FIRST if Rule.MORE_DATE_FORMATS.applies() else _NEEDS_FORM),
            'is a date whose form must be stated, as in date_format = "%d/%m/%Y" or "%b %d, %y"',
            "date_format",
        )
        if column.problems is None and wrong.mean() > 0.5:
            advice = f", or state its form in date_format{advice}"
        column.refuse_odd(wrong, "is not a date", advice)
        return found

    def refuse_if_half_converted(self) -> None:
        """A spreadsheet that expects the other order swaps what it can, and leaves the rest."""
        found = self._found.dt
        if self._stated is None and len(self.orders) == 1 and not (found.day > 12).any():
            self.column.refuse(
                self._found.notna() & (found.day != found.month),
                "may have had its day and month swapped by a spreadsheet, which left other dates "
                "as text; correct it, or if it is right set date_format = "
                f'"{_CODES[self.orders[0]]}"',
                "date_format",
            )

    def _refuse_doubtful(self, doubtful: "pd.Series[bool]", readings: pd.DataFrame) -> None:
        if doubtful.any():
            row = int(doubtful.index[doubtful][0])
            cell = self.column.cells[row]
            orders = [it for it in self.orders if pd.notna(readings[it][row])]
            forms = [_format_of(cell, it) for it in (orders if len(orders) > 1 else ("dmy", "mdy"))]
            self.column.refuse(
                doubtful,
                "is a date whose form must be stated, since nothing shows the order of day and "
                f"month; set date_format = {' or '.join(forms)}",
                "date_format",
            )


def stated_order(date_format: str | None) -> str | None:
    """The order of day, month and year that a format has, if it has all three as numbers."""
    order = "".join(re.findall("%-?([dmyY])", date_format or "")).lower()
    return order if order in _ORDERS else None


def _format_of(cell: str, order: str) -> str:
    """The `date_format` that reads this cell in that order, but for its time of day."""
    parts = re.search(_NUMBERED, cell)
    assert parts is not None
    form = _CODES[order].replace("/", parts["mark"])
    return f'"{form if len(parts["c"]) == 4 else form.replace("Y", "y")}"'


class _Written:
    """Dates that are not in ISO 8601, with or without a time of day."""

    def __init__(self, cells: "pd.Series[str]") -> None:
        parts = times.extract(
            cells.str.replace(_COMPACT, r"\1-\2-\3 \4:\5:\6\7", regex=True), _WITH_TIME
        )
        # A table has far fewer days than rows.
        self._index, (self._codes, days) = cells.index, parts["day"].factorize()
        self._days = pd.Series(days, dtype="str")
        self._since_midnight = pd.Series(pd.Timedelta(0), cells.index)
        if (timed := parts["time"] != "").any():
            clock = times.seconds(parts["time"].where(timed, "0"))
            offset = parts["offset"].str.replace(r"(\d\d):?(\d\d)", r"\1:\2", regex=True)
            clock = clock.where(clock <= 86_400) - times.seconds(offset.mask(offset == "", "0"))
            self._since_midnight = pd.to_timedelta((clock * 1e6).round(), unit="us")

    def clear(self, stated: str | None = None) -> "pd.Series[pd.Timestamp]":
        """Those whose day is in the `stated` form, or in one that has one meaning."""
        found = _parsed(self._days, stated or "%Y-%m-%d")
        for pattern in [*_ONE_MEANING, *[_DOTTED] * (stated_order(stated) != "mdy")]:
            if (days := self._days[self._days.str.fullmatch(f"(?i){pattern}")]).size:
                found = found.fillna(_from_parts(times.extract(days, pattern)))
        return self._of_cells(found)

    def by_order(self) -> dict[str, "pd.Series[pd.Timestamp]"]:
        """Those such as 01/02/2024, as each order reads them."""
        # 01.02.2024 always begins with its day.
        open_days = self._days.mask(self._days.str.fullmatch(_DOTTED), "")
        parts = times.extract(open_days, _NUMBERED)[["a", "b", "c"]]
        if (parts["a"] == "").all():
            return {}
        days = {
            order: _from_parts(parts.set_axis(list(names), axis=1))
            for order, names in _ORDERS.items()
        }
        # Such a year would be refused in any case, so 31/12/12 begins with its day.
        days["ymd"] = days["ymd"].mask(days["ymd"].dt.year.between(*_OPEN_CENTURY))
        return {order: self._of_cells(found) for order, found in days.items()}

    def _of_cells(self, days: "pd.Series[pd.Timestamp]") -> "pd.Series[pd.Timestamp]":
        moments = days.take(self._codes).set_axis(self._index)
        return moments + self._since_midnight.dt.as_unit("us")


def _from_parts(parts: pd.DataFrame) -> "pd.Series[pd.Timestamp]":
    if "quarter" in parts:
        month = parts["quarter"].map({"1": "1", "2": "4", "3": "7", "4": "10"})
    else:
        numbers = {name: str(number) for number, name in enumerate(_NAMES, 1)}
        month = parts["month"].str[:3].str.lower().replace(numbers)
    written = parts["year"] + "-" + month + "-" + parts.get("day", "1")
    return _parsed(written, "%Y-%m-%d").fillna(_parsed(written, "%y-%m-%d"))


def _are_short_dotted(cells: "pd.Series[str]") -> bool:
    """31.12.12 may also be a version or a code, so every cell must fit one order, and no other."""
    if not cells.str.match(_SHORT_DOTTED).all():
        return False
    return sum(found.notna().all() for found in _Written(cells).by_order().values()) == 1


def _are_seasons(cells: "pd.Series[str]") -> bool:
    """2011-12 is no December among 2010-11 and 2012-13."""
    parts = times.extract(cells, "(?P<year>[0-9]{4})[-/](?P<next>[0-9]{2})").drop_duplicates()
    pairs = zip(parts["year"], parts["next"], strict=True)
    return len(parts) > 1 and all(year and (int(year) + 1) % 100 == int(to) for year, to in pairs)


def _parsed(cells: "pd.Series[str]", form: str) -> "pd.Series[pd.Timestamp]":
    cells = cells.mask(cells.isin(["now", "today"]))  # pandas would ask the clock.
    try:
        return pd.to_datetime(cells, format=form, utc=True, errors="coerce").dt.as_unit("us")
    except ValueError as error:
        raise InputError(f'"{form}" is not a date format: {error}', option="date_format") from None
