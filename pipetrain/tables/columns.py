"""Turns each column's cells into numbers, dates, categories or text."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipetrain.api.errors import first_few
from pipetrain.api.reading import Rule
from pipetrain.tables import fast_path
from pipetrain.tables.dates import DateColumn, likely_dates, stated_order
from pipetrain.tables.decimal_separator import DecimalChoice, DecimalChooser
from pipetrain.tables.numbers import CURRENCIES, DecimalSeparator, NumberColumn
from pipetrain.tables.sheet import Column, MixedCellsError, Problems, Sheet
from pipetrain.tables.times import TimeColumn, TimeFormat, seconds

TOTAL = r"(?i)(?:grand )?(?:totals?|sum):?"

# These mean a missing value among numbers and dates only. As a label, NA may be Namibia.
_NO_VALUE = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "\u2013", "?")
_FEW_LABELS = 100
_MAX_TIME_LABELS = 1000


@dataclass(frozen=True)
class ColumnReader:
    """Reads the columns of one sheet, with the options of `read_table`."""

    sheet: Sheet
    decimal: DecimalSeparator | None
    date_format: str | None
    time_format: TimeFormat | None
    missing: Collection[str]
    like: Mapping[str, Any]
    problems: Problems
    mixed_cells: dict[str, Sequence[str]] | None
    """By column, the cells of another type than the rest. With None, such a cell is an error."""
    forms: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What each column shows of its format, which settles ambiguous cells in another file."""

    @property
    def _rows_are_independent(self) -> bool:
        return bool(self.like) and self.problems is not None

    def read(self, chosen: Mapping[str, tuple[int, str]], notes: list[str]) -> pd.DataFrame:
        """`chosen` has the position and kind of each column, by name."""
        values: dict[str, pd.Series[Any]] = {}
        numeric: dict[str, NumberColumn] = {}
        dated: dict[str, DateColumn] = {}
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            futures = {name: pool.submit(self._read_fast, name, *chosen[name]) for name in chosen}
            for name, (position, kind) in chosen.items():
                with self._falling_back_to_categories(name, chosen, values):
                    fast = futures[name].result()
                    parsed = self._read_any(name, fast, kind) if isinstance(fast, Column) else fast
                    if isinstance(parsed, DateColumn):
                        dated[name] = parsed
                        continue
                    if kind in ("auto", "category"):
                        cells = self.sheet.raw_column(position).cells
                        self._record_form(name, **_spelling(cells, parsed))
                    if isinstance(parsed, NumberColumn):
                        numeric[name] = parsed
                    elif parsed.dtype == "category":
                        values[name] = self._labels(name, parsed, kind)
                    else:
                        values[name] = parsed
        # Dates and numbers come last, since one column may show how another is written.
        for name, order in self._date_orders(dated, notes):
            with self._falling_back_to_categories(name, chosen, values):
                values[name] = dated[name].values(order, _advice(name, chosen[name][1]))
                self._record_form(name, order=order if dated[name].orders else None)
        for name, choice in self._decimals(numeric, notes):
            kind = chosen[name][1]
            with self._falling_back_to_categories(name, chosen, values):
                values[name] = self._numbers(name, numeric[name], choice, kind)
                if kind == "auto" and _may_be_serial_dates(name, values[name]):
                    notes.append(
                        f'"{name}" is read as numbers; if they are dates, save them as 2024-02-01'
                    )
        assumed = [f'"{name}"' for name, form in self.forms.items() if form.get("assumed")]
        if assumed and not self.like:
            notes.append(
                f"a time such as 1:30 in {first_few(assumed)} is read as hours and minutes; if it "
                'is minutes and seconds, set time_format = "m:ss"'
            )
        rows = self.sheet.rows
        columns = {name: values[name].reindex(rows) for name in chosen}
        return pd.DataFrame(columns, index=rows, copy=False)

    def _labels(self, name: str, labels: "pd.Series[Any]", kind: str) -> "pd.Series[Any]":
        self._record_form(name, total=_has_total(labels.cat.categories))
        if trained := self._trained(name, "labels"):
            return _in_trained_spelling(labels, trained, self.date_format)
        if kind == "category" and self.problems is None and Rule.TIME_LABELS.applies():
            self._record_form(name, labels=_time_labels(labels, self.date_format))
        return labels

    @contextmanager
    def _falling_back_to_categories(
        self, name: str, chosen: Mapping[str, tuple[int, str]], values: dict[str, Any]
    ) -> Iterator[None]:
        position, kind = chosen[name]
        try:
            yield
        except MixedCellsError as error:
            if self.mixed_cells is None or kind != "auto":
                raise
            self.mixed_cells[name] = error.cells
            empty = pd.Series(dtype="category")  # Such as a column of lists.
            values[name] = self._read_fast(name, position, "category") if error.cells else empty

    def _read_fast(
        self, name: str, position: int, kind: str
    ) -> "pd.Series[Any] | NumberColumn | Column":
        """The values if the fast path can read them, or else the filled cells. Thread-safe."""
        column = replace(self.sheet.raw_column(position), problems=self.problems)
        # Among times, a bare number has no unit.
        numeric = kind in ("auto", "number") and not self._trained(name, "time")
        is_auto = kind == "auto"
        is_complete = not self.missing and len(column.cells) == len(self.sheet.rows)
        if numeric and is_complete and (values := fast_path.numbers(column.cells)) is not None:
            return NumberColumn(column, values)
        cells = column.cells.str.strip()
        kept = np.array(~cells.isin(["", *self.missing]) if self.missing else cells != "")
        kept[len(self.sheet.rows) :] = False  # A row of totals.
        if kind == "verbatim":
            return column.select(kept).cells
        column = replace(column, cells=cells).select(kept)
        if kind == "text":
            return column.cells
        is_iso = self.date_format is None
        if kind == "category" or (
            is_auto and is_iso and fast_path.mostly_words(column.cells, _NO_VALUE)
        ):
            return _categories(column.cells)
        if numeric and (values := fast_path.numbers(column.cells)) is not None:
            return NumberColumn(column, values)
        if kind != "number" and is_iso and (times := fast_path.dates(column.cells)) is not None:
            return times
        return column

    def _read_any(
        self, name: str, column: Column, kind: str
    ) -> "pd.Series[Any] | NumberColumn | DateColumn":
        filled = column.select(~column.cells.str.lower().isin(_NO_VALUE))
        if kind != "date":
            if (durations := self._seconds(name, filled, kind)) is not None:
                return durations
            currencies = self._trained(name, "currency") or CURRENCIES * self._rows_are_independent
            numbers = NumberColumn(filled, fast_path.numbers(filled.cells), currencies)
            if kind == "number" or numbers.is_likely:
                return numbers
        if kind == "date" or likely_dates(filled, self.date_format):
            return DateColumn(filled, self.date_format)
        return _categories(column.cells)

    def _seconds(self, name: str, column: Column, kind: str) -> "pd.Series[float] | None":
        """The seconds, if the column holds durations or times of day, or did in training."""
        trained = {key: value for key in ("time", "assumed") if (value := self._trained(name, key))}
        is_settled = kind == "number" and bool(self.like)
        if not trained and (
            is_settled or not Rule.TIME_COLUMNS.applies() or not TimeColumn.are_likely(column)
        ):
            return None
        times = TimeColumn(column)
        values = times.values(self.time_format, trained, _advice(name, kind))
        self._record_form(name, **times.form)
        return values

    def _date_orders(
        self, dated: Mapping[str, DateColumn], notes: list[str]
    ) -> Iterator[tuple[str, str | None]]:
        """The order of day and month: as stated, or as this file or the training file shows it."""
        stated = stated_order(self.date_format)
        shown = {dates.orders[0] for dates in dated.values() if len(dates.orders) == 1}
        known = {form.get("order") for form in self.like.get("columns", {}).values()} - {None}
        for name, dates in dated.items():
            trained = self._trained(name, "order") or _sole(known)
            if self._rows_are_independent:
                order = stated or trained
                if order and not stated and dates.orders and order not in dates.orders:
                    notes.append(
                        f'"{name}" is read in the order of day and month that training had, though '
                        "some rows have another; set `date_format` if all of them do"
                    )
            else:
                dates.refuse_if_half_converted()
                fitting = (order for order in (_sole(shown), trained) if order in dates.orders)
                order = stated or _sole(dates.orders) or next(fitting, None)
            yield name, order

    def _decimals(
        self, numeric: Mapping[str, NumberColumn], notes: list[str]
    ) -> Iterator[tuple[str, DecimalChoice]]:
        if self.decimal is not None:
            return ((name, DecimalChoice(self.decimal)) for name in numeric)
        chooser = DecimalChooser(self.sheet, numeric, self.like)
        return chooser.by_row(notes) if self._rows_are_independent else chooser.by_column(notes)

    def _numbers(
        self, name: str, numbers: NumberColumn, choice: DecimalChoice, kind: str
    ) -> "pd.Series[float]":
        values = numbers.values(choice.decimal or ".", _advice(name, kind), choice.switched)
        if self._trained(name, "percent"):
            # 0.12 can only stand for 12%, but 12 may have lost its sign.
            numbers.column.refuse(
                numbers.without_percent & (values.abs() > 1),
                "has no %, which this column had in training; write 12% or 0.12",
            )
        self._record_form(
            name,
            decimal=choice.decimal,
            currency=numbers.currency,
            percent=numbers.all_percent,
            codes=numbers.has_codes,
        )
        return values

    def _trained(self, name: str, key: str) -> Any:
        """An entry of the column's form in the training file."""
        return self.like.get("columns", {}).get(name, {}).get(key)

    def _record_form(self, name: str, **form: Any) -> None:
        if shown := {key: value for key, value in form.items() if value}:
            self.forms[name] = self.forms.get(name, {}) | shown


def _has_total(labels: "pd.Index[str]") -> bool:
    if len(labels) > _FEW_LABELS:
        return bool(labels.str.fullmatch(TOTAL).any())
    return any(re.fullmatch(TOTAL, label) for label in labels.tolist())


def _sole(values: Collection[str]) -> str | None:
    return next(iter(values)) if len(values) == 1 else None


def _may_be_serial_dates(name: str, values: "pd.Series[float]") -> bool:
    """A spreadsheet's dates, without their format, are days since 1900: here 1954 to 2064."""
    dated = re.search(r"(?i)date|day|time|[ _](?:on|at)$", name)
    return bool(dated and len(values) and values.between(20_000, 60_000).all())


def _spelling(cells: "pd.Series[str]", parsed: "pd.Series[Any] | NumberColumn") -> dict[str, Any]:
    """How the column writes whole numbers and booleans, so that a class can be named as written."""
    labels: Any = ()
    if not isinstance(parsed, NumberColumn) and parsed.dtype == "category":
        labels = parsed.cat.categories
    if "true" in labels or "false" in labels:
        written = (cell.strip() for cell in cells.unique())
        return {"booleans": [cell for cell in written if cell.lower() in ("true", "false")]}
    first = (cell.strip() for cell in fast_path.first_cells(cells))
    whole = [cell for cell in first if re.fullmatch(r"-?[0-9]+(\.0)?", cell)]
    return {"point_zero": bool(whole) and all(cell.endswith(".0") for cell in whole)}


def _advice(name: str, kind: str) -> str:
    return f', or set categories = ["{name}"]' if kind == "auto" else ""


def _has_one_spelling(label: str) -> bool:
    return label.isascii() and label.isalnum() and label.lower() not in ("true", "false")


def _categories(cells: "pd.Series[str]") -> "pd.Series[Any]":
    """A categorical in which 1.0 and 1, or TRUE and true, are one label."""
    codes, spellings = cells.factorize()
    if len(spellings) <= _FEW_LABELS and all(
        _has_one_spelling(str(spelling)) for spelling in spellings.tolist()
    ):
        return cells.astype("category")
    labels = pd.Series(spellings, dtype="str").str.normalize("NFC")
    labels = labels.str.replace("[\\s\u00a0]+", " ", regex=True)
    labels = labels.str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True)
    labels = labels.mask(labels.str.fullmatch("(?i)true|false"), labels.str.lower())
    return labels.astype("category").take(codes).set_axis(cells.index)


def _time_labels(values: "pd.Series[Any]", date_format: str | None) -> list[str]:
    """The column's labels, if they are all distinct times or dates, and otherwise none."""
    labels: list[str] = values.cat.categories[: _MAX_TIME_LABELS + 1].tolist()
    has_digits = all(any(map(str.isdigit, label)) and not label.isdigit() for label in labels)
    if not has_digits or not 0 < len(labels) <= _MAX_TIME_LABELS:
        return []
    moments = _parse_times(labels, date_format)
    return labels if None not in moments and len(set(moments)) == len(labels) else []


def _in_trained_spelling(
    values: "pd.Series[Any]", trained: Sequence[str], date_format: str | None
) -> "pd.Series[Any]":
    """Respells times and dates as the `trained` labels: a CSV's 09:00 is a workbook's 09:00:00."""
    known = dict(zip(_parse_times(trained, date_format), trained, strict=True))
    labels = values.cat.categories.tolist()
    pairs = zip(labels, _parse_times(labels, date_format), strict=True)
    spelling = {
        label: known.get(moment, label) if moment is not None else label for label, moment in pairs
    }
    return values.astype("str").map(spelling).astype("str").astype("category")


def _parse_times(labels: Sequence[str], date_format: str | None) -> list[Any]:
    cells = pd.Series(labels, dtype="str")
    dates = DateColumn(Column("", "", cells, problems={}), date_format).values(None, "")
    pairs = zip(seconds(cells), dates, strict=True)
    return [next((moment for moment in pair if pd.notna(moment)), None) for pair in pairs]
