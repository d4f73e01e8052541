import math

import pytest
import torch
from builtin.fake_run import FakeRun
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetrain import InputError, Monitor, train
from pipetrain.builtin.core.schedules.plateau_and_stopping import Converged, EarlyStop, Plateau


def stopping_pass(make, values, split="valid", name="loss"):
    """Resumes into a new schedule before every pass, so that any unsaved state shows."""
    schedule = make()
    for number, value in enumerate(values, start=1):
        state, schedule = schedule.state_dict(), make()
        schedule.load_state_dict(state)
        if schedule.summary(split, {name: value}):
            return number
    return None


@settings(derandomize=True, max_examples=30, deadline=None)
@given(losses=st.lists(st.floats(0, 5), max_size=20), patience=st.integers(0, 3))
def test_plateau_equals_torchs_across_resumes(losses, patience):
    options = {"factor": 0.5, "patience": patience, "min_lr": 0.01}
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, threshold=0.1, threshold_mode="abs", **options
    )
    ours = Plateau(FakeRun(), min_delta=0.1, **options)
    for loss in losses:
        theirs.step(loss)
        ours.summary("train", {"loss": 0.0})
        ours.summary("valid", {"loss": loss})
        state, ours = ours.state_dict(), Plateau(FakeRun(), min_delta=0.1, **options)
        ours.load_state_dict(state)
        assert ours.rate(0.1) == pytest.approx(optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({}, [0.5, 0.6, 0.4, 0.4, 0.45, 0.1], 5),
        ({}, [0.5, 0.49, 0.48, 0.47], None),
        ({"min_delta": 0.05}, [0.5, 0.49, 0.48, 0.47], 3),
        ({}, [0.5, math.nan, math.nan], 3),
        ({"monitor": Monitor("max loss")}, [0.5, 0.6, 0.4, 0.3], 4),
        ({"monitor": Monitor("min train.loss")}, [0.5, 0.6, 0.7], None),
    ],
)
def test_early_stop_waits_its_patience(options, values, expected):
    assert stopping_pass(lambda: EarlyStop(patience=2, **options), values) == expected


def test_a_resume_that_monitors_another_metric_starts_afresh():
    before = EarlyStop(patience=2)
    before.summary("valid", {"loss": 2.0})
    before.summary("valid", {"loss": 3.0})
    after = EarlyStop(monitor=Monitor("max accuracy"), patience=1)
    after.load_state_dict(before.state_dict())
    assert after.summary("valid", {"accuracy": 0.5}) is None


def test_converged_goes_by_the_moving_average_not_by_single_passes():
    values = [8, 8, 4, 1, 3, 1.02, 3]
    found = stopping_pass(lambda: Converged(window=2, tolerance=0.01), values, "train")
    assert found == 6


@pytest.mark.parametrize("use", ["early_stop", "plateau"])
def test_monitoring_validation_needs_validation_data(tmp_path, use):
    pipeline = {
        "data": [(torch.zeros(3), 0), (torch.ones(3), 1)],
        "model": torch.nn.Linear(3, 2),
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd"},
        "schedule": {"use": use},
    }
    with pytest.raises(InputError, match=r"no validation data.*train\.loss"):
        train(pipeline, out=tmp_path / "run")
