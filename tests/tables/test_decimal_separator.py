"""A column that may hold lists or versions never decides how another column's numbers are read."""

import pandas as pd
import pytest

from pipetrain import InputError, read_table
from pipetrain.api.reading import reading_as

LISTS, VERSIONS = ["1,2", "3,14"], ["1.2", "3.14"]


@pytest.fixture
def read(tmp_path):
    def read(x, other, separator, other_kind="auto", **options):
        pd.DataFrame({"x": x, "other": other}).to_csv(
            tmp_path / "t.csv", sep=separator, index=False
        )
        return read_table(tmp_path / "t.csv", {"x": "auto", "other": other_kind}, **options)

    return read


@pytest.mark.parametrize(
    ("cell", "other", "separator", "stored_value"),
    [
        ("1.234", LISTS, ",", 1234),
        ("1.234", LISTS, "\t", 1234),
        ("1.234", LISTS, ";", 1234),
        ("1.234", VERSIONS, ";", 1.234),
        ("1,234", LISTS, ",", 1.234),
        ("1,234", VERSIONS, ";", 1234),
        ("1,234", VERSIONS, "\t", 1234),
    ],
)
def test_a_new_run_stops_where_a_stored_one_guessed(read, cell, other, separator, stored_value):
    with pytest.raises(InputError, match="decimals or thousands") as error:
        read([cell, "5"], other, separator)
    assert error.value.option == "decimal"
    assert read([cell, "5"], other, separator, "category", decimal=cell[1])["x"][2] == 1.234
    with reading_as({"reading_version": 2}):
        assert read([cell, "5"], other, separator)["x"][2] == stored_value


def test_with_a_stated_point_the_list_column_is_told_to_be_categories(read):
    with pytest.raises(InputError, match=r'categories = \["other"\]'):
        read(["1.234", "5"], LISTS, ",", decimal=".")


@pytest.mark.parametrize("separator", ",;\t")
def test_nor_do_the_lists_decide_for_a_later_file(read, separator):
    like = read(["1", "5"], LISTS, separator).attrs["form"]
    with pytest.raises(InputError, match="decimals or thousands"):
        read(["1.234", "5"], LISTS, separator, like=like)
    for other in (LISTS, ["1", "2"]):
        new = read(["1.234", "5"], other, separator, like=like, by_row=True)
        assert list(new.attrs["problems"]) == [2]


def test_a_later_file_keeps_the_columns_own_separator_beside_lists(read):
    like = read(["1.5", "5"], LISTS, ",").attrs["form"]
    for by_row in (False, True):
        assert read(["1.234", "5"], LISTS, ",", like=like, by_row=by_row)["x"][2] == 1.234
