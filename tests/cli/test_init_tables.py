"""What `init` writes for an untidy table trains, and predicts."""

import io
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pipeline_kit import command, in_empty_folder  # noqa: F401

import pipetrain

ROWS = np.arange(60)
SHORT = {"run.length": "1 step", "model.use": "mlp"}


def saved(name="t.csv", **columns):
    table = pd.DataFrame({"a": ROWS % 7 / 2, "y": np.array(["no", "yes"])[ROWS % 2]} | columns)
    table.to_parquet(name) if name.endswith("parquet") else table.to_csv(name, index=False)
    return name


def init(capsys, data, *settings):
    flags = [part for setting in settings for part in ("--set", setting)]
    return command(capsys, "init", "--data", data, "--target", "y", *flags)


def written(capsys, data, *settings):
    status, _, err = init(capsys, data, *settings)
    assert status == 0, err
    return tomllib.loads(Path("pipeline.toml").read_text())


def answers(capsys, run, data):
    capsys.readouterr()
    status, out, err = command(capsys, "predict", str(run.folder), data)
    assert status == 0, err
    return pd.read_csv(io.StringIO(out))


def with_odd(cell, values=ROWS * 1.5):
    return [cell if row % 10 == 3 else str(value) for row, value in enumerate(values)]


@pytest.mark.parametrize(
    ("name", "columns", "options"),
    [
        (
            "t.csv",
            {"x": [f"{'' if row % 4 else 'PC '}{170 + row}" for row in ROWS]},
            {"exclude": ["x"]},
        ),
        ("t.csv", {"x": with_odd("3+", ROWS % 3)}, {"categories": ["x"]}),
        ("t.csv", {"y": with_odd("3+", ROWS % 3)}, {"categories": ["y"]}),
        (
            "t.csv",
            {"x": with_odd("no data"), "y": with_odd("#DIV/0!")[::-1]},
            {"missing": ["#DIV/0!", "no data"]},
        ),
        ("t.csv", {"x": with_odd("no")}, {"exclude": ["x"]}),
        ("t.parquet", {"x": [[row] for row in ROWS]}, {"exclude": ["x"]}),
    ],
)
def test_a_column_of_mixed_cells_is_settled_and_named(name, columns, options, capsys, caplog):
    data = written(capsys, saved(name, **columns))["data"]
    assert data == {"use": "table", "path": name, "target": "y"} | options
    assert all(f'"{column}" h' in caplog.text for column in columns)
    found = answers(capsys, pipetrain.train("pipeline.toml", overrides=SHORT), name)
    assert (len(found), "problem" in found) == (60, False)


@pytest.mark.parametrize(
    ("columns", "setting", "value"),
    [
        (
            {"x": [f"0{row % 9 + 1}/0{row % 7 + 1}/2024" for row in ROWS]},
            "date_format=%d/%m/%Y",
            "%d/%m/%Y",
        ),
        ({"a": ROWS, "x": [f"1,{row + 100}" for row in ROWS]}, "decimal=,", ","),
        ({"y": [f"3:{row:02}" for row in ROWS]}, "time_format=m:ss", "m:ss"),
    ],
)
def test_what_has_two_meanings_is_asked_for_in_a_way_that_works(columns, setting, value, capsys):
    key = setting.partition("=")[0]
    status, _, err = init(capsys, saved(**columns))
    assert (status, f"--set data.{key}=" in err, Path("pipeline.toml").exists()) == (2, True, False)
    assert written(capsys, "t.csv", f"data.{setting}")["data"][key] == value
    assert pipetrain.train("pipeline.toml", overrides=SHORT).summary["valid"].size


def test_stated_options_are_typed_kept_and_followed(capsys):
    saved(x=with_odd("unknown"), y=ROWS % 5)
    tables = written(
        capsys, "t.csv", "data.missing=-999", "data.task=regression", "data.test=t.csv"
    )
    assert tables["data"]["test"] == "t.csv"
    assert (tables["data"]["missing"], tables["loss"]["use"]) == (["-999", "unknown"], "mse")


def test_a_starter_that_takes_no_options_has_them_written_for_it(capsys):
    assert command(capsys, "init", "--kind", "arrays", "--set", "data.in_memory=false")[0] == 0
    assert tomllib.loads(Path("pipeline.toml").read_text())["data"]["in_memory"] is False


@pytest.mark.parametrize(
    ("setting", "message"),
    [("data.encodng=a", 'did you mean "encoding"'), ("run.seed=1", "only the options of the data")],
)
def test_a_wrong_setting_writes_nothing(setting, message, capsys):
    status, _, err = init(capsys, saved(), setting)
    assert (status, message in err, Path("pipeline.toml").exists()) == (2, True, False)


def test_a_lone_row_gets_the_answer_of_its_date_in_trainings_order(capsys):
    days = pd.date_range("2024-02-01", periods=60)
    assert written(capsys, saved(x=days.strftime("%d/%m/%Y")))["split"]["time"] == "x"
    run = pipetrain.train("pipeline.toml", overrides=SHORT)
    found = []
    for cell in ("01/02/2024", "2024-02-01", "2024-01-02"):
        Path("new.csv").write_text(f"a,x\n1,{cell}\n")
        found.append(answers(capsys, run, "new.csv")["p_yes"].item())
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize("split", [{"group": "shift"}, {"time": "shift"}, {"time": "month"}])
def test_times_give_the_same_run_in_each_format(split, capsys):
    columns = {
        "shift": pd.to_timedelta(ROWS % 6 * 5, unit="h"),
        "month": pd.period_range("2020-01", periods=60, freq="M"),
        "y": pd.to_timedelta(ROWS % 4 + 1, unit="min"),
    }
    assert written(capsys, saved(**columns))["loss"]["use"] == "mse"
    found = []
    for name in ("t.csv", saved("t.parquet", **columns)):
        settings = {"split.time": False} | {f"split.{key}": value for key, value in split.items()}
        settings |= {"data.path": name, "data.exclude": list(split.values())}
        run = pipetrain.train("pipeline.toml", overrides=SHORT | settings)
        found += [answers(capsys, run, file)["prediction"].tolist() for file in ("t.csv", name)]
    assert all(predictions == found[0] for predictions in found)
    assert np.mean(found[0]) == pytest.approx(150, abs=60)


def test_a_few_months_are_classes_as_written_and_a_time_of_day_is_no_date(capsys):
    months = np.array(["Mar 2024", "Apr 2024"])[ROWS % 2]
    saved(y=months, time=[f"{9 + row % 5}:{row:02}" for row in ROWS])
    assert written(capsys, "t.csv")["split"] == {"valid": 0.2}
    valid = saved("v.parquet", a=ROWS + 9, y=pd.to_datetime(months, format="%b %Y"), time="9:00")
    run = pipetrain.train("pipeline.toml", overrides=SHORT | {"data.valid": valid})
    assert run.attributes["data"]["classes"] == ["Apr 2024", "Mar 2024"]


def test_a_wide_table_gets_a_model_that_fits_in_memory(capsys):
    saved(**{f"g{row}": ROWS % 3 for row in range(501)})
    assert written(capsys, "t.csv")["model"]["use"] == "mlp"
