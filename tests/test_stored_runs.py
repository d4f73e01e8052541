"""Runs that earlier releases wrote. They are never regenerated, and must always open."""

import json
import os
import shutil
from pathlib import Path

import pytest

import pipetrain

FORMATS = sorted(Path(__file__).with_name("stored").iterdir())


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
