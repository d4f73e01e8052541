"""An encoder for each kind of column: how its cells are stored, fitted, encoded and described.

A column is stored as one or more fields. Each field has a fitted encoder, whose attributes are its
state in a checkpoint. For speed, `encode` handles all the fields of one kind at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipetrain.builtin.core.data.table.storage import digest, split_float64, store_numbers

Input = tuple[str, str]
"""One input of the model: a field's name, and "value", "missing", or "=" and a label."""
RecipeStep = dict[str, Any]

_MIN_STD = 1e-37


@dataclass(frozen=True)
class NumberEncoder:
    """Standardises a number, and adds a flag for missing values if training had any."""

    kind: ClassVar = "number"
    width: ClassVar = 1
    store: ClassVar = staticmethod(store_numbers)
    name: str
    mean: float = 0.0
    std: float = 0.0
    flag_missing: bool = False

    @classmethod
    def for_field(cls, values: "pd.Series[Any]") -> Self:
        return cls(str(values.name))

    def fit(self, values: Tensor, max_categories: int) -> Self:
        known = values[~values.isnan()]
        std, mean = torch.std_mean(known, correction=0) if len(known) else (0.0, 0.0)
        return type(self)(self.name, float(mean), float(std), len(known) < len(values))

    def inherit(self, parent: Self) -> tuple[Self, list[Input]]:
        """The encoder for a warm start, and the parent's inputs whose weights are untrained."""
        was_constant = parent.std <= _MIN_STD < self.std
        scale = self if was_constant else parent
        flagged = parent.flag_missing or self.flag_missing
        untrained = [(self.name, "value")] if was_constant else []
        return replace(scale, name=self.name, flag_missing=flagged), untrained

    def warnings(self, values: "pd.Series[Any]") -> Iterator[str]:
        return iter(())

    @classmethod
    def inputs(cls, encoders: Sequence[Self]) -> list[Input]:
        flags = [(encoder.name, "missing") for encoder in encoders if encoder.flag_missing]
        return [(encoder.name, "value") for encoder in encoders] + flags

    @classmethod
    def constants(cls, encoders: Mapping[int, Self]) -> tuple[Tensor, ...]:
        """The arguments of `encode`, from the encoders by their fields' positions."""
        means = _doubles([encoder.mean for encoder in encoders.values()])
        stds = _doubles([encoder.std for encoder in encoders.values()])
        flagged = [position for position, encoder in encoders.items() if encoder.flag_missing]
        # The model has learnt nothing about a column that was constant in training.
        scales = torch.where(stds > _MIN_STD, 1 / stds, 0).float()
        return _indices(list(encoders)), split_float64(means), scales, _indices(flagged)

    @staticmethod
    def encode(stored: Tensor, *constants: Tensor) -> list[Tensor]:
        positions, means, scales, flagged = constants
        centred = (stored[:, positions] - means).sum(-1)
        return [(centred * scales).nan_to_num(0.0), stored[:, flagged, 0].isnan()]

    @classmethod
    def recipe(cls, encoders: Sequence[Self]) -> list[RecipeStep]:
        return [
            {
                "step": "standardize",
                "columns": [
                    {"name": encoder.name, "mean": encoder.mean, "std": encoder.std}
                    for encoder in encoders
                ],
                "how": "One input for each: (value - mean) / std, computed in float64. It is 0 "
                "where the value is missing, or std is 0.",
            },
            {
                "step": "flag_missing",
                "columns": [encoder.name for encoder in encoders if encoder.flag_missing],
                "how": "One input for each: 1 where the value is missing, and otherwise 0.",
            },
        ]


@dataclass(frozen=True)
class CategoryEncoder:
    """One-hot encodes a column's commonest labels. A missing value is the label ""."""

    kind: ClassVar = "category"
    name: str
    labels: list[str]

    @property
    def width(self) -> int:
        return len(self.labels)

    @classmethod
    def for_field(cls, values: "pd.Series[Any]") -> Self:
        """With every label, since `fit` sees only their digests."""
        return cls(str(values.name), ["", *values.cat.categories])

    @staticmethod
    def store(values: "pd.Series[Any]", path: Path) -> Tensor:
        # A missing value has the code -1, and so gets the last digest.
        digests = _doubles([*map(digest, values.cat.categories), digest("")])
        return split_float64(digests[values.cat.codes.to_numpy(np.int64, copy=True)])

    def fit(self, values: Tensor, max_categories: int) -> Self:
        by_digest = {digest(label): label for label in self.labels}
        seen, counts = values.long().unique(return_counts=True)
        kept = seen[counts.argsort(descending=True, stable=True)[:max_categories]].tolist()
        return replace(
            self, labels=sorted(map(by_digest.__getitem__, kept)) if len(seen) > 1 else []
        )

    def inherit(self, parent: Self) -> tuple[Self, list[Input]]:
        return replace(self, labels=sorted({*parent.labels, *self.labels})), []

    def warnings(self, values: "pd.Series[Any]") -> Iterator[str]:
        """What `predict` says about a column of new rows."""
        if self.labels and not set(values.cat.categories) <= set(self.labels):
            unknown = values[values.notna() & ~values.isin(self.labels)]
            if len(unknown):
                yield (
                    f"values that the model has no input for: {len(unknown):,}, such as "
                    f"{unknown.iloc[0]!r:.60} in row {unknown.index[0]}."
                )

    @classmethod
    def inputs(cls, encoders: Sequence[Self]) -> list[Input]:
        return [(encoder.name, f"={label}") for encoder in encoders for label in encoder.labels]

    @classmethod
    def constants(cls, encoders: Mapping[int, Self]) -> tuple[Tensor, ...]:
        positions = [position for position, encoder in encoders.items() for _ in encoder.labels]
        digests = [digest(label) for encoder in encoders.values() for label in encoder.labels]
        return _indices(positions), split_float64(_doubles(digests))

    @staticmethod
    def encode(stored: Tensor, *constants: Tensor) -> list[Tensor]:
        positions, digests = constants
        return [(stored[:, positions] == digests).all(-1)]

    @classmethod
    def recipe(cls, encoders: Sequence[Self]) -> list[RecipeStep]:
        columns = [dict(vars(encoder)) for encoder in encoders if encoder.labels]
        how = (
            "One input for each label of each column: 1 where the cell is that label, and "
            "otherwise 0."
        )
        return [{"step": "one_hot", "columns": columns, "how": how}]


class DateEncoder:
    """Splits a date into a number and three categories, which the other encoders then handle."""

    kind: ClassVar = "date"
    _PARTS: ClassVar = {"month": "month", "weekday": "day_of_week", "hour": "hour"}

    @classmethod
    def split(cls, values: "pd.Series[Any]") -> Iterator["pd.Series[Any]"]:
        yield (values - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds()
        for part, attribute in cls._PARTS.items():
            numbers = getattr(values.dt, attribute).astype("Int64").astype("category")
            yield numbers.cat.rename_categories(str).rename(f"{values.name} ({part})")

    @classmethod
    def recipe(cls, columns: Mapping[str, str]) -> list[RecipeStep]:
        names = [name for name, kind in columns.items() if kind == cls.kind]
        how = (
            "Take each date in UTC; one with no zone is in UTC already. The column NAME becomes "
            "its seconds since 1970. Add the categories 'NAME (month)' from '1', 'NAME (weekday)' "
            "from '0' for Monday, and 'NAME (hour)' from '0'."
        )
        return [{"step": "split_dates", "columns": names, "how": how}]


Encoder = NumberEncoder | CategoryEncoder
ENCODERS: dict[str, type[Encoder]] = {"number": NumberEncoder, "category": CategoryEncoder}
"""The encoder of each kind of field, in the order of the model's inputs."""


def kind_of(values: "pd.Series[Any]") -> str:
    return {"f": "number", "M": "date"}.get(values.dtype.kind, "category")


def fields(table: pd.DataFrame, columns: Mapping[str, str]) -> Iterator["pd.Series[Any]"]:
    """The named fields of the columns, each of numbers or of categories."""
    for name, kind in columns.items():
        yield from DateEncoder.split(table[name]) if kind == DateEncoder.kind else [table[name]]


def store_inputs(table: pd.DataFrame, columns: Mapping[str, str], path: Path) -> Tensor:
    """The stored form of the columns, of shape (rows, fields, 2)."""
    stored = [ENCODERS[kind_of(values)].store(values, path) for values in fields(table, columns)]
    return torch.stack(stored, dim=1)


def from_state(state: Mapping[str, Any]) -> Encoder:
    return CategoryEncoder(**state) if "labels" in state else NumberEncoder(**state)


def by_kind(encoders: Sequence[Encoder]) -> Iterator[tuple[type[Encoder], dict[int, Any]]]:
    """Each class of encoder, with its instances by their fields' positions."""
    for kind, encoder_class in ENCODERS.items():
        numbered = enumerate(encoders)
        yield encoder_class, {index: encoder for index, encoder in numbered if encoder.kind == kind}


def model_inputs(encoders: Sequence[Encoder]) -> list[Input]:
    """The model's inputs, in the order of a run that is no warm start."""
    groups = (kind.inputs([*group.values()]) for kind, group in by_kind(encoders))
    return [model_input for inputs in groups for model_input in inputs]


def _doubles(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _indices(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.long)
