"""Turns each column's cells into numbers, dates, categories or text."""

import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from pipetrain.tables import plain
from pipetrain.tables.dates import dates, likely_dates
from pipetrain.tables.marks import Choice, Marks
from pipetrain.tables.numbers import CURRENCIES, Mark, Numbers
from pipetrain.tables.sheet import Column, Problems, Sheet

TOTAL = r"(?i)(?:grand )?(?:totals?|sum):?"

# These mean a missing value among numbers and dates only. As a label, NA may be Namibia.
_NO_VALUE = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "\u2013", "?")
_CELLS_SAMPLED = 100


@dataclass(frozen=True)
class ColumnReader:
    """Reads the columns of one sheet, with the options of `read_table`."""

    sheet: Sheet
    decimal: Mark | None
    date_format: str | None
    missing: Collection[str]
    like: Mapping[str, Any]
    problems: Problems
    forms: dict[str, dict[str, Any]] = field(default_factory=dict)
    """How each column is written, as far as another file might leave that in doubt."""

    @property
    def _rows_stand_alone(self) -> bool:
        return bool(self.like) and self.problems is not None

    def read(self, chosen: Mapping[str, tuple[int, str]], notes: list[str]) -> pd.DataFrame:
        """`chosen` has the position and kind of each column, by name."""
        values: dict[str, pd.Series[Any]] = {}
        numeric: dict[str, Numbers] = {}
        with ThreadPoolExecutor(pa.cpu_count()) as threads:
            begun = threads.map(lambda each: self._read_plainly(*each), chosen.values())
            for (name, (position, kind)), part in zip(chosen.items(), begun, strict=True):
                found = self._read_generally(name, part, kind) if isinstance(part, Column) else part
                if isinstance(found, Numbers):
                    numeric[name] = found
                else:
                    values[name] = found
                if kind in ("auto", "category"):
                    self._keep(name, **_spelling(self.sheet.as_written(position).cells, found))
        for name, column in values.items():
            if column.dtype == "category":
                self._keep(name, total=bool(column.cat.categories.str.fullmatch(TOTAL).any()))
        for name, choice in self._marks(numeric, notes):
            kind = chosen[name][1]
            values[name] = self._numbers(name, numeric[name], choice, kind)
            if kind == "auto" and _may_be_serial_dates(name, values[name]):
                notes.append(
                    f'"{name}" is read as numbers; if they are dates, save them as 2024-02-01'
                )
        rows = self.sheet.rows
        whole = {name: values[name].reindex(rows) for name in chosen}
        return pd.DataFrame(whole, index=rows, copy=False)

    def _read_plainly(self, position: int, kind: str) -> "pd.Series[Any] | Numbers | Column":
        """Gives the filled cells if they need the general rules. Safe to call from threads."""
        column = replace(self.sheet.as_written(position), problems=self.problems)
        numeric, guessed = kind in ("auto", "number"), kind == "auto"
        complete = not self.missing and len(column.cells) == len(self.sheet.rows)
        if numeric and complete and (values := plain.numbers(column.cells)) is not None:
            return Numbers(column, values)
        cells = column.cells.str.strip()
        kept = ~cells.isin(["", *self.missing]) if self.missing else cells != ""
        kept.iloc[len(self.sheet.rows) :] = False  # A row of totals.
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

    def _read_generally(self, name: str, column: Column, kind: str) -> "pd.Series[Any] | Numbers":
        filled = column.only(~column.cells.str.lower().isin(_NO_VALUE))
        if kind != "date":
            currencies = self._earlier(name, "currency") or CURRENCIES * self._rows_stand_alone
            numbers = Numbers(filled, plain.numbers(filled.cells), currencies)
            if kind == "number" or numbers.likely:
                return numbers
        if kind == "date" or likely_dates(filled, self.date_format):
            return dates(filled, self.date_format, _advice(name, kind))
        return _categories(column.cells)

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
    first = (cell.strip() for cell in cells.iloc[:_CELLS_SAMPLED].tolist())
    whole = [cell for cell in first if re.fullmatch(r"-?[0-9]+(\.0)?", cell)]
    return {"point_zero": bool(whole) and all(cell.endswith(".0") for cell in whole)}


def _advice(name: str, kind: str) -> str:
    return f', or set categories = ["{name}"]' if kind == "auto" else ""


def _categories(cells: "pd.Series[str]") -> "pd.Series[Any]":
    """Spellings of the same label become one: 1.0 and 1, TRUE and true."""
    codes, spellings = cells.factorize()
    labels = pd.Series(spellings, dtype="str").str.normalize("NFC")
    labels = labels.str.replace("[\\s\u00a0]+", " ", regex=True)
    labels = labels.str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True)
    labels = labels.mask(labels.str.fullmatch("(?i)true|false"), labels.str.lower())
    return labels.astype("category").take(codes).set_axis(cells.index)
