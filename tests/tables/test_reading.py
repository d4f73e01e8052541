import datetime
import subprocess
import sys

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain import InputError, read_table

CLEAN = "region,unit_price,label\nA,1.5,NA\nB,1234.25,EU\nC,-3,None\n"
EXPECTED = {
    "region": ["A", "B", "C"],
    "unit_price": [1.5, 1234.25, -3],
    "label": ["NA", "EU", "None"],
}
ROWS = [list(EXPECTED), *zip(*EXPECTED.values(), strict=True)]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
KINDS = dict.fromkeys(EXPECTED, "auto")


@pytest.fixture
def read(tmp_path):
    def read(text, columns=KINDS, name="t.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / name, columns, **options)

    return read


@pytest.fixture
def column(read):
    def column(cells, kind="auto", separator=";", **options):
        text = f"k{separator}x\n" + "".join(f'k{separator}"{cell}"\n' for cell in cells)
        values = read(text, {"x": kind}, **options)["x"]
        return [None if pd.isna(value) else value for value in values]

    return column


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        page = book.create_sheet(name)
        for row in rows:
            page.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        '\ufeff"region"' + CLEAN.removeprefix("region"),
        SEMICOLONS,
        SEMICOLONS.replace("1234", "1.234"),
        SEMICOLONS.replace("1234", "1\u202f234"),
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace("1234.25", '"1,234.25"'),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n  \n,,\n"),
        "Label\n# Exported; today, at noon\n\n" + CLEAN,
        CLEAN.replace("region,unit_price,label", " REGION ,Unit Price, Label"),
        CLEAN.replace("C,", "region,unit_price,label\nC,"),
        CLEAN + "Total,1232.75,\n",
        "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_untidy_files_give_the_clean_files_result(read, text):
    assert read(text, others="auto").to_dict("list") == EXPECTED


def test_rows_are_numbered_as_a_spreadsheet_shows_them_and_omissions_are_noted(read):
    table = read('Sales\n\nx,note\n1,"two\nlines"\n\n2,b\nSum,3\n', {"x": "number", "note": "text"})
    assert table["note"].to_dict() == {4: "two\nlines", 6: "b"}
    assert table.attrs["notes"] == [
        "t.csv: the header is row 3; what is above it is left out.",
        "t.csv: row 7 holds totals, and is left out.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.5", "1,5"), "row 2: 4 cells under 3 headings"),
        (CLEAN.replace("-3,None", "-3,5,"), "row 4: 4 cells under 3 headings"),
        (CLEAN.replace(",EU", ""), "row 3: 2 cells under 3 headings"),
        (CLEAN.replace("EU", '"EU'), "row 3: a cell opens a quote"),
        (CLEAN.replace("-3", "three"), "row 4, column \"unit_price\": 'three' is not a number"),
        (CLEAN.replace("-3", "#DIV/0!"), "row 4, .* is not a number"),
        (CLEAN.replace("-3", "1e999"), "row 4, .* not a finite number"),
        (CLEAN.replace("-3", '"3,5"'), 'row 4, .* with "." as decimal separator'),
        (CLEAN.replace("label", "lable"), 'no column "label"; did you mean "lable"'),
        ("region,unit_price,label,label\nA,1,x,y\n", 'columns 3 and 4 are both headed "label"'),
        ("region,,unit_price,label\nA,7,1,x\n", "row 2: '7' is in column 2, which has no heading"),
        (CLEAN.replace("EU", "É").encode("cp1252"), "line 3 is not utf-8 text"),
        ("region,unit_price,label\n", "no rows below the header"),
        ("", "holds no table"),
        ("region,unit_price,label" + ",x" * 20_000, "may have 20,000 columns"),
    ],
)
def test_a_fault_is_named_with_its_place(read, text, message):
    with pytest.raises(InputError, match=rf"t\.csv: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t.xls", {}, "ending gives a table's format"),
        ("t.xlsx", {}, "cannot be read as a workbook"),
        ("t.parquet", {}, "cannot be read as Parquet"),
        ("t.csv", {"sheet": "Data"}, "has no sheets"),
        ("t.csv", {"encoding": "utf-9"}, "not a text encoding"),
    ],
)
def test_a_file_of_another_format_is_refused(read, name, options, message):
    with pytest.raises(InputError, match=message):
        read(CLEAN, name=name, **options)


def test_a_file_marked_as_utf8_is_read_so_whatever_the_stated_encoding(read):
    table = read("x\né\n".encode("utf-8-sig"), {"x": "text"}, encoding="cp1252")
    assert table["x"].tolist() == ["é"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_stated_encoding_is_used(read, encoding):
    assert read("x\né\n".encode(encoding), {"x": "text"}, encoding=encoding)["x"].tolist() == ["é"]


def test_a_decimal_comma_in_a_lone_column_is_not_cut_short(read):
    with pytest.raises(InputError, match="row 2: 2 cells under 1"):
        read("x\n1,5\n2,5\n", {"x": "number"})


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,5", "1.234", "2e3"], [1.5, 1234, 2000]),
        (["$1,200.50", "-$3", "($4)"], [1200.5, -3, -4]),
        (["12,5 €", "3 €"], [12.5, 3]),
        (["50%", "2,5 %"], [0.5, 0.025]),
        (["\u22122", "3-", "\uff14", "+5"], [-2, -3, 4, 5]),
        (["12,34,567.5", "1'000"], [1234567.5, 1000]),
        (["1", "NA", "", "n/a", "?", "-", "NaN"], [1, *[None] * 6]),
    ],
)
def test_numbers_are_read_as_people_write_them(column, cells, numbers):
    assert column(cells) == numbers


@pytest.mark.parametrize(
    "cells",
    [["1", "2", "3+"], ["1 kg", "2 kg", "3 kg"], ["$1", "$2", "€3"], [*"123", *["unknown"] * 9]],
)
def test_a_number_column_never_turns_into_categories_unless_asked(column, cells):
    with pytest.raises(InputError, match=r'is not a number.*categories = \["x"\]'):
        column(cells)
    assert column(cells, "category") == cells


def test_three_digits_after_a_separator_are_not_guessed_at(column, read):
    for cell, separator in [("1,234", ";"), ("1.234", ";"), ("1,234", ",")]:
        with pytest.raises(InputError, match=r"row 2, .* decimals or thousands") as error:
            column([cell], separator=separator)
        assert error.value.option == "decimal"
    assert column(["1.234"], separator=",") == [1.234]
    assert column(["1.234"], decimal=",") == [1234]
    assert column(["1,234"], decimal=",") == [1.234]
    assert read("x;y\n1,234;0,5\n", {"x": "auto"}, others="auto")["x"].tolist() == [1.234]
    assert read('x,y\n"1,234",0.5\n', {"x": "auto"}, others="auto")["x"].tolist() == [1234]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.booleans())
def test_any_float_comes_back_exactly(tmp_path_factory, numbers, comma):
    path, decimal = tmp_path_factory.mktemp("floats") / "t.csv", "," if comma else "."
    pd.DataFrame({"k": "k", "x": [*numbers, 0.5]}).to_csv(
        path, sep=";", decimal=decimal, index=False
    )
    assert read_table(path, {"x": "auto"})["x"].tolist() == [*numbers, 0.5]


def test_labels_keep_their_meaning(column):
    cells = ["007", "7.0", "7", "TRUE", "true", "e\u0301", "é", "a  b", "NA", "", "gone"]
    labels = ["007", "7", "7", "true", "true", "é", "é", "a b", "NA", None, None]
    assert column(cells, "category", missing=["gone"]) == labels
    assert column(["1st", "2nd", "3rd", "3rd"]) == ["1st", "2nd", "3rd", "3rd"]


@pytest.mark.parametrize(
    ("cell", "date_format"),
    [
        ("2024-02-01", None),
        ("2024/02/01", None),
        ("2024-02-01T05:30:00+05:30", None),
        ("01.02.2024", None),
        ("1 Feb 2024", None),
        ("February 1, 2024 00:00", None),
        ("01/02/2024", "%d/%m/%Y"),
        ("2/1/24", "%m/%d/%y"),
        ("2024-02-01", "%d/%m/%Y"),
    ],
)
def test_dates_are_read_into_utc(column, cell, date_format):
    expected = datetime.datetime(2024, 2, 1, tzinfo=datetime.UTC)
    assert column([cell, "NA"], date_format=date_format) == [expected, None]


@pytest.mark.parametrize(
    ("cell", "date_format", "message"),
    [
        ("01/02/2024", None, "row 3, .* form must be stated"),
        ("2024-02-30", None, "row 3, .* is not a date"),
        ("13/13/2024", "%d/%m/%Y", "row 3, .* is not a date of the form"),
        ("01/02/2024", "%Q", "not a date format"),
    ],
)
def test_an_ambiguous_date_is_refused(column, cell, date_format, message):
    with pytest.raises(InputError, match=message):
        column(["2024-01-01", cell], date_format=date_format)


def test_nanoseconds_in_one_cell_leave_the_others_their_range(column):
    fine, far = column(["2024-02-01T00:00:00.123456789", "9999-12-31"])
    assert (fine.microsecond, far.year) == (123456, 9999)


def test_the_sheet_is_found_by_its_columns(tmp_path):
    indented = [["Report"], [], *([None, *row] for row in ROWS)]
    path = workbook(tmp_path / "t.xlsx", Notes=[["Read me"]], Data=indented)
    assert read_table(path, KINDS).to_dict("list") == EXPECTED
    workbook(path, Old=ROWS[:2], New=ROWS)
    with pytest.raises(InputError, match=r"several sheets .* New, Old"):
        read_table(path, KINDS)
    with pytest.raises(InputError, match='did you mean "New"'):
        read_table(path, KINDS, sheet="Newe")
    assert read_table(path, KINDS, sheet="New").to_dict("list") == EXPECTED


def test_a_workbooks_own_numbers_need_no_decimal_separator(tmp_path):
    path = workbook(tmp_path / "t.xlsx", Data=[["x"], [1.234], ["1,5"], ["1.234"], ["NA"]])
    assert read_table(path, {"x": "auto"})["x"].fillna(0).tolist() == [1.234, 1.5, 1234, 0]


def test_parquet_gives_the_same_table_and_refuses_nested_cells(tmp_path):
    path, day = tmp_path / "t.parquet", datetime.datetime(2024, 2, 1, tzinfo=datetime.UTC)
    pd.DataFrame(EXPECTED, index=[5, 1, 9]).to_parquet(path)
    assert read_table(path, KINDS, others="auto", decimal=",").to_dict("list") == EXPECTED
    pyarrow.parquet.write_table(pa.table({"day": [day], "yes": [True], "list": [[1]]}), path)
    table = read_table(path, {"list": "skip"}, others="auto")
    assert table.to_dict("list") == {"day": [day], "yes": ["true"]}
    with pytest.raises(InputError, match='column "list" holds list'):
        read_table(path, {"list": "auto"})


@pytest.mark.slow
def test_reading_a_table_does_not_load_torch():
    program = "import sys; from pipetrain import read_table; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


def test_days_since_1900_under_a_dates_heading_are_pointed_out(read):
    table = read("sold_on,price\n45292,45292\n", {"sold_on": "auto", "price": "auto"})
    (note,) = table.attrs["notes"]
    assert '"sold_on" is read as numbers; if they are dates' in note


def test_the_table_can_be_changed(read):
    table = read("x,day\n1.5,2024-01-01\n", {"x": "auto", "day": "auto"})
    table.loc[2, "x"], table.loc[2, "day"] = 2.5, pd.NaT
    assert table["x"].tolist() == [2.5]
