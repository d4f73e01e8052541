"""Turns a table's labels into targets: one class, several labels, or numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipetrain import InputError
from pipetrain.builtin.shared import first_few
from pipetrain.builtin.shared.label_lists import find_separator
from pipetrain.builtin.shared.table_targets import TargetColumn, Task, about_scale, as_labels
from pipetrain.toolkit import (
    Rule,
    expected_task,
    list_classes,
    target_form,
    trained_task,
)

_FLAGS = dict.fromkeys(("0", "false", "no"), 0.0) | dict.fromkeys(("1", "true", "yes"), 1.0)
_MOST_LABELS, _MOST_LISTED = 100_000, 12
_MOST_CELLS = 2**30

Problems = dict[Any, str]
"""By the row's number."""


@dataclass(frozen=True)
class LabelColumns:
    """What the training table's `columns` hold. `classes` is None for numbers."""

    columns: Sequence[str]
    separator: str | None
    classes: Sequence[str] | None
    is_standardized: bool = False
    ignored: str | None = None

    @classmethod
    def of(
        cls,
        train: pd.DataFrame,
        columns: Sequence[str],
        separator: str | None,
        task: Task,
        standardize: bool | None,
        path: Path,
    ) -> "LabelColumns":
        first = train[columns[0]].dropna()
        if separator is not None:
            classes = list_classes(name for cell in first for name in _split(cell, separator))
            if not 0 < len(classes) <= _MOST_LABELS or len(classes) * len(train) > _MOST_CELLS:
                raise InputError(
                    f'{path}: column "{columns[0]}" has {len(classes):,} different labels in '
                    f"{len(train):,} rows; there must be 1 to {_MOST_LABELS:,} labels, and "
                    f"labels times rows may be at most {_MOST_CELLS:,}",
                    option="separator",
                )
            return cls(columns, separator, classes)
        if len(columns) == 1:
            if task is None and expected_task() != "regression":
                _refuse_lists(first, path)
            column = TargetColumn.of(first, path, task, standardize)
            return cls(columns, None, column.classes, column.is_standardized, column.ignored)
        # A few odd cells among zeros and ones are mistakes, and do not make it a regression.
        shares = [_flags(train[name].dropna()).notna().mean() for name in columns]
        are_numbers = all(train[name].dtype.kind == "f" for name in columns) and min(shares) < 0.5
        if (task or expected_task()) == "regression" or (task is None and are_numbers):
            distinct, place = _distinct(train, columns), f"{path}: the target"
            form = target_form(
                distinct, place, usual="regression", task=task, standardize=standardize
            )
            if form != "classes":
                return cls(columns, None, None, form == "standardized")
        return cls(columns, None, columns)

    @property
    def is_multilabel(self) -> bool:
        return self.classes is not None and (self.separator is not None or len(self.columns) > 1)

    def in_words(self) -> str:
        named = ", ".join(f'"{name}"' for name in self.columns[:_MOST_LISTED])
        if self.classes is None:
            return f"Regression of {named}. {about_scale(self.is_standardized)}"
        count, listed = len(self.classes), first_few(self.classes, _MOST_LISTED)
        if self.is_multilabel:
            return f"Each photo has any of {count:,} labels: {listed}."
        return f"Classification of {named} into {count:,} classes: {listed}."

    def encode(self, table: pd.DataFrame) -> tuple[Tensor, Problems]:
        """A target for every row. That of a row with a problem means nothing."""
        if self.separator is not None:
            return self._from_lists(table[self.columns[0]], self.separator)
        problems: Problems = {}
        encoded = []
        for name in self.columns:
            cells = table[name]
            values, wanted = self._values(cells.dropna())
            encoded.append(values.reindex(cells.index))
            for row, cell in cells[encoded[-1].isna()].items():
                shown = f"{cell:g}" if isinstance(cell, float) else f"{cell!r:.60}"
                cause = "has no label" if pd.isna(cell) else f"has {shown}, which is not {wanted}"
                problems.setdefault(row, f'column "{name}" {cause}')
        targets = torch.tensor(np.nan_to_num(np.stack(encoded, axis=1))).squeeze(1)
        return (
            targets.float() if self.classes is None or self.is_multilabel else targets.long(),
            problems,
        )

    def _values(self, cells: "pd.Series[Any]") -> tuple["pd.Series[float]", str]:
        """NaN for a cell that does not hold what is wanted, and what that is."""
        if self.classes is None:
            return cells.where(
                cells.abs() < np.finfo(np.float32).max
            ), "a number that float32 holds"
        if self.is_multilabel:
            return _flags(cells), "0 or 1"
        numbers = {name: float(number) for number, name in enumerate(self.classes)}
        if self.ignored is not None:
            numbers[self.ignored] = float(self.ignored)
        return as_labels(cells).map(numbers).astype(float), "a class of the training table"

    def _from_lists(self, cells: "pd.Series[Any]", separator: str) -> tuple[Tensor, Problems]:
        numbers = {name: number for number, name in enumerate(self.classes or ())}
        targets = np.zeros((len(cells), len(numbers)), np.float32)
        problems: Problems = {}
        for flags, (row, cell) in zip(targets, cells.fillna("").items(), strict=True):
            for name in _split(cell, separator):
                if name in numbers:
                    flags[numbers[name]] = 1
                else:
                    problems[row] = f"{name!r:.60} is not a label of the training table"
        return torch.from_numpy(targets), problems


def _refuse_lists(cells: "pd.Series[Any]", path: Path) -> None:
    """Each combination of labels would become a class of its own."""
    if (
        cells.dtype != "category"
        or not Rule.LABEL_LIST_CHECK.applies()
        or trained_task() is not None
    ):
        return
    written = list(cells.unique())
    if separator := find_separator(written):
        example = next(cell for cell in written if separator in cell)
        raise InputError(
            f'{path}: column "{cells.name}" has cells with several labels, such as '
            f'{example!r:.60}; set data.separator = "{separator}" and use the loss "bce". If each '
            'cell is one class, set data.task = "classification"',
            option="separator",
        )


def _distinct(table: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """The different values of these columns, or of those among them that hold text."""
    cells = [table[name].dropna().drop_duplicates() for name in columns]
    texts = [column for column in cells if column.dtype.kind != "f"]
    return np.unique(np.concatenate([np.asarray(column) for column in texts or cells]))


def _split(cell: str, separator: str) -> list[str]:
    return list(filter(None, map(str.strip, cell.split(separator.strip() or None))))


def _flags(cells: "pd.Series[Any]") -> "pd.Series[float]":
    return as_labels(cells).str.lower().map(_FLAGS).astype(float)
