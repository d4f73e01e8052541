"""Finds the header among a file's first rows, by the names of the columns that are wanted."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from pipetrain.api.errors import InputError, suggest
from pipetrain.toolkit import loose_name

ROWS_SEARCHED = 100


class Headings:
    """Finds a column in a row of headings: by its exact name, or else by its `loose_name`."""

    def __init__(self, cells: Sequence[object]) -> None:
        self.names = ["" if cell is None else str(cell).strip().strip("\ufeff") for cell in cells]
        self.positions = defaultdict(list)
        """Where each heading stands, by its normalised name."""
        for position, name in enumerate(self.names):
            if name:
                self.positions[_normalized(name)].append(position)

    def find(self, name: str) -> list[int]:
        similar = self.positions.get(_normalized(name), [])
        return [position for position in similar if self.names[position] == name] or similar

    @cached_property
    def named(self) -> list[int]:
        """The positions of the columns that have a heading."""
        return [position for position, name in enumerate(self.names) if name]


@dataclass(frozen=True)
class Header:
    """A row that may be the table's header, and the wanted columns that it lacks."""

    row: int
    """Counted from 1."""
    headings: Headings
    missing: Sequence[str]

    @classmethod
    def find(cls, rows: Sequence[Sequence[object]], wanted: Collection[str]) -> "Header":
        """The row with most of the wanted names. The wider row wins a tie, which beats a title."""
        keys = {name: _normalized(name) for name in wanted}
        candidates = (
            cls(
                row, headings, [name for name, key in keys.items() if key not in headings.positions]
            )
            for row, headings in enumerate(map(Headings, rows or [[]]), 1)
        )
        return max(candidates, key=lambda header: header.score)

    @property
    def score(self) -> tuple[int, int]:
        # Counting cells with letters keeps "1,5;2,5" from passing for three headings.
        return -len(self.missing), sum(any(map(str.isalpha, name)) for name in self.headings.names)

    def width(self, source: str) -> int:
        """The number of columns. Raises InputError if a wanted column is missing."""
        if self.missing:
            raise InputError(f"{source}: {self.error_message}")
        return self.headings.named[-1] + 1

    @property
    def notes(self) -> list[str]:
        note = f"the header is row {self.row}; what is above it is left out"
        return [note] if self.row > 1 else []

    @property
    def error_message(self) -> str:
        if not self.headings.named:
            return "it holds no table"
        first, *others = self.missing
        more = f" (nor {len(others)} more of those needed)" if others else ""
        hint = suggest(first, [name[:60] for name in self.headings.names if name])
        return f'the header has no column "{first}"{more}; {hint}'


def _normalized(name: str) -> str:
    return loose_name(unicodedata.normalize("NFKC", name))
