"""No row is lost: to a stray quote, or to another row's fault."""

import zipfile

import openpyxl
import pandas as pd
import pytest

from pipetrain import InputError, read_table
from pipetrain.api.reading import reading_as

STRAY = 'kind,name,v\nhat,"Big one,1.5\ncap,b,2.5\nhat,c 24",3.5\ncap,d,4.5\n'
BESIDE_A_QUOTED_CELL = 'shop,name,v\n"Smith, J","Big one,1.5\ncap,c 24",3.5\ncap,d,4.5\n'


@pytest.fixture
def read(tmp_path):
    def read(text, kind="text", **options):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return read_table(tmp_path / "t.csv", {"name": kind}, others="auto", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        STRAY,
        STRAY.replace(",", ";").replace("\n", "\r\n"),
        STRAY.replace('c 24",3.5', 'c,3.5"'),
        'name,v\n",1\n",2\n',
        'v,name\n1,"a\n\n2,b"\n',
        BESIDE_A_QUOTED_CELL,
        'name,shop,v\n"Big one,hat,1.5\nc 24","Smith, J",3.5\nd,cap,4.5\n',
    ],
)
def test_quotes_that_pair_up_across_rows_are_refused(read, text):
    with pytest.raises(InputError, match="row 2: a quote opens here and closes in a later row"):
        read(text)


def test_a_stored_run_keeps_the_rows_that_a_quote_joined(read):
    with reading_as({"reading_version": 2}):
        assert read(BESIDE_A_QUOTED_CELL)["name"].tolist() == ["Big one,1.5\ncap,c 24", "d"]


def test_one_mistyped_cell_does_not_make_its_rows_decimals_thousands(read):
    like = read("name,v\n1.5,2.25\n", "number").attrs["form"]
    new = "name\tv\n1.5\t2.500\n1,5\t2.500\n"
    table = read(new, "number", like=like, by_row=True)
    assert table["v"][2] == 2.5
    assert list(table.attrs["problems"]) == [3]
    assert 'decimal = "." or ","' in table.attrs["problems"][3]
    with reading_as({"reading_version": 2}):
        assert read(new, "number", like=like, by_row=True)["v"].tolist() == [2.5, 2500]


@pytest.mark.parametrize("names", [['"Big one', "b", 'c 24"'], ['"Big" one', "b", '"c']])
def test_between_tabs_a_stray_quote_is_text(read, names):
    table = read("name\tv\n" + "".join(f"{name}\t1\n" for name in names))
    assert table["name"].to_dict() == dict(enumerate(names, 2))
    assert "kept as text" in table.attrs["notes"][0]


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("cell", ["two\nlines", "Dear Sir,\n\nwell, no", "good, really\nthanks"])
def test_a_cell_may_still_span_lines(read, cell, separator):
    written = pd.DataFrame({"name": [cell, "b"], "label": ["pos", "neg"]})
    assert read(written.to_csv(index=False, sep=separator))["name"].tolist() == [cell, "b"]


def test_lines_that_could_be_rows_or_one_cell_are_pointed_out(read):
    assert read('name\n"a\nb"\nc\n').attrs["notes"] == [
        "t.csv: rows with a quoted cell of several lines that could be rows: 1, from row 2; "
        "`multiline` says whether a cell may have several lines."
    ]


def test_by_row_a_stray_quote_affects_only_its_row(read):
    table = read(STRAY, by_row=True)
    assert table["v"].tolist() == [1.5, 2.5, 3.5, 4.5]
    assert list(table.attrs["problems"]) == [2]


@pytest.mark.parametrize(
    ("text", "rows", "faulty"),
    [
        ("name,v\na,1\n,\n\nb,2\n,\n", [2, 3, 5], [3]),
        ('name\na\n\n""\nb\n\n', [2, 3, 4, 5], [3, 4]),
        ("name,v\na,1,\nb,2\nc,3\n", [2, 3, 4], [2]),
        ("name,v\n,-\nb,2\n", [2, 3], [2]),
        ("name,v\na,1,\nb,2,\n", [2, 3], []),
    ],
)
def test_by_row_the_rows_above_an_answer_are_all_kept(read, text, rows, faulty):
    table = read(text, by_row=True)
    assert (table.index.tolist(), list(table.attrs["problems"])) == (rows, faulty)


def test_a_label_that_says_total_is_no_row_of_totals(read):
    like = read("name,v\nTotal,1\nShell,2\nBP,3\n", "category").attrs["form"]
    new = "name,v\nBP,1\nShell,2\nTotal,3\n"
    assert len(read(new)) == 2
    assert len(read(new, like=like)) == 3


def test_a_row_number_that_no_sheet_can_have_is_refused(tmp_path):
    pd.DataFrame({"y": [1]}).to_excel(tmp_path / "a.xlsx", index=False)
    far = b'<row r="2000000000"><c r="A2000000000"/></row></sheetData>'
    with (
        zipfile.ZipFile(tmp_path / "a.xlsx") as original,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as edited,
    ):
        for name in original.namelist():
            edited.writestr(name, original.read(name).replace(b"</sheetData>", far))
    with pytest.raises(InputError, match="a row beyond 1,048,576"):
        read_table(tmp_path / "b.xlsx", {"y": "auto"})


def test_by_row_a_sheets_empty_row_is_kept(tmp_path):
    book = openpyxl.Workbook()
    for row in [["a", "b"], [1, 2], [], [3, 4, "note"], [5, 6]]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", {"a": "number"}, by_row=True)
    assert table["a"].fillna(0).tolist() == [1, 0, 3, 5]
    assert list(table.attrs["problems"]) == [3, 4]
