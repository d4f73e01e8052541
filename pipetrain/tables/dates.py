"""Dates and months. 01/02/2024 is read only if the file shows the order of day and month."""

import re
from functools import cached_property

import pandas as pd

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.tables import times
from pipetrain.tables.sheet import Column
from pipetrain.toolkit.column_names import looks_like_date

_MONTH_WORD = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR_FIRST = r"[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}"
_YEAR_LAST = r"[0-9]{1,2}(?:[-/][0-9]{1,2}[-/](?:[0-9]{2}){1,2}|\.[0-9]{1,2}\.[0-9]{4})"
_WORDED = (
    rf"(?:[0-9]{{1,2}}[ -]{_MONTH_WORD}|{_MONTH_WORD} [0-9]{{1,2}}),?[ -](?:[0-9]{{2}}){{1,2}}"
)
_ANY_DATE = rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_WORDED})(?:,?[ T][0-9]{{1,2}}:.*)?"
_NEEDS_FORMAT = f"{_YEAR_LAST}|{_WORDED}"
_MONTH_FIRST = rf"{_MONTH_WORD} [0-9]{{1,2}},? [0-9]{{2}}\b"
_PREVIEW_CELLS = 50
_STORED_RUN_FORMATS = [
    day + time
    for day in ("%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")
    for time in ("", " %H:%M", " %H:%M:%S")
]

_YEAR, _MONTH_NUMBER, _DAY = "(?:1[6-9]|2[01])[0-9]{2}", "(?:0?[1-9]|1[0-2])", "[0-9]{1,2}"
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WITH_TIME = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>.+?)(?:(?:,? +|T)"
    r"(?P<time>[0-9]{1,2}:[0-9:.]+(?:.?[ap]m)?)"
    r" ?(?:Z|UTC|GMT|(?P<offset>[-+][0-9]{2}:?[0-9]{2}))?)?"
)
# A month, a quarter or pandas' span of a week is the day on which it starts.
_UNAMBIGUOUS = [
    rf"(?P<year>[0-9]{{4}})[-/.](?P<month>{_DAY})[-/.](?P<day>{_DAY})(?:/{_YEAR_FIRST})?",
    rf"(?P<day>{_DAY})(?:st|nd|rd|th)?[-/ ]?(?P<month>{_MONTH})\.?,?[-/ ]?(?P<year>[0-9]{{4}})",
    rf"(?P<day>{_DAY})[-/ ](?P<month>{_MONTH})[-/ ](?P<year>[0-9]{{2}})",
    rf"(?P<month>{_MONTH})\.?[- ](?P<day>{_DAY})(?:st|nd|rd|th)?,?[- ](?P<year>[0-9]{{4}})",
    rf"(?P<year>{_YEAR})[-/M](?P<month>0[1-9]|1[0-2])",
    rf"(?P<year>{_YEAR})[-/ ](?P<month>{_MONTH})",
    rf"(?P<month>{_MONTH_NUMBER})[-/](?P<year>{_YEAR})",
    rf"(?P<month>{_MONTH})\.?,?[-/ ](?P<year>{_YEAR})",
    rf"(?P<year>{_YEAR})[- ]?Q(?P<quarter>[1-4])",
    rf"Q(?P<quarter>[1-4])[- ]?(?P<year>{_YEAR})",
]
_DOTTED = rf"(?P<day>{_DAY})\.(?P<month>{_DAY})\.(?P<year>[0-9]{{4}})"
_COMPACT = rf"^({_YEAR})([01][0-9])([0-3][0-9])T([0-9]{{2}})([0-9]{{2}})([0-9]{{2}})(Z?)$"
_NUMBERED = r"(?P<a>[0-9]{1,2})(?P<separator>[-/.])(?P<b>[0-9]{1,2})[-/.](?P<c>(?:[0-9]{2}){1,2})"
_SHORT_DOTTED = r"[0-9]{2}\.[0-9]{2}\.[0-9]{2}\b"
_ORDERS = {
    "dmy": ("day", "month", "year"),
    "mdy": ("month", "day", "year"),
    "ymd": ("year", "month", "day"),
}
_FORMAT_BY_ORDER = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%y/%m/%d"}
# Written with two digits, these years are a century earlier to a spreadsheet than to Python.
_AMBIGUOUS_YEARS = (2030, 2068)


def likely_dates(column: Column, date_format: str | None) -> bool:
    """Whether at least half the filled cells look like dates."""
    cells = column.cells
    is_date = cells.str.fullmatch(_ANY_DATE)
    if date_format is not None:
        is_date |= _parse(cells, date_format).notna()
    if Rule.MORE_DATE_FORMATS.applies() and 2 * is_date.sum() < len(is_date):
        if _are_short_dotted(cells):
            return True
        others = cells[~is_date & cells.str.contains("[0-9]{4}")]
        if 2 * (is_date.sum() + len(others)) >= len(is_date) and not _are_seasons(others):
            dates = _NonIsoDates(others).unambiguous()
            is_date |= dates.notna().reindex(cells.index, fill_value=False)
    return bool(2 * is_date.sum() >= len(is_date))


def starts_with_dates(column: Column, date_format: str | None) -> bool:
    """Whether a column's first cells look like dates. A month, such as 2024-03, counts."""
    cells = column.cells.head(_PREVIEW_CELLS).tolist()
    cells = [cell.strip() for cell in cells if any(map(str.isdigit, cell[:20]))]
    if not cells:
        return False
    if date_format is not None and _parse(pd.Series(cells[:10]), date_format).notna().all():
        return True
    return all(re.fullmatch(_ANY_DATE, cell) or looks_like_date(cell) for cell in cells)


class DateColumn:
    """Parses the filled cells of a column as dates in UTC. A time with no offset is in UTC."""

    def __init__(self, column: Column, date_format: str | None) -> None:
        self.column, self._date_format = column, date_format
        cells = column.cells
        # One cell with nanoseconds would make pandas refuse the years past 2262 in the others.
        iso = cells.where(cells.str.match(_YEAR_FIRST))
        dates = _parse(iso.str.replace(r"(\.\d{6})\d+", r"\1", regex=True), "ISO8601")
        if date_format is not None:
            dates = _parse(cells, date_format).fillna(dates)
        self._by_order: dict[str, pd.Series[pd.Timestamp]] = {}
        # A stored run's groups may be dates that it could not read.
        if not Rule.MORE_DATE_FORMATS.applies():
            for known_format in _STORED_RUN_FORMATS:
                if date_format is None and dates.isna().any():
                    dates = dates.fillna(_parse(cells[dates.isna()], known_format))
        elif dates.isna().any():
            others = _NonIsoDates(cells[dates.isna()])
            dates, self._by_order = dates.fillna(others.unambiguous(date_format)), others.by_order()
        self._dates = dates

    @cached_property
    def orders(self) -> list[str]:
        """The orders of day and month that fit the most cells. Empty if no cell needs an order."""
        counts = {order: int(dates.count()) for order, dates in self._by_order.items()}
        return [order for order, count in counts.items() if count == max(counts.values()) > 0]

    def values(self, order: str | None, advice: str) -> "pd.Series[pd.Timestamp]":
        """With no `order`, a cell is read only if it has one meaning."""
        column, dates = self.column, self._dates
        if self._by_order:
            readings = pd.DataFrame(self._by_order).reindex(dates.index)
            earliest, latest = readings.min(axis=1), readings.max(axis=1)
            if order is not None:
                dates = dates.fillna(readings[order])
                cause = f"is not a date in the order {'/'.join(_ORDERS[order])}, as others are"
                column.refuse(dates.isna() & earliest.notna(), cause, "date_format")
            else:
                self._refuse_ambiguous(earliest < latest, readings)
                dates = dates.fillna(earliest.where(earliest == latest))
        if self._date_format is not None:
            cause = f'is not a date of the form "{self._date_format}"'
            column.refuse(dates.isna(), cause, "date_format")
        wrong, cells = dates.isna(), column.cells
        if self._date_format is None:
            column.refuse(
                dates.dt.year.between(*_AMBIGUOUS_YEARS) & ~cells.str.contains("20[3-6][0-9]"),
                "may be in the 1900s or the 2000s; write its year in full, or exclude the "
                'column. A date_format with "%y" reads the years as 1969 to 2068',
                "date_format",
            )
        column.refuse(
            wrong
            & cells.str.match(_MONTH_FIRST if Rule.MORE_DATE_FORMATS.applies() else _NEEDS_FORMAT),
            'is a date whose form must be stated, as in date_format = "%d/%m/%Y" or "%b %d, %y"',
            "date_format",
        )
        if column.problems is None and wrong.mean() > 0.5:
            advice = f", or state its form in date_format{advice}"
        column.refuse_mixed(wrong, "is not a date", advice)
        return dates

    def refuse_if_half_converted(self) -> None:
        """A spreadsheet that expects the other order swaps some dates, and leaves the rest text."""
        dates = self._dates.dt
        if self._date_format is None and len(self.orders) == 1 and not (dates.day > 12).any():
            self.column.refuse(
                self._dates.notna() & (dates.day != dates.month),
                "may have had its day and month swapped by a spreadsheet, which left other dates "
                "as text; correct it, or if it is right set date_format = "
                f'"{_FORMAT_BY_ORDER[self.orders[0]]}"',
                "date_format",
            )

    def _refuse_ambiguous(self, ambiguous: "pd.Series[bool]", readings: pd.DataFrame) -> None:
        if ambiguous.any():
            row = int(ambiguous.index[ambiguous][0])
            cell = self.column.cells[row]
            orders = [order for order in self.orders if pd.notna(readings[order][row])]
            orders = orders if len(orders) > 1 else ["dmy", "mdy"]
            forms = [_format_of(cell, order) for order in orders]
            self.column.refuse(
                ambiguous,
                "is a date whose form must be stated, since nothing shows the order of day and "
                f"month; set date_format = {' or '.join(forms)}",
                "date_format",
            )


def stated_order(date_format: str | None) -> str | None:
    """The order of day, month and year that a format has, if it has all three as numbers."""
    order = "".join(re.findall("%-?([dmyY])", date_format or "")).lower()
    return order if order in _ORDERS else None


def _format_of(cell: str, order: str) -> str:
    """The quoted `date_format` that reads the day of this cell in the given order."""
    parts = re.search(_NUMBERED, cell)
    assert parts is not None
    form = _FORMAT_BY_ORDER[order].replace("/", parts["separator"])
    return f'"{form if len(parts["c"]) == 4 else form.replace("Y", "y")}"'


class _NonIsoDates:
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

    def unambiguous(self, date_format: str | None = None) -> "pd.Series[pd.Timestamp]":
        """The dates whose day is in `date_format`, or in a format with only one reading."""
        dates = _parse(self._days, date_format or "%Y-%m-%d")
        for pattern in [*_UNAMBIGUOUS, *[_DOTTED] * (stated_order(date_format) != "mdy")]:
            if (days := self._days[self._days.str.fullmatch(f"(?i){pattern}")]).size:
                dates = dates.fillna(_from_parts(times.extract(days, pattern)))
        return self._with_time_of_day(dates)

    def by_order(self) -> dict[str, "pd.Series[pd.Timestamp]"]:
        """The dates such as 01/02/2024, as each order of day, month and year reads them."""
        # 01.02.2024 always begins with its day.
        ambiguous_days = self._days.mask(self._days.str.fullmatch(_DOTTED), "")
        parts = times.extract(ambiguous_days, _NUMBERED)[["a", "b", "c"]]
        if (parts["a"] == "").all():
            return {}
        days = {
            order: _from_parts(parts.set_axis(list(names), axis=1))
            for order, names in _ORDERS.items()
        }
        # The year 2031 would be refused as ambiguous, so 31/12/12 begins with its day.
        days["ymd"] = days["ymd"].mask(days["ymd"].dt.year.between(*_AMBIGUOUS_YEARS))
        return {order: self._with_time_of_day(dates) for order, dates in days.items()}

    def _with_time_of_day(self, days: "pd.Series[pd.Timestamp]") -> "pd.Series[pd.Timestamp]":
        moments = days.take(self._codes).set_axis(self._index)
        return moments + self._since_midnight.dt.as_unit("us")


def _from_parts(parts: pd.DataFrame) -> "pd.Series[pd.Timestamp]":
    if "quarter" in parts:
        month = parts["quarter"].map({"1": "1", "2": "4", "3": "7", "4": "10"})
    else:
        numbers = {name: str(number) for number, name in enumerate(_MONTH_NAMES, 1)}
        month = parts["month"].str[:3].str.lower().replace(numbers)
    written = parts["year"] + "-" + month + "-" + parts.get("day", "1")
    return _parse(written, "%Y-%m-%d").fillna(_parse(written, "%y-%m-%d"))


def _are_short_dotted(cells: "pd.Series[str]") -> bool:
    """31.12.12 may also be a version or a code, so every cell must fit one order, and no other."""
    if not cells.str.match(_SHORT_DOTTED).all():
        return False
    return sum(dates.notna().all() for dates in _NonIsoDates(cells).by_order().values()) == 1


def _are_seasons(cells: "pd.Series[str]") -> bool:
    """Whether the cells are seasons, such as 2010-11 and 2011-12, which are not months."""
    parts = times.extract(cells, "(?P<year>[0-9]{4})[-/](?P<next>[0-9]{2})").drop_duplicates()
    pairs = zip(parts["year"], parts["next"], strict=True)
    return len(parts) > 1 and all(
        year and (int(year) + 1) % 100 == int(next_year) for year, next_year in pairs
    )


def _parse(cells: "pd.Series[str]", date_format: str) -> "pd.Series[pd.Timestamp]":
    cells = cells.mask(cells.isin(["now", "today"]))  # pandas would ask the clock.
    try:
        return pd.to_datetime(cells, format=date_format, utc=True, errors="coerce").dt.as_unit("us")
    except ValueError as error:
        raise InputError(
            f'"{date_format}" is not a date format: {error}', option="date_format"
        ) from None
