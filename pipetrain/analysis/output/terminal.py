"""Tables and paragraphs that fit the terminal."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from pipetrain.analysis.formatting import printable

_WIDTH, _MIN_WIDTH = 100, 60
_GAP = "  "


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(text),
        min(_width(), _WIDTH),
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Columns that do not fit continue in a table below, which repeats the first column."""
    available = _width()
    first, *others = zip_longest(*([*map(printable, row)] for row in rows), fillvalue="")
    first_width = min(max(map(len, first)), available // 2)
    available -= first_width
    parts, remaining = [[(first, first_width)]], available
    for column in others:
        width = min(max(map(len, column)), available - len(_GAP))
        if width + len(_GAP) > remaining:
            parts, remaining = [*parts, [(first, first_width)]], available
        parts[-1].append((column, width))
        remaining -= width + len(_GAP)
    return "\n\n".join("\n".join(_lines(part)).rstrip() for part in parts)


def _lines(columns: Sequence[tuple[Sequence[str], int]]) -> Iterator[str]:
    widths = [width for _, width in columns]
    for row in zip(*(cells for cells, _ in columns), strict=True):
        wrapped = [
            [cell] if len(cell) <= width else textwrap.wrap(cell, width)
            for cell, width in zip(row, widths, strict=True)
        ]
        for line in zip_longest(*wrapped, fillvalue=""):
            yield _GAP.join(map(str.ljust, line, widths)).rstrip()


def _width() -> int:
    """The terminal's width. It is fixed for a pipe or a file, which always get the same text."""
    return max(shutil.get_terminal_size().columns, _MIN_WIDTH) if sys.stdout.isatty() else _WIDTH
