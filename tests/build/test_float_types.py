"""Models and data that are not in float32, against plain torch."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from pipeline_kit import command, write
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from training_kit import assert_same_weights, checkpoint, plain_loop, points, small

import pipetrain
from pipetrain.builtin.core.data.arrays import load

DOUBLE, SINGLE, BRAIN = torch.float64, torch.float32, torch.bfloat16


def numbers(dtype):
    inputs = torch.rand(20, 4, dtype=DOUBLE, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs.to(dtype), inputs[:, :3].square().to(dtype))


def converted(data, *dtypes):
    return TensorDataset(*map(torch.Tensor.to, data.tensors, dtypes))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize("use", ["huber", "torch.nn:HuberLoss"])
@pytest.mark.parametrize(
    ("of_model", "of_data"),
    [(DOUBLE, DOUBLE), (DOUBLE, SINGLE), (BRAIN, SINGLE), (BRAIN, DOUBLE), (SINGLE, BRAIN)],
)
def test_a_model_gets_its_own_type_and_no_target_is_rounded_for_it(of_model, of_data, use):
    model, data = nn.Linear(4, 3, dtype=of_model), numbers(of_data)
    plain, wide = copy.deepcopy(model), torch.promote_types(of_model, SINGLE)
    run = pipetrain.train(small(data={"train": data}, model=model, loss={"use": use}))
    expected = plain_loop(
        plain,
        sgd(plain),
        converted(data, of_model, wide),
        loss=lambda output, target: functional.huber_loss(output.to(wide), target),
    )
    assert list(run.train["loss"]) == pytest.approx(expected, rel=1e-6)
    assert_same_weights(model, plain)
    assert checkpoint(run)["data"]["input_dtype"] == str(of_model).removeprefix("torch.")


@pytest.mark.parametrize("dtype", [DOUBLE, BRAIN])
@pytest.mark.parametrize("use", ["cross_entropy", "torch.nn:CrossEntropyLoss"])
def test_class_weights_follow_the_model(dtype, use):
    model, wide = nn.Linear(4, 3, dtype=dtype), torch.promote_types(dtype, SINGLE)
    plain, loss = copy.deepcopy(model), nn.CrossEntropyLoss(torch.tensor([1, 4, 2], dtype=wide))
    table = {"use": use, "weight": [1, 4, 2]} if use == "cross_entropy" else copy.deepcopy(loss)
    pipetrain.train(small(model=model, loss=table if use == "cross_entropy" else table.float()))
    data = converted(points(50), dtype, torch.int64)
    plain_loop(plain, sgd(plain), data, loss=lambda output, target: loss(output.to(wide), target))
    assert_same_weights(model, plain, 1e-12 if dtype is DOUBLE else 0.02)


@pytest.mark.parametrize("most_bytes", [0, 2**20])
def test_a_file_of_float64_reaches_a_float64_model_unrounded(most_bytes, monkeypatch):
    monkeypatch.setattr(load, "_MAX_BYTES_IN_MEMORY", most_bytes)
    model, data = nn.Linear(4, 3, dtype=DOUBLE), numbers(DOUBLE)
    plain = copy.deepcopy(model)
    np.savez("data.npz", x=data.tensors[0], y=data.tensors[1])
    table = {"use": "arrays", "path": "data.npz"}
    pipetrain.train(small(data=table, model=model, loss={"use": "mse"}, loader={"workers": 0}))
    plain_loop(plain, sgd(plain), data, loss=functional.mse_loss)
    assert_same_weights(model, plain)


class Converting(nn.Linear):
    """It needs all of its input's digits, and remembers its calls."""

    calls = 0

    def forward(self, inputs):
        self.calls += 1
        noise = torch.rand(())
        return super().forward((inputs * 999 + noise).sin().to(self.weight.dtype)).float()


@pytest.mark.parametrize("dtype", [BRAIN, DOUBLE])
def test_a_model_that_converts_its_input_and_output_itself_is_left_to_do_so(dtype):
    model = Converting(4, 3, dtype=dtype)
    plain, data = copy.deepcopy(model), numbers(SINGLE)
    pipetrain.train(small(data={"train": data}, model=model, loss=nn.HuberLoss()))
    torch.manual_seed(0)
    data = converted(data, torch.promote_types(dtype, SINGLE), SINGLE)
    plain_loop(plain, sgd(plain), data, loss=nn.HuberLoss())
    assert_same_weights(model, plain)
    assert model.calls == plain.calls


SINE_MODEL = """
import torch

class Sine(torch.nn.Linear):
    def __init__(self, converts: bool):
        super().__init__(4, 2, dtype=torch.bfloat16)
        self.converts = converts

    def forward(self, inputs):
        waves = (inputs.float() * 999).sin()
        return super().forward(waves.bfloat16() if self.converts else waves + 0 * inputs)
"""


def train_on_sines(converts):
    """Labels that only the input's last digits tell. Returns the run and the test labels."""
    write("sine.py", SINE_MODEL)
    inputs = np.random.default_rng(0).random((900, 4), dtype="f4")
    labels = (np.sin(inputs[:, 0] * 999) > 0).astype(int)
    train, test = slice(600), slice(600, None)
    arrays = {"x_train": inputs[train], "x_test": inputs[test]}
    np.savez("data.npz", **arrays, y_train=labels[train], y_test=labels[test])
    np.save("new.npy", inputs[test])
    pipeline = small(
        run={"length": "3 epochs", "precision": "bf16"},
        data={"use": "arrays", "path": "data.npz"},
        model={"use": "./sine.py:Sine", "converts": converts},
    )
    return pipetrain.train(pipeline, out="run"), labels[test]


@pytest.mark.parametrize("converts", [True, False])
def test_predict_does_not_round_an_input_that_autocast_took_unrounded(converts, capsys):
    run, labels = train_on_sines(converts)
    assert command(capsys, "predict", "run", "new.npy", "--out", "new.csv")[0] == 0
    accuracy = (pd.read_csv("new.csv")["prediction"] == labels).mean()
    assert accuracy == pytest.approx(run.summary["test"]["accuracy"].item())
    assert accuracy > 0.9


def test_an_export_takes_the_unrounded_input_if_the_model_does(capsys):
    run, labels = train_on_sines(converts=True)
    assert command(capsys, "export", "run", "--out", "model.pt2")[0] == 0
    program = torch.export.load("model.pt2")
    assert program.example_inputs[0][0].dtype == SINGLE
    scores = program.module()(torch.from_numpy(np.load("new.npy")))
    accuracy = (scores.argmax(1).numpy() == labels).mean()
    assert accuracy == pytest.approx(run.summary["test"]["accuracy"].item())


def test_an_export_that_must_round_its_input_says_so(capsys):
    model = {"use": "torch.nn:Linear", "in_features": 4, "out_features": 3, "dtype": "bfloat16"}
    pipetrain.train(small(run={"precision": "bf16"}, model=model), out="run")
    status, _, errors = command(capsys, "export", "run", "--out", "model.pt2")
    assert (status, "rounded to bfloat16" in errors, "run.precision" in errors) == (0, True, True)
