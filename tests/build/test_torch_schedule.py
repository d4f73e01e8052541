"""When a torch scheduler is stepped, if the pipeline does not say."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from training_kit import small

import pipetrain

BATCHES = 7


def train(use, **options):
    return pipetrain.train(small(run={"length": "3 epochs"}, schedule={"use": use, **options}))


@pytest.mark.parametrize(
    ("name", "options", "batches"),
    [
        ("StepLR", {"step_size": 2}, BATCHES),
        ("MultiStepLR", {"milestones": [1]}, BATCHES),
        ("ExponentialLR", {"gamma": 0.5}, BATCHES),
        ("OneCycleLR", {"max_lr": 0.2, "total_steps": 3 * BATCHES}, 1),
        ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 4}, 1),
    ],
)
def test_a_scheduler_is_stepped_as_torchs_docs_say(name, options, batches):
    sgd = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, rates = getattr(lr_scheduler, name)(sgd, **options), []
    for _ in range(3 * BATCHES // batches):
        rates += scheduler.get_last_lr() * batches
        sgd.step()
        scheduler.step()
    run = train(f"torch.optim.lr_scheduler:{name}", **options)
    np.testing.assert_array_equal(run.train["lr"], np.float32(rates))


class Subclass(lr_scheduler.StepLR):
    pass


def chained(optimizer):
    return lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 2)])


@pytest.mark.parametrize(
    ("use", "options"),
    [
        (lr_scheduler.CosineAnnealingLR, {"T_max": 3}),
        (lr_scheduler.LinearLR, {}),
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda _: 1), {}),
        (Subclass, {"step_size": 2}),
        (chained, {}),
    ],
)
def test_a_scheduler_that_may_count_steps_or_epochs_asks_for_every(use, options):
    with pytest.raises(pipetrain.InputError, match=r'schedule.* every = "1 step" or every = "1 ep'):
        train(use, **options)


def test_a_plateau_scheduler_that_would_want_the_loss_to_rise_is_refused():
    with pytest.raises(pipetrain.InputError, match=r'schedule\.mode.*use = "plateau"'):
        train(lr_scheduler.ReduceLROnPlateau, mode="max")
