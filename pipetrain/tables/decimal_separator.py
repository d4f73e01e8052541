"""Chooses each column's decimal separator, from the file itself or from the training file."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from pipetrain.api.reading import Rule
from pipetrain.tables.numbers import DecimalSeparator, NumberColumn, other_decimal
from pipetrain.tables.sheet import Sheet

_AMBIGUOUS = 'may have decimals or thousands; set the decimal separator, decimal = "." or ","'
# By the separator of cells. Semicolons come from the countries where 1.234 is over a thousand.
_USUAL_DECIMAL: dict[str, DecimalSeparator] = {",": ".", ";": ","}


class DecimalChoice(NamedTuple):
    """A column's decimal separator, which is None if nothing shows it and no cell needs it."""

    decimal: DecimalSeparator | None
    switched: "pd.Series[bool] | None" = None
    """The cells that have the other decimal separator."""


@dataclass(frozen=True)
class DecimalChooser:
    """Chooses for the `numeric` columns. `like` is the training file's form, or empty."""

    sheet: Sheet
    numeric: Mapping[str, NumberColumn]
    like: Mapping[str, Any]

    def by_column(self, notes: list[str]) -> Iterator[tuple[str, DecimalChoice]]:
        """The separator that a column shows, or else that of the training file.

        Other columns are weak evidence, since 1,2 may be a list and 1.2 a version. They count if
        their separator has changed since training. Otherwise they can only confirm what the
        separator of cells suggests, and never make 1.234 a number over a thousand.
        """
        evident = {name: numbers.evident_decimal for name, numbers in self.numeric.items()}
        shown = {decimal for decimal in evident.values() if decimal}
        usual = _USUAL_DECIMAL.get(self.sheet.separator or "")
        proven = {
            decimal
            for name, decimal in evident.items()
            if decimal
            and (self._trusts_any_column or self._trained(name) == other_decimal(decimal))
        }
        for name, numbers in self.numeric.items():
            decimal = evident[name] or (next(iter(proven)) if len(proven) == 1 else None)
            decimal = decimal or self._trained_if_plausible(name)
            if decimal is None and shown == {usual} and (usual == "." or numbers.has_comma.any()):
                decimal = usual
            if decimal is None and numbers.ambiguous.any():
                decimal, reason = ".", "as no cell shows which is meant"
                self._refuse_ambiguous(numbers, numbers.ambiguous, point_is_usual="," not in shown)
                if numbers.column.problems is not None:
                    notes += _assumption_note(numbers, numbers.ambiguous, decimal, reason)
            yield name, DecimalChoice(decimal)

    def by_row(self, notes: list[str]) -> Iterator[tuple[str, DecimalChoice]]:
        """The training file's separator, so that no row's values depend on another row.

        An ambiguous cell is refused if its own row, or the separator of cells, suggests the other.
        """
        columns = self.numeric
        expected: dict[str, DecimalSeparator] = {
            name: self._trained(name) or "." for name in columns
        }
        is_usual = "," not in expected.values() and self._may_assume_point
        if is_usual and all(numbers.is_plain for numbers in columns.values()):
            yield from ((name, DecimalChoice(self._trained(name))) for name in columns)
            return
        need_other = {name: columns[name].needs(other_decimal(expected[name])) for name in columns}
        contrary_rows = self._rows_with(need_other.values())
        agreeing_rows = self._rows_with(columns[name].needs(expected[name]) for name in columns)
        # In a stored run, each row of a file with another separator may show its own convention.
        rows_decide = (
            not Rule.DECIMAL_NOT_BY_ROW.applies()
            and self.sheet.separator != self.like["separator"]
            and len(set(expected.values())) == 1
        )
        for name, numbers in columns.items():
            ambiguous, trained = numbers.ambiguous, self._trained(name)
            is_contrary, agrees = contrary_rows[ambiguous.index], agreeing_rows[ambiguous.index]
            overruled = ambiguous & is_contrary & ~agrees & rows_decide
            undecided = ambiguous & ~is_contrary & ~(agrees & self._trusts_any_column)
            numbers.column.refuse(ambiguous & is_contrary & ~overruled, _AMBIGUOUS)
            if self._trained_if_plausible(name) is None:
                self._refuse_ambiguous(numbers, undecided, point_is_usual=trained is None)
            if contrary_rows.any():
                reason = f"as in training, though row {contrary_rows.idxmax()} has the other"
                notes += _assumption_note(numbers, undecided, expected[name], reason)
            switched = need_other[name] | overruled
            yield name, DecimalChoice(trained, switched if switched.any() else None)

    @property
    def _trusts_any_column(self) -> bool:
        return not Rule.DECIMAL_BY_OWN_COLUMN.applies()

    @cached_property
    def _may_assume_point(self) -> bool:
        """Whether neither semicolons nor the training file suggest a decimal comma."""
        trained = map(self._trained_if_plausible, self.like.get("columns", {}))
        return self.sheet.separator != ";" and (self._trusts_any_column or "," not in trained)

    def _rows_with(self, cell_masks: Iterable["pd.Series[bool]"]) -> "pd.Series[bool]":
        rows = pd.Series(False, self.sheet.rows)
        for cells in cell_masks:
            rows |= cells.reindex(rows.index, fill_value=False)
        return rows

    def _trained(self, name: str) -> DecimalSeparator | None:
        decimal: DecimalSeparator | None = self.like.get("columns", {}).get(name, {}).get("decimal")
        return decimal

    def _trained_if_plausible(self, name: str) -> DecimalSeparator | None:
        """The training file's decimal separator, unless a new cell separator suggests the other."""
        decimal, separator = self._trained(name), self.sheet.separator
        is_same = separator == self.like.get("separator")
        is_usual = _USUAL_DECIMAL.get(separator or "", decimal) == decimal
        return decimal if is_same or is_usual else None

    def _refuse_ambiguous(
        self, numbers: NumberColumn, ambiguous: "pd.Series[bool]", point_is_usual: bool
    ) -> None:
        if point_is_usual and self._may_assume_point:
            ambiguous = ambiguous & numbers.has_comma
        numbers.column.refuse(ambiguous, _AMBIGUOUS, "decimal")


def _assumption_note(
    numbers: NumberColumn, ambiguous: "pd.Series[bool]", decimal: DecimalSeparator, reason: str
) -> list[str]:
    """A note on the first ambiguous cell whose row is read, if there is one."""
    column = numbers.column
    cells = column.cells[ambiguous & ~ambiguous.index.isin(list(column.problems or ()))]
    return [
        f'{cell!r:.60} in row {row}, column "{column.name}", is read with "{decimal}" as decimal '
        f"separator, {reason}; set `decimal` if that is wrong"
        for row, cell in cells.head(1).items()
    ]
