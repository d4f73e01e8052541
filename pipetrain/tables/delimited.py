"""Opens CSV and TSV files."""

import codecs
import csv
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipetrain.api.errors import InputError
from pipetrain.tables import fast_path
from pipetrain.tables.headings import ROWS_SEARCHED, Header
from pipetrain.tables.quotes import CheckedRows, Splitter, has_width
from pipetrain.tables.sheet import (
    Column,
    Problems,
    Sheet,
    as_series,
    refuse_if_huge,
    sheet_from_rows,
)


def open_delimited(
    path: Path,
    wanted: Collection[str],
    encoding: str,
    preferred: str | None,
    multiline: bool | None,
    problems: Problems,
) -> Sheet:
    source, (text, utf8) = str(path), _decoded(path, encoding)
    # The separator is the one that makes a header of the wanted names; the first wins a tie.
    separators = (preferred or "") + (
        "\t,;|" if path.suffix.lower() in (".tsv", ".tab") else ",;\t|"
    )
    top_rows = {
        candidate: Splitter(text, candidate).first(ROWS_SEARCHED) for candidate in separators
    }
    headers = {candidate: Header.find(top, wanted) for candidate, top in top_rows.items()}
    separator = max(headers, key=lambda candidate: headers[candidate].score)
    header = headers[separator]
    width = header.width(source)
    if sheet := _open_with_pyarrow(source, Splitter(text, separator), utf8, header):
        return sheet
    rows = CheckedRows(source, Splitter(text, separator), width, problems, multiline)
    length = None
    if problems is not None:
        # Rows are compared with the commonest length, since the first row may be the faulty one.
        lengths = Counter(
            len(row) for row in top_rows[separator][header.row :] if has_width(row, width)
        )
        length = max(lengths, key=lambda cells: (lengths[cells], -cells), default=width)
    sheet = sheet_from_rows(source, header, rows, problems, separator, length)
    sheet.notes.extend(rows.notes())
    return sheet


def _open_with_pyarrow(
    source: str, splitter: Splitter, utf8: bytes, header: Header
) -> Sheet | None:
    """The sheet, if each line below the header is a row, with nothing to leave out or refuse."""
    names = header.headings.names[: header.width(source)]
    refuse_if_huge(source, 1, len(names))
    try:
        top = list(islice(splitter.rows(strict=True), header.row))
    except csv.Error:
        return None
    if splitter.lines > len(top):
        return None
    start = len(splitter.text[: splitter.end].encode())
    columns = fast_path.columns(utf8, start, splitter.separator, len(names))
    if columns is None or _has_blank_or_header(columns, names):
        return None
    refuse_if_huge(source, len(columns[0]), len(names))
    rows = pd.Index(np.arange(len(columns[0])) + header.row + 1, name="row")

    def column(position: int) -> Column:
        return Column(source, names[position], as_series(columns[position], rows))

    return Sheet(source, header.headings, rows, column, header.notes, splitter.separator)


def _has_blank_or_header(columns: list[pa.ChunkedArray], names: list[str]) -> bool:
    """Whether in some row every cell is empty, a dash or its column's heading."""
    suspects = None
    for cells, name in zip(columns, names, strict=True):
        stripped = pc.utf8_trim_whitespace(cells if suspects is None else cells.take(suspects))
        is_filler = pc.is_in(
            pc.utf8_trim(stripped, "\ufeff"), pa.array(["", "-", name], stripped.type)
        )
        matches = np.flatnonzero(is_filler)
        suspects = matches if suspects is None else suspects[matches]
        if not len(suspects):
            return False
    return True


def _decoded(path: Path, encoding: str) -> tuple[str, bytes]:
    """The file's text, and the same in UTF-8."""
    try:
        content = path.read_bytes()
        if content.startswith(codecs.BOM_UTF8):
            encoding = "utf-8"
        text = content.decode(encoding).removeprefix("\ufeff")
        return text, content.removeprefix(codecs.BOM_UTF8) if encoding == "utf-8" else text.encode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}: line {line} is not {encoding} text; save the file as UTF-8, or set its "
            'encoding, such as encoding = "cp1252" or "utf-16"',
            option="encoding",
        ) from None
    except LookupError:
        raise InputError(f'"{encoding}" is not a text encoding', option="encoding") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
