"""What a record holds, and the names and types of its columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipetrain.api.protocols import Rows

FORMAT_VERSION = 1
SPLITS = ("train", "valid", "test")

_COUNTERS = ("step", "epoch", "batch", "size", "samples")
FIXED_COLUMNS = (
    *("step", "epoch", "batch", "size", "loss", "accuracy"),
    *("t_data", "t_batch", "time", "samples", "lr"),
)
TOKEN_RATE = "tokens_per_second"

_BATCH = ("step", "epoch", "batch", "size", "loss", "t_data", "t_batch", "time")
_SUMMARY = ("step", "epoch", "size", "loss", "t_data", "t_batch", "time")
TABLES: Mapping[str, tuple[str, ...]] = {
    "train": (*_BATCH, "samples", "lr"),
    "valid": _BATCH,
    "test": _BATCH,
    **{f"summary/{split}": _SUMMARY for split in SPLITS},
    "system": ("step", "time"),
}
"""Every table, with the columns that it has even when it is empty."""


@dataclass
class Record:
    """Everything in stats.h5. Each event has `step`, `time`, `kind` and a dict, `detail`."""

    attributes: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Rows] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[str, tuple[int, NDArray[Any]]] = field(default_factory=dict)
    samples: dict[str, tuple[int, Rows]] = field(default_factory=dict)
    """The tables under /samples, each with the step that it is from."""

    @property
    def classes(self) -> list[str]:
        return list(self.attributes.get("data", {}).get("classes") or [])

    @property
    def task(self) -> dict[str, Any]:
        """Empty in a record from before tasks were stored."""
        return self.attributes.get("task") or {}

    @property
    def last_step(self) -> int:
        return int(self.tables["train"]["step"].max(initial=0))

    def events_of(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["kind"] == kind]

    def rewound(self, counts: Mapping[str, int], step: int) -> "Record":
        """The record as it was at a checkpoint, but with all its system samples and events."""
        tables = {
            name: rows if name == "system" else rows[: counts.get(name, 0)]
            for name, rows in self.tables.items()
        }

        def is_kept(key: str, stored_step: int) -> bool:
            # The test runs after the last checkpoint, though it has the best checkpoint's step.
            return stored_step <= step and key.partition("/")[0] != "test"

        arrays = {key: stored for key, stored in self.arrays.items() if is_kept(key, stored[0])}
        samples = {key: stored for key, stored in self.samples.items() if is_kept(key, stored[0])}
        return Record(dict(self.attributes), tables, list(self.events), arrays, samples)


def make_rows(columns: Mapping[str, ArrayLike]) -> Rows:
    """Rows with the stored types, fixed columns first. A scalar is repeated down its column."""
    (count,) = np.broadcast_shapes((1,), *(np.shape(values) for values in columns.values()))
    rows = np.empty(count, row_type(columns))
    with np.errstate(over="ignore"):  # What float32 cannot hold is recorded as infinite.
        for name, values in columns.items():
            rows[name] = values
    return rows


def row_type(names: Iterable[str]) -> np.dtype[np.void]:
    unique = dict.fromkeys(names)
    ordered = [name for name in FIXED_COLUMNS if name in unique]
    ordered += [name for name in unique if name not in FIXED_COLUMNS]
    return np.dtype([(name, _column_type(name)) for name in ordered])


def columns_of(rows: Rows | np.void) -> tuple[str, ...]:
    return rows.dtype.names or ()


def is_timing(column: str) -> bool:
    """Whether a column says how long something took. `time` is the clock, and does not."""
    return column.startswith("t_") or column == TOKEN_RATE


def joined(blocks: Sequence[Rows], names: Iterable[str] = ()) -> Rows:
    """One table with the columns in `names` and in any block, NaN where a block lacks one."""
    block_types = dict.fromkeys(block.dtype for block in blocks)
    dtype = row_type([*names, *(name for kind in block_types for name in kind.names or ())])
    # Joining bytes is many times faster than joining field by field.
    raw = [_widened(block, dtype).view(np.uint8) for block in blocks]
    return np.concatenate([np.empty(0, np.uint8), *raw]).view(dtype)


def _widened(rows: Rows, dtype: np.dtype[np.void]) -> Rows:
    if rows.dtype == dtype:
        return np.ascontiguousarray(rows)
    wide = np.zeros(len(rows), dtype)
    for name in columns_of(wide):
        if name in columns_of(rows):
            wide[name] = rows[name]
        elif name not in _COUNTERS:
            wide[name] = np.nan
    return wide


def _column_type(name: str) -> str:
    if name in _COUNTERS:
        return "<i8"
    # A pass may have more tokens than float32 counts exactly.
    return "<f8" if name in ("time", "tokens") or is_timing(name) else "<f4"
