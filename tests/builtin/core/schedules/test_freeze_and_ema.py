from collections import OrderedDict
from copy import deepcopy

import pytest
import torch
from builtin.fake_run import FakeRun
from torch import nn
from torch.optim import swa_utils

from pipetrain import InputError, Span
from pipetrain.builtin.core.schedules.ema import Ema
from pipetrain.builtin.core.schedules.freeze import Freeze


@pytest.fixture
def model():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(4, 4)))


@pytest.fixture
def run(model):
    return FakeRun(models={"main": model})


def changed_by_each_step(run, schedules, steps):
    model = run.models["main"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    changes = []
    for _ in range(steps):
        before = deepcopy(model.state_dict())
        for schedule in schedules:
            schedule.before_step()
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        run.step += 1
        changes.append(
            {key for key, value in model.state_dict().items() if not value.equal(before[key])}
        )
    return changes


@pytest.mark.parametrize(
    "patterns",
    ["body", "main.body", "b*", ["body.0", "body.1.[wb]*"], ["body.0", "type:BatchNorm*"]],
)
def test_frozen_layers_and_their_statistics_stay_as_they_are(run, model, patterns):
    freeze = Freeze(run, patterns=patterns, after=Span("1 step"), until=Span("3 steps"))
    everything, head = set(model.state_dict()), {"head.weight", "head.bias"}
    assert changed_by_each_step(run, [freeze], 4) == [everything, head, head, everything]


def test_freezing_biases_leaves_the_statistics_moving(run, model):
    (changed,) = changed_by_each_step(run, [Freeze(run, patterns="*.bias")], 1)
    assert changed == {key for key in model.state_dict() if not key.endswith("bias")}


def test_one_schedule_does_not_unfreeze_what_another_freezes(run):
    schedules = [Freeze(run, patterns="body.1"), Freeze(run, patterns="body", until=Span("1 step"))]
    changed = changed_by_each_step(run, schedules, 2)[1]
    assert changed == {"body.0.weight", "body.0.bias", "head.weight", "head.bias"}


def test_what_the_model_froze_itself_stays_frozen(run, model):
    model.body[0].requires_grad_(False)
    changed = changed_by_each_step(run, [Freeze(run, patterns="body", until=Span("1 step"))], 2)[1]
    assert "body.1.weight" in changed
    assert "body.0.weight" not in changed


def test_a_pattern_that_matches_nothing_lists_the_layers(run):
    with pytest.raises(InputError, match=r'"backbone" matches no .* main\.body, main\.head'):
        Freeze(run, patterns=["head", "backbone"])


def test_the_average_equals_torchs_across_resumes_with_tied_weights(run, model):
    model.head.weight = model.body[0].weight
    untied = deepcopy(model)
    untied.head.weight = nn.Parameter(torch.zeros(4, 4))
    theirs = swa_utils.AveragedModel(untied, avg_fn=swa_utils.get_ema_avg_fn(0.8), use_buffers=True)
    ours = Ema(run, decay=0.8, warmup=False)
    assert ours.evaluation_weights() == {}
    for _ in range(5):
        changed_by_each_step(run, [], 1)
        untied.load_state_dict(model.state_dict())
        theirs.update_parameters(untied)
        state, ours = ours.state_dict(), Ema(run, decay=0.8, warmup=False)
        ours.load_state_dict(state)
        ours.after_step()
    expected = theirs.module.state_dict() | {"body.1.num_batches_tracked": torch.tensor(5)}
    torch.testing.assert_close(ours.evaluation_weights()["main"], dict(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
def test_the_average_is_right_in_any_dtype(dtype):
    model = nn.Linear(1, 1, dtype=dtype)
    ema = Ema(FakeRun(models={"main": model}), warmup=False)
    for value in [1, *[2] * 500]:
        nn.init.constant_(model.bias, value)
        ema.after_step()
    expected = torch.tensor([2 - 0.999**500], dtype=dtype)
    torch.testing.assert_close(ema.evaluation_weights()["main"]["bias"], expected)


def test_buffers_that_cannot_be_averaged_are_copied(run, model):
    ema, inf = Ema(run, decay=0.5, warmup=False), torch.inf
    for step, extremes in enumerate(([-inf, inf, 0.0, 2.0], [-inf, 3.0, inf, 4.0]), 1):
        model.register_buffer("extremes", torch.tensor(extremes))
        model.register_buffer("growing", torch.full([step], float(step)))
        model.register_buffer("graph", (torch.eye(2) * step).to_sparse())
        ema.after_step()
    average = ema.evaluation_weights()["main"]
    assert average["extremes"].tolist() == [-inf, 3, inf, 3]
    assert average["growing"].tolist() == [2, 2]
    assert average["graph"].to_dense().tolist() == [[2, 0], [0, 2]]


def test_the_average_warms_up_and_so_follows_early_steps(run, model):
    ema = Ema(run)
    for run.step in (1, 2):
        nn.init.constant_(model.head.bias, run.step)
        ema.after_step()
    assert ema.evaluation_weights()["main"]["head.bias"].tolist() == [1.75] * 4


def test_a_models_name_does_not_mean_a_layer_of_another(run, model):
    run.models["head"] = nn.Linear(1, 1)
    Freeze(run, patterns="head").before_step()
    assert model.head.weight.requires_grad
    assert not run.models["head"].weight.requires_grad
