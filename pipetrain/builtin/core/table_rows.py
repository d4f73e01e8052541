"""Reads new rows for a model that was trained on `random_table`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import pipetrain
from pipetrain import Batch, InputError

_READ_AT_ONCE = 1024


class NumericColumns:
    """Remembers the columns' names. Their values are standard already, and pass unchanged."""

    def __init__(self, columns: Sequence[str] = ()) -> None:
        self.columns = list(columns)

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def read(self, path: Path) -> Iterator[tuple[list[str], torch.Tensor]]:
        """The rows of a table, named by their numbers from 1."""
        table = pipetrain.read_table(path, dict.fromkeys(self.columns, "number"))[self.columns]
        values = torch.tensor(table.to_numpy().copy(), dtype=torch.float32)
        for row, column in (~values.isfinite()).nonzero()[:1].tolist():
            raise InputError(
                f'{path}: row {table.index[row]}, column "{self.columns[column]}": the model '
                "needs a finite number here"
            )
        for start in range(0, len(values), _READ_AT_ONCE):
            rows = values[start : start + _READ_AT_ONCE]
            yield [str(start + number + 1) for number in range(len(rows))], rows

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self.columns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.columns = list(state["columns"])
