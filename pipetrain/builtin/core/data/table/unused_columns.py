"""The columns of a table that are no inputs unless the pipeline names them."""

import re
from typing import Any

import pandas as pd

from pipetrain.builtin.core.data.table.encoders import kind_of
from pipetrain.builtin.shared.table_targets import mostly_distinct
from pipetrain.toolkit import Rule, is_group_name, is_id_name, loose_name

_FEW_ROWS = 20
# What pandas, R's readr, Spark and Arrow call a column that had no heading.
_SAVED_INDEX = re.compile(r"Unnamed: ?\d+(\.\d+)*|\.\.\.1|_c0|level_0|__index_level_\d+__")
_COUNTER = re.compile(
    r"(row|line|record|sample|obs|serial|s\.?|sr\.?|sl\.?)?(index|idx|number|num|no\.?|nr|#)"
    r"|row|rowid|rownames?|line|record|obs|serial"
)


def why_unused(name: str, values: "pd.Series[Any]", is_first: bool) -> str | None:
    kind, filled = kind_of(values), values.dropna()
    if filled.empty:
        return "empty"
    if kind == "category" and mostly_distinct(filled):
        return f"{filled.nunique():,} different texts"
    is_whole = kind == "number" and bool((filled == filled.round()).all())
    if kind != "date" and is_id_name(name):
        return _why_identifier(filled, is_whole and Rule.DROP_REPEATED_IDS.applies())
    if not is_whole or not Rule.DROP_GROUPS_AND_COUNTERS.applies():
        return None
    if is_group_name(name) and filled.nunique() > 2:  # With two values, "patient" is a flag.
        return _why_identifier(filled, is_whole)
    return "a row counter" if _is_row_counter(name, filled, is_first) else None


def _why_identifier(values: "pd.Series[Any]", is_whole: bool) -> str | None:
    if values.is_unique:
        return "an identifier"
    repeats = "an identifier that repeats; data.categories would make it an input"
    return repeats if is_whole else None


def _is_row_counter(name: str, values: "pd.Series[float]", is_first: bool) -> bool:
    """In a file that is sorted by its target, a row's number gives the answer away."""
    if _SAVED_INDEX.fullmatch(name):
        return True
    if _COUNTER.fullmatch(loose_name(name)) and mostly_distinct(values):
        return True
    # Under any other name, it must come first and go up by one with each row.
    may_count = is_first and len(values) > _FEW_ROWS and values.iloc[0] in (0, 1)
    return may_count and (values - values.index).nunique() == 1
