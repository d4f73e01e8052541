"""Times and dates that serve as labels. A CSV's 09:00 is a workbook's 09:00:00, and one label."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from pipetrain.tables import times
from pipetrain.tables.dates import Dates
from pipetrain.tables.sheet import Column

_MOST_KEPT = 1000


def time_labels(values: "pd.Series[Any]", date_format: str | None) -> list[str]:
    """The column's labels, if each is a different time or date."""
    labels: list[str] = values.cat.categories[: _MOST_KEPT + 1].tolist()
    has_digits = all(any(map(str.isdigit, label)) and not label.isdigit() for label in labels)
    if not has_digits or not 0 < len(labels) <= _MOST_KEPT:
        return []
    meanings = _meanings(labels, date_format)
    return labels if None not in meanings and len(set(meanings)) == len(labels) else []


def respelt(
    values: "pd.Series[Any]", earlier: Sequence[str], date_format: str | None
) -> "pd.Series[Any]":
    """With each label that means one of the `earlier` file's spelt as that is."""
    known = dict(zip(_meanings(earlier, date_format), earlier, strict=True))
    labels = values.cat.categories.tolist()
    pairs = zip(labels, _meanings(labels, date_format), strict=True)
    spelling = {
        label: known.get(meaning, label) if meaning is not None else label
        for label, meaning in pairs
    }
    return values.astype("str").map(spelling).astype("str").astype("category")


def _meanings(labels: Sequence[str], date_format: str | None) -> list[Any]:
    cells = pd.Series(labels, dtype="str")
    dates = Dates(Column("", "", cells, problems={}), date_format).values(None, "")
    pairs = zip(times.seconds(cells), dates, strict=True)
    return [next((each for each in pair if pd.notna(each)), None) for pair in pairs]
