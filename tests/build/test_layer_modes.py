"""Which layers are in training mode while a model trains."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from training_kit import points, small

import pipetrain


def backbone():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Dropout(0.2))


def modes_in_training(part, model, **tables):
    """Those of the backbone's BatchNorm and dropout, in the last training step."""
    seen = []

    def note(*_):
        if torch.is_grad_enabled():
            seen.append((part[0].training, part[2].training))

    part.register_forward_pre_hook(note)
    models = {"models": model, "model": None} if isinstance(model, dict) else {"model": model}
    pipetrain.train(small(run={"length": "2 epochs"}, **models, **tables))
    return seen[-1]


def test_a_pretrained_backbone_trains_as_under_a_plain_loops_train():
    model = nn.Sequential(backbone().eval(), nn.Linear(4, 3))
    plain = copy.deepcopy(model).train()
    pipetrain.train(small(model=model))

    torch.manual_seed(0)
    sgd = torch.optim.SGD(plain.parameters(), 0.1)
    for inputs, targets in zip(*(tensor.split(8) for tensor in points(50).tensors), strict=True):
        sgd.zero_grad()
        functional.cross_entropy(plain(inputs), targets).backward()
        sgd.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("frozen", "expected"),
    [
        ([], (True, True)),
        ([0, 1], (False, False)),
        ([0], (False, True)),
        ([1], (True, True)),
    ],
)
def test_only_what_is_frozen_stays_in_evaluation_mode(frozen, expected):
    part = backbone().eval()
    for index in frozen:
        part[index].requires_grad_(False)
    assert modes_in_training(part, nn.Sequential(part, nn.Linear(4, 3))) == expected


def test_a_model_that_no_optimizer_holds_stays_in_evaluation_mode():
    part = backbone().eval()
    models, optimizer = {"body": part, "head": nn.Linear(4, 3)}, {"use": "sgd", "params": "head"}
    assert modes_in_training(part, models, optimizer=optimizer) == (False, False)


def test_an_overridden_train_method_decides_the_modes():
    class KeepsStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0][0].eval()
            return self

    part = backbone().eval()
    assert modes_in_training(part, KeepsStatistics(part, nn.Linear(4, 3))) == (False, True)


def test_unfreezing_leaves_the_statistics_that_the_model_itself_froze():
    part = backbone()
    part[0].requires_grad_(False).eval()
    freeze = {"use": "freeze", "patterns": "0", "until": "2 steps"}
    model = nn.Sequential(part, nn.Linear(4, 3))
    assert modes_in_training(part, model, schedule=freeze) == (False, True)
