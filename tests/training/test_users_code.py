"""Ordinary things that users' own models, datasets and live objects do."""

import shutil
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest
import torch
from pipeline_kit import command, overlay, write
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset
from training_kit import (
    assert_same_run,
    checkpoint,
    each_batch,
    events,
    points,
    small,
    stop_at,
    train_until_stopped,
)

import pipetrain
from pipetrain import InputError

NO_STOPPER = {"drop": ["reporters.stop"]}
OFTEN = {"run.validate_every": "1 step"}


def resumed_after(step, pipeline):
    train_until_stopped(pipeline, "run", stop_at(step))
    return pipetrain.resume("run", overrides=NO_STOPPER)


def net():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


class Folding(nn.Linear):
    """Folds an adapter into its weight for evaluation, as LoRA layers do."""

    def __init__(self):
        super().__init__(4, 3)
        self.adapter, self.folded = nn.Parameter(torch.zeros(3, 4)), False

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.folded = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.folded else inputs @ self.adapter.T)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, output, target):
        if self.training:
            self.centre.lerp_(output.detach().mean(0), 0.5)
        return functional.cross_entropy(output - self.centre, target)


@pytest.mark.slow
def test_validation_changes_no_bit_of_a_model_or_loss_that_acts_on_its_mode():
    pipeline = small(model={"use": Folding}, loss={"use": Centred})
    watched = pipetrain.train(pipeline, overrides=OFTEN)
    assert_same_run(watched, pipetrain.train(pipeline), splits=["train"])
    assert checkpoint(watched)["models"]["main"]["adapter"].any()


@pytest.mark.slow
def test_a_live_model_unfreezes_after_a_resume_under_sgd_with_momentum():
    def pipeline():
        freeze = {"use": "freeze", "patterns": ["0", "1"], "until": "5 steps"}
        return small(
            model=net(), schedule=freeze, optimizer={"use": "sgd", "lr": 0.1, "momentum": 0.9}
        )

    run = resumed_after(3, pipeline())
    assert_same_run(run, pipetrain.train(pipeline()))
    assert not torch.equal(checkpoint(run)["models"]["main"]["0.weight"], net()[0].weight)


def test_what_a_callback_froze_once_stays_frozen_when_another_schedule_is_added():
    class Once:
        def __init__(self, run: pipetrain.RunView):
            self.run = run

        def after_step(self):
            if self.run.step == 1:
                self.run.models["main"][0].requires_grad_(False)

    stopped = train_until_stopped(
        small(model={"use": net}, schedule={"use": Once}), "run", stop_at(3)
    )
    before = checkpoint(stopped)["models"]["main"]["0.weight"]
    run = pipetrain.resume("run", overrides=NO_STOPPER | {"schedules.more": {"use": "cosine"}})
    assert torch.equal(checkpoint(run)["models"]["main"]["0.weight"], before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["run.length=2 epochs", "drop=reporters.seen"],
        ["run.length=2 epochs", 'drop=["reporters.seen"]'],
        {"run.length": "2 epochs", "drop": "reporters.seen"},
    ],
)
def test_a_resume_remembers_live_objects_however_its_overrides_are_written(overrides):
    model, seen = net(), []
    reporters = {"seen": each_batch(lambda run, split, rows: seen.append(run.step))}
    pipetrain.train(small(model=model, reporters=reporters), out="run")
    run = pipetrain.resume("run", overrides=overrides)
    assert (len(run.train), max(seen)) == (14, 7)
    torch.testing.assert_close(model.state_dict(), checkpoint(run)["models"]["main"])


def test_a_lazy_layer_that_is_never_reached_does_not_spoil_the_end_of_the_run():
    model = nn.Linear(4, 3)
    model.never = nn.LazyLinear(1)
    assert pipetrain.train(small(model=model)).status == "finished"


def test_a_lazy_layer_can_be_frozen_before_it_has_a_shape():
    model = nn.Sequential(nn.LazyLinear(5), nn.Linear(5, 3))
    pipeline = small(model=model, schedule={"use": "freeze", "patterns": ["0"]})
    first = model[0].weight
    pipetrain.train(pipeline)
    assert (first.shape, first.grad) == ((5, 4), None)
    assert model[1].weight.grad is not None


def test_edits_to_live_objects_between_attempts_are_applied_and_recorded():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = nn.CrossEntropyLoss(torch.ones(3))
    pipetrain.train(small(model=model, optimizer=optimizer, loss=loss), out="run")
    optimizer.param_groups[0]["lr"] = 0.001
    frozen = model[0].requires_grad_(False).weight.clone()
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 1.0]))
    run = pipetrain.resume("run", overrides={"run.length": "2 epochs", "loss": weighted})
    assert run.train["lr"].iloc[-1] == np.float32(0.001)
    assert torch.equal(model[0].weight, frozen)
    assert weighted.weight[1] == 9
    assert [change["key"] for change in events(run, "change")] == [
        "run.length",
        "optimizers.main.lr",
        "losses.main",
    ]


def test_a_live_schedule_is_rewound_when_the_run_fails_before_its_first_checkpoint():
    class Counter:
        count, fails = 0, True

        def rate(self, lr):
            self.count += 1
            assert not (self.fails and self.count == 4)
            return lr / self.count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count, self.fails = state["count"], False

    with pytest.raises(AssertionError):
        pipetrain.train(small(schedule=Counter()), out="run")
    assert list(pipetrain.resume("run").train["lr"]) == pytest.approx(
        [0.1 / number for number in range(1, 8)]
    )


def test_without_a_saver_a_stale_checkpoint_is_not_left_as_the_last():
    pipeline = small(model=net(), drop=["reporters.progress", "savers.checkpoint"])
    assert checkpoint(pipetrain.train(pipeline))["step"] == 7


@pytest.mark.slow
def test_another_runs_checkpoint_is_passed_over(capsys):
    pipetrain.train(small(run={"seed": 9, "length": "2 steps"}), out="other")
    train_until_stopped(small(), "run", stop_at(3))
    Path("run/checkpoints/last.pt").unlink()
    shutil.copy("other/checkpoints/last.pt", "run/checkpoints")
    assert_same_run(pipetrain.resume("run", overrides=NO_STOPPER), pipetrain.train(small()))
    assert "is another run's" in capsys.readouterr().err


class OwnDraws(list):
    def __init__(self):
        super().__init__(points(50))
        self.generator = np.random.default_rng()

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + self.generator.random(), target


def test_a_dataset_with_its_own_generator_is_not_taken_for_changed_data():
    assert len(resumed_after(3, small(data={"train": OwnDraws()})).train) == 7


def test_changed_text_is_noticed():
    texts = [(f"text {number}", number % 3) for number in range(32)]

    class Reader(nn.Linear):
        def forward(self, texts):
            return super().forward(torch.ones(len(texts), 4))

    train_until_stopped(small(data={"train": texts}, model=Reader(4, 3)), "run", stop_at(2))
    texts[5] = ("other", texts[5][1])
    with pytest.raises(InputError, match="the data has changed"):
        pipetrain.resume("run", overrides=NO_STOPPER)


def test_a_stream_over_a_source_that_cannot_start_again_loses_nothing():
    class Tap(IterableDataset):
        source = iter(list(points(50)))

        def __iter__(self):
            return (item for item in self.source)

    assert pipetrain.train(small(data={"train": Tap()})).train["size"].sum() == 50


@pytest.mark.slow
def test_a_transform_with_state_resumes_exactly():
    class Growing:
        calls = 0

        def __call__(self, sample):
            self.calls += 1
            return sample * (1 + self.calls / 50)

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    pipeline = small(loader={"augment": [{"use": Growing}]})
    assert_same_run(resumed_after(3, pipeline), pipetrain.train(pipeline))


def test_a_live_whole_pass_metric_keeps_the_splits_apart():
    class Seen:
        count = 0

        def update(self, output, target):
            self.count += len(target)

        def compute(self):
            return self.count

        def reset(self):
            self.count = 0

    run = pipetrain.train(small(metrics={"seen": Seen()}), overrides=OFTEN)
    assert (set(run.summary["train"]["seen"]), set(run.summary["valid"]["seen"])) == ({50}, {21})


def test_torchs_weighted_loss_is_exact_over_micro_batches():
    pipeline = small(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 0.1])))
    parts = pipetrain.train(pipeline, overrides={"loader.micro_batch_size": 3})
    assert_same_run(parts, pipetrain.train(pipeline), tolerance=1e-5)


class Encoding(UserDict):
    @property
    def values_(self):
        return self["x"]


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("mask", torch.tensor([True, False, True, True]))

    def forward(self, batch):
        return super().forward(batch.values_ * self.mask)


@pytest.mark.slow
def test_a_collations_own_mapping_reaches_the_model_and_the_export(capsys):
    def collate(items):
        inputs, targets = map(torch.stack, zip(*items, strict=True))
        return Encoding(x=inputs), targets

    pipetrain.train(small(model={"use": Masked}, loader={"collate": {"use": collate}}), out="run")
    for name in ("model.safetensors", "model.pt2"):
        assert command(capsys, "export", "run", "--out", name)[0] == 0


@pytest.mark.slow
def test_evaluate_restores_a_schedule_that_a_loss_refers_to(capsys):
    write(
        "parts.py",
        """
        from torch.nn.functional import cross_entropy
        class Ramp:
            value = 0
            def after_step(self): self.value += 1
            def state_dict(self): return {"value": self.value}
            def load_state_dict(self, state): self.value = state["value"]
        def loss(output, target, ramp): return cross_entropy(output, target) * ramp.value
    """,
    )
    tables = 'run.length = "3 steps"\nschedule.use = "./parts.py:Ramp"\n'
    tables += 'loss = { use = "./parts.py:loss", ramp = { ref = "schedule" } }'
    loss = pipetrain.train(overlay(tables), out="run").summary["test"]["loss"].item()
    capsys.readouterr()
    assert f"loss {loss:.4f}" in command(capsys, "evaluate", "run")[1]


class Grows:
    def __init__(self, run: pipetrain.RunView):
        self.run = run

    def after_step(self):
        self.run.optimizers["main"].add_param_group({"params": [torch.zeros(1)]})


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"loss": lambda output, target: (output.sum(), 1)}, "losses.main: .* gave tuple"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"losses.main: .* gave shape \[8\]"),
        ({"metrics": {"each": lambda output, target: target}}, "metrics.each: it must give one"),
        ({"schedule": {"use": Grows}}, "its groups cannot change"),
        ({"optimizer": torch.optim.SGD(net().parameters())}, "holds no parameter of the"),
        (
            {
                "metrics": {"grid": {"use": "confusion_matrix"}},
                "savers": {"checkpoint": {"monitor": "max grid"}},
            },
            '"grid" gave no single number',
        ),
    ],
)
def test_code_that_would_fail_silently_is_refused(tables, message):
    with pytest.raises(InputError, match=message):
        pipetrain.train(small(**tables))
