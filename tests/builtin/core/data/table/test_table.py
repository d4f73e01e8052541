import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import pipetrain
from pipetrain import Batch, InputError
from pipetrain.builtin.core.data.table import table
from pipetrain.cli import app

PIPELINES = Path(__file__).parents[5] / "pipelines"


@pytest.fixture
def write(tmp_path):
    def write(name="t.csv", /, **columns):
        pd.DataFrame(columns).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


def prepared(data, fitted_rows=slice(None)):
    """Every row of the file, after fitting on some of them."""
    inputs, targets = data.train.tensors
    data.preprocess.fit([Batch(inputs[fitted_rows], targets[fitted_rows], 0)])
    return data.preprocess(Batch(inputs, targets, len(inputs)))


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.stdout


def test_everything_is_fitted_on_the_training_rows_alone(write):
    path = write(
        size=[1, 3, None, 1000, None],
        still=[5, 5, 5, 9, 5],
        town=["b", "a", None, "unseen", "a"],
        y=[10.0, 20.5, 31.0, 999.0, 0.0],
    )
    data = table(path=path, target="y")
    batch = prepared(data, slice(3))
    # size, still, size is missing, town is missing, a, b
    assert batch.input.tolist() == [
        [-1, 0, 0, 0, 0, 1],
        [1, 0, 0, 0, 1, 0],
        [0, 0, 1, 1, 0, 0],
        [998, 0, 0, 0, 0, 0],
        [0, 0, 1, 0, 1, 0],
    ]
    targets = np.array([10, 20.5, 31, 999, 0])
    assert batch.target.tolist() == pytest.approx((targets - 20.5) / targets[:3].std())
    assert data.preprocess.restore(batch.target).tolist() == pytest.approx(targets, abs=1e-3)
    assert "Missing values in t.csv: size 2, town 1." in data.notes
    assert "unseen" not in str(data.preprocess.state_dict())


def test_a_large_offset_loses_no_precision(write):
    steps = np.arange(50.0)
    batch = prepared(table(path=write(t=1.7e12 + steps, y=1e9 + steps / 8), target="y"))
    expected = (steps - steps.mean()) / steps.std()
    np.testing.assert_allclose(batch.input[:, 0], expected, atol=1e-5)
    np.testing.assert_allclose(batch.target, expected, atol=1e-5)


def test_a_date_gives_its_time_and_the_parts_that_vary(write):
    data = table(path=write(day=["2024-01-01", "2024-01-03"], y=["a", "b"]), target="y")
    assert prepared(data).input.tolist() == [[-1, 1, 0], [1, 0, 1]]  # time, Monday, Wednesday


def test_only_the_commonest_categories_are_encoded(write):
    data = table(path=write(c=[*"aaabbc"], y=[*"pqpqpq"]), target="y", max_categories=2)
    assert prepared(data).input.tolist() == [[1, 0]] * 3 + [[0, 1]] * 2 + [[0, 0]]
    assert '"c" has 3 categories; the 2 commonest are encoded.' in data.notes


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        (["NA", "EU", "None"] * 2, None, ["EU", "NA", "None"]),
        ([10.0, 2.0, -1.0] * 2, None, ["-1.0", "2.0", "10.0"]),
        ([True, False] * 3, None, ["False", "True"]),
        ([0.5, 1.5] * 3, None, None),
        (range(6), None, None),
        ([0, 1] * 3, "regression", None),
        ([0.5, 1.5] * 3, "classification", ["0.5", "1.5"]),
    ],
)
def test_the_task_follows_from_the_target_and_is_stated(write, values, task, classes):
    data = table(path=write(x=range(6), y=values), target="y", task=task)
    assert (data.task, data.classes) == ("classification" if classes else "regression", classes)
    assert data.notes[0].startswith(data.task.title())
    if classes:
        labels = [classes[number] for number in data.train.tensors[1]]
        assert labels == list(map(str, values))


def test_rows_without_a_target_are_left_out_and_counted(write):
    data = table(path=write(x=range(4), y=["a", None, "b", None]), target="y")
    assert data.sample_names == {"train": ["t.csv:2", "t.csv:4"]}
    assert 't.csv: rows with no "y" are left out: 2 of 4, from row 3.' in data.notes


def test_identifiers_and_free_text_are_left_out_unless_named(write):
    numbers = range(30)
    path = write(
        userId=numbers,
        name=[f"n{number}" for number in numbers],
        void=None,
        grid=numbers,
        y=numbers,
    )

    def inputs(**options):
        return table(path=path, target="y", **options).preprocess.state_dict()["columns"]

    assert inputs() == {"grid": "number"}
    assert (
        table(path=path, target="y")
        .notes[-1]
        .endswith("name (30 different texts), userId (an identifier), void (empty).")
    )
    assert inputs(columns=["userId", "name"]) == {"name": "category", "userId": "number"}
    assert inputs(exclude=["GRID"], categories=["userId"]) == {"userId": "category"}


def test_suspicious_categories_are_pointed_out(write):
    path = write(c=["Red", "red", "blue", "blue", "4"], y=[*"ababa"])
    notes = "\n".join(table(path=path, target="y").notes)
    assert "spelt alike but kept apart: Red, red." in notes
    assert "though some are numbers: 4." in notes


def test_other_files_are_read_as_the_training_file_is(write):
    path = write(c=["1", "x", "y", "z"], n=range(4), y=[*"abcc"])
    data = table(path=path, target="y", test=write("test.csv", Y=["c"], extra=0, N=[0], C=[1]))
    assert data.test.tensors[0].equal(data.train.tensors[0][:1])
    assert data.test.tensors[1].tolist() == [2]
    with pytest.raises(InputError, match=r"v\.csv: row 2, column \"y\": 'd' is not a class"):
        table(path=path, target="y", valid=write("v.csv", c=["x"], n=[1], y=["d"]))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"y": None}, {}, "has no values"),
        ({"y": "a"}, {}, "one value only"),
        ({"y": "2024-01-01"}, {}, "holds dates"),
        ({"y": [f"n{number}" for number in range(30)]}, {}, "30 different texts"),
        ({"y": [*"ab"] * 15}, {"task": "regression"}, "row 2, .* is not a number"),
        ({"x": 1e38}, {}, "row 2, .* is beyond"),
        ({}, {"exclude": ["x"]}, "no column is left"),
        ({}, {"exclude": ["z"]}, 'no column "z"'),
        ({}, {"columns": ["x", "y"]}, "is the target"),
        ({}, {"columns": ["x", "Y"]}, "name the same column"),
    ],
)
def test_an_unusable_table_is_refused(write, columns, options, message):
    path = write(**{"x": range(30), "y": range(30)} | columns)
    with pytest.raises(InputError, match=message):
        table(path=path, target="y", **options)


@pytest.mark.slow
def test_an_untidy_export_trains_exactly_as_the_clean_file(tmp_path):
    flats = pd.read_csv(PIPELINES / "flats.csv").iloc[:, ::-1].rename(columns=str.upper)
    untidy = "\ufeffFlats for sale\n\n" + flats.to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "untidy.csv").write_text(untidy, encoding="utf-8")
    flats.to_excel(tmp_path / "flats.xlsx", index=False)
    flats.to_parquet(tmp_path / "flats.parquet")
    clean, *others = (
        pipetrain.train(
            PIPELINES / "table.toml",
            out=tmp_path / "runs" / path.name,
            overrides={"run.length": "5 steps", "data.path": str(path)},
        ).train.loss.tolist()
        for path in [PIPELINES / "flats.csv", *tmp_path.glob("*.*")]
    )
    assert others == [clean] * 3


@pytest.mark.slow
def test_a_resume_is_exact(tmp_path):
    def train(name, steps):
        overrides = {
            "run.length": f"{steps} steps",
            "schedule": {"use": "warmup", "over": "2 steps"},
        }
        return pipetrain.train(PIPELINES / "table.toml", out=tmp_path / name, overrides=overrides)

    resumed = pipetrain.resume(train("cut", 3).folder, overrides={"run.length": "12 steps"})
    assert resumed.train.loss.tolist() == train("whole", 12).train.loss.tolist()


@pytest.mark.slow
def test_predictions_and_mae_are_in_the_targets_units_without_the_training_file(tmp_path, caplog):
    shutil.copy(PIPELINES / "flats.csv", tmp_path)
    shutil.copy(PIPELINES / "table.toml", tmp_path)
    flats = pd.read_csv(tmp_path / "flats.csv")
    new = flats.tail(40).assign(district=["Moon", *flats.district.tail(39)])
    new.to_csv(tmp_path / "new.csv", index=False)
    flats.head(-40).to_csv(tmp_path / "flats.csv", index=False)
    run = pipetrain.train(
        tmp_path / "table.toml", out=tmp_path / "run", overrides={"run.length": "15 epochs"}
    )
    scores = json.loads(
        command("evaluate", run.folder, "--set", f"data.test={tmp_path / 'new.csv'}", "--json")
    )

    (tmp_path / "flats.csv").unlink()
    new.drop(columns="price").to_excel(tmp_path / "new.xlsx", index=False)
    rows = list(csv.DictReader(io.StringIO(command("predict", run.folder, tmp_path / "new.xlsx"))))
    assert [row["name"] for row in rows] == new.listing_id.tolist()
    error = (new.price - [float(row["prediction"]) for row in rows]).abs().mean()
    assert error == pytest.approx(scores["mae"], rel=1e-4)
    assert error < (new.price - flats.price.mean()).abs().mean() / 4
    assert "such as 'Moon' in row 2" in caplog.text


def test_a_model_is_not_evaluated_on_other_columns(write):
    first = table(path=write(a=[1, 2], y=[*"pq"]), target="y")
    prepared(first)
    second = table(path=write(b=[1, 2], y=[*"pq"]), target="y")
    with pytest.raises(InputError, match=r"trained on: a \(number\)"):
        second.preprocess.load_state_dict(first.preprocess.state_dict())
    with pytest.raises(InputError, match="trained on a table"):
        first.preprocess(Batch(torch.zeros(3, 1), None, 3))


def test_a_new_row_may_lack_every_value_of_a_column(write):
    path = write(n=[1, 3], c=[*"ab"], day=["2024-01-01", "2024-01-03"], y=[*"pq"])
    data = table(path=path, target="y")
    prepared(data)
    ((names, stored, problems, _),) = data.preprocess.read(
        write("new.csv", k=["k"], n=None, c=None, day=None)
    )
    assert not any(problems)
    assert names == ["1"]
    assert data.preprocess(Batch(stored, None, 1)).input.tolist() == [[0] * 6]
