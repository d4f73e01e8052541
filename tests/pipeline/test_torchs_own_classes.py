"""torch's and torchvision's classes, with plain values for their options."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from pipeline_kit import mistake, overlay
from torch import nn
from training_kit import assert_same_weights, plain_loop, small

import pipetrain
from pipetrain import InputError
from pipetrain.diagnostics.short_plan import quiet_session
from pipetrain.pipeline.load import load_plan

V2 = "torchvision.transforms.v2"


@pytest.mark.parametrize("use", ["torch.nn:CrossEntropyLoss", "torch.nn.functional:cross_entropy"])
def test_an_array_is_accepted_for_a_tensor(use):
    model = nn.Linear(4, 3)
    plain, loss = copy.deepcopy(model), nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 1.0]))
    table, loader = {"use": use, "weight": [1, 9, 1]}, {"micro_batch_size": 3}
    pipetrain.train(small(model=model, loss=table, loader=loader))
    plain_loop(plain, torch.optim.SGD(plain.parameters(), 0.1), loss=loss)
    assert_same_weights(model, plain, 1e-6)


def test_each_build_gets_its_own_copy_of_a_tensor():
    def net(start: torch.Tensor, mask: torch.Tensor, shift: np.ndarray, rate: float | torch.Tensor):
        assert (mask.dtype, shift.tolist(), rate) == (torch.bool, [[1, 2]], 1.0)
        assert type(rate) is float
        layer = nn.Linear(4, 3)
        layer.bias = nn.Parameter(start)
        return layer

    table = {"use": net, "start": [1, 2, 3], "mask": [True], "shift": [[1, 2]], "rate": 1}
    plan = load_plan(small(model=table))
    quiet_session(plan, Path("run").absolute()).train()
    assert plan.sections["models"]["main"].options["start"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"use": f"{V2}:RandomRotation", "degrees": 15},
        {"use": f"{V2}:RandomAffine", "degrees": 7.5, "translate": [0.1, 0.1], "fill": [1]},
        {"use": f"{V2}:RandomErasing", "value": "random"},
        {"use": f"{V2}:ToDtype", "dtype": "float32", "scale": True},
    ],
    ids=lambda options: options["use"].partition(":")[2],
)
def test_torchvisions_transforms_train(options):
    data = {"use": "random_images", "train": 8}
    loader = {"augment": [options], "workers": 0}
    assert len(pipetrain.train(small(data=data, loader=loader)).train) == 1


def test_a_layer_takes_the_name_of_its_type():
    model = {"use": "torch.nn:Linear", "in_features": 4, "out_features": 3, "dtype": "float64"}
    assert (
        pipetrain.load_model(pipetrain.train(small(model=model)).folder).bias.dtype == torch.double
    )


def test_a_tensor_may_be_set_from_the_command_line():
    plan = load_plan(overlay('loss.use = "torch.nn:NLLLoss"'), ["loss.weight=1,2.5"])
    assert plan.sections["losses"]["main"].options["weight"].tolist() == [1, 2.5]
    assert plan.resolved["losses"]["main"]["weight"] == [1, 2.5]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('loss = { use = "torch.nn:NLLLoss", weight = "balanced" }', "an array of numbers or a"),
        ('loss = { use = "torch.nn:NLLLoss", weight = [[1], [1, 2]] }', "must all have one length"),
        ('model = { use = "torch.nn:PReLU", dtype = "float33" }', 'such as "float32"'),
    ],
)
def test_a_value_that_is_no_tensor_or_type_is_a_mistake(line, said):
    assert said in mistake(overlay(line))


def test_what_the_class_itself_refuses_is_a_mistake_with_a_place():
    with pytest.raises(InputError, match=r"p.toml:2: optimizer: .* Invalid learning rate: -1"):
        pipetrain.train(overlay('optimizer = { use = "torch.optim:SGD", lr = -1 }'))
