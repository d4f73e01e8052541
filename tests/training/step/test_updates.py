"""Several optimizers, micro-batches, precision, schedules and columns, against plain torch."""

import copy
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset
from training_kit import (
    assert_same_run,
    checkpoint,
    events,
    points,
    small,
    stop_at,
    train_until_stopped,
)

import pipetrain
from pipetrain import InputError


def batches(data, size=8):
    return zip(*(tensor.split(size) for tensor in data.tensors), strict=True)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("micro", [1, 3, 8])
@pytest.mark.parametrize("weight", [None, [1.0, 5.0, 0.2]])
def test_micro_batches_give_the_whole_batchs_gradient_and_loss(micro, weight):
    data = points(21)
    data.tensors[1][[0, 1, 2, 9, 20]] = -100
    model = nn.Linear(4, 3)
    plain = copy.deepcopy(model)
    loss = {"use": "cross_entropy", "weight": weight}
    run = pipetrain.train(
        small(data={"train": data}, loader={"micro_batch_size": micro}, model=model, loss=loss)
    )

    optimizer, losses = torch.optim.SGD(plain.parameters(), 0.1), []
    for inputs, targets in batches(data):
        losses.append(
            functional.cross_entropy(plain(inputs), targets, weight and torch.tensor(weight))
        )
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert list(run.train["loss"]) == pytest.approx([value.item() for value in losses], rel=1e-5)
    assert_same_weights(model, plain)


def test_updates_come_in_their_stated_order_with_a_column_for_each_loss_and_rate():
    first, second = nn.Linear(4, 5), nn.Linear(5, 1)
    a, b = copy.deepcopy(first), copy.deepcopy(second)
    data = TensorDataset(points(24).tensors[0], torch.rand(24, 1))
    run = pipetrain.train(
        {
            "data": {"train": data},
            "loader": {"batch_size": 8, "shuffle": False},
            "models": {"first": first, "second": second},
            "losses": {"square": {"use": "mse"}, "absolute": {"use": "l1"}},
            "optimizers": {
                "first": {"use": "sgd", "lr": 0.1, "params": "first"},
                "second": {"use": "sgd", "lr": 0.02, "params": {"ref": "models.second"}},
            },
            "step": {
                "updates": [
                    {"losses": ["absolute"], "optimizers": ["second"]},
                    {"losses": ["square"], "optimizers": ["first"], "weights": {"square": 3}},
                ]
            },
        }
    )
    expected = []
    for inputs, targets in batches(data):
        for model, loss, rate in ((b, functional.l1_loss, 0.02), (a, functional.mse_loss, 0.3)):
            value = loss(b(a(inputs)), targets)
            expected.append(value.item())
            for parameter, gradient in zip(
                model.parameters(),
                torch.autograd.grad(value, list(model.parameters())),
                strict=True,
            ):
                parameter.data -= rate * gradient
    assert list(run.train[["loss_absolute", "loss_square"]].to_numpy().flat) == pytest.approx(
        expected, rel=1e-5
    )
    assert list(run.train["loss"]) == list(run.train["loss_square"])
    assert list(run.train[["lr", "lr_first", "lr_second"]].iloc[0]) == pytest.approx(
        [0.1, 0.1, 0.02]
    )
    assert_same_weights(first, a)
    assert_same_weights(second, b)


def test_groups_and_clipping_equal_torchs_and_the_norm_is_recorded():
    model = nn.Linear(4, 3)
    plain = copy.deepcopy(model)
    optimizer = {
        "use": "sgd",
        "lr": 0.1,
        "weight_decay": 0.5,
        "groups": [{"match": "*bias", "lr": 1.0, "weight_decay": 0}],
    }
    run = pipetrain.train(small(run={"clip_norm": 0.2}, model=model, optimizer=optimizer))

    groups = [{"params": [plain.weight], "weight_decay": 0.5}, {"params": [plain.bias], "lr": 1.0}]
    sgd, norms = torch.optim.SGD(groups, 0.1), []
    for inputs, targets in batches(points(50)):
        sgd.zero_grad()
        functional.cross_entropy(plain(inputs), targets).backward()
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.2).item())
        sgd.step()
    assert list(run.train["grad_norm"]) == pytest.approx(norms, rel=1e-5)
    assert_same_weights(model, plain)


@pytest.mark.slow
@pytest.mark.parametrize(("every", "steps"), [("1 step", 1), ("1 epoch", 7)])
def test_any_torch_scheduler_gives_its_hand_stepped_rates_across_a_resume(every, steps):
    schedule = {"use": "torch.optim.lr_scheduler:CosineAnnealingWarmRestarts", "T_0": 3}
    pipeline = small(run={"length": "4 epochs"}, schedule=schedule | {"every": every})
    train_until_stopped(pipeline, "run", stop_at(14))
    run = pipetrain.train(pipeline, out="run", resume=True)

    sgd = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, rates = lr_scheduler.CosineAnnealingWarmRestarts(sgd, 3), []
    for _ in range(28 // steps):
        rates += scheduler.get_last_lr() * steps
        sgd.step()
        scheduler.step()
    np.testing.assert_array_equal(run.train["lr"], np.float32(rates))


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_lower_precision_equals_autocast_by_hand_and_resumes_exactly(precision, dtype):
    model = {"use": nn.Linear, "in_features": 4, "out_features": 3}
    pipeline = small(run={"precision": precision}, model=model)
    train_until_stopped(pipeline, "run", stop_at(3))
    run = pipetrain.train(pipeline, out="run", resume=True)

    torch.manual_seed(0)
    plain, losses = nn.Linear(4, 3), []
    sgd, scaler = (
        torch.optim.SGD(plain.parameters(), 0.1),
        torch.amp.GradScaler("cpu", enabled=precision == "fp16"),
    )
    for inputs, targets in batches(points(50)):
        with torch.autocast("cpu", dtype):
            losses.append(functional.cross_entropy(plain(inputs), targets))
        sgd.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(sgd)
        scaler.update()
    assert list(run.train["loss"]) == [value.item() for value in losses]


class Talkative(nn.Linear):
    def forward(self, inputs):
        pipetrain.publish("mean_input", inputs.mean())
        pipetrain.publish("positives", (inputs[:, 0] > 0).sum(), reduce="sum")
        pipetrain.add_loss("size", self.weight.square().sum())
        return super().forward(inputs)


@pytest.mark.slow
def test_a_compiled_model_is_compiled_once_for_each_shape_and_keeps_its_keys(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    original = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: original(function, backend=backend))
    model = {"use": Talkative, "in_features": 4, "out_features": 3}
    pipeline = small(data={"train": points(160)}, model=model)
    compiled = pipetrain.train(pipeline, overrides={"run.compile": True})
    assert 1 <= len(graphs) <= 4
    assert_same_run(compiled, pipetrain.train(pipeline))


@pytest.mark.parametrize("micro", [None, 3])
def test_the_total_is_the_weighted_sum_though_each_loss_has_its_own_denominator(micro):
    data, model = points(21), nn.Linear(4, 3)
    data.tensors[1][[0, 1, 2, 9, 20]] = -100
    losses = {
        "weighted": nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2])),
        "plain": nn.CrossEntropyLoss(),
        "size": lambda output, target: output.square().mean(),
    }
    weights = {"weighted": 2, "plain": 1, "size": 0.25}
    pipeline = small(
        data={"train": data, "valid": data},
        loader={"micro_batch_size": micro},
        model=model,
        loss=None,
        losses=losses,
        optimizer={"use": "sgd", "lr": 1e-30},
        step={"weights": weights},
    )
    run = pipetrain.train(pipeline)
    expected = [
        sum(weights[name] * loss(model(inputs), targets) for name, loss in losses.items()).item()
        for inputs, targets in batches(data)
    ]
    for rows in (run.train, run.valid):
        assert list(rows["loss_total"]) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("micro", [None, 3])
def test_a_deep_module_publishes_columns_and_a_loss_term(micro):
    model, data = nn.Sequential(Talkative(4, 3)), points(20)
    plain = copy.deepcopy(model)
    run = pipetrain.train(
        small(data={"train": data}, loader={"micro_batch_size": micro}, model=model)
    )

    sgd, totals = torch.optim.SGD(plain.parameters(), 0.1), []
    for inputs, targets in batches(data):
        totals.append(
            functional.cross_entropy(plain(inputs), targets) + plain[0].weight.square().sum()
        )
        sgd.zero_grad()
        totals[-1].backward()
        sgd.step()
    assert_same_weights(model, plain)
    train, summary, inputs = run.train, run.summary["train"].iloc[0], data.tensors[0]
    assert list(train["loss_total"]) == pytest.approx([value.item() for value in totals], rel=1e-5)
    assert list(train["loss"] + train["loss_size"]) == pytest.approx(
        list(train["loss_total"]), rel=1e-5
    )
    assert list(train["positives"]) == [(part[:, 0] > 0).sum() for part in inputs.split(8)]
    assert summary["positives"] == (inputs[:, 0] > 0).sum()
    assert summary["mean_input"] == pytest.approx(inputs.mean().item(), abs=1e-6)


def test_a_column_first_seen_mid_run_is_nan_before_and_a_worker_can_time_a_block():
    class Slow(list):
        def __getitem__(self, index):
            with pipetrain.timed("decode"):
                time.sleep(0.001)
            return super().__getitem__(index)

    def loss(output, target, run: pipetrain.RunView):
        if run.step >= 2:
            pipetrain.publish("late", run.step)
        return functional.cross_entropy(output, target)

    run = pipetrain.train(
        small(data={"train": Slow(points(32))}, loader={"workers": 1}, loss={"use": loss})
    )
    np.testing.assert_array_equal(run.train["late"], [np.nan, np.nan, 2, 3])
    assert (run.train["t_decode"] >= 0.008).all()


@pytest.mark.slow
def test_an_optimizers_hooks_and_the_profiler_see_its_steps():
    calls = []

    def hooked(params):
        optimizer = torch.optim.SGD(params, 0.1)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        return optimizer

    pipetrain.train(small(optimizer={"use": hooked}))
    with torch.autograd.profiler.profile() as profile:
        pipetrain.train(small())
    assert (
        len(calls)
        == [event.name for event in profile.function_events].count("Optimizer.step#SGD.step")
        == 7
    )


def test_a_reserved_column_cannot_be_published():
    def loss(output, target):
        pipetrain.publish("lr", 1.0)

    with pytest.raises(InputError, match='"lr", a reserved name'):
        pipetrain.train(small(loss=loss))


def test_whole_pass_metrics_equal_counting_over_the_whole_split():
    model, data = nn.Linear(4, 2), points(37, seed=5, classes=2)
    metrics = {name: {"use": name} for name in ("auroc", "confusion_matrix")}
    run = pipetrain.train(
        small(data={"train": points(8, classes=2), "test": data}, model=model, metrics=metrics)
    )
    scores, targets = model(data.tensors[0]).softmax(1)[:, 1], data.tensors[1]
    ordered_pairs = (scores[targets == 1][:, None] > scores[targets == 0]).float().mean()
    assert run.summary["test"]["auroc"].item() == pytest.approx(ordered_pairs.item())
    confusion = torch.bincount(targets * 2 + (scores > 0.5), minlength=4).view(2, 2)
    assert run.arrays["test/confusion_matrix"].tolist() == confusion.tolist()


def test_a_callback_sees_each_batch_and_pass_and_can_end_the_run():
    seen = []

    class Callback:
        def __init__(self, run: pipetrain.RunView):
            self.run = run

        def after_step(self):
            seen.append(len(self.run.output))

        def summary(self, split, summary):
            return "enough" if (split, summary["epoch"]) == ("valid", 2) else None

    run = pipetrain.train(small(run={"length": "never"}, schedule={"use": Callback}))
    assert seen == list(run.train["size"]) == ([8] * 6 + [2]) * 2
    assert (run.status, events(run, "stop")) == ("finished", [{"reason": "enough"}])


def test_evaluation_and_frozen_batch_norm_leave_parameters_and_buffers_bit_equal():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    frozen = copy.deepcopy(model[:2].state_dict())
    data = {"train": points(48), "valid": points(9), "test": points(9)}
    schedule = {"use": "freeze", "patterns": ["0", "1"]}
    run = pipetrain.train(
        small(run={"validate_every": "2 steps"}, data=data, model=model, schedule=schedule)
    )
    torch.testing.assert_close(model[:2].state_dict(), frozen, rtol=0, atol=0)
    torch.testing.assert_close(
        model.state_dict(), checkpoint(run)["models"]["main"], rtol=0, atol=0
    )
