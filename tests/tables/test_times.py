"""Durations, times of day, months and dates, whichever format holds them."""

import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from pipetrain import InputError, read_table
from pipetrain.api.reading import reading_as

WAITS = pd.to_timedelta(["1h30min", "25h", "-1h", "0s", "2.5s", None])
CLOCK = [datetime.time(0, 0), datetime.time(9, 5), datetime.time(23, 59, 59, 500_000)]
STORED = {"reading_version": 2}


@pytest.fixture
def read(tmp_path):
    def read(cells, kind="auto", other="k", **options):
        pd.DataFrame({"k": other, "x": cells}).to_csv(tmp_path / "t.csv", index=False)
        return read_table(tmp_path / "t.csv", {"x": kind}, others="auto", **options)

    return read


def saved(values, path, number_format=None):
    table = pd.DataFrame({"k": "k", "x": values})
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["k", "x"])
        for row, value in enumerate(values, 2):
            book.active.append(["k", None if pd.isna(value) else value])
            if number_format:
                book.active.cell(row, 2).number_format = number_format
        book.save(path)
    else:
        table.to_csv(path, index=False) if path.suffix == ".csv" else table.to_parquet(path)
    return path


def values_of(path, kind="auto", **options):
    return read_table(path, {"x": kind}, **options)["x"].tolist()


def utc(moments, **parsing):
    return pd.to_datetime(moments, utc=True, **parsing).tolist()


@pytest.mark.parametrize(
    ("name", "unit"),
    [("t.csv", "ns"), ("t.xlsx", "us"), *(("t.parquet", unit) for unit in ("ms", "us", "ns"))],
)
def test_a_duration_is_its_seconds_in_every_format(name, unit, tmp_path):
    found = values_of(saved(WAITS.as_unit(unit), tmp_path / name))
    assert found == pytest.approx(WAITS.total_seconds().tolist(), nan_ok=True)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet"])
def test_a_time_of_day_is_its_seconds_since_midnight(name, tmp_path):
    assert values_of(saved(CLOCK, tmp_path / name)) == [0, 9 * 3600 + 300, 86_399.5]


def test_over_a_day_under_a_clocks_format_is_still_a_duration(tmp_path):
    assert values_of(saved([0.5, 1.25, 70], tmp_path / "t.xlsx", "h:mm")) == [
        days * 86_400 for days in (0.5, 1.25, 70)
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1:30:00", "100:00:01", "-0:30:00"], ["90min", "100h1s", "-30min"]),
        (["1 day, 1:00:00", "-1 day, 23:00:00", "2 days"], ["25h", "-1h", "48h"]),
        (["2h 50m", "19h", "5m"], ["170min", "19h", "5min"]),
        (["PT1H30M", "P1DT0.5S"], ["90min", "24h0.5s"]),
        (["1:08 PM", "12:00 AM", "12:30\u202fpm", "9am"], ["13h8min", "0s", "12h30min", "9h"]),
        (["1:23.456", "1:30"], ["83.456s", "90s"]),
        (["13:08", "9:05"], ["13h8min", "9h5min"]),
    ],
)
def test_times_are_read_as_people_write_them(read, cells, expected):
    assert read(cells)["x"].tolist() == pd.to_timedelta(expected).total_seconds().tolist()


@pytest.mark.parametrize(
    "cells",
    [["80s", "90s"], ["16:9", "16:10"], ["30 days", "1 year"], ["2011-12", "2010-11", "2012-13"]],
)
def test_labels_that_only_resemble_times_stay_labels(read, cells):
    assert read(cells)["x"].tolist() == cells


def test_two_part_times_beside_three_part_times_need_time_format(read):
    with pytest.raises(InputError, match=r"row 2, .* minutes and seconds") as error:
        read(["59:30", "1:02:10"])
    assert error.value.option == "time_format"
    assert read(["59:30", "1:02:10"], time_format="m:ss")["x"].tolist() == [3570, 3730]


def new_rows(read, trained, kind, cells):
    table = read(cells, kind, like=read(trained).attrs["form"], by_row=True)
    return [table.attrs["problems"].get(row, value) for row, value in table["x"].items()]


def test_a_new_time_is_read_only_in_a_unit_that_training_shows(read):
    lap, bare, gap = new_rows(read, ["1:23.4"], "number", ["1:30", "90", "NA"])
    assert (lap, "is not a time" in bare, pd.isna(gap)) == (90, True, True)
    same, finer = new_rows(read, ["3:45"], "number", ["03:45:00", "0:03:45"])
    assert (same, "has seconds" in finer) == (13_500, True)
    assert "time_format" in new_rows(read, ["0:03:45"], "number", ["3:45"])[0]
    assert "is not a number" in new_rows(read, ["90"], "number", ["1:30:00"])[0]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("frequency", ["M", "Q", "W", "D"])
def test_a_period_is_the_day_on_which_it_starts(name, frequency, tmp_path):
    periods = pd.period_range("2023-11-15", periods=4, freq=frequency)
    assert values_of(saved(periods, tmp_path / name)) == utc(periods.start_time)


@pytest.mark.parametrize("frequency", ["Q-MAR", "Y-JUN"])
def test_a_fiscal_period_in_parquet_starts_where_pandas_starts_it(frequency, tmp_path):
    periods = pd.period_range("2023-11-15", periods=4, freq=frequency)
    assert values_of(saved(periods, tmp_path / "t.parquet")) == utc(periods.start_time)


def test_periods_are_known_by_their_metadata_too(tmp_path):
    stated = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "M"}'}
    schema = pa.schema([pa.field("x", pa.int64(), metadata=stated)])
    pyarrow.parquet.write_table(pa.table([[14]], schema=schema), tmp_path / "t.parquet")
    assert values_of(tmp_path / "t.parquet") == utc(["1971-03-01"])


DAYS = pd.to_datetime(["2012-02-01 00:00:00", "2012-12-31 13:05:07", "2013-09-10 09:30:00"])


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m", "%b %Y", "%B %Y", "%m/%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y %H:%M", "%m/%d/%y"),
        *("%d/%m/%y", "%m/%d/%Y %I:%M:%S %p", "%d-%b-%y", "%Y%m%dT%H%M%S", "%Y-%m-%d %H:%M:%S UTC"),
        *("%a, %d %b %Y %H:%M:%S +0530", "%d.%m.%y", "%d.%m.%y %H:%M"),
    ],
)
def test_unambiguous_dates_need_no_format(read, form):
    cells = DAYS.strftime(form)
    assert read(cells)["x"].tolist() == utc(cells, format=form.replace("+0530", "%z"))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], '"%d/%m/%Y" or "%m/%d/%Y"'),
        (["28-12-12"], '"%d-%m-%y" or "%y-%m-%d"'),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "row 4, .* not a date in the order day/"),
        (["12/31/55", "1/2/70"], "row 2, .* 1900s or the 2000s"),
        (["2024-01-02", "2024-02-02", "13/02/2024"], "row 2, .* swapped by a spreadsheet"),
    ],
)
def test_ambiguous_dates_ask_for_their_format(read, cells, message):
    with pytest.raises(InputError, match=message) as error:
        read(cells)
    assert error.value.option == "date_format"


@pytest.mark.parametrize("cells", [["01.01.11", "01.02.10"], ["18.00.00", "31.12.12"]])
def test_dotted_codes_are_not_dates(read, cells):
    assert read(cells)["x"].tolist() == cells


def test_dates_in_an_unknown_form_name_the_option_that_reads_them(read):
    with pytest.raises(InputError, match="state its form in date_format"):
        read(["12.31.2012"])
    assert read(["12.31.2012"], date_format="%m.%d.%Y")["x"].tolist() == utc(["2012-12-31"])


def test_another_column_or_a_format_without_the_time_gives_the_order(read):
    assert read(["01/02/2024"], other="02/13/2024")["x"].tolist() == utc(["2024-01-02"])
    assert read(["01/02/2024 9:00"], date_format="%d/%m/%Y")["x"].tolist() == utc(
        ["2024-02-01 9:00"]
    )


@pytest.mark.parametrize(
    ("trained", "new"),
    [("31/12/2012", "01/02/2024"), ("12/31/2012", "02/01/2024"), ("31.12.12", "01.02.24")],
)
def test_a_lone_new_date_is_read_in_trainings_order(read, trained, new):
    assert new_rows(read, [trained], "date", [new]) == utc(["2024-02-01"])


def test_a_new_date_in_another_order_or_an_unknown_order_gets_a_problem(read):
    assert "not a date in the order" in new_rows(read, ["31/12/2012"], "date", ["12/31/2012"])[0]
    clear, ambiguous = new_rows(read, ["2012-12-31"], "date", ["31/12/2012", "01/02/2012"])
    assert ([clear], "date_format" in ambiguous) == (utc(["2012-12-31"]), True)


@pytest.mark.parametrize(
    ("labels", "cells"),
    [
        (["09:05", "17:00"], [datetime.time(9, 5), datetime.time(17)]),
        (["Mar 2024", "Apr 2024"], [datetime.datetime(2024, month, 1) for month in (3, 4)]),
    ],
)
def test_times_that_serve_as_labels_keep_trainings_spelling(read, labels, cells, tmp_path):
    like = read(labels, "category").attrs["form"]
    assert values_of(saved(cells, tmp_path / "t.xlsx"), "category", like=like) == labels


def test_a_zone_is_read_without_a_database_of_zones(tmp_path):
    moments = pa.array([86_400_000], pa.timestamp("ms", tz="Nowhere/Unlisted"))
    pyarrow.parquet.write_table(pa.table({"x": moments}), tmp_path / "t.parquet")
    assert values_of(tmp_path / "t.parquet") == utc(["1970-01-02"])


def test_a_stored_run_reads_times_and_months_as_it_did(read, tmp_path):
    with reading_as(STORED):
        assert values_of(saved(WAITS[:1].as_unit("ms"), tmp_path / "t.parquet")) == [5_400_000]
        for cells in (["1:30:00", "2:00:00"], ["2024-03", "2024-04"]):
            assert read(cells)["x"].tolist() == cells
        with pytest.raises(InputError, match="form must be stated"):
            read(["31/12/2012"])
