"""Reads regular CSV text, numbers and ISO dates with pyarrow, which is many times faster.

Each function gives exactly what the general parsers would give, or else None or False.
"""

import codecs
import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

SAMPLE_CELLS = 100
_ISO_DATE = r"^[12]\d{3}-\d\d-\d\d(?:[ T](?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,6})?)?)?$"
_WORD = r"^[\pL<>]"
_DATE_OR_TIME = (
    r"(?i)^(?:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)"
    r"[a-z]*\W.*|Q|PT?)\d"
)
_ASCII_WITHOUT_SYMBOLS = r"^[ -#&-~]*$"


def columns(utf8: bytes, start: int, separator: str, width: int) -> list[pa.ChunkedArray] | None:
    """The cells of the text from `start` on, if each line is a row of `width` cells."""
    if utf8.startswith(codecs.BOM_UTF8, start):  # pyarrow would drop it.
        return None
    end = len(utf8)
    while end > start and utf8[end - 1] in b"\r\n":
        end -= 1
    body = pa.py_buffer(utf8)[start:end]
    if utf8.find(b'"', start) >= 0:
        # pyarrow forgives misplaced quotes, so each must enclose a whole cell on one line.
        cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{separator}\r\n]*)'
        bounds = pa.py_buffer(np.array([0, len(body)], np.int64))
        whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, bounds, body])
        if not _all_match(whole, rf"^{cell}(?:[{separator}\r\n]{cell})*$"):
            return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns)


def arrow_array(cells: "pd.Series[str]") -> pa.ChunkedArray:
    """The array that holds the cells. Asking the Series for it takes ten times as long."""
    return cells.array.__arrow_array__()  # type: ignore[attr-defined]


def first_cells(cells: "pd.Series[str]") -> list[str]:
    found: list[str] = arrow_array(cells)[:SAMPLE_CELLS].to_pylist()
    return found


def numbers(cells: "pd.Series[str]") -> "pd.Series[float] | None":
    """The values, if every cell is a finite number in plain notation, such as -1.5e3."""
    written = arrow_array(cells)
    try:
        if len(written) > SAMPLE_CELLS:  # A cast that fails is slow.
            written[:SAMPLE_CELLS].cast(pa.float64())
        values = written.cast(pa.float64()).to_numpy().copy()
    except pa.ArrowInvalid:
        return None
    return pd.Series(values, cells.index, copy=False) if np.isfinite(values).all() else None


def lacks_points(cells: "pd.Series[str]") -> bool:
    """True only if no cell has a ".". It searches whole buffers, so False proves nothing."""
    chunks = arrow_array(cells).chunks
    return not any(b"." in chunk.buffers()[2].to_pybytes() for chunk in chunks if len(chunk))


def dates(cells: "pd.Series[str]") -> "pd.Series[pd.Timestamp] | None":
    """The values, if every cell is an ISO 8601 date with no offset."""
    written = arrow_array(cells)
    if not all(re.match(_ISO_DATE, cell) for cell in first_cells(cells)[:1]):
        return None
    if not _all_match(written, _ISO_DATE):
        return None
    try:
        values = written.cast(pa.timestamp("us")).to_numpy().copy()
    except pa.ArrowInvalid:
        return None
    return pd.Series(pd.DatetimeIndex(values, tz="UTC"), cells.index)


def mostly_words(cells: "pd.Series[str]", no_value: Collection[str]) -> bool:
    """Whether so many cells begin with a letter that the column cannot hold numbers or dates."""
    if not any(cell[0].isalpha() or cell[0] in "<>" for cell in first_cells(cells)):
        return False
    labels, counts = pc.value_counts(arrow_array(cells)).flatten()
    if len(labels) <= SAMPLE_CELLS and all(
        label.isascii() and label.isalpha() for label in labels.to_pylist()
    ):
        return any(label.lower() not in no_value for label in labels.to_pylist())

    def matching(pattern: str) -> "np.typing.NDArray[np.bool]":
        return np.asarray(pc.match_substring_regex(labels, pattern))

    absent = np.asarray(pc.is_in(pc.utf8_lower(labels), pa.array(no_value, labels.type)))
    words = matching(_WORD) & ~matching(_DATE_OR_TIME) & ~absent
    # Words with other characters may turn out equal once they are normalised.
    different = (words & matching(_ASCII_WITHOUT_SYMBOLS)).sum()
    rest = ~words & ~absent
    counts = np.asarray(counts)
    return bool(counts[words].sum() > counts[rest].sum() and rest.sum() <= max(2, different))


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern)).as_py())
