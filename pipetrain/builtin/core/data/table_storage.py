"""A table's stored form, which depends on each cell alone and so means the same for every file.

A field is a number, or the digest of a category. It is held as two float32 parts whose sum has 48
bits: a timestamp keeps its seconds until the training mean is taken off, on any device.
"""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pipetrain import InputError

_LARGEST = 1e37
_DATE_PARTS = {"month": "month", "weekday": "day_of_week", "hour": "hour"}


def kind_of(values: "pd.Series[Any]") -> str:
    return {"f": "number", "M": "date"}.get(values.dtype.kind, "category")


def fields(table: pd.DataFrame, columns: Mapping[str, str]) -> Iterator["pd.Series[Any]"]:
    """Named numbers and categories. A date is its seconds since 1970, and three categories."""
    for name, kind in columns.items():
        values = table[name]
        if kind != "date":
            yield values
            continue
        yield (values - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds()
        for part, attribute in _DATE_PARTS.items():
            numbers = getattr(values.dt, attribute).astype("Int64").astype("category")
            yield numbers.cat.rename_categories(str).rename(f"{name} ({part})")


def stored_inputs(table: pd.DataFrame, columns: Mapping[str, str], path: Path) -> Tensor:
    """Of shape (rows, fields, 2)."""
    parts = []
    for values in fields(table, columns):
        if kind_of(values) == "number":
            parts.append(in_two_parts(bounded(values, path)))
        else:
            # A missing value has the code -1, and is the category "".
            digests = torch.tensor(
                [*map(digest, values.cat.categories), digest("")], dtype=torch.float64
            )
            parts.append(in_two_parts(digests[values.cat.codes.to_numpy(np.int64, copy=True)]))
    return torch.stack(parts, dim=1)


def bounded(values: "pd.Series[float]", path: Path) -> Tensor:
    for _, problem in too_large(values):
        raise InputError(f"{path}: {problem}")
    return torch.tensor(values.to_numpy(np.float64))


def too_large(values: "pd.Series[float]") -> Iterator[tuple[Any, str]]:
    """The number of each row whose value a float32 cannot hold, with a sentence on it."""
    is_beyond = np.abs(values.to_numpy()) > _LARGEST
    for row, value in values[is_beyond].items() if is_beyond.any() else ():
        yield row, f'row {row}, column "{values.name}": {value:g} is beyond ±{_LARGEST:g}'


def digest(label: str) -> int:
    return int.from_bytes(hashlib.blake2b(label.encode(), digest_size=6).digest())


def in_two_parts(values: Tensor) -> Tensor:
    high = values.float()
    return torch.stack([high, (values - high.double()).float()], dim=-1)


def joined(parts: Tensor) -> Tensor:
    return parts.double().sum(-1)
