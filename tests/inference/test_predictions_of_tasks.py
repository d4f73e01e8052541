"""`predict`, `evaluate` and warm starts, under each built-in task and a plugin's task."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pipeline_kit import command, install, write  # noqa: F401
from training_kit import assert_same_run

import pipetrain

pytestmark = pytest.mark.slow

CODE = """
import numpy as np, torch, pipetrain
from torch import nn
from torch.utils.data import TensorDataset

PETS = ["cat", "dog", "bird", "fish"]

def labels(names: list[str] = PETS[:3], ints: bool = False, seed: int = 0):
    x = torch.randn(192, 4, generator=torch.Generator().manual_seed(seed))
    x = x + x.sign()
    y = x[:, [PETS.index(name) for name in names]] > 0
    y = y.long() if ints else y.float()
    splits = (TensorDataset(x[rows], y[rows]) for rows in (slice(128), slice(128, None)))
    return pipetrain.Data(*splits, classes=names)

def own_loss():
    return lambda output, target: nn.BCEWithLogitsLoss()(output, target.float())

def sigmoid():
    return nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())

class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()
"""
BASE = """
drop = ["reporters.progress"]
run = { length = "60 steps", validate_every = "never" }
data = { use = "arrays", path = "data.npz" }
loader = { batch_size = 16 }
model = { use = "mlp", hidden = [] }
loss = { use = "cross_entropy" }
optimizer = { use = "adam", lr = 0.1 }
"""
LABELS = {"data": {"use": "./code.py:labels"}, "loss": {"use": "bce"}}


def train(out="run", **overrides):
    write("code.py", CODE)
    return pipetrain.train(write("p.toml", BASE), out=out, overrides=overrides)


def predicted(capsys, rows, *options, run="run"):
    np.save("new.npy", np.asarray(rows))
    status, out, err = command(capsys, "predict", run, "new.npy", *options)
    assert status == 0, err
    return pd.read_csv(io.StringIO(out), keep_default_na=False), err


def two_sides(**changes):
    x = np.random.default_rng(0).normal(size=(97, 4)).astype("f4")
    x += np.sign(x)
    np.savez("data.npz", **{"x": x, "y": (x[:, 0] > 0).astype(int)} | changes)
    return x


@pytest.mark.parametrize("loss", ["bce", "./code.py:own_loss"])
@pytest.mark.parametrize("ints", [False, True])
def test_several_labels_are_named(capsys, ints, loss):
    train(**LABELS | {"data.ints": ints, "loss": {"use": loss}})
    rows = np.float32([[2, -2, 2, 0], [-2, -2, -2, 0], [-2, 2, -2, 0]])
    table, _ = predicted(capsys, rows)
    assert list(table["prediction"]) == ["cat;bird", "", "dog"]
    expected = pipetrain.load_model("run")(torch.from_numpy(rows)).sigmoid().detach()
    np.testing.assert_allclose(table[["p_cat", "p_dog", "p_bird"]], expected, atol=1e-6)


@pytest.mark.parametrize("loss", ["bce", "./code.py:own_loss"])
@pytest.mark.parametrize("ints", [False, True])
def test_labels_are_matched_by_name_in_evaluate_and_a_warm_start(capsys, ints, loss):
    options = LABELS | {"data.ints": ints, "loss": {"use": loss}}
    train(**options)
    reordered = {"data.names": ["bird", "cat", "dog"], "data.seed": 1}
    status, out, err = command(
        capsys,
        "evaluate",
        "run",
        "--split=valid",
        "--json",
        "--set=data.names=['bird','cat','dog']",
    )
    assert (status, '"f1": 1.0' in out) == (0, True), err
    frozen = {"run.weights": "run", "optimizer.lr": 1e-30, "run.length": "1 epoch"}
    warm = train("warm", **options | reordered | frozen)
    assert warm.summary["train"]["f1"].iloc[-1] == 1

    train("grown", **options | reordered | frozen | {"data.names": ["fish", "dog", "cat", "bird"]})
    rows = np.float32([[2, -2, 2, 0], [-2, 2, -2, 0]])
    before, after = (predicted(capsys, rows, run=run)[0] for run in ("run", "grown"))
    columns = ["p_cat", "p_dog", "p_bird"]
    assert list(after)[2:] == [*columns, "p_fish"]
    np.testing.assert_allclose(after[columns], before[columns], atol=1e-6)


def test_probabilities_are_not_squashed_again_and_the_threshold_can_be_set(capsys):
    two_sides()
    train(model={"use": "./code.py:sigmoid"}, loss={"use": "mse"}, task={"use": "classification"})
    rows = np.float32([[-2, 0, 0, 0], [0.3, 0, 0, 0], [3, 0, 0, 0]])
    probabilities = pipetrain.load_model("run")(torch.from_numpy(rows)).detach()[:, 0]
    table, _ = predicted(capsys, rows)
    assert list(table["prediction"]) == [0, 1, 1]
    np.testing.assert_allclose(table["p_1"], probabilities, atol=1e-6)
    stricter, _ = predicted(capsys, rows, f"--set=task.threshold={float(probabilities[1:].mean())}")
    assert list(stricter["prediction"]) == [0, 0, 1]


@pytest.mark.parametrize(("loss", "outputs"), [("mse", 1), ("bce", 1), ("cross_entropy", 2)])
def test_a_squeezed_output_gets_through_a_batch_of_one(capsys, loss, outputs):
    x = two_sides()
    if loss == "mse":
        two_sides(y=x[:, 0])
    model = {"use": "./code.py:Squeezed", "in_features": 4, "out_features": outputs}
    metric = {"use": "mae" if loss == "mse" else "f1"}
    train(model=model, loss={"use": loss}, **{"metrics.score": metric})
    [alone], several = (predicted(capsys, rows)[0]["prediction"] for rows in (x[:1], x[:3]))
    assert alone == pytest.approx(several[0])
    assert list(several) == pytest.approx(
        x[:3, 0] if loss == "mse" else 1 * (x[:3, 0] > 0), abs=0.3
    )


@pytest.mark.parametrize("kind", ["classes", "labels", "numbers"])
def test_a_nan_gets_a_reason_in_place_of_an_answer(capsys, kind):
    x = two_sides()
    if kind == "numbers":
        two_sides(y=x[:, 0])
    train(**{"classes": {}, "labels": LABELS, "numbers": {"loss": {"use": "mse"}}}[kind])
    x[1, 2] = np.nan
    table, err = predicted(capsys, np.abs(x[:3]))
    assert [cell == "" for cell in table["prediction"]] == [False, True, False]
    assert [cell != "" for cell in table["problem"]] == [False, True, False]
    assert "1 of 3 samples have no prediction" in err


def test_a_diverged_model_predicts_nothing(capsys):
    x = two_sides()
    train()
    saved = torch.load(path := Path("run/checkpoints/last.pt"))
    next(iter(saved["models"]["main"].values()))[0] = torch.nan
    torch.save(saved, path)
    table, _ = predicted(capsys, x[:2])
    assert list(table["prediction"]) == ["", ""]
    assert "not finite" in table["problem"][0]


def test_masks_are_written_as_pngs_at_each_photos_size(capsys):
    masks = np.random.default_rng(0).integers(3, size=(32, 8, 8))
    np.savez("data.npz", x=np.eye(3, dtype="u1")[masks] * 255, y=masks)
    model = {"use": "torch.nn:Conv2d", "in_channels": 3, "out_channels": 3, "kernel_size": 1}
    train(model=model)
    Path("photos").mkdir()
    large = masks[1].repeat(5, 0).repeat(5, 1)
    for name, mask in (("small.png", masks[0]), ("large.bmp", large)):
        Image.fromarray(np.eye(3, dtype="u1")[mask] * 255).save(f"photos/{name}")
    status, _, err = command(capsys, "predict", "run", "photos", "--out", "masks")
    assert status == 0, err
    np.testing.assert_array_equal(Image.open("masks/small.png"), masks[0])
    assert (np.asarray(Image.open("masks/large.png")) == large).mean() > 0.95
    status, _, err = command(capsys, "predict", "run", "photos", "--out", "photos/masks")
    assert status == 2
    assert "inside the input" in err


def test_image_targets_are_written_as_arrays(capsys):
    x = np.random.default_rng(0).normal(size=(32, 1, 6, 6)).astype("f4")
    np.savez("data.npz", x=x, y=2 * x)
    model = {"use": "torch.nn:Conv2d", "in_channels": 1, "out_channels": 1, "kernel_size": 1}
    train(model=model, loss={"use": "mse"})
    np.save("new.npy", x[:2])
    assert command(capsys, "predict", "run", "new.npy", "--out", "images")[0] == 0
    found = [np.load(path) for path in sorted(Path("images").glob("*.npy"))]
    np.testing.assert_allclose(found, 2 * x[:2], atol=0.3)


PLUGIN = '''
import pipetrain

class Grades(pipetrain.Task):
    """One number stands for an ordered class."""

    name = "grades"

    def __init__(self, names):
        self.names = names

    def adapt(self, data):
        import dataclasses
        return dataclasses.replace(data, output_shape=(1,))

    def default_metrics(self):
        return {"exact": lambda output, target: (output == target).float().mean()}

    def metric_inputs(self, metric, output, target):
        return output.flatten().round().clamp(0, len(self.names) - 1), target

    def predictions(self, output, size):
        numbers, _ = self.metric_inputs(None, output, None)
        return [{"prediction": self.names[int(number)]} for number in numbers]

def grades(names: list[str]) -> pipetrain.Task:
    return Grades(names)

@pipetrain.hookimpl
def pipetrain_tasks():
    return {"grades": grades}
'''


def test_a_plugin_adds_a_task(capsys, install):  # noqa: F811
    install("pipetrain-school", "school", PLUGIN)
    grades = np.arange(64) % 3
    np.savez("data.npz", x=np.float32(grades[:, None] - 1), y=grades)
    options = {"task": {"use": "school.grades", "names": ["C", "B", "A"]}, "loss": {"use": "mse"}}
    run = train(**options)
    assert run.attributes["task"]["use"] == "grades"
    assert run.train["exact"].iloc[-1] == 1
    assert list(predicted(capsys, np.float32([[1], [-1], [0]]))[0]["prediction"]) == list("ACB")
    pipetrain.train("p.toml", out="paused", overrides=options, until="7 steps")
    assert_same_run(pipetrain.resume("paused"), run)
