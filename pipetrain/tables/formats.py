"""Opens a table by its format, and reads workbooks and Parquet files."""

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
from pipetrain.tables.delimited import open_delimited
from pipetrain.tables.headings import ROWS_SEARCHED, Header, Headings
from pipetrain.tables.sheet import (
    Column,
    NativeNumber,
    Problems,
    Sheet,
    as_series,
    gather,
    refuse_if_huge,
)

_TEXT = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOK = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")
_MOST_BYTES = 2**32
_MOST_SHEET_ROWS = 2**20


def open_sheet(
    path: Path,
    wanted: Collection[str],
    sheet: str | None,
    encoding: str,
    separator: str | None,
    problems: Problems,
) -> Sheet:
    """`separator` is the one to take where the header does not show it."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if suffix not in (known := _TEXT + _WORKBOOK + _PARQUET):
        raise InputError(f"{path}: the name's ending gives a table's format; {choices(known)}")
    if sheet is not None and suffix not in _WORKBOOK:
        raise InputError(f"{path} is not a workbook, so it has no sheets", option="sheet")
    _refuse_if_long(path, path.stat().st_size)
    if suffix in _WORKBOOK:
        return _workbook(path, wanted, sheet, problems)
    if suffix in _PARQUET:
        return _parquet(path, wanted)
    return open_delimited(path, wanted, encoding, separator, problems)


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


def _workbook(path: Path, wanted: Collection[str], chosen: str | None, problems: Problems) -> Sheet:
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
            return gather(source, headers[name], _page_rows(pages[name]), problems)


def _page_rows(page: Any) -> Iterator[list[str]]:
    page.reset_dimensions()  # Some programs state a wrong size, and cells would be lost.
    # openpyxl makes up every row that the file skips, however far its numbers jump.
    for number, row in enumerate(page.iter_rows(values_only=True), 1):
        if number > _MOST_SHEET_ROWS:
            raise ValueError(f"it has a row beyond {_MOST_SHEET_ROWS:,}, the last of a sheet")
        yield list(map(_cell_text, row))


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

    numeric = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_nested)
    typed = {at for at, each in enumerate(table.schema.types) if any(it(each) for it in numeric)}
    return Sheet(str(path), headings, rows, column, typed=typed)
