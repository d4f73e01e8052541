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
from pipetrain.tables import plain
from pipetrain.tables.dates import Dates, likely_dates, stated_order
from pipetrain.tables.marks import Choice, Marks
from pipetrain.tables.numbers import CURRENCIES, Mark, Numbers
from pipetrain.tables.sheet import Column, OddCellsError, Problems, Sheet
from pipetrain.tables.time_labels import respelt, time_labels
from pipetrain.tables.times import TimeFormat, Times

TOTAL = r"(?i)(?:grand )?(?:totals?|sum):?"

# These mean a missing value among numbers and dates only. As a label, NA may be Namibia.
_NO_VALUE = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "\u2013", "?")
_FEW_LABELS = 100


@dataclass(frozen=True)
class ColumnReader:
    """Reads the columns of one sheet, with the options of `read_table`."""

    sheet: Sheet
    decimal: Mark | None
    date_format: str | None
    time_format: TimeFormat | None
    missing: Collection[str]
    like: Mapping[str, Any]
    problems: Problems
    odd: dict[str, Sequence[str]] | None
    """Each column's cells that are unlike the rest. With None, the first is an error."""
    forms: dict[str, dict[str, Any]] = field(default_factory=dict)
    """How each column is written, as far as another file might leave that in doubt."""

    @property
    def _rows_stand_alone(self) -> bool:
        return bool(self.like) and self.problems is not None

    def read(self, chosen: Mapping[str, tuple[int, str]], notes: list[str]) -> pd.DataFrame:
        """`chosen` has the position and kind of each column, by name."""
        values: dict[str, pd.Series[Any]] = {}
        numeric: dict[str, Numbers] = {}
        dated: dict[str, Dates] = {}
        with ThreadPoolExecutor(pa.cpu_count()) as threads:
            begun = [threads.submit(self._read_plainly, name, *at) for name, at in chosen.items()]
            for (name, (position, kind)), future in zip(chosen.items(), begun, strict=True):
                with self._or_as_labels(name, chosen, values):
                    part = future.result()
                    found = (
                        self._read_generally(name, part, kind) if isinstance(part, Column) else part
                    )
                    if isinstance(found, Dates):
                        dated[name] = found
                        continue
                    if kind in ("auto", "category"):
                        self._keep(name, **_spelling(self.sheet.as_written(position).cells, found))
                    if isinstance(found, Numbers):
                        numeric[name] = found
                    else:
                        values[name] = (
                            self._labels(name, found, kind) if found.dtype == "category" else found
                        )
        # These wait for all the columns, since one may show how another is written.
        for name, order in self._orders(dated, notes):
            with self._or_as_labels(name, chosen, values):
                values[name] = dated[name].values(order, _advice(name, chosen[name][1]))
                self._keep(name, order=order if dated[name].orders else None)
        for name, choice in self._marks(numeric, notes):
            kind = chosen[name][1]
            with self._or_as_labels(name, chosen, values):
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
        whole = {name: values[name].reindex(rows) for name in chosen}
        return pd.DataFrame(whole, index=rows, copy=False)

    def _labels(self, name: str, labels: "pd.Series[Any]", kind: str) -> "pd.Series[Any]":
        self._keep(name, total=_has_total(labels.cat.categories))
        if earlier := self._earlier(name, "labels"):
            return respelt(labels, earlier, self.date_format)
        if kind == "category" and self.problems is None and Rule.TIME_LABELS.applies():
            self._keep(name, labels=time_labels(labels, self.date_format))
        return labels

    @contextmanager
    def _or_as_labels(
        self, name: str, chosen: Mapping[str, tuple[int, str]], values: dict[str, Any]
    ) -> Iterator[None]:
        position, kind = chosen[name]
        try:
            yield
        except OddCellsError as error:
            if self.odd is None or kind != "auto":
                raise
            self.odd[name] = error.cells
            empty = pd.Series(dtype="category")  # Such as a column of lists.
            values[name] = self._read_plainly(name, position, "category") if error.cells else empty

    def _read_plainly(
        self, name: str, position: int, kind: str
    ) -> "pd.Series[Any] | Numbers | Column":
        """Gives the filled cells if they need the general rules. Safe to call from threads."""
        column = replace(self.sheet.as_written(position), problems=self.problems)
        # Among times, a bare number has no unit.
        numeric = kind in ("auto", "number") and not self._earlier(name, "time")
        guessed = kind == "auto"
        complete = not self.missing and len(column.cells) == len(self.sheet.rows)
        if numeric and complete and (values := plain.numbers(column.cells)) is not None:
            return Numbers(column, values)
        cells = column.cells.str.strip()
        kept = np.array(~cells.isin(["", *self.missing]) if self.missing else cells != "")
        kept[len(self.sheet.rows) :] = False  # A row of totals.
        if kind == "verbatim":
            return column.only(kept).cells
        column = replace(column, cells=cells).only(kept)
        if kind == "text":
            return column.cells
        iso = self.date_format is None
        if kind == "category" or (guessed and iso and plain.mostly_words(column.cells, _NO_VALUE)):
            return _categories(column.cells)
        if numeric and (values := plain.numbers(column.cells)) is not None:
            return Numbers(column, values)
        if kind != "number" and iso and (times := plain.dates(column.cells)) is not None:
            return times
        return column

    def _read_generally(
        self, name: str, column: Column, kind: str
    ) -> "pd.Series[Any] | Numbers | Dates":
        filled = column.only(~column.cells.str.lower().isin(_NO_VALUE))
        if kind != "date":
            if (seconds := self._seconds(name, filled, kind)) is not None:
                return seconds
            currencies = self._earlier(name, "currency") or CURRENCIES * self._rows_stand_alone
            numbers = Numbers(filled, plain.numbers(filled.cells), currencies)
            if kind == "number" or numbers.likely:
                return numbers
        if kind == "date" or likely_dates(filled, self.date_format):
            return Dates(filled, self.date_format)
        return _categories(column.cells)

    def _seconds(self, name: str, column: Column, kind: str) -> "pd.Series[float] | None":
        """If it holds durations or times of day, which an earlier file has settled for numbers."""
        earlier = {key: it for key in ("time", "assumed") if (it := self._earlier(name, key))}
        is_settled = kind == "number" and bool(self.like)
        if not earlier and (
            is_settled or not Rule.TIME_COLUMNS.applies() or not Times.are_likely(column)
        ):
            return None
        times = Times(column)
        values = times.values(self.time_format, earlier, _advice(name, kind))
        self._keep(name, **times.form)
        return values

    def _orders(
        self, dated: Mapping[str, Dates], notes: list[str]
    ) -> Iterator[tuple[str, str | None]]:
        """Of day and month: as stated, or as a column, the others or the earlier file show it."""
        stated = stated_order(self.date_format)
        shown = {each.orders[0] for each in dated.values() if len(each.orders) == 1}
        known = {form.get("order") for form in self.like.get("columns", {}).values()} - {None}
        for name, dates in dated.items():
            earlier = self._earlier(name, "order") or _only(known)
            if self._rows_stand_alone:
                order = stated or earlier
                if order and not stated and dates.orders and order not in dates.orders:
                    notes.append(
                        f'"{name}" is read in the order of day and month that training had, though '
                        "some rows have another; set `date_format` if all of them do"
                    )
            else:
                dates.refuse_if_half_converted()
                fitting = (it for it in (_only(shown), earlier) if it in dates.orders)
                order = stated or _only(dates.orders) or next(fitting, None)
            yield name, order

    def _marks(
        self, numeric: Mapping[str, Numbers], notes: list[str]
    ) -> Iterator[tuple[str, Choice]]:
        if self.decimal is not None:
            return ((name, Choice(self.decimal)) for name in numeric)
        marks = Marks(self.sheet, numeric, self.like)
        return marks.of_rows(notes) if self._rows_stand_alone else marks.of_columns(notes)

    def _numbers(
        self, name: str, numbers: Numbers, choice: Choice, kind: str
    ) -> "pd.Series[float]":
        values = numbers.values(choice.mark or ".", _advice(name, kind), choice.switched)
        if self._earlier(name, "percent"):
            # 0.12 can only stand for 12%, but 12 may have lost its sign.
            numbers.column.refuse(
                numbers.without_percent & (values.abs() > 1),
                "has no %, which this column had in training; write 12% or 0.12",
            )
        self._keep(
            name,
            decimal=choice.mark,
            currency=numbers.currency,
            percent=numbers.all_percent,
            codes=numbers.codes,
        )
        return values

    def _earlier(self, name: str, key: str) -> Any:
        return self.like.get("columns", {}).get(name, {}).get(key)

    def _keep(self, name: str, **form: Any) -> None:
        if found := {key: value for key, value in form.items() if value}:
            self.forms[name] = self.forms.get(name, {}) | found


def _has_total(labels: "pd.Index[str]") -> bool:
    if len(labels) > _FEW_LABELS:
        return bool(labels.str.fullmatch(TOTAL).any())
    return any(re.fullmatch(TOTAL, label) for label in labels.tolist())


def _only(values: Collection[str]) -> str | None:
    return next(iter(values)) if len(values) == 1 else None


def _may_be_serial_dates(name: str, values: "pd.Series[float]") -> bool:
    """A spreadsheet's dates, without their format, are days since 1900: here 1954 to 2064."""
    dated = re.search(r"(?i)date|day|time|[ _](?:on|at)$", name)
    return bool(dated and len(values) and values.between(20_000, 60_000).all())


def _spelling(cells: "pd.Series[str]", found: "pd.Series[Any] | Numbers") -> dict[str, Any]:
    """How the column writes whole numbers and booleans, so that a class can be named as written."""
    labels: Any = ()
    if not isinstance(found, Numbers) and found.dtype == "category":
        labels = found.cat.categories
    if "true" in labels or "false" in labels:
        written = (cell.strip() for cell in cells.unique())
        return {"booleans": [cell for cell in written if cell.lower() in ("true", "false")]}
    first = (cell.strip() for cell in plain.first_cells(cells))
    whole = [cell for cell in first if re.fullmatch(r"-?[0-9]+(\.0)?", cell)]
    return {"point_zero": bool(whole) and all(cell.endswith(".0") for cell in whole)}


def _advice(name: str, kind: str) -> str:
    return f', or set categories = ["{name}"]' if kind == "auto" else ""


def _has_one_spelling(label: str) -> bool:
    return label.isascii() and label.isalnum() and label.lower() not in ("true", "false")


def _categories(cells: "pd.Series[str]") -> "pd.Series[Any]":
    """Spellings of the same label become one: 1.0 and 1, TRUE and true."""
    codes, spellings = cells.factorize()
    if len(spellings) <= _FEW_LABELS and all(
        _has_one_spelling(str(it)) for it in spellings.tolist()
    ):
        return cells.astype("category")
    labels = pd.Series(spellings, dtype="str").str.normalize("NFC")
    labels = labels.str.replace("[\\s\u00a0]+", " ", regex=True)
    labels = labels.str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True)
    labels = labels.mask(labels.str.fullmatch("(?i)true|false"), labels.str.lower())
    return labels.astype("category").take(codes).set_axis(cells.index)
