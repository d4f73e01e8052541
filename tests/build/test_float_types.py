"""Models and data that are not in float32, against plain torch."""

import copy

import numpy as np
import pytest
import torch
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
