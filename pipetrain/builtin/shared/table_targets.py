"""Decides whether a table's target column holds classes or numbers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from pipetrain import InputError
from pipetrain.toolkit import ignored_label, list_classes, loss_info, target_form, trained_task

_FEW_VALUES = 20

Task = Literal["classification", "regression"] | None


@dataclass(frozen=True)
class TargetColumn:
    """How a run reads a target column: as classes, or as numbers."""

    classes: list[str] | None
    """None for a regression."""
    is_standardized: bool = False
    ignored: str | None = None
    """The label of rows that count in no loss and no score."""

    @classmethod
    def of(
        cls,
        values: "pd.Series[Any]",
        path: Path,
        task: Task = None,
        standardize: bool | None = None,
        are_labels: bool = False,
    ) -> "TargetColumn":
        """With `are_labels`, texts are classes even if most rows have a different one."""
        subject, is_new = f'{path}: the target, column "{values.name}",', trained_task() is None
        if values.dtype.kind == "M":
            raise InputError(
                f"{subject} holds dates; it must hold numbers or classes", option="target"
            )
        distinct = values.drop_duplicates()
        usual: Literal["classification", "regression"] = (
            "classification" if looks_like_classes(values) else "regression"
        )
        ignored = None
        if loss_info().ignore_index is not None and not mostly_distinct(values):
            ignored = ignored_label(list_classes(as_labels(distinct)))
            distinct = distinct[as_labels(distinct) != ignored]
        if len(distinct) < 1 + is_new:
            raise InputError(
                f"{subject} has one value only, so nothing can be learnt", option="target"
            )
        form = target_form(
            np.asarray(distinct), subject, usual=usual, task=task, standardize=standardize
        )
        if form != "classes":
            return cls(None, form == "standardized", ignored)
        if is_new and not (task or are_labels) and mostly_distinct(values):
            found = "numbers" if values.dtype.kind == "f" else "texts"
            raise InputError(
                f"{subject} has {len(distinct):,} different {found} in {len(values):,} rows; if "
                'these are classes, set task = "classification"',
                option="target",
            )
        return cls(list_classes(as_labels(distinct)), False, ignored)

    def is_ignored(self, values: "pd.Series[Any]") -> "pd.Series[bool]":
        if self.ignored is None:
            return pd.Series(False, values.index)
        return as_labels(values) == self.ignored


def looks_like_classes(values: "pd.Series[Any]") -> bool:
    if values.dtype.kind != "f":
        return True
    trained = trained_task()
    repeated = values.nunique() <= max(2, min(_FEW_VALUES, len(values) // 2))
    repeated = repeated if trained is None else trained == "classification"
    return repeated and bool((values == values.round()).all())


def describe_scale(is_standardized: bool) -> str:
    return f"The loss is on the {'standardised target' if is_standardized else 'target as it is'}."


def as_labels(values: "pd.Series[Any]") -> "pd.Series[str]":
    if values.dtype.kind == "f":
        distinct = values.dropna().unique().tolist()
        return values.map({value: _format_number(value) for value in distinct})
    return values.astype("str")


def _format_number(number: float) -> str:
    return f"{number + 0:.17g}" if number.is_integer() else repr(number)


def mostly_distinct(values: "pd.Series[Any]") -> bool:
    return values.nunique() > max(_FEW_VALUES, len(values) // 2)
