"""Runs that earlier releases wrote. They are never regenerated, and must always open."""

import io
import json
import os
import shutil

import pytest
from pandas import DataFrame, read_csv
from pandas.testing import assert_frame_equal
from pipeline_kit import command
from stored_kit import STORED, expected_of, reading_2

import pipetrain

FORMATS = sorted(STORED.glob("format-*"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "stored")
    for file in folder.rglob("stats.*"):
        os.utime(file, (0, 0))  # A fresh checkout would make the killed run look alive.
    return folder, json.loads((folder / "expected.json").read_text())


def test_a_finished_run_opens_whole(stored):
    folder, expected = stored
    run = pipetrain.open_run(folder / "finished")
    assert (run.status, list(run.train["loss"])) == ("finished", expected["train_loss"])
    assert run.summary["test"]["accuracy"].item() == expected["test_accuracy"]
    assert run.arrays["test/confusion"].tolist() == expected["confusion"]
    assert pipetrain.load_model(run.folder).head.bias.tolist() == expected["head_bias"]


def test_a_finished_run_goes_on(stored):
    folder, expected = stored
    run = pipetrain.resume(folder / "finished", overrides={"run.length": "3 epochs"})
    assert (len(run.train), list(run.train["loss"][:8])) == (12, expected["train_loss"])


def test_a_killed_run_is_read_from_its_journal_and_resumed(stored):
    folder, expected = stored
    run = pipetrain.open_run(folder / "killed")
    assert (run.status, list(run.train["loss"])) == ("killed", expected["train_loss"][:6])
    # Another machine may round differently.
    losses = list(pipetrain.resume(run.folder).train["loss"])
    assert losses == pytest.approx(expected["train_loss"], rel=1e-4)


@pytest.mark.parametrize(
    "name", ["images", "table", "arrays", "array_images", "numeric_columns", "local"]
)
def test_a_run_predicts_without_its_training_data(name, capsys):
    folder = FORMATS[0] / "preprocessors"
    expected = json.loads((folder / "expected.json").read_text())[name]
    source = folder / "inputs" / expected["input"]
    status, printed, errors = command(capsys, "predict", folder / name, source, "--json")
    assert status == 0, errors
    assert_frame_equal(DataFrame(json.loads(printed)), DataFrame(expected["rows"]), rtol=1e-4)


def test_samples_and_marks_open_and_the_means_go_on(tmp_path, capsys):
    sweep = shutil.copytree(FORMATS[0] / "sweep/out", tmp_path / "out")
    runs = list(map(pipetrain.open_run, sorted((sweep / "trials").iterdir())))
    for run in runs:
        losses = run.summary["valid"]["loss"]
        assert run.samples["valid"]["loss"].mean() == pytest.approx(losses.iloc[-1])
        assert run.samples["best/valid"]["loss"].mean() == pytest.approx(losses.min())
        assert command(capsys, "errors", run.folder)[0] == 0
    assert (runs[0].tags, runs[0].note) == (["first"], "A note.")
    resumed = pipetrain.resume(next(run for run in runs if run.status == "paused").folder)
    means = resumed.samples["train"]
    assert set(means["visits"]) == {4}
    assert means["loss"].mean() == pytest.approx(resumed.summary["train"]["loss"].mean())


@pytest.mark.parametrize("name", ["grades", "kinds", "masks", "boxes", "text"])
def test_a_paused_run_keeps_its_splits_and_ends_as_it_would_have(name, tmp_path, capsys):
    """The tables have copies, ids, dates and defaults that a new run treats otherwise."""
    folder, moved = reading_2(name, tmp_path)
    expected = expected_of(name)
    run = pipetrain.resume(folder, overrides=moved, quiet=True)
    assert list(run.train["loss"]) == pytest.approx(expected["train_loss"], rel=1e-4)
    for split, columns in expected["summaries"].items():
        for column, values in columns.items():
            assert list(run.summary[split][column]) == pytest.approx(values, rel=1e-4), column
    capsys.readouterr()
    listed = read_csv(io.StringIO(command(capsys, "records", folder, "--table", "splits")[1]))
    splits = {split: list(rows["index"]) for split, rows in listed.groupby("split")}
    assert splits == expected["splits"]


def test_a_sweep_keeps_its_winner(tmp_path, capsys):
    folder, _ = reading_2("sweep", tmp_path)
    status, printed, errors = command(capsys, "show", folder, "--json")
    assert status == 0, errors
    assert [run["name"] for run in json.loads(printed)["runs"]] == ["002-seed0", "001-seed0"]
