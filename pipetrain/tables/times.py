"""Durations and times of day, as seconds: 1:30:00, 0 days 01:30:00, 1h 30m, PT90M, 1:30 PM."""

import re
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipetrain.tables.sheet import Column

TimeFormat = Literal["h:mm", "m:ss"]

_AMOUNT = r"[0-9]{1,12}(?:\.[0-9]+)?"
_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_CLOCK = (
    r"(?P<sign>[-+])?(?:(?P<days>[0-9]{1,9}) days?,? \+?)?(?P<first>[0-9]{1,9})"
    r"(?::(?P<second>[0-5][0-9])(?::(?P<third>[0-5][0-9]))?(?:[.,](?P<fraction>[0-9]+))?)?"
    r"(?:[ \x{a0}\x{202f}]?(?P<half>[ap])\.?m\.?)?"
)
_WORDED = (
    rf"(?P<sign>-)?(?:(?P<days>{_AMOUNT}) ?(?:d|days?),? ?)?"
    rf"(?:(?P<hours>{_AMOUNT}) ?(?:h|hrs?|hours?),? ?)?"
    rf"(?:(?P<minutes>{_AMOUNT}) ?(?:m|mins?|minutes?),? ?)?"
    rf"(?:(?P<seconds>{_AMOUNT}) ?(?:s|secs?|seconds?))?"
)
_ISO = (
    rf"(?P<sign>-)?P(?:(?P<days>{_AMOUNT})D)?(?:T(?:(?P<hours>{_AMOUNT})H)?"
    rf"(?:(?P<minutes>{_AMOUNT})M)?(?:(?P<seconds>{_AMOUNT})S)?)?"
)
# Alone, 5m may be metres, 90s a decade and 3D a film.
_ONE_LETTER = r"(?i)0|-?P?[0-9.]+ ?[dhms]"
_MAY_BE_TIME = r"(?i)^[-+]?(?:PT?)?[0-9.]+ ?[:adhmps]|^0$"
_PREVIEW_CELLS = 50
_FEW_LABELS = 20
_AMBIGUOUS_ADVICE = (
    'may be hours and minutes, or minutes and seconds; set time_format = "h:mm" or "m:ss"'
)


def seconds(cells: "pd.Series[str]") -> "pd.Series[float]":
    """Each cell's seconds, or NaN. 1:30 is an hour and a half, as in ISO 8601 and spreadsheets."""
    values = _clock_seconds(cells).mask(cells == "0", 0.0)
    for pattern in (_WORDED, _ISO):
        if values.isna().any():
            values = values.fillna(_worded_seconds(cells[values.isna()], pattern))
    return values


def starts_with_times(column: Column) -> bool:
    """Whether a column's first cells look like durations or times of day."""
    cells = [cell for raw in column.cells.head(_PREVIEW_CELLS).tolist() if (cell := raw.strip())]
    if not any(re.match(_MAY_BE_TIME, cell) and cell != "0" for cell in cells):
        return False
    return TimeColumn.are_likely(replace(column, cells=pd.Series(cells, dtype="str")))


class TimeColumn:
    """Parses the filled cells of a column as durations or times of day."""

    def __init__(self, column: Column) -> None:
        self.column, self._seconds = column, seconds(column.cells)
        self.form: dict[str, Any] = {}
        """Set by `values`. Its entry `time` says what 1:30 means in this column."""

    @staticmethod
    def are_likely(column: Column) -> bool:
        """Whether half the cells are times. Among a few labels, such as "1 year", all must be."""
        cells = column.cells
        if 2 * cells.str.contains(_MAY_BE_TIME).sum() < len(cells):
            return False
        timed = seconds(cells).notna()
        if cells[timed].str.fullmatch(_ONE_LETTER).all():
            return False
        return bool(
            timed.all() or (2 * timed.sum() >= len(cells) and cells.nunique() > _FEW_LABELS)
        )

    def values(
        self, time_format: TimeFormat | None, trained: dict[str, Any], advice: str
    ) -> "pd.Series[float]":
        """The seconds. `trained` is the column's `form` in the training file."""
        column, values = self.column, self._seconds
        column.refuse_mixed(values.isna(), "is not a time such as 1:30:00", advice)
        short = column.cells.str.fullmatch(r"[-+]?[0-9]+:[0-9]{2}")
        self.form = {"time": time_format} if time_format else trained or self._infer_form(short)
        if self.form["time"] == "m:ss":
            return values.mask(short, values / 60)
        if self.form["time"] != "h:mm":
            column.refuse(short, _AMBIGUOUS_ADVICE, "time_format")
        elif trained.get("assumed"):
            cause = "has seconds, and training had only times such as 1:30; write it in that form"
            column.refuse(values % 60 > 0, cause)
        return values

    def _infer_form(self, short: "pd.Series[bool]") -> dict[str, Any]:
        others, hours = self._seconds[~short].dropna(), self._seconds[short] / 3600
        if not others.any():
            return {"time": "h:mm", "assumed": True}
        if self.column.cells.str.fullmatch(r"[-+]?[0-9]+:[0-9]{2}[.,][0-9]+").any():
            return {"time": "m:ss"}
        is_by_minute = not (others % 60).any() and hours.between(0, 24).all()
        return {"time": "h:mm" if is_by_minute else "h:mm:ss"}


def _clock_seconds(cells: "pd.Series[str]") -> "pd.Series[float]":
    parts = extract(cells, _CLOCK)
    days, first, second, third = (
        _amounts(parts[group]) for group in ("days", "first", "second", "third")
    )
    half, has_fraction = parts["half"].str.lower(), parts["fraction"] != ""
    is_time = (parts["second"] != "").where(half == "", first <= 12) & (parts["first"] != "")
    first = first.where(half == "", first % 12 + 12 * (half == "p"))
    # Only seconds have a fraction, so 1:23.4 is a lap's time.
    clock = first * 3600 + second * 60 + third
    clock = clock.mask(has_fraction & (parts["third"] == ""), clock / 60)
    clock += _amounts("0." + parts["fraction"])
    # pandas and Python write minus one hour as -1 days +23:00:00.
    is_negative, days = parts["sign"] == "-", days * _UNITS["days"]
    total = days.mask(is_negative, -days) + clock.mask(is_negative & (parts["days"] == ""), -clock)
    return total.where(is_time).round(6)


def _worded_seconds(cells: "pd.Series[str]", pattern: str) -> "pd.Series[float]":
    parts = extract(cells, pattern)
    total = pd.Series(sum(_amounts(parts[unit]) * size for unit, size in _UNITS.items()))
    total = total.mask(parts["sign"] == "-", -total)
    return total.where((parts[list(_UNITS)] != "").any(axis=1)).round(6)


def _amounts(digits: "pd.Series[str]") -> "pd.Series[float]":
    return pd.Series(np.array(pa.array("0" + digits).cast(pa.float64())), digits.index)


def extract(cells: "pd.Series[str]", pattern: str) -> pd.DataFrame:
    """A column for each named group, with "" where it has no match. pandas' own is far slower."""
    matches = pc.extract_regex(pa.array(cells), f"(?i)^(?:{pattern})$")
    groups = zip(matches.type, matches.flatten(), strict=True)
    return pd.DataFrame(
        {group.name: pd.array(text.fill_null(""), dtype="str") for group, text in groups},
        cells.index,
    )
