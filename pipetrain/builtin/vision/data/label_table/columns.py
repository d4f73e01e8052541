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
from pipetrain.builtin.shared.table_targets import TargetColumn, Task, as_labels, describe_scale
from pipetrain.builtin.vision.data.label_table.separator import find_separator
from pipetrain.toolkit import (
    Rule,
    expected_task,
    first_few,
    list_classes,
    target_form,
    trained_task,
)

_FLAGS = dict.fromkeys(("0", "false", "no"), 0.0) | dict.fromkeys(("1", "true", "yes"), 1.0)
_MAX_LABELS, _MAX_LISTED = 100_000, 12
_MAX_CELLS = 2**30

Problems = dict[Any, str]
"""What is wrong with each faulty row, by the row's number."""


@dataclass(frozen=True)
class LabelColumns:
    """How a table's target `columns` are read. `classes` is None for a regression."""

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
        """Decides from the training table, which lies at `path`."""
        first = train[columns[0]].dropna()
        if separator is not None:
            classes = list_classes(name for cell in first for name in _split(cell, separator))
            if not 0 < len(classes) <= _MAX_LABELS or len(classes) * len(train) > _MAX_CELLS:
                raise InputError(
                    f'{path}: column "{columns[0]}" has {len(classes):,} different labels in '
                    f"{len(train):,} rows; there must be 1 to {_MAX_LABELS:,} labels, and "
                    f"labels times rows may be at most {_MAX_CELLS:,}",
                    option="separator",
                )
            return cls(columns, separator, classes)
        if len(columns) == 1:
            if task is None and expected_task() != "regression":
                _refuse_lists(first, path)
            column = TargetColumn.of(first, path, task, standardize)
            return cls(columns, None, column.classes, column.is_standardized, column.ignored)
        # A few odd cells among zeros and ones are mistakes, and do not make it a regression.
        flag_fractions = [_as_flags(train[name].dropna()).notna().mean() for name in columns]
        are_floats = all(train[name].dtype.kind == "f" for name in columns)
        are_numbers = are_floats and min(flag_fractions) < 0.5
        if (task or expected_task()) == "regression" or (task is None and are_numbers):
            distinct, subject = _distinct_values(train, columns), f"{path}: the target"
            form = target_form(
                distinct, subject, usual="regression", task=task, standardize=standardize
            )
            if form != "classes":
                return cls(columns, None, None, form == "standardized")
        return cls(columns, None, columns)

    @property
    def is_multilabel(self) -> bool:
        return self.classes is not None and (self.separator is not None or len(self.columns) > 1)

    def describe(self) -> str:
        named = ", ".join(f'"{name}"' for name in self.columns[:_MAX_LISTED])
        if self.classes is None:
            return f"Regression of {named}. {describe_scale(self.is_standardized)}"
        count, listed = len(self.classes), first_few(self.classes, _MAX_LISTED)
        if self.is_multilabel:
            return f"Each photo has any of {count:,} labels: {listed}."
        return f"Classification of {named} into {count:,} classes: {listed}."

    def encode(self, table: pd.DataFrame) -> tuple[Tensor, Problems]:
        """A target for every row, and the faulty rows, whose targets are meaningless."""
        if self.separator is not None:
            return self._from_lists(table[self.columns[0]], self.separator)
        problems: Problems = {}
        encoded = []
        for name in self.columns:
            cells = table[name]
            values, expected = self._values(cells.dropna())
            encoded.append(values.reindex(cells.index))
            for row, cell in cells[encoded[-1].isna()].items():
                text = f"{cell:g}" if isinstance(cell, float) else f"{cell!r:.60}"
                cause = "has no label" if pd.isna(cell) else f"has {text}, which is not {expected}"
                problems.setdefault(row, f'column "{name}" {cause}')
        targets = torch.tensor(np.nan_to_num(np.stack(encoded, axis=1))).squeeze(1)
        is_float = self.classes is None or self.is_multilabel
        return targets.float() if is_float else targets.long(), problems

    def _values(self, cells: "pd.Series[Any]") -> tuple["pd.Series[float]", str]:
        """The cells as floats, with NaN for an invalid one, and what a valid cell holds."""
        if self.classes is None:
            fits = cells.abs() < np.finfo(np.float32).max
            return cells.where(fits), "a number that float32 holds"
        if self.is_multilabel:
            return _as_flags(cells), "0 or 1"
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
    """Refuses cells that list several labels, as each combination would become a class."""
    is_checked = Rule.LABEL_LIST_CHECK.applies() and trained_task() is None
    if cells.dtype != "category" or not is_checked:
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


def _distinct_values(table: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """The distinct values of the text columns, or of all columns if none holds text."""
    cells = [table[name].dropna().drop_duplicates() for name in columns]
    texts = [column for column in cells if column.dtype.kind != "f"]
    return np.unique(np.concatenate([np.asarray(column) for column in texts or cells]))


def _split(cell: str, separator: str) -> list[str]:
    return list(filter(None, map(str.strip, cell.split(separator.strip() or None))))


def _as_flags(cells: "pd.Series[Any]") -> "pd.Series[float]":
    return as_labels(cells).str.lower().map(_FLAGS).astype(float)
