"""Numbers as people write them: 1,5 and 1.234,5, $1,200, 12%, (5)."""

from collections.abc import Collection
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from pipetrain.tables.sheet import Column

Mark = Literal[".", ","]

_PLAIN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_CURRENCY = "[$€£¥₹]"
_GAP = "[ '\u2019]"
_AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:[eE].*)?"
_WITH_UNIT = r"^[+-]?[0-9][0-9., ]*?(?P<unit> ?[^0-9., ][^0-9 ]{0,11}[23]?)$"


def _form(mark: Mark) -> str:
    point, other = (r"\.", ",") if mark == "." else (",", r"\.")
    grouped = rf"[1-9][0-9]{{0,2}}(?:(?:{other}|{_GAP})[0-9]{{3}})+"
    if mark == ".":
        grouped += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # As in India: 12,34,567.
    return rf"[+-]?(?:(?:{grouped}|[0-9]+)(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"


class Numbers:
    """The filled cells of a column, as far as they are numbers with one decimal mark or other."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self._bare = column.cells
        self._percent: pd.Series[bool] | None = None
        self._all_plain = bool(self._bare.str.fullmatch(_PLAIN).all())
        if not self._all_plain:
            self._undress()

    def _undress(self) -> None:
        cells = self._bare.str.normalize("NFKC").str.replace("\u2212", "-")
        cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
        cells = cells.str.replace(r"^([0-9][0-9.,]*)-$", r"-\1", regex=True)
        # Amounts in two currencies are not one quantity, so only the first is understood.
        for priced in cells[cells.str.contains(_CURRENCY)].head(1):
            symbol = next(each for each in priced if each in _CURRENCY[1:-1])
            cells = cells.str.replace(rf"^([+-]?)[{symbol}] ?| ?[{symbol}]$", r"\1", regex=True)
        self._percent = cells.str.endswith("%")
        self._bare = cells.str.replace(r" ?%$", "", regex=True)

    @cached_property
    def _fits(self) -> dict[Mark, "pd.Series[bool]"]:
        marks: tuple[Mark, ...] = (".", ",")
        return {mark: self._bare.str.fullmatch(_form(mark)) | self._column.native for mark in marks}

    @property
    def likely(self) -> bool:
        """Whether half the cells, or most of the different values, are numbers, units aside."""
        if self._all_plain:
            return True
        numeric = self._fits["."] | self._fits[","]
        others = self._bare[~numeric]
        if self._bare[numeric].nunique() > max(2, others.nunique()):
            return True
        with_unit = others[others.str.match(r"[+-]?[0-9]")].str.extract(_WITH_UNIT)["unit"].dropna()
        same_unit = others[with_unit.index[with_unit.isin(with_unit.mode().head(1))]]
        # One or two values, as in "3rd" or "36 months", are labels.
        measured = len(same_unit) if same_unit.nunique() > 2 else 0
        return bool(2 * (numeric.sum() + measured) >= len(numeric))

    @cached_property
    def evident_mark(self) -> Mark | None:
        """The decimal mark that more of the cells can be read with."""
        with_point, with_comma = (int(fits.sum()) for fits in self._fits.values())
        return None if with_point == with_comma else "." if with_point > with_comma else ","

    def values(
        self, stated: Mark | None, elsewhere: Collection[Mark], point_is_usual: bool, advice: str
    ) -> "pd.Series[float]":
        """`elsewhere` has the marks that the file's other columns show."""
        mark = stated or self.evident_mark or self._assumed_mark(elsewhere, point_is_usual)
        if not (fits := self._fits[mark]).all():
            if (other := ~fits & (self._fits["."] | self._fits[","])).any():
                raise self._column.error(other, f'is not a number with "{mark}" as decimal mark')
            raise self._column.error(~fits, f"is not a number; correct it or empty it{advice}")
        digits = self._bare
        if mark == "," or not self._all_plain:
            ungrouped = digits.str.replace(
                f"{_GAP}|[{'.' if mark == ',' else ','}]", "", regex=True
            )
            written = ~pd.Series(self._column.native, digits.index)
            digits = digits.mask(written, ungrouped.str.replace(",", "."))
        values = digits.astype("float64[pyarrow]").astype("float64")
        if not (finite := pd.Series(np.isfinite(values))).all():
            raise self._column.error(~finite, "is not a finite number; correct it or empty it")
        return values if self._percent is None else values.mask(self._percent, values / 100)

    def _assumed_mark(self, elsewhere: Collection[Mark], point_is_usual: bool) -> Mark:
        if len(elsewhere) == 1:
            return next(iter(elsewhere))
        unsure = self._bare.str.fullmatch(_AMBIGUOUS) & ~pd.Series(
            self._column.native, self._bare.index
        )
        if point_is_usual and not elsewhere:
            unsure &= self._bare.str.contains(",")
        if unsure.any():
            raise self._column.error(
                unsure,
                'may have decimals or thousands; set the decimal mark, decimal = "." or ","',
                "decimal",
            )
        return "."
