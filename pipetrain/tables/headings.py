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
        self.alike = defaultdict(list)
        """The positions of the headings that differ only in spelling."""
        for position, name in enumerate(self.names):
            if name:
                self.alike[_key(name)].append(position)

    def find(self, name: str) -> list[int]:
        alike = self.alike.get(_key(name), [])
        return [position for position in alike if self.names[position] == name] or alike

    @cached_property
    def filled(self) -> list[int]:
        return [position for position, name in enumerate(self.names) if name]


@dataclass(frozen=True)
class Header:
    """A row that may be the table's header, and the wanted columns that it lacks."""

    row: int
    """From 1."""
    headings: Headings
    absent: Sequence[str]

    @classmethod
    def among(cls, rows: Sequence[Sequence[object]], wanted: Collection[str]) -> "Header":
        """The row with most of the wanted names. A title may have one too, but is narrower."""
        keys = {name: _key(name) for name in wanted}
        candidates = (
            cls(row, headings, [name for name, key in keys.items() if key not in headings.alike])
            for row, headings in enumerate(map(Headings, rows or [[]]), 1)
        )
        return max(candidates, key=lambda each: each.fit)

    @property
    def fit(self) -> tuple[int, int]:
        # Counting cells with letters keeps "1,5;2,5" from passing for three headings.
        return -len(self.absent), sum(any(map(str.isalpha, name)) for name in self.headings.names)

    def width(self, source: str) -> int:
        """The number of columns, or an error if this is not the header."""
        if self.absent:
            raise InputError(f"{source}: {self.complaint}")
        return self.headings.filled[-1] + 1

    @property
    def notes(self) -> list[str]:
        return [f"the header is row {self.row}; what is above it is left out"] * (self.row > 1)

    @property
    def complaint(self) -> str:
        if not self.headings.filled:
            return "it holds no table"
        first, *others = self.absent
        more = f" (nor {len(others)} more of those needed)" if others else ""
        hint = suggest(first, [name[:60] for name in self.headings.names if name])
        return f'the header has no column "{first}"{more}; {hint}'


def _key(name: str) -> str:
    return loose_name(unicodedata.normalize("NFKC", name))
