"""Opens delimited text, workbooks and Parquet files."""

import codecs
import csv
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from pipetrain.api.errors import InputError, choices, suggest
from pipetrain.tables.headings import ROWS_SEARCHED, Header, Headings
from pipetrain.tables.sheet import Column, NativeNumber, Sheet, as_series, gather, refuse_if_huge

_TEXT = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOK = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")
_MOST_BYTES = 2**32
_LONGEST_CELL = 2**24
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")


def open_sheet(path: Path, wanted: Collection[str], sheet: str | None, encoding: str) -> Sheet:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if suffix not in (known := _TEXT + _WORKBOOK + _PARQUET):
        raise InputError(f"{path}: the name's ending gives a table's format; {choices(known)}")
    if sheet is not None and suffix not in _WORKBOOK:
        raise InputError(f"{path} is not a workbook, so it has no sheets", option="sheet")
    _refuse_if_long(path, path.stat().st_size)
    if suffix in _WORKBOOK:
        return _workbook(path, wanted, sheet)
    return _parquet(path, wanted) if suffix in _PARQUET else _delimited(path, wanted, encoding)


def _refuse_if_long(path: Path, size: int) -> None:
    if size > _MOST_BYTES:
        raise InputError(f"{path} holds over 4 GiB, too much for a table; store it as arrays")


@contextmanager
def _reading(path: Path, format_name: str) -> Iterator[None]:
    """A damaged file fails inside its library, with an exception of almost any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as {format_name}: {error}") from None


def _delimited(path: Path, wanted: Collection[str], encoding: str) -> Sheet:
    text = _decoded(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    # The separator is the one that makes a header of the wanted names; the first wins a tie.
    separators = "\t,;|" if path.suffix.lower() in (".tsv", ".tab") else ",;\t|"
    headers = {
        each: Header.among(list(islice(_rows(path, text, each), ROWS_SEARCHED)), wanted)
        for each in separators
    }
    separator = max(headers, key=lambda each: headers[each].fit)
    rows = _rows(path, text, separator, strict=True)
    return gather(str(path), headers[separator], rows, point_is_usual=separator != ";")


def _decoded(path: Path, encoding: str) -> str:
    try:
        content = path.read_bytes()
        if content.startswith(codecs.BOM_UTF8):
            encoding = "utf-8"
        return content.decode(encoding).removeprefix("\ufeff")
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


def _rows(path: Path, text: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    lines = (match.group() for match in _LINE.finditer(text))
    row = 1
    try:
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict):
            yield cells
            row += 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{path}: row {row}: a cell opens a quote but does not end with one ({error}); "
                'inside a quoted cell, write "" for each "'
            ) from None


def _workbook(path: Path, wanted: Collection[str], chosen: str | None) -> Sheet:
    import openpyxl

    with _reading(path, "a workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about styles and other things not read.
        with zipfile.ZipFile(path) as archive:
            _refuse_if_long(path, sum(member.file_size for member in archive.infolist()))
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            pages = {page.title: page for page in book.worksheets}
            if chosen is not None and chosen not in pages:
                hint = suggest(chosen, pages)
                raise InputError(f'{path} has no sheet "{chosen}"; {hint}', option="sheet")
            headers = {
                name: Header.among(list(islice(_page_rows(page), ROWS_SEARCHED)), wanted)
                for name, page in pages.items()
                if name == chosen or (chosen is None and page.sheet_state == "visible")
            }
            fitting = [name for name, header in headers.items() if not header.absent]
            if len(fitting) > 1:
                raise InputError(
                    f"{path}: several sheets have these columns; set `sheet`: {choices(fitting)}",
                    option="sheet",
                )
            name = max(headers, key=lambda each: headers[each].fit)
            source = f'{path}, sheet "{name}"' if len(pages) > 1 else str(path)
            return gather(source, headers[name], _page_rows(pages[name]), workbook=True)


def _page_rows(page: Any) -> Iterator[list[str]]:
    page.reset_dimensions()  # Some programs state a wrong size, and cells would be lost.
    return (list(map(_cell_text, row)) for row in page.iter_rows(values_only=True))


def _cell_text(value: object) -> str:
    if type(value) in (int, float):
        return NativeNumber(value)
    return "" if value is None else str(value)


def _parquet(path: Path, wanted: Collection[str]) -> Sheet:
    with _reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        refuse_if_huge(str(path), file.metadata.num_rows, len(file.schema_arrow))
        table = file.read()
    # pandas stores a nameless index under a name of its own.
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    header = Header.among([table.column_names], wanted)
    if header.absent:
        raise InputError(f"{path}: {header.complaint}")
    headings: Headings = header.headings
    rows = pd.RangeIndex(1, len(table) + 1, name="row")

    def column(position: int) -> Column:
        values, name = table.column(position), headings.names[position]
        try:
            cells = values.cast(pa.large_string()).fill_null("")
        except pa.ArrowException:
            raise InputError(
                f'{path}: column "{name}" holds {values.type}, where a cell should be one number, '
                "date or text; leave the column out"
            ) from None
        native = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
        return Column(str(path), name, as_series(cells, rows), native)

    return Sheet(str(path), headings, rows, column)
