import pytest
import torch

from pipetrain import InputError
from pipetrain.builtin.core import optimizers, pipetrain_optimizers


def descend(make):
    weights = torch.linspace(-1, 1, 6).view(2, 3).requires_grad_()
    optimizer = make([weights])
    for _ in range(4):
        optimizer.zero_grad()
        (weights - 0.3).square().sum().backward()
        optimizer.step()
    return weights, optimizer


@pytest.mark.parametrize("name", sorted(pipetrain_optimizers().keys() - {"muon"}))
def test_defaults_and_steps_are_torchs(name):
    weights, ours = descend(pipetrain_optimizers()[name])
    expected, theirs = descend(type(ours))
    assert type(ours).__name__.lower() == name
    assert ours.defaults | {"fused": None} == theirs.defaults | {"fused": None}
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("factory", [optimizers.adam, optimizers.adamw])
def test_fusing_is_the_default_and_can_be_turned_off(factory):
    parameters = [torch.zeros(1, requires_grad=True)]
    assert factory(parameters).defaults["fused"]
    assert not factory(parameters, fused=False).defaults["fused"]


def test_nesterov_needs_momentum():
    with pytest.raises(InputError, match="momentum"):
        optimizers.sgd([torch.zeros(1, requires_grad=True)], nesterov=True)
