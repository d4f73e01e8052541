"""Commands that use the last weights say when the best are better."""

import json

import numpy as np
import pytest
from pipeline_kit import command, in_empty_folder  # noqa: F401

import pipetrain

NOTE = "The best weights are better than the last"


def train(capsys, length, **tables):
    pipeline = {
        "drop": ["reporters.progress"],
        "run": {"length": length},
        "data": {"use": "random_table", "features": 8, "train": 32, "valid": 64, "noise": 1.0},
        "model": {"use": "mlp"},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam", "lr": 0.01},
        "schedule": {"use": "early_stop", "patience": 5},
    }
    run = pipetrain.train(pipeline | tables, out="run")
    np.save("new.npy", np.zeros((2, 8), np.float32))
    capsys.readouterr()
    return run


@pytest.mark.parametrize("arguments", [["evaluate"], ["predict", "new.npy"], ["export"]])
def test_the_note_goes_to_stderr_and_only_for_the_last_weights(capsys, arguments):
    losses = train(capsys, "100 epochs").summary["valid"].set_index("step").loss
    name, *rest = arguments
    status, output, errors = command(capsys, name, "run", *rest, "--json")
    assert status == 0
    assert json.loads(output)
    assert f"{NOTE}: valid.loss was {losses.min():.4g} at step {losses.idxmin()}" in errors
    assert f"{losses.iloc[-1]:.4g} at step {losses.index[-1]}" in errors
    assert NOTE not in command(capsys, name, "run", *rest, "--checkpoint", "best")[2]


def test_show_has_the_note_and_it_follows_the_savers_monitor(capsys):
    train(capsys, "100 epochs", savers={"checkpoint": {"monitor": "max train.loss"}})
    assert f"{NOTE}: train.loss was" in command(capsys, "show", "run")[1]


def test_nothing_is_said_when_the_last_weights_are_the_best(capsys):
    train(capsys, "1 epoch")
    assert NOTE not in command(capsys, "evaluate", "run")[2] + command(capsys, "show", "run")[1]
