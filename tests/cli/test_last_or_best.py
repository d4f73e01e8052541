"""Commands use the best weights, unless `--checkpoint` names others."""

import json
from pathlib import Path

import numpy as np
import pytest
from pipeline_kit import command, in_empty_folder  # noqa: F401
from safetensors.numpy import load_file

import pipetrain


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
def test_the_default_is_the_best_and_never_the_last_in_its_place(capsys, arguments):
    train(capsys, "100 epochs", savers={"checkpoint": {"keep": 1}})
    name, *rest = arguments

    def result(*flags):
        status, output, errors = command(capsys, name, "run", *rest, "--json", *flags)
        assert status == 0, errors
        if name == "export":
            return [tensor.tolist() for tensor in load_file("run/model.safetensors").values()]
        return json.loads(output)["loss"] if name == "evaluate" else json.loads(output)

    assert result() == result("--checkpoint", "best") != result("--checkpoint", "last")
    Path("run/checkpoints/best.pt").unlink()
    status, _, errors = command(capsys, name, "run", *rest)
    assert (status, "best.pt is missing" in errors) == (2, True)
