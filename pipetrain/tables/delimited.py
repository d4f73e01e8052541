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
from pipetrain.api.reading import Rule
from pipetrain.tables import plain
from pipetrain.tables.headings import ROWS_SEARCHED, Header
from pipetrain.tables.quotes import CheckedRows, Splitter, fills
from pipetrain.tables.sheet import Column, Problems, Sheet, as_series, gather, refuse_if_huge


def open_delimited(
    path: Path, wanted: Collection[str], encoding: str, usual: str | None, problems: Problems
) -> Sheet:
    source, (text, utf8) = str(path), _decoded(path, encoding)
    # The separator is the one that makes a header of the wanted names; the first wins a tie.
    separators = (usual or "") + ("\t,;|" if path.suffix.lower() in (".tsv", ".tab") else ",;\t|")
    tops = {each: Splitter(text, each).first(ROWS_SEARCHED) for each in separators}
    headers = {each: Header.among(top, wanted) for each, top in tops.items()}
    separator = max(headers, key=lambda each: headers[each].fit)
    header = headers[separator]
    width = header.width(source)
    if sheet := _plain_sheet(source, Splitter(text, separator), utf8, header):
        return sheet
    trusting = not Rule.STRAY_QUOTES.applies() and problems is None
    rows = CheckedRows(source, Splitter(text, separator), width, problems, trusting)
    length = None
    if problems is not None:
        # The first row sets no standard here, since it may be the faulty one.
        lengths = Counter(len(row) for row in tops[separator][header.row :] if fills(row, width))
        length = max(lengths, key=lambda each: (lengths[each], -each), default=width)
    sheet = gather(source, header, rows, problems, separator, length)
    sheet.notes.extend(rows.notes())
    return sheet


def _plain_sheet(source: str, splitter: Splitter, utf8: bytes, header: Header) -> Sheet | None:
    """If each line below the header is a row of the table, with nothing to leave out or refuse."""
    names = header.headings.names[: header.width(source)]
    refuse_if_huge(source, 1, len(names))
    try:
        top = list(islice(splitter.rows(strict=True), header.row))
    except csv.Error:
        return None
    if splitter.lines > len(top):
        return None
    start = len(splitter.text[: splitter.end].encode())
    columns = plain.columns(utf8, start, splitter.separator, len(names))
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
        bare = pc.utf8_trim_whitespace(cells if suspects is None else cells.take(suspects))
        alike = pc.is_in(pc.utf8_trim(bare, "\ufeff"), pa.array(["", "-", name], bare.type))
        found = np.flatnonzero(alike)
        suspects = found if suspects is None else suspects[found]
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
