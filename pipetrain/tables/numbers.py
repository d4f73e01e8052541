"""Numbers as people write them: 1,5 and 1.234,5, $1,200, 12%, (5)."""

import re
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from pipetrain.api.reading import Rule
from pipetrain.tables import plain
from pipetrain.tables.sheet import Column

Mark = Literal[".", ","]

_PLAIN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
CURRENCIES = "$€£¥₹"
_GAP = "[ '\u2019]"
_AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:[eE].*)?"
_WITH_UNIT = r"^[+-]?[0-9][0-9., ]*?(?P<unit> ?[^0-9., ][^0-9 ]{0,11}[23]?)$"
_MOST_EXACT_DIGITS = 15
_TRIED_FIRST = 100


def _form(mark: Mark) -> str:
    point, other = (r"\.", ",") if mark == "." else (",", r"\.")
    grouped = rf"[1-9][0-9]{{0,2}}(?:(?:{other}|{_GAP})[0-9]{{3}})+"
    if mark == ".":
        grouped += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # As in India: 12,34,567.
    return rf"[+-]?(?:(?:{grouped}|[0-9]+)(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"


_WITH_COMMA = re.compile(_form(","))


def _matches(cells: "pd.Series[str]", pattern: str) -> "pd.Series[bool]":
    """Arrow compiles a pattern at each call, which for a wide table takes longer than matching."""
    if len(cells) > _TRIED_FIRST:
        return cells.str.fullmatch(pattern)
    found = [re.fullmatch(pattern, cell) is not None for cell in plain.first_cells(cells)]
    return pd.Series(np.array(found, bool), cells.index)


class Numbers:
    """The filled cells of a column, as far as they are numbers with one decimal mark or other."""

    def __init__(
        self, column: Column, values: "pd.Series[float] | None", currencies: str = ""
    ) -> None:
        """`values` are given if `plain.numbers` could read them.

        `currencies` has the symbols to allow: by default, the first that the column has.
        """
        self.column, self.currency = column, ""
        self._bare = column.cells
        self._percent: pd.Series[bool] | None = None
        self._plain = values
        self._all_plain = self._plain is not None or bool(_matches(self._bare, _PLAIN).all())
        if not self._all_plain:
            self._strip_symbols(currencies)

    def _strip_symbols(self, currencies: str) -> None:
        cells = self._bare.str.normalize("NFKC").str.replace("\u2212", "-")
        cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
        cells = cells.str.replace(r"^([0-9][0-9.,]*)-$", r"-\1", regex=True)
        # Amounts in two currencies are not one quantity, so only the first is understood.
        for priced in cells[cells.str.contains(f"[{CURRENCIES}]")].head(1):
            self.currency = next(each for each in priced if each in CURRENCIES)
            symbol = f"[{currencies or self.currency}]"
            cells = cells.str.replace(rf"^([+-]?){symbol} ?| ?{symbol}$", r"\1", regex=True)
        self._percent = cells.str.endswith("%")
        self._bare = cells.str.replace(r" ?%$", "", regex=True)

    @cached_property
    def _written(self) -> "pd.Series[bool]":
        """The cells that the file holds as text."""
        return ~pd.Series(self.column.native, self._bare.index)

    @cached_property
    def _fits(self) -> dict[Mark, "pd.Series[bool]"]:
        marks: tuple[Mark, ...] = (".", ",")
        fits = {mark: _matches(self._bare, _form(mark)) for mark in marks}
        if self.column.native is False:
            return fits
        return {mark: each | ~self._written for mark, each in fits.items()}

    @property
    def is_plain(self) -> bool:
        """Whether each is written as a program writes it."""
        return self._plain is not None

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
        if self._plain is not None:  # Spares a search of the whole column.
            if self.column.native is True or plain.lacks_points(self._bare):
                return None
            top = plain.first_cells(self._bare)
            if self.column.native is False and not all(map(_WITH_COMMA.fullmatch, top)):
                return "."
            if not self._marked.any():
                return None
        with_point, with_comma = (int(fits.sum()) for fits in self._fits.values())
        return None if with_point == with_comma else "." if with_point > with_comma else ","

    @cached_property
    def _pointed(self) -> "pd.Series[bool]":
        if plain.lacks_points(self._bare):
            return pd.Series(False, self._bare.index)
        return self._bare.str.contains(".", regex=False)

    @cached_property
    def _marked(self) -> "pd.Series[bool]":
        marked = self._pointed if self._all_plain else self._pointed | self.with_comma
        return marked & self._written

    @property
    def with_comma(self) -> "pd.Series[bool]":
        return self._bare.str.contains(",", regex=False)

    @cached_property
    def doubtful(self) -> "pd.Series[bool]":
        """The cells, such as 1.234, that are another number with each decimal mark."""
        if not self._marked.any():
            return self._marked
        if not Rule.AMBIGUOUS_DECIMALS.applies():
            return self._marked & self._bare.str.fullmatch(_AMBIGUOUS)
        return self._marked & self._fits["."] & self._fits[","]

    def needs(self, mark: Mark) -> "pd.Series[bool]":
        """The cells that are numbers with this decimal mark alone."""
        if self._all_plain and (mark == "," or not self._marked.any()):
            return pd.Series(False, self._bare.index)
        return self._fits[mark] & ~self._fits[other_mark(mark)]

    @property
    def all_percent(self) -> bool:
        return self._percent is not None and bool(self._percent.all())

    @property
    def without_percent(self) -> "pd.Series[bool]":
        return self._written if self._percent is None else self._written & ~self._percent

    @property
    def codes(self) -> bool:
        """Whether all are whole, and some have digits that a float loses, as 007 has."""
        if not self._all_plain or any("." in cell for cell in plain.first_cells(self._bare)):
            return False
        lengths = np.asarray(pc.binary_length(texts := plain.texts(self._bare)))
        padded = np.asarray(pc.starts_with(texts, "0")) & (lengths > 1)
        return bool((padded | (lengths > _MOST_EXACT_DIGITS)).any()) and not self._pointed.any()

    def values(
        self, mark: Mark, advice: str, switched: "pd.Series[bool] | None" = None
    ) -> "pd.Series[float]":
        """The cells that are `switched` are read with the other decimal mark."""
        with_point = mark == "." and switched is None
        if self._plain is not None and (with_point or not self._marked.any()):
            return self._plain
        fits, other = self._fits[mark], other_mark(mark)
        if switched is not None:
            fits = fits.mask(switched, self._fits[other])
        self.column.refuse(
            ~fits & self._fits[other], f'is not a number with "{mark}" as decimal mark'
        )
        self.column.refuse_odd(~fits, "is not a number", advice)
        digits = self._bare.where(fits)
        if mark == "," or not self._all_plain:
            digits = digits.mask(self._written, _ungrouped(digits, mark))
        if switched is not None:
            digits = digits.mask(switched, _ungrouped(self._bare, other))
        values = digits.astype("float64[pyarrow]").astype("float64")
        finite = pd.Series(np.isfinite(values))
        self.column.refuse_odd(~finite, "is not a finite number", "")
        values = values.where(finite)
        return values if self._percent is None else values.mask(self._percent, values / 100)


def other_mark(mark: Mark) -> Mark:
    return "," if mark == "." else "."


def _ungrouped(cells: "pd.Series[str]", mark: Mark) -> "pd.Series[str]":
    return cells.str.replace(f"{_GAP}|[{other_mark(mark)}]", "", regex=True).str.replace(",", ".")
