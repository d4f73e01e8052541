import math

import pytest
import torch
from builtin.fake_run import FakeRun
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from pipetrain import InputError, Span
from pipetrain.builtin.core.schedules.learning_rates import (
    Cosine,
    Decay,
    Linear,
    OneCycle,
    SetRate,
    Warmup,
)

LR = 0.1


def optimizer_of(kind=torch.optim.SGD):
    return kind([torch.zeros(1, requires_grad=True)], lr=LR)


def rates(run, schedules, steps):
    found = []
    for run.step in range(steps):
        run.time, lr = float(run.step), LR
        for schedule in schedules:
            lr = schedule.rate(lr)
        found.append(lr)
    return found


def torch_values(make, steps, key="lr", kind=torch.optim.SGD):
    optimizer = optimizer_of(kind)
    scheduler, found = make(optimizer), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0][key])
        optimizer.step()
        scheduler.step()
    return found


@settings(derandomize=True, max_examples=25, deadline=None)
@given(steps=st.integers(6, 200), pct_start=st.floats(0.2, 0.8))
def test_one_cycle_gives_exactly_torchs_rates(steps, pct_start):
    run = FakeRun(length=Span(f"{steps} steps"))
    ours = rates(run, [OneCycle(optimizer_of(), run, pct_start=pct_start)], steps)
    assert ours == torch_values(
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, LR, steps, pct_start=pct_start), steps
    )


@pytest.mark.parametrize(
    ("kind", "key"), [(torch.optim.SGD, "momentum"), (torch.optim.Adam, "betas")]
)
def test_one_cycle_moves_momentum_as_torch_does(kind, key):
    run, optimizer, ours = FakeRun(), optimizer_of(kind), []
    schedule = OneCycle(optimizer, run)
    for run.step in range(100):
        schedule.before_step()
        ours.append(optimizer.param_groups[0][key])
    assert ours == torch_values(
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, LR, 100), 100, key, kind
    )


def test_one_cycle_can_leave_momentum_alone():
    optimizer = optimizer_of(torch.optim.Adam)
    OneCycle(optimizer, FakeRun(), cycle_momentum=False).before_step()
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.999)


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("pct_start", [0.3, 0.5])
def test_one_cycle_of_a_few_steps_still_trains(steps, pct_start):
    run = FakeRun(length=Span(f"{steps} steps"))
    found = rates(run, [OneCycle(optimizer_of(), run, pct_start=pct_start)], steps + 2)
    assert all(0 < rate <= LR for rate in found)
    assert max(found[:steps]) > LR / 2


def test_one_cycle_over_time_peaks_on_time():
    run = FakeRun(length=Span("100 seconds"))
    found = rates(run, [OneCycle(optimizer_of(), run)], 110)
    assert (found.index(max(found)), max(found)) == (30, LR)
    assert found[-1] == pytest.approx(LR / 25 / 1e4)


def test_a_schedule_of_an_endless_run_asks_for_an_end():
    with pytest.raises(InputError, match="`until`"):
        Cosine(FakeRun(length=Span("never")))


def warmup_then_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.01, total_iters=20),
        lr_scheduler.CosineAnnealingLR(optimizer, 80),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [20])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda run: [Warmup(run, over=Span("160 samples"), start_factor=0.1)],
            lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20),
        ),
        (
            lambda run: [Cosine(run, min_lr=0.01)],
            lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 100, eta_min=0.01),
        ),
        (
            lambda run: [Warmup(run, over=Span("2 epochs")), Cosine(run, after=Span("2 epochs"))],
            warmup_then_cosine,
        ),
        (
            lambda run: [
                Warmup(run, over=Span("20 seconds")),
                Cosine(run, after=Span("2 epochs"), until=Span("100 seconds")),
            ],
            warmup_then_cosine,
        ),
        (
            lambda run: [Linear(run, until=Span("5 epochs"), end_factor=0.2)],
            lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.2, total_iters=50),
        ),
        (
            lambda run: [Decay(run, every=Span("0.1 epochs"), factor=0.9)],
            lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.9),
        ),
        (
            lambda run: [Decay(run, at=[Span("3 epochs"), Span("45 steps")])],
            lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [30, 45]),
        ),
    ],
    ids=["warmup", "cosine", "both", "both-by-time", "linear", "every", "milestones"],
)
def test_rates_equal_a_hand_stepped_torch_schedulers(ours, theirs):
    run = FakeRun()
    assert rates(run, ours(run), 100) == pytest.approx(torch_values(theirs, 100), rel=1e-9)


def test_warmup_scales_a_cosine_that_runs_from_the_start():
    run = FakeRun()
    found = rates(run, [Warmup(run, over=Span("10 steps"), start_factor=0.0), Cosine(run)], 6)
    assert found[5] == pytest.approx(LR * 0.5 * (1 + math.cos(math.pi * 0.05)) / 2)


def test_a_set_rate_holds_from_its_point_on():
    run = FakeRun()
    assert rates(run, [SetRate(run, at=Span("2 steps"), lr=0.5)], 4) == [LR, LR, 0.5, 0.5]


@pytest.mark.parametrize("options", [{}, {"every": Span("1 epoch"), "at": [Span("1 epoch")]}])
def test_decay_takes_an_interval_or_points(options):
    with pytest.raises(InputError, match="one of"):
        Decay(FakeRun(), **options)
