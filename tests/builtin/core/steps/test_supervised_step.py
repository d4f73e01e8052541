import pytest
import torch
from builtin.fake_run import FakeRun
from torch import nn

from pipetrain import Batch, InputError
from pipetrain.builtin.core.steps import Supervised

LOSSES = {"gap": lambda output, target: output - target, "size": lambda output, target: output}


def module(forward):
    return type("Model", (nn.Module,), {"forward": forward})()


def updates_of(run, inputs=3, **options):
    batch, updates = Batch(inputs, 1, 1), []

    def update(objective, *, optimizers=None, weights=None):
        outcome = objective(batch)
        updates.append((outcome.losses, optimizers, weights))
        return outcome.output

    return Supervised(run, **options)(batch, update), updates


@pytest.fixture
def run():
    models = {
        "double": module(lambda self, inputs: 2 * inputs),
        "next": module(lambda self, inputs: inputs + 1),
    }
    return FakeRun(models=models, losses=LOSSES)


def test_by_default_models_are_chained_into_one_update_of_every_loss(run):
    assert updates_of(run) == (7, [({"gap": 6, "size": 7}, None, None)])


def test_models_can_be_chosen_and_ordered(run):
    assert updates_of(run, models=["next", "double"])[0] == 8


def test_updates_come_in_order_with_their_own_losses_optimizers_and_weights(run):
    updates = [{"losses": ["size"], "optimizers": ["b"]}, {"weights": {"gap": 3.0}}]
    assert updates_of(run, weights={"gap": 2.0, "size": 0.5}, updates=updates)[1] == [
        ({"size": 7}, ["b"], {"size": 0.5}),
        ({"gap": 6, "size": 7}, None, {"gap": 3.0, "size": 0.5}),
    ]


def test_a_weight_for_a_loss_that_is_left_out_is_refused(run):
    with pytest.raises(InputError, match='"gap" has a weight'):
        Supervised(run, updates=[{"losses": ["size"], "weights": {"gap": 1.0}}])


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (lambda self, left, right: left - right, (5, 2)),
        (lambda self, left, right: left - right, {"right": 2, "left": 5}),
        (lambda self, left, right=0: left - right, {"right": 2, "left": 5}),
        (lambda self, left=0, right=0: left - right, [5, 2]),
        (lambda self, left, **rest: left - rest["right"], {"right": 2, "left": 5}),
        (lambda self, pair: pair[0] - pair[1], (5, 2)),
        (lambda self, pair: pair["left"] - pair["right"], {"right": 2, "left": 5}),
        (lambda self, inputs, scale=1: inputs.sum() * scale, torch.tensor([1, 2])),
    ],
)
def test_inputs_are_unpacked_unless_forward_takes_them_whole(forward, inputs):
    assert updates_of(FakeRun(models={"main": module(forward)}, losses=LOSSES), inputs)[0] == 3
