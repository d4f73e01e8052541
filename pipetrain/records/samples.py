"""The tables under `/samples` in a record: their names, and ways to read them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.protocols import Rows
from pipetrain.records.record import columns_of

ATTRIBUTE = "sample_records"
THUMBNAILS = "pictures"


def table_key(split: str, checkpoint: str) -> str:
    return split if checkpoint == "last" else f"{checkpoint}/{split}"


def worst_first(rows: Rows, count: int) -> NDArray[Any]:
    """The indices of the highest losses, with NaN first. Without a loss, those of the mistakes."""
    if "loss" in columns_of(rows):
        sort_key = np.where(np.isnan(rows["loss"]), np.inf, rows["loss"])
        return np.argsort(-sort_key, kind="stable")[:count]
    if not {"target", "prediction"} <= set(columns_of(rows)):
        return np.empty(0, np.int64)
    is_wrong = (rows["target"] != rows["prediction"]).reshape(len(rows), -1).any(1)
    return np.flatnonzero(is_wrong)[:count]


def texts(values: NDArray[Any]) -> list[Any]:
    """A column as Python's values, with its UTF-8 decoded."""
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    return list(values.tolist())


def as_columns(rows: Rows, classes: Sequence[str]) -> dict[str, Any]:
    """One-dimensional columns, for a DataFrame or a file. A vector gets a column per element."""
    columns: dict[str, Any] = {}
    for name in columns_of(rows):
        values = rows[name]
        if values.ndim == 1:
            columns[name] = np.array(texts(values), object) if values.dtype.kind == "S" else values
            continue
        parts = values.reshape(len(rows), -1).T
        suffixes = classes if len(set(classes)) == len(parts) else range(len(parts))
        columns |= {f"{name}_{suffix}": part for suffix, part in zip(suffixes, parts, strict=True)}
    return columns
