"""Decides whether a table's target column holds classes or numbers."""

from pathlib import Path
from typing import Any

import pandas as pd

from pipetrain import InputError
from pipetrain.toolkit import list_classes, trained_task

_FEW_VALUES = 20


def classes_of(
    values: "pd.Series[Any]", task: str | None, path: Path, are_labels: bool = False
) -> list[str] | None:
    """Their names, or None for a regression. With `are_labels`, texts are classes however many."""
    distinct, trained = values.nunique(), trained_task()
    place = f'{path}: the target, column "{values.name}",'
    if values.dtype.kind == "M":
        raise InputError(f"{place} holds dates; it must hold numbers or classes", option="target")
    if distinct < 2 and trained is None:
        raise InputError(f"{place} has one value only, so nothing can be learnt", option="target")
    if values.dtype.kind == "f":
        repeated = distinct <= max(2, min(_FEW_VALUES, len(values) // 2))
        repeated = repeated if trained is None else trained == "classification"
        if task == "regression" or not (repeated and (values == values.round()).all()):
            return None
    elif not (task or trained or are_labels) and mostly_distinct(values):
        raise InputError(
            f"{place} has {distinct:,} different texts in {len(values):,} rows; if these are "
            'classes, set task = "classification"',
            option="target",
        )
    return list_classes(as_labels(values).unique())


def as_labels(values: "pd.Series[Any]") -> "pd.Series[str]":
    if values.dtype.kind == "f":
        return values.map({value: f"{value + 0:.17g}" for value in values.unique()})
    return values.astype("str")


def mostly_distinct(values: "pd.Series[Any]") -> bool:
    return values.nunique() > max(_FEW_VALUES, len(values) // 2)
