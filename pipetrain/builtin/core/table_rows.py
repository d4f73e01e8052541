"""Reads new rows for a model that was trained on `random_table`."""

import csv
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from pipetrain import Batch, InputError

_READ_AT_ONCE = 1024


class NumericColumns:
    """Remembers the columns' names. Their values are standard already, and pass unchanged."""

    def __init__(self, columns: Sequence[str] = ()) -> None:
        self.columns = list(columns)

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def read(self, path: Path) -> Iterator[tuple[list[str], torch.Tensor]]:
        """The rows of a CSV file with a header, named by their numbers from 1."""
        rows = enumerate(self._rows(path), start=1)
        try:
            while some := list(islice(rows, _READ_AT_ONCE)):
                yield [str(number) for number, _ in some], torch.tensor([row for _, row in some])
        except (OSError, UnicodeError, csv.Error) as error:
            raise InputError(f"{path} cannot be read as a CSV file: {error}") from error

    def _rows(self, path: Path) -> Iterator[list[float]]:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file)
            lines = (cells for cells in reader if any(cell.strip() for cell in cells))
            header = [name.strip().lower() for name in next(lines, [])]
            positions = {name: position for position, name in enumerate(header)}
            if missing := [name for name in self.columns if name not in positions]:
                raise InputError(f"{path}: the header has no column {', '.join(missing[:10])}")
            for cells in lines:
                place = f"{path}:{reader.line_num}"
                if len(cells) != len(header):
                    raise InputError(f"{place}: {len(cells)} cells under {len(header)} headings")
                yield [_number(cells[positions[name]], place, name) for name in self.columns]

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self.columns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.columns = list(state["columns"])


def _number(cell: str, place: str, column: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{place}: column {column}: {cell!r:.40} is not a finite number")
    return value
