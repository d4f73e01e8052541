"""Numbers as people write them: 1,5 and 1.234,5, $1,200, 12%, (5)."""

import re
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from pipetrain.api.reading import Rule
from pipetrain.tables import fast_path
from pipetrain.tables.sheet import Column

DecimalSeparator = Literal[".", ","]

_PLAIN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
CURRENCIES = "$€£¥₹"
_SPACE_OR_APOSTROPHE = "[ '\u2019]"
_AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:[eE].*)?"
_WITH_UNIT = r"^[+-]?[0-9][0-9., ]*?(?P<unit> ?[^0-9., ][^0-9 ]{0,11}[23]?)$"
_MAX_EXACT_DIGITS = 15


def _number_pattern(decimal: DecimalSeparator) -> str:
    point, other = (r"\.", ",") if decimal == "." else (",", r"\.")
    grouped = rf"[1-9][0-9]{{0,2}}(?:(?:{other}|{_SPACE_OR_APOSTROPHE})[0-9]{{3}})+"
    if decimal == ".":
        grouped += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # As in India: 12,34,567.
    return rf"[+-]?(?:(?:{grouped}|[0-9]+)(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"


_WITH_COMMA = re.compile(_number_pattern(","))


def _matches(cells: "pd.Series[str]", pattern: str) -> "pd.Series[bool]":
    """Arrow compiles a pattern at each call, which for a wide table takes longer than matching."""
    if len(cells) > fast_path.SAMPLE_CELLS:
        return cells.str.fullmatch(pattern)
    found = [re.fullmatch(pattern, cell) is not None for cell in fast_path.first_cells(cells)]
    return pd.Series(np.array(found, bool), cells.index)


class NumberColumn:
    """Parses the filled cells of a column as numbers, with either decimal separator."""

    def __init__(
        self, column: Column, values: "pd.Series[float] | None", currencies: str = ""
    ) -> None:
        """`values` are given if `fast_path.numbers` could read them.

        `currencies` has the symbols to allow: by default, the first in the column.
        """
        self.column, self.currency = column, ""
        self._stripped = column.cells
        self._percent: pd.Series[bool] | None = None
        self._plain_values = values
        self._all_plain = self._plain_values is not None or bool(
            _matches(self._stripped, _PLAIN).all()
        )
        if not self._all_plain:
            self._strip_symbols(currencies)

    def _strip_symbols(self, currencies: str) -> None:
        cells = self._stripped.str.normalize("NFKC").str.replace("\u2212", "-")
        cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
        cells = cells.str.replace(r"^([0-9][0-9.,]*)-$", r"-\1", regex=True)
        # Amounts in two currencies are not one quantity, so only the first symbol is accepted.
        for priced in cells[cells.str.contains(f"[{CURRENCIES}]")].head(1):
            self.currency = next(character for character in priced if character in CURRENCIES)
            symbol = f"[{currencies or self.currency}]"
            cells = cells.str.replace(rf"^([+-]?){symbol} ?| ?{symbol}$", r"\1", regex=True)
        self._percent = cells.str.endswith("%")
        self._stripped = cells.str.replace(r" ?%$", "", regex=True)

    @cached_property
    def _is_text(self) -> "pd.Series[bool]":
        """The cells that the file holds as text."""
        return ~pd.Series(self.column.native, self._stripped.index)

    @cached_property
    def _fits(self) -> dict[DecimalSeparator, "pd.Series[bool]"]:
        """For each decimal separator, the cells that are valid numbers with it."""
        decimals: tuple[DecimalSeparator, ...] = (".", ",")
        fits = {decimal: _matches(self._stripped, _number_pattern(decimal)) for decimal in decimals}
        if self.column.native is False:
            return fits
        return {decimal: matches | ~self._is_text for decimal, matches in fits.items()}

    @property
    def is_plain(self) -> bool:
        """Whether every cell is in plain notation, such as -1.5e3."""
        return self._plain_values is not None

    @property
    def is_likely(self) -> bool:
        """Whether half the cells, or most of the different values, are numbers, units aside."""
        if self._all_plain:
            return True
        numeric = self._fits["."] | self._fits[","]
        others = self._stripped[~numeric]
        if self._stripped[numeric].nunique() > max(2, others.nunique()):
            return True
        with_unit = others[others.str.match(r"[+-]?[0-9]")].str.extract(_WITH_UNIT)["unit"].dropna()
        same_unit = others[with_unit.index[with_unit.isin(with_unit.mode().head(1))]]
        # One or two values, as in "3rd" or "36 months", are labels.
        measured = len(same_unit) if same_unit.nunique() > 2 else 0
        return bool(2 * (numeric.sum() + measured) >= len(numeric))

    @cached_property
    def evident_decimal(self) -> DecimalSeparator | None:
        """The decimal separator that more of the cells can be read with."""
        if self._plain_values is not None:  # Spares a search of the whole column.
            if self.column.native is True or fast_path.lacks_points(self._stripped):
                return None
            top = fast_path.first_cells(self._stripped)
            if self.column.native is False and not all(map(_WITH_COMMA.fullmatch, top)):
                return "."
            if not self._has_separator.any():
                return None
        with_point, with_comma = (int(fits.sum()) for fits in self._fits.values())
        return None if with_point == with_comma else "." if with_point > with_comma else ","

    @cached_property
    def _has_point(self) -> "pd.Series[bool]":
        if fast_path.lacks_points(self._stripped):
            return pd.Series(False, self._stripped.index)
        return self._stripped.str.contains(".", regex=False)

    @cached_property
    def _has_separator(self) -> "pd.Series[bool]":
        has_separator = self._has_point if self._all_plain else self._has_point | self.has_comma
        return has_separator & self._is_text

    @property
    def has_comma(self) -> "pd.Series[bool]":
        return self._stripped.str.contains(",", regex=False)

    @cached_property
    def ambiguous(self) -> "pd.Series[bool]":
        """The cells, such as 1.234, whose value depends on the decimal separator."""
        if not self._has_separator.any():
            return self._has_separator
        if not Rule.AMBIGUOUS_DECIMALS.applies():
            return self._has_separator & self._stripped.str.fullmatch(_AMBIGUOUS)
        return self._has_separator & self._fits["."] & self._fits[","]

    def needs(self, decimal: DecimalSeparator) -> "pd.Series[bool]":
        """The cells that are numbers with this decimal separator alone."""
        if self._all_plain and (decimal == "," or not self._has_separator.any()):
            return pd.Series(False, self._stripped.index)
        return self._fits[decimal] & ~self._fits[other_decimal(decimal)]

    @property
    def all_percent(self) -> bool:
        return self._percent is not None and bool(self._percent.all())

    @property
    def without_percent(self) -> "pd.Series[bool]":
        return self._is_text if self._percent is None else self._is_text & ~self._percent

    @property
    def has_codes(self) -> bool:
        """Whether all cells are integers, and some have digits that a float loses, as 007 has."""
        if not self._all_plain or any(
            "." in cell for cell in fast_path.first_cells(self._stripped)
        ):
            return False
        lengths = np.asarray(pc.binary_length(texts := fast_path.arrow_array(self._stripped)))
        padded = np.asarray(pc.starts_with(texts, "0")) & (lengths > 1)
        return bool((padded | (lengths > _MAX_EXACT_DIGITS)).any()) and not self._has_point.any()

    def values(
        self, decimal: DecimalSeparator, advice: str, switched: "pd.Series[bool] | None" = None
    ) -> "pd.Series[float]":
        """The cells that are `switched` are read with the other decimal separator."""
        with_point = decimal == "." and switched is None
        if self._plain_values is not None and (with_point or not self._has_separator.any()):
            return self._plain_values
        fits, other = self._fits[decimal], other_decimal(decimal)
        if switched is not None:
            fits = fits.mask(switched, self._fits[other])
        self.column.refuse(
            ~fits & self._fits[other],
            f'is not a number with "{decimal}" as decimal separator; correct it{advice}',
        )
        self.column.refuse_mixed(~fits, "is not a number", advice)
        digits = self._stripped.where(fits)
        if decimal == "," or not self._all_plain:
            digits = digits.mask(self._is_text, _without_grouping(digits, decimal))
        if switched is not None:
            digits = digits.mask(switched, _without_grouping(self._stripped, other))
        values = digits.astype("float64[pyarrow]").astype("float64")
        finite = pd.Series(np.isfinite(values))
        self.column.refuse_mixed(~finite, "is not a finite number", "")
        values = values.where(finite)
        return values if self._percent is None else values.mask(self._percent, values / 100)


def other_decimal(decimal: DecimalSeparator) -> DecimalSeparator:
    return "," if decimal == "." else "."


def _without_grouping(cells: "pd.Series[str]", decimal: DecimalSeparator) -> "pd.Series[str]":
    return cells.str.replace(
        f"{_SPACE_OR_APOSTROPHE}|[{other_decimal(decimal)}]", "", regex=True
    ).str.replace(",", ".")
