"""Opens xlsx workbooks, and gives each cell what a spreadsheet shows in it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

import openpyxl
import pandas as pd

from pipetrain.api.errors import InputError, choices, suggest
from pipetrain.api.reading import Rule
from pipetrain.tables.headings import ROWS_SEARCHED, Header, Headings
from pipetrain.tables.sheet import NativeNumber, Problems, Sheet, sheet_from_rows

_MAX_SHEET_ROWS = 2**20
_MERGE_OR_FORMULA = re.compile(rb"[<:](?:mergeCell|f)[\s>/]")
_RECALCULATES = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)""")


class _Merge(NamedTuple):
    columns: range
    """Positions, from 0."""
    last_row: int


@dataclass
class _Layout:
    """What openpyxl omits when it streams a sheet: merged cells and unsaved formulas, by row."""

    merges: dict[int, list[_Merge]] = field(default_factory=lambda: defaultdict(list))
    unsaved: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    """The formulas that have no saved value, by position."""


def open_workbook(
    path: Path, archive: ZipFile, wanted: Collection[str], chosen: str | None, problems: Problems
) -> Sheet:
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        worksheets = {worksheet.title: worksheet for worksheet in book.worksheets}
        if chosen is not None and chosen not in worksheets:
            hint = suggest(chosen, worksheets)
            raise InputError(f'{path} has no sheet "{chosen}"; {hint}', option="sheet")
        # In a stored run, merged cells and formulas with no value are gaps.
        layouts = {
            name: _layout(archive, worksheet._worksheet_path)
            if Rule.WORKBOOK_LAYOUT.applies()
            else _Layout()
            for name, worksheet in worksheets.items()
            if name == chosen or (chosen is None and worksheet.sheet_state == "visible")
        }
        headers = {name: _header(worksheets[name], layouts[name], wanted) for name in layouts}
        fitting = [name for name, header in headers.items() if not header.missing]
        if len(fitting) > 1:
            raise InputError(
                f"{path}: several sheets have these columns; set `sheet`: {choices(fitting)}",
                option="sheet",
            )
        name = max(headers, key=lambda title: headers[title].score)
        source = f'{path}, sheet "{name}"' if len(worksheets) > 1 else str(path)
        header, layout, captions = headers[name], layouts[name], list[int]()
        rows = _fill_merged_cells(_rows(worksheets[name], layout), layout, header, captions)
        sheet = sheet_from_rows(source, header, rows, problems)
    if captions:
        sheet.notes.append(
            f"rows that are one merged cell are left out: {len(captions):,}, from row {captions[0]}"
        )
    unsaved = defaultdict(list)
    for row, formulas in layout.unsaved.items():
        for position in formulas:
            unsaved[position].append(row)
    return replace(sheet, unsaved=unsaved)


def _header(worksheet: Any, layout: _Layout, wanted: Collection[str]) -> Header:
    """Finds the header. If it spans rows, the lowest has the names, some merged from above."""
    top = list(islice(_rows(worksheet, layout), ROWS_SEARCHED))
    _prefix_repeated_names(top, layout, wanted)
    header = Header.find(top, wanted)
    ends = []
    for row, cells in enumerate(top, 1):
        for columns, last_row in layout.merges.get(row, ()):
            if (position := columns.start) < len(cells) and cells[position]:
                ends += [last_row] * (row <= header.row <= last_row <= len(top))
                for below in top[row:last_row]:
                    _put(below, position, cells[position])
    lowest = Header.find([top[max(ends) - 1]], wanted) if ends else header
    if ends and not lowest.missing:
        return replace(lowest, row=max(ends))
    return Header.find(top, wanted) if layout.merges else header


def _prefix_repeated_names(top: list[list[str]], layout: _Layout, wanted: Collection[str]) -> None:
    """A "Q1" below each of the merged cells "2023" and "2024" gives "2023 Q1" and "2024 Q1"."""
    asked = Headings(list(wanted))
    for row, (above, cells) in enumerate(pairwise(top), 1):
        merges = [merge.columns for merge in layout.merges.get(row, ()) if merge.last_row == row]
        counts = Counter(cells if merges else ())
        for columns in merges:
            if not (group := "".join(above[columns.start : columns.start + 1]).strip()):
                continue
            names = cells[columns.start : columns.stop]
            within = Counter(names)
            for position, name in enumerate(names, columns.start):
                prefixed = f"{group} {name.strip()}"
                # A file for `predict` may lack the other column of that name.
                if name and (counts[name] > within[name] or asked.find(prefixed)):
                    cells[position] = prefixed


def _fill_merged_cells(
    rows: Iterable[list[str]], layout: _Layout, header: Header, captions: list[int]
) -> Iterator[list[str]]:
    """Below the header, a merged cell has its value in each row and column that it covers."""
    headed = set(header.headings.named)
    width = max(headed, default=-1) + 1
    covered: dict[int, tuple[str, int]] = {}
    for row, cells in enumerate(rows, 1):
        merges = layout.merges.get(row, ()) if row > header.row else ()
        covered = {
            position: (value, last) for position, (value, last) in covered.items() if last >= row
        }
        if not merges and not covered:
            yield cells
            continue
        unmerged = sum(bool(cell) for position, cell in enumerate(cells) if position not in covered)
        for merge in merges:
            columns = range(merge.columns.start, min(merge.columns.stop, width))
            if any(position in covered for position in columns):
                raise ValueError(f"merged cells overlap in row {row}")
            value = cells[columns.start] if columns.start < len(cells) else ""
            covered |= dict.fromkeys(columns, (value, merge.last_row))
            if value and unmerged == 1 and len(headed.intersection(columns)) > 1:
                captions.append(row)  # A footnote, or the title of a section.
                cells, unmerged = [], 0
        # A row of merged cells alone is the lower half of the row above.
        if unmerged:
            for position in headed.intersection(covered):
                _put(cells, position, covered[position][0])
        yield cells


def _put(cells: list[str], position: int, text: str) -> None:
    cells += [""] * (position + 1 - len(cells))
    cells[position] = text


def _rows(worksheet: Any, layout: _Layout) -> Iterator[list[str]]:
    worksheet.reset_dimensions()  # Some programs state a wrong size, and cells would be lost.
    # openpyxl makes up every row that the file skips, however far its numbers jump.
    for number, row in enumerate(worksheet.iter_rows(), 1):
        if number > _MAX_SHEET_ROWS:
            raise ValueError(f"it has a row beyond {_MAX_SHEET_ROWS:,}, the last of a sheet")
        cells = list(map(_cell_text, row))
        for position, formula in layout.unsaved.get(number, {}).items():
            _put(cells, position, formula)
        yield cells


def _cell_text(cell: Any) -> str:
    value = cell.value
    if type(value) in (int, float):
        return NativeNumber(value)
    if type(value) in (datetime, timedelta) and Rule.TIME_COLUMNS.applies():
        return _time_text(cell)
    return "" if value is None else str(value)


def _time_text(cell: Any) -> str:
    value = cell.value
    # Under the format h:mm, openpyxl takes 25 hours for a moment on the calendar's first day.
    is_early = isinstance(value, datetime) and value.year <= 1904
    if is_early and openpyxl.styles.numbers.is_datetime(cell.number_format.lower()) == "time":
        days = openpyxl.utils.datetime.to_excel(value, cell.parent.parent.epoch)
        value = timedelta(seconds=round(days * 86_400, 3))
    return str(pd.Timedelta(value) if isinstance(value, timedelta) else value)


def _layout(archive: ZipFile, member: str) -> _Layout:
    layout = _Layout()
    if not _may_have_layout(archive, member):
        return layout
    zeros: list[tuple[int, int, str]] = []
    row, any_computed = 0, False
    with archive.open(member) as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                left, top, right, bottom = openpyxl.utils.range_boundaries(element.attrib["ref"])
                layout.merges[top].append(_Merge(range(left - 1, right), bottom))
            elif tag == "row":
                row, column = int(float(element.get("r", row + 1))), 0
                prefix = element.tag.removesuffix(tag)
                for cell in element:
                    reference = cell.get("r")
                    column = (
                        openpyxl.utils.coordinate_to_tuple(reference)[1]
                        if reference
                        else column + 1
                    )
                    if (formula := cell.findtext(f"{prefix}f")) is None:
                        continue
                    value, is_text = cell.findtext(f"{prefix}v"), cell.get("t", "n") != "n"
                    if value == "0":
                        zeros.append((row, column - 1, f"={formula}"))
                    elif value or (is_text and len(cell) > 1):
                        any_computed = True
                    else:
                        layout.unsaved[row][column - 1] = f"={formula}"
                element.clear()
    # XlsxWriter saves 0 for every formula, and asks the spreadsheet to work them out.
    books = [name for name in archive.namelist() if name.endswith("workbook.xml")]
    if (
        zeros
        and not any_computed
        and any(_RECALCULATES.search(archive.read(name)) for name in books)
    ):
        for row, position, formula in zeros:
            layout.unsaved[row][position] = formula
    return layout


def _may_have_layout(archive: ZipFile, member: str) -> bool:
    """A quick search for merged cells or formulas, which spares most sheets a second parse."""
    with archive.open(member) as source:
        tail = b""
        while block := source.read(2**20):
            if _MERGE_OR_FORMULA.search(tail + block):
                return True
            tail = block[-16:]
    return False
