"""Merged cells and formulas."""

import zipfile

import openpyxl
import pandas as pd
import pytest

from pipetrain import InputError, read_table
from pipetrain.api.reading import reading_as


@pytest.fixture
def book(tmp_path):
    def book(rows, *merges, edit=(b"", b"")):
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        for merge in merges:
            workbook.active.merge_cells(merge)
        workbook.save(tmp_path / "a.xlsx")
        with (
            zipfile.ZipFile(tmp_path / "a.xlsx") as original,
            zipfile.ZipFile(tmp_path / "t.xlsx", "w") as edited,
        ):
            for name in original.namelist():
                edited.writestr(
                    name, original.read(name).replace(b"<v />", b"<v></v>").replace(*edit)
                )
        return tmp_path / "t.xlsx"

    return book


def read(path, **options):
    return read_table(path, {"y": "auto"}, others="auto", **options)


def test_an_index_that_pandas_merged_comes_back_whole(tmp_path):
    table = pd.DataFrame(
        {
            "region": list("nnnss"),
            "year": [1.125, 1.125, 2, 2, 2],
            "k": list("abcde"),
            "y": range(5),
        }
    )
    table.set_index(["region", "year", "k"]).to_excel(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx", decimal=",").to_dict("list") == table.to_dict("list")


def test_a_name_that_repeats_takes_the_merged_cell_above_it(book):
    rows = [["y", 2023, None, 2024], [None, "Q1", "Q2", "Q1", "Q3"], [1, 2, 3, 4, 5]]
    table = read(book(rows, "A1:A2", "B1:C1", "D1:E1"))
    assert table.to_dict("records") == [{"y": 1, "2023 Q1": 2, "Q2": 3, "2024 Q1": 4, "Q3": 5}]
    new = read_table(book([row[:3] for row in rows], "A1:A2", "B1:C1"), {"2023 Q1": "number"})
    assert new["2023 Q1"].tolist() == [2]


def test_titles_footnotes_and_totals_that_are_merged_are_no_rows(book):
    rows = [
        ["y"],
        ["name", "score"],
        [None, "a", "y"],
        ["p", 1, 2],
        ["Section"],
        ["q", 3],
        ["r", 5, 6],
    ]
    rows += [["Total", None, 11], ["Source: us"]]
    table = read(book(rows, "A1:C1", "A2:A3", "B2:C2", "A5:C5", "B6:C6", "A8:B8", "A9:C9"))
    assert table.to_dict("list") == {"name": list("pqr"), "a": [1, 3, 5], "y": [2, 3, 6]}
    assert "one merged cell are left out: 2, from row 5" in "".join(table.attrs["notes"])


def test_cells_that_are_merged_for_their_size_add_no_row_or_column(book):
    rows = [["name", None, "y"], ["p", None, 1], [], ["q", None, 2]]
    path = book(rows, "A1:B1", "A2:B3", "C2:C3", "A4:B4", edit=(b'"A4:B4"', b'"A4:B1048576"'))
    assert read(path).to_dict("list") == {"name": ["p", "q"], "y": [1, 2]}


FORMULAS = [["x", "y"], [1, 2], ["=B3*2", 3], [4, 5]]


@pytest.mark.parametrize("value", [b"<v></v>", b"", b"<v>0</v>"])
def test_a_formula_that_was_never_calculated_is_refused_where_it_is_read(book, value):
    path = book(FORMULAS, edit=(b"<v></v>", value))
    with pytest.raises(InputError, match=r"row 3, column \"x\": '=B3\*2' is a formula with no sa"):
        read(path)
    assert read_table(path, {"y": "auto"})["y"].tolist() == [2, 3, 5]
    assert list(read(path, by_row=True).attrs["problems"]) == [3]


@pytest.mark.parametrize(
    ("edit", "value"),
    [((b"<v></v>", b"<v>6</v>"), 6), ((b'<c r="A3">', b'<c r="A3" t="str">'), -1)],
)
def test_a_formula_gives_its_saved_value_which_may_be_empty(book, edit, value):
    assert read(book(FORMULAS, edit=edit))["x"].fillna(-1).tolist() == [1, value, 4]


def test_a_stored_run_keeps_its_gaps(book):
    path = book([["x", "y"], [1, 2], [None, 3], ["=1+1", 4]], "A2:A3")
    with reading_as({"reading_version": 2}):
        assert read(path)["x"].isna().tolist() == [False, True, True]
