"""Chooses the decimal mark of each column: from its file, or from one that was read earlier."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from pipetrain.api.reading import Rule
from pipetrain.tables.numbers import Mark, Numbers, other_mark
from pipetrain.tables.sheet import Sheet

_DOUBT = 'may have decimals or thousands; set the decimal mark, decimal = "." or ","'
# Semicolons come from the countries where 1.234 is over a thousand.
_USUAL_MARK = {",": ".", ";": ","}


class Choice(NamedTuple):
    """A column's decimal mark, which is None where nothing shows one and no cell needs one."""

    mark: Mark | None
    switched: "pd.Series[bool] | None" = None
    """The cells that have the other mark."""


@dataclass(frozen=True)
class Marks:
    """Chooses for the columns of `numeric`. `like` is the form of the earlier file, or empty."""

    sheet: Sheet
    numeric: Mapping[str, Numbers]
    like: Mapping[str, Any]

    def of_columns(self, notes: list[str]) -> Iterator[tuple[str, Choice]]:
        """What a column shows, or else the other columns, or else the earlier file."""
        shown = {each.evident_mark for each in self.numeric.values()} - {None}
        for name, numbers in self.numeric.items():
            mark = numbers.evident_mark or (next(iter(shown)) if len(shown) == 1 else None)
            mark = mark or self._earlier(name)
            if mark is None and numbers.doubtful.any():
                mark = "."
                self._refuse_doubtful(numbers, numbers.doubtful, point_is_usual=not shown)
                if numbers.column.problems is not None:
                    notes += _assumed(numbers, numbers.doubtful, mark, "as no cell shows the mark")
            yield name, Choice(mark)

    def of_rows(self, notes: list[str]) -> Iterator[tuple[str, Choice]]:
        """The earlier file's. Only the header and a cell's own row can overrule that mark."""
        kept: dict[str, Mark] = {name: self._kept(name) or "." for name in self.numeric}
        is_usual = "," not in kept.values() and self.sheet.separator != ";"
        if is_usual and all(each.is_plain for each in self.numeric.values()):
            yield from ((name, Choice(self._kept(name))) for name in self.numeric)
            return
        others = {name: each.needs(other_mark(kept[name])) for name, each in self.numeric.items()}
        contrary = self._rows_with(others.values())
        # In a stored run, each row of a file with another separator may show its own convention.
        foreign = self.sheet.separator != self.like["separator"] and len(set(kept.values())) == 1
        foreign = foreign and not Rule.DECIMAL_NOT_BY_ROW.applies()
        agreeing = self._rows_with(each.needs(kept[name]) for name, each in self.numeric.items())
        for name, numbers in self.numeric.items():
            doubtful = numbers.doubtful
            against, along = contrary[doubtful.index], agreeing[doubtful.index]
            overruled = doubtful & against & ~along & foreign
            unsettled = doubtful & ~against & ~along
            numbers.column.refuse(doubtful & against & ~overruled, _DOUBT)
            if self._earlier(name) is None:
                self._refuse_doubtful(numbers, unsettled, point_is_usual=self._kept(name) is None)
            if contrary.any():
                reason = f"as in training, though row {contrary.idxmax()} has the other"
                notes += _assumed(numbers, unsettled, kept[name], reason)
            switched = others[name] | overruled
            yield name, Choice(self._kept(name), switched if switched.any() else None)

    def _rows_with(self, found: Iterable["pd.Series[bool]"]) -> "pd.Series[bool]":
        rows = pd.Series(False, self.sheet.rows)
        for cells in found:
            rows |= cells.reindex(rows.index, fill_value=False)
        return rows

    def _kept(self, name: str) -> Mark | None:
        mark: Mark | None = self.like.get("columns", {}).get(name, {}).get("decimal")
        return mark

    def _earlier(self, name: str) -> Mark | None:
        """The earlier file's mark, unless this one's separator is new and goes with the other."""
        mark, separator = self._kept(name), self.sheet.separator
        same = separator == self.like.get("separator")
        return mark if same or _USUAL_MARK.get(separator or "", mark) == mark else None

    def _refuse_doubtful(
        self, numbers: Numbers, doubtful: "pd.Series[bool]", point_is_usual: bool
    ) -> None:
        if point_is_usual and self.sheet.separator != ";":
            doubtful = doubtful & numbers.with_comma
        numbers.column.refuse(doubtful, _DOUBT, "decimal")


def _assumed(numbers: Numbers, doubtful: "pd.Series[bool]", mark: Mark, reason: str) -> list[str]:
    column = numbers.column
    cells = column.cells[doubtful & ~doubtful.index.isin(list(column.problems or ()))]
    return [
        f'{cell!r:.60} in row {row}, column "{column.name}", is read with "{mark}" as decimal '
        f"mark, {reason}; set `decimal` if that is wrong"
        for row, cell in cells.head(1).items()
    ]
