"""`split.time`, held against pandas and scikit-learn's TimeSeriesSplit."""

import datetime
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from changing_data import audit, notes, pipeline, scored, warm_start
from search_kit import sweep_here
from sklearn.model_selection import TimeSeriesSplit
from split_kit import days, most_splits, prepared, rows, saved, split_of
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain import InputError

DAY = np.random.default_rng(1).permutation(120)


def spans(moments, split):
    by_split = pd.Series(np.asarray(moments)).groupby(split)
    return {name: (dates.min(), dates.max()) for name, dates in by_split}


IN_ORDER = {"train": (0, 77), "valid": (78, 107), "test": (108, 119)}


@pytest.mark.parametrize(
    ("values", "options", "split"),
    [
        (days(DAY), {}, {}),
        (days(DAY), {}, {"shuffle": False}),
        (days(DAY), {"exclude": ["when"]}, {}),
        (days(DAY), {"name_column": "when"}, {}),
        (days(DAY), {"categories": ["when"]}, {}),
        (days(DAY), {"columns": ["x0"], "path": "d.parquet"}, {}),
        (days(DAY).strftime("%d/%m/%Y"), {"exclude": ["when"], "date_format": "%d/%m/%Y"}, {}),
        ([f"{2000 + day // 12}-{day % 12 + 1:02}" for day in DAY], {}, {}),
        (DAY - 20, {}, {"time": "when"}),
    ],
)
def test_the_latest_rows_are_held_out_in_any_order(values, options, split):
    assert spans(DAY, split_of(saved(rows(when=values), **options), test=0.1, **split)) == IN_ORDER


@pytest.mark.parametrize(
    "values",
    [
        days(DAY).to_numpy(),
        [datetime.date(2024, 1, 1) + datetime.timedelta(int(day)) for day in DAY],
    ],
)
def test_a_datasets_own_fields_have_dates(values):
    dataset = TensorDataset(torch.arange(120.0)[:, None], torch.arange(120) % 2)
    dataset.sample_fields = {"when": values}
    assert spans(DAY, split_of(dataset, test=0.1)) == IN_ORDER


@pytest.mark.parametrize("split", [{"test": 0.1}, {"folds": 4, "fold": 3}])
def test_one_moment_is_never_cut_in_two(split):
    assert most_splits(DAY // 13, split_of(rows(date=days(DAY // 13)), **split)) == 1


@pytest.mark.parametrize(("count", "most"), [(120, None), (103, None), (120, 17)])
def test_folds_are_scikit_learns_backtests(count, most):
    order = np.random.default_rng(0).permutation(count)
    for fold, (train, valid) in enumerate(TimeSeriesSplit(4, max_train_size=most).split(order), 1):
        found = split_of(rows(count, date=days(order)), folds=4, fold=fold, train=most)
        assert sorted(order[found == "train"]) == train.tolist()
        assert sorted(order[found == "valid"]) == valid.tolist()


def test_every_backtest_has_the_same_test_split():
    first, last = (split_of(rows(date=days(DAY)), folds=3, fold=fold, test=20) for fold in (1, 3))
    assert spans(DAY, first)["test"] == spans(DAY, last)["test"] == (100, 119)


def test_a_subset_is_still_split_by_time():
    found = spans(DAY, split_of(rows(date=days(DAY)), subset=0.5))
    assert found["train"][1] < found["valid"][0]


def test_a_row_with_no_date_is_not_used():
    data = prepared(rows(date=pd.Series(days(DAY)).where(DAY >= 20)), time="date", valid=0.2)
    assert spans(DAY, data.assignment.split) == {-1: (0, 19), 0: (20, 99), 1: (100, 119)}
    assert any('20 sample(s) with no "date"' in note for note in data.notes)


def test_with_a_group_the_latest_rows_of_new_groups_are_held_out():
    who = (DAY + 3) // 6
    found = split_of(rows(date=days(DAY), patient=who), time="date", group="patient")
    assert spans(DAY, found) == {"train": (0, 89), "": (90, 92), "valid": (93, 119)}
    with pytest.raises(InputError, match=r"only one of split\.time and split\.group"):
        split_of(rows(date=days(DAY), patient=DAY % 6), time="date", group="patient")


def test_a_later_copy_of_a_training_row_is_not_held_out():
    frame = rows(date=days(range(120)))
    frame.iloc[115:, :3] = frame.iloc[:5, :3].to_numpy()
    found = split_of(saved(frame, exclude=["date"]))
    assert spans(range(120), found) == {"train": (0, 89), "valid": (90, 114), "": (115, 119)}


def test_without_a_shuffle_the_date_that_the_rows_are_sorted_by_is_meant():
    frame = rows(store_id=np.arange(120) % 8, opened=days(DAY), week=days(np.arange(120) // 8))
    assert spans(range(120), split_of(frame, shuffle=False))["valid"] == (88, 119)


def test_a_class_that_only_occurs_late_is_still_scored():
    frame = rows(date=days(DAY))
    frame.loc[DAY >= 115, "y"] = "new"
    loss = {"use": "cross_entropy", "weight": "balanced"}
    run = pipetrain.train(pipeline(saved(frame), loss=loss))
    assert run.attributes["data"]["sizes"] == {"train": 90, "valid": 30}
    assert np.isfinite(run.summary["valid"]["loss"]).all()
    assert "5 held-out sample(s)" in notes(run)


@pytest.mark.parametrize(
    ("frame", "split", "expected"),
    [
        (rows(date=days(DAY), y=np.where(DAY < 100, "a", "b")), {}, "all of one class"),
        (rows(year=2020 + DAY % 3), {"time": "year", "folds": 3}, "3 different .* into 4 periods"),
        (rows(), {"time": "y"}, "neither a number nor a date"),
        (rows(date=days(DAY)), {"time": "dtae"}, '"date"'),
    ],
)
def test_what_cannot_be_split_by_time_is_refused(frame, split, expected):
    with pytest.raises(InputError, match=expected) as raised:
        split_of(frame, **split)
    assert raised.value.option == "split.time"


def test_an_excluded_date_of_unknown_form_is_not_shuffled():
    with pytest.raises(InputError, match="date_format"):
        split_of(saved(rows(when=days(DAY % 12).strftime("%d/%m/%Y")), exclude=["when"]))


def test_a_run_records_its_dates_and_can_be_scored_on_a_single_day():
    run = pipetrain.train(pipeline(saved(rows(date=days(DAY)))))
    assert audit(run)["split_by"] == {"group": None, "time": "date"}
    assert "train 2024-01-01 to 2024-03-30, valid 2024-03-31 to 2024-04-29" in notes(run)
    saved(rows(12, date=days([200] * 12)), "may.csv")
    assert len(scored(run, "valid", **{"data.path": "may.csv"}).samples) == 12


def test_the_audit_counts_rows_of_the_datas_own_split_that_are_not_later():
    frame = rows(date=days(range(120)))
    saved(frame.iloc[np.r_[40:45, 100:120]], "t.csv")
    run = pipetrain.train(pipeline(saved(frame.iloc[np.r_[:40, 45:100]], test="t.csv")))
    assert audit(run)["earlier_dates"] == {"date": {"test": 5}}


def test_a_warm_start_holds_out_only_what_is_later_than_its_parents_training():
    frame = rows(date=days(range(120)))
    parent = pipetrain.train(pipeline(saved(frame[:110]), split={"valid": 10}))
    run = warm_start(saved(frame), parent, split={"valid": 20, "test": 20})
    listed = pipetrain.read_runs(run, table="splits")
    expected = {"train": (0, 99), "valid": (100, 109), "test": (110, 119)}
    assert spans(listed["index"], listed["split"]) == expected


@pytest.mark.slow
def test_a_sweeps_winner_is_its_last_backtest():
    tables = pipeline(saved(rows(date=days(DAY))), split={"folds": 2})
    Path("sweep.toml").write_text(tomli_w.dumps(tables))
    sweep_here()
    assert tomllib.loads(Path("out/best.toml").read_text())["split"]["fold"] == 2


@pytest.mark.parametrize(
    "form", ["%Y.%m.%d", "%Y%m%dT%H%M%S", "%d/%m/%Y", "%d%b%Y", "%a, %d %b %Y %H:%M:%S GMT"]
)
def test_dates_with_one_reading_are_split_by_time(form):
    found = split_of(rows(seen=days(DAY).strftime(form)))
    assert ((found == "valid") == (DAY >= 90)).all()


@pytest.mark.parametrize("form", ["%b %Y", "%m/%Y"])
def test_months_are_split_by_time(form):
    frame = rows(seen=pd.date_range("2020-01", periods=12, freq="MS")[DAY // 10].strftime(form))
    assert ((split_of(frame) == "valid") == (DAY >= 90)).all()


@pytest.mark.parametrize("form", ["%b-%y", "%Y_%m_%d"])
def test_dates_in_another_form_stop_the_run_until_it_is_stated(form):
    frame = rows(seen=days(DAY).strftime(form))
    with pytest.raises(InputError, match=r'"seen" holds dates.*date_format'):
        split_of(frame)
    found = split_of(saved(frame, date_format=form))
    assert DAY[found == "train"].max() < DAY[found == "valid"].min()


@pytest.mark.parametrize("form", ["Mark {}", "Market {}0", "1.2.{}", "May Street {}"])
def test_other_texts_are_not_taken_for_dates(form):
    frame = rows(kind=[form.format(day % 9) for day in DAY])
    assert (split_of(frame) == split_of(frame, time=False)).all()


def test_the_dates_of_a_saved_index_count():
    rows().set_index(days(DAY)).to_csv("d.csv")
    found = split_of({"use": "table", "path": "d.csv", "target": "y"})
    assert ((found == "valid") == (DAY >= 90)).all()


def test_new_rows_from_the_training_period_are_not_scored():
    frame = rows(140, date=days([*DAY, *range(10, 20), *range(200, 210)]))
    run = pipetrain.train(pipeline(saved(frame[:120]), split={"valid": 30}))
    saved(frame)
    found = scored(run, "valid")
    assert {*found.samples.rows.tolist()} == {*np.flatnonzero(DAY >= 90), *range(130, 140)}
