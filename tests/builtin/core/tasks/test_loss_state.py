"""Probing a loss does not change its state, wherever the state is kept."""

import itertools
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from task_kit import echoing, seeded  # noqa: F401
from torch import nn
from torch.nn.functional import cross_entropy

import pipetrain

calls = 0


def in_a_global():
    global calls
    calls = 0

    def loss(output, target):
        global calls
        calls += 1
        return cross_entropy(output, target) * calls

    return loss


def in_a_closure():
    count, total = 0, torch.zeros(())

    def loss(output, target):
        nonlocal count
        count += 1
        return cross_entropy(output, target) * count * total.add_(1).item()

    return loss


def in_an_argument():
    def loss(output, target, state):
        state["calls"] = state.get("calls", 0) + 1
        return cross_entropy(output, target) * state["calls"]

    return partial(loss, state={})


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.queue, self.draws = deque(maxlen=3), np.random.default_rng(0)

    def forward(self, output, target):
        self.queue.append(output.detach().abs().mean())
        return cross_entropy(output, target) * (sum(self.queue) + self.draws.random())


class Annealing:
    weight = 0


class Trainer:
    def __init__(self):
        self.annealing = Annealing()

    def loss(self, output, target):
        self.annealing.weight += 1
        return cross_entropy(output, target) * self.annealing.weight


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "make", [in_a_global, in_a_closure, in_an_argument, Queue, lambda: Trainer().loss]
)
def test_the_losses_are_those_of_a_plain_loop(make, precision):
    inputs, targets = torch.randn(24, 3), torch.arange(24) % 3
    batches = zip(inputs.split(8), targets.split(8), strict=True)
    expected = [float(loss) for loss in itertools.starmap(make(), batches)]
    loader = {"batch_size": 8, "shuffle": False}
    pipeline = echoing(inputs, targets, make(), loader=loader, run={"precision": precision})
    run = pipetrain.train(pipeline)
    assert list(run.train["loss"]) == pytest.approx(expected)
    assert "accuracy" in run.train
