"""The loss decides whether a source's target is classes, standardised numbers or raw ones."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pipeline_kit import command, in_empty_folder  # noqa: F401
from sklearn import metrics
from stored_kit import reading_2
from torch import nn

import pipetrain
from pipetrain import InputError
from pipetrain.builtin.core.data.table import table as load_table
from pipetrain.toolkit import loss_kind

X = np.random.default_rng(0).normal(size=(90, 2)).round(4)
GRADES = (X[:, 0] + 6).round().clip(4, 7).astype(int)
FLAGS = (X[:, 0] > 0).astype(int)
SHARES = (1 / (1 + np.exp(-X[:, 0]))).round(3)
MAE = {"mae": {"use": "mae"}}


def table(y):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    frame[:60].to_csv("train.csv", index=False)
    frame[60:].to_csv("valid.csv", index=False)
    return {"use": "table", "path": "train.csv", "valid": "valid.csv", "target": "y"}, "valid.csv"


def arrays(y):
    np.savez("a.npz", x_train=X[:60], y_train=y[:60], x_valid=X[60:], y_valid=y[60:])
    np.save("new.npy", X[60:])
    return {"use": "arrays", "path": "a.npz"}, "new.npy"


def _photos(y, root):
    names = [
        f"{'train' if index < 60 else 'valid'}/{value}/{index}.png" for index, value in enumerate(y)
    ]
    for name, row in zip(names, X, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        levels = (row[:, None] * [30, 7, -5] + 128).astype(np.uint8)
        Image.fromarray(np.tile(levels, (2, 1, 1))).save(root / name)
    return names, {"root": root, "size": 2, "cache": "cache"}


def folder(y):
    return {"use": "vision.folder", **_photos(y, Path("photos"))[1]}, "photos/valid"


def labelled(y):
    names, options = _photos(y, Path("photos"))
    frame = pd.DataFrame({"file": names, "y": y})
    frame[:60].to_csv("train.csv", index=False)
    frame[60:].to_csv("valid.csv", index=False)
    tables = {"labels": "train.csv", "valid": "valid.csv", "file": "file", "target": "y"}
    return {"use": "vision.labelled", **options, **tables}, "photos/valid"


def train(data, loss, **tables):
    pipeline = {
        "run": {"length": "1 epoch"},
        "data": data,
        "loader": {"batch_size": 20},
        "model": {"use": "mlp", "hidden": [4]},
        "loss": {"use": loss} if isinstance(loss, str) else loss,
        "optimizer": {"use": "adam", "lr": 0.05},
    }
    return pipetrain.train(pipeline | tables, quiet=True)


def predictions(capsys, run, new):
    """The predictions as text, in the order of the held-out samples."""
    capsys.readouterr()
    status, printed, errors = command(capsys, "predict", run.folder, new)
    assert status == 0, errors
    rows = pd.read_csv(io.StringIO(printed), dtype=str)
    order = rows["name"].str.extract(r"(\d+)(?:\.png)?$")[0].astype(int).argsort()
    return rows["prediction"].to_numpy()[order]


def score(run, name):
    return run.summary["valid"][name].iloc[-1]


def relative_error(output, target):
    return ((output - target).abs() / target).mean()


def hinge(output, target):
    return (1 - output.squeeze(1) * (2 * target - 1)).relu().mean()


@pytest.mark.parametrize(
    ("source", "y", "loss"),
    [
        *((source, GRADES, "mse") for source in (table, arrays, folder, labelled)),
        (table, FLAGS, "l1"),
        (table, GRADES, nn.SmoothL1Loss()),
        (arrays, GRADES, "torch.nn.functional:l1_loss"),
        *((source, SHARES, "bce") for source in (table, labelled)),
        *((source, GRADES - 4, "torch.nn:PoissonNLLLoss") for source in (table, arrays)),
        (table, GRADES, relative_error),
    ],
)
def test_the_recorded_error_is_that_of_the_predictions(source, y, loss, capsys):
    data, new = source(y)
    run = train(data, loss, metrics=MAE)
    expected = metrics.mean_absolute_error(y[60:], predictions(capsys, run, new).astype(float))
    assert score(run, "mae") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("source", "y", "loss"),
    [
        (table, GRADES * 10, "cross_entropy"),
        (table, FLAGS + 1.0, "cross_entropy"),
        (table, GRADES / 2, nn.CrossEntropyLoss()),
        (table, np.arange(90) % 25 * 3, "cross_entropy"),
        (table, FLAGS > 0, "bce"),
        (labelled, FLAGS + 1.0, "bce"),
        (table, FLAGS * 10 + 10, "torch.nn:BCEWithLogitsLoss"),
        (arrays, FLAGS * 10 + 10, "torch.nn.functional:binary_cross_entropy_with_logits"),
    ],
)
def test_classes_come_back_as_written(source, y, loss, capsys):
    data, new = source(y)
    run = train(data, loss)
    given = predictions(capsys, run, new)
    assert set(given) <= set(y.astype(str))
    assert score(run, "accuracy") == pytest.approx(np.mean(given == y[60:].astype(str)))


def test_torchs_binary_loss_takes_blended_classes():
    data, loader = labelled(FLAGS)[0], {"augment": [{"use": "vision.mixup"}]}
    ours, torchs = (train(data, loss, loader=loader) for loss in ("bce", nn.BCEWithLogitsLoss()))
    assert list(torchs.train["loss"]) == pytest.approx(list(ours.train["loss"]))


@pytest.mark.parametrize("source", [table, labelled])
@pytest.mark.parametrize("is_declared", [False, True])
def test_only_a_loss_of_the_kind_error_gets_a_standardised_target(source, is_declared):
    seen = []

    def loss(output, target):
        seen.append(target)
        return (output - target).abs().mean()

    y = X[:, 0] * 5 + 100
    train(source(y)[0], loss_kind("error")(loss) if is_declared else loss)
    wanted = (y[60:] - y[:60].mean()) / y[:60].std() if is_declared else y[60:]
    given = torch.cat([batch for batch in seen if len(batch) > 1][-2:])
    np.testing.assert_allclose(given, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("source", [table, arrays, labelled])
def test_the_ignored_label_is_no_class(source, capsys):
    y = np.where(np.arange(90) % 5, GRADES, -1)
    data, new = source(y)
    run = train(data, {"use": "cross_entropy", "ignore_index": -1})
    assert run.attributes["data"]["classes"] == ["4", "5", "6", "7"]
    hits = predictions(capsys, run, new).astype(int) == y[60:]
    assert score(run, "accuracy") == pytest.approx(hits[y[60:] >= 0].mean())


TEXT = np.array(["low", "mid", "high"])[GRADES % 3]


@pytest.mark.parametrize(
    ("source", "y", "loss", "stated", "cause"),
    [
        *(
            (source, TEXT, "mse", {}, r"texts.* losses\.main\.use")
            for source in (table, arrays, folder)
        ),
        (table, GRADES, "mse", {"task": "classification"}, r"data\.task.* takes numbers"),
        (arrays, GRADES, "cross_entropy", {"task": "regression"}, r"data\.task.* takes classes"),
        (table, X[:, 0], "cross_entropy", {}, "takes classes"),
        (labelled, GRADES, "bce", {}, "two classes"),
        (table, SHARES, "bce", {"standardize": True}, r"data\.standardize"),
        (table, GRADES, relative_error, {}, r"classes or amounts; set data\.task"),
        (arrays, GRADES - 4, relative_error, {}, r"read as 4 classes.* data\.task"),
        (table, FLAGS, hinge, {}, r"read as 2 classes.* model\.outputs"),
        (table, GRADES - 3, {"use": "cross_entropy", "ignore_index": 1}, {}, "the class 2"),
        (labelled, np.array(["a", "b", "a;b"])[GRADES % 3], "cross_entropy", {}, "separator"),
    ],
)
def test_a_contradiction_names_its_key(source, y, loss, stated, cause):
    with pytest.raises(InputError, match=cause):
        train(source(y)[0] | stated, loss)


def test_a_stated_task_settles_what_a_custom_loss_leaves_open():
    def custom_loss(output, target):
        return nn.functional.cross_entropy(output, target)

    run = train(table(GRADES)[0], custom_loss, task={"use": "classification", "outputs": "logits"})
    assert run.attributes["data"]["classes"] == ["4", "5", "6", "7"]
    with pytest.raises(InputError, match=r"task\.use asks for regression"):
        train(table(GRADES)[0], "cross_entropy", task={"use": "regression"})


def test_a_small_file_in_another_spelling_is_scored_by_the_runs_classes(capsys):
    run = train(table(GRADES * 1.0)[0], "cross_entropy")
    small = pd.read_csv("valid.csv").astype({"y": int}).query("y > 5").round(2)
    small.to_csv("small.csv", index=False)
    small.assign(x0=small["x0"] + 1).to_csv("other.csv", index=False)
    moved = ["--set", "data.path=small.csv", "--set", "data.valid=other.csv", "--split", "train"]
    status, printed, errors = command(capsys, "evaluate", run.folder, *moved)
    assert status == 0, errors
    expected = np.mean(predictions(capsys, run, "small.csv").astype(float) == small["y"])
    assert f"accuracy {expected:.4f}" in " ".join(printed.split())


def test_a_warm_start_for_a_loss_that_needs_the_raw_scale_drops_the_parents_scale(capsys):
    data, new = table(GRADES)
    parent = train(data, "mse")
    run = train(
        data, "torch.nn:PoissonNLLLoss", run={"length": "1 epoch", "weights": parent.folder}
    )
    rates = predictions(capsys, run, new).astype(float)
    assert score(run, "loss") == pytest.approx(np.mean(rates - GRADES[60:] * np.log(rates)), 1e-4)
    changed = ["--set", "loss.use=torch.nn:PoissonNLLLoss"]
    status, _, errors = command(capsys, "evaluate", parent.folder, *changed)
    assert (status, "standardised" in errors) == (2, True)


@pytest.mark.parametrize("name", ["Unnamed: 0", "index", "Row No", "X"])
def test_a_row_counter_is_no_input_unless_it_is_named(name):
    rows = {name: np.arange(1, 91), "age": np.arange(90) + 18, "y": np.sort(FLAGS)}
    pd.DataFrame(rows).to_csv("sorted.csv", index=False)

    def inputs(**options):
        data = load_table(path=Path("sorted.csv"), target="y", **options)
        return set(data.preprocess.state_dict()["columns"])

    assert (inputs(), inputs(columns=[name, "age"])) == ({"age"}, {name, "age"})


def test_a_stored_run_on_renumbered_grades_predicts_grades(tmp_path, capsys):
    run, moved = reading_2("grades-finished", tmp_path)
    grades = pd.read_csv(moved["data.path"])["grade"]
    listed = pd.read_csv(io.StringIO(command(capsys, "records", run, "--table", "splits")[1]))
    held_out = listed.query("split == 'valid'")["index"].to_numpy()
    printed = command(capsys, "predict", run, moved["data.path"], "--checkpoint", "last")[1]
    errors = (pd.read_csv(io.StringIO(printed))["prediction"] - grades).abs()
    assert errors[held_out].mean() == pytest.approx(score(pipetrain.open_run(run), "mae"), 1e-4)


def test_a_metric_of_classes_makes_two_values_classes_under_mse(capsys):
    accuracy = {"accuracy": {"use": "accuracy"}}
    data, new = table(FLAGS + 1)
    run = train(data, "mse", metrics=accuracy)
    expected = np.mean(predictions(capsys, run, new).astype(int) == FLAGS[60:] + 1)
    assert score(run, "accuracy") == pytest.approx(expected)
    with pytest.raises(InputError, match="remove the metric"):
        train(table(GRADES)[0], "mse", metrics=accuracy)
