"""`fork`: a new run that shares its parent's steps up to one, and takes its own overrides."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from pipeline_kit import command, write
from torch import nn
from training_kit import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    events,
    hard_pipeline,
    points,
    small,
    start,
    steps_recorded,
    stop_at,
    wait_until,
    weights,
)

import pipetrain
from pipetrain import InputError

PARTS = """
import math, time
from pathlib import Path
import torch
from torch import nn
import pipetrain

class Tempered(nn.Module):
    def __init__(self, temperature: float = 1.0, scale: float = 1.0):
        super().__init__()
        self.register_buffer("log_t", torch.tensor(math.log(temperature)))
        self.scale = scale
    def forward(self, output, target):
        return self.scale * nn.functional.cross_entropy(output / self.log_t.exp(), target)

class Shrink:
    def __init__(self, first: float = 1.0):
        self.factor = first
    def rate(self, lr):
        return lr * self.factor
    def after_step(self):
        self.factor *= 0.9
    def state_dict(self):
        return {"now": [self.factor]}
    def load_state_dict(self, state):
        [self.factor] = state["now"]

def by_the_clock(output, target):
    return nn.functional.cross_entropy(output, target) + time.time() % 1

class Appends:
    every = pipetrain.Span("1 step")
    def __init__(self, path: Path):
        self.path = path
    def save(self, snapshot, rows, summaries):
        with self.path.open("a") as file:
            file.write("x")
"""


def train_parent(out="parent", until=None, **overrides):
    write("parts.py", PARTS)
    settings = {key.replace("__", "."): value for key, value in overrides.items()}
    return pipetrain.train(hard_pipeline(), out=out, overrides=settings, until=until)


def fork(step, *overrides, parent="parent", out="fork", **options):
    return pipetrain.fork(parent, step=step, out=out, overrides=overrides, **options)


def files_in(folder):
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def assert_same_run_and_best(run, other):
    assert_same_run(run, other)
    assert checkpoint(run, "best")["step"] == checkpoint(other, "best")["step"]
    torch.testing.assert_close(weights(run, "best"), weights(other, "best"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_fork_from_any_step_equals_its_parent_and_leaves_it_unchanged():
    # The rate ruins the model at the end, so that the best validation is not the last.
    diverges = {"use": "set_rate", "at": "11 steps", "lr": 3}
    parent = train_parent(schedules__diverges=diverges, schedules__ema={"use": "ema", "decay": 0.5})
    assert checkpoint(parent, "best")["step"] < 15
    before = files_in("parent")
    for step in range(17):
        child = fork(step, out=f"fork{step}")
        assert_same_run_and_best(child, parent)
        assert child.train[:step].equals(parent.train[:step])  # Timings too.
        origin = child.attributes["forked_from"]
        assert (origin["run_id"], origin["step"]) == (parent.attributes["run_id"], step)
        assert child.attributes["run_id"] != origin["run_id"]
    assert files_in("parent") == before


@pytest.mark.slow
def test_a_fork_starts_from_the_checkpoint_before_the_step_if_there_is_one(capsys):
    parent = train_parent(savers__checkpoint__keep="all")
    for step, message in ((8, "Training steps 7 to 8 again"), (9, "Resuming fork9")):
        capsys.readouterr()
        assert_same_run_and_best(fork(step, out=f"fork{step}"), parent)
        assert capsys.readouterr().err.startswith(message)


@pytest.mark.slow
def test_a_fork_repeats_the_changes_that_its_parent_made_later(capsys):
    train_parent(until="4 steps", run__length="8 steps")
    pipetrain.resume("parent", overrides=["optimizer.lr=0.1"])
    parent = pipetrain.resume("parent", overrides=["run.length=12 steps"])
    for step in (2, 4, 7, 8, 9):
        assert_same_run_and_best(fork(step, out=f"fork{step}"), parent)
    other = fork(2, "optimizer.lr=0.02")
    assert len(other.train) == 8
    message = (
        "At step 8 the parent changed run.length from '8 steps' to '12 steps', and the fork does"
    )
    assert any(message in note["message"] for note in events(other, "note"))
    assert_same_run_and_best(fork(1, parent="fork", out="grandchild"), other)


@pytest.mark.parametrize(
    ("optimizer", "changes"),
    [
        ({"use": "sgd", "lr": 0.1}, {"momentum": 0.9}),
        ({"use": "adamw", "lr": 0.1, "fused": False}, {"lr": 0.02, "weight_decay": 0.5}),
    ],
)
def test_an_override_matches_a_plain_loop_and_leaves_live_objects_unchanged(optimizer, changes):
    model, plain = (torch.manual_seed(0) and nn.Linear(4, 3) for _ in range(2))
    parent = pipetrain.train(small(model=model, optimizer=optimizer), out="parent", until="3 steps")
    child = fork(3, *(f"optimizer.{key}={value}" for key, value in changes.items()))

    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer["use"]]
    plain_optimizer = kind(plain.parameters(), lr=0.1)
    for step, batch in enumerate(
        zip(*(tensor.split(8) for tensor in points(50).tensors), strict=True)
    ):
        if step == 3:
            assert_same_weights(model, plain)
            plain_optimizer.param_groups[0].update(changes)
        plain_optimizer.zero_grad()
        nn.functional.cross_entropy(plain(batch[0]), batch[1]).backward()
        plain_optimizer.step()
    torch.testing.assert_close(weights(child)["main"], plain.state_dict(), rtol=0, atol=0)
    assert len(parent.train) == 3


@pytest.mark.slow
def test_each_kind_of_change_shows_straight_after_the_branch():
    parent = train_parent(loss={"use": "./parts.py:Tempered"}, savers__checkpoint__keep="all")
    changes = (
        *("optimizer.lr=0.1", "optimizer.betas=[0.5, 0.9]", "schedule.factor=0.1", "run.seed=1"),
        *("loss.scale=2", "run.clip_norm=1e-3", "loader.augment=[]", "run.precision=bf16"),
        'schedules.freeze={use="freeze", patterns="1"}',
    )
    for number, change in enumerate(changes):
        losses = fork(6, change, out=f"fork{number}", until="8 steps").train["loss"]
        assert losses[:6].equals(parent.train["loss"][:6])
        assert losses[7] != parent.train["loss"][7], change


def test_the_optimizers_momentum_applies_once_no_schedule_cycles_it():
    train_parent(schedule={"use": "one_cycle"}, until="3 steps")
    for out, changes, betas in (
        ("a", ["schedule.cycle_momentum=false"], (0.9, 0.999)),
        ("b", ['drop=["schedule"]', "optimizer.betas=[0.5, 0.6]"], (0.5, 0.6)),
    ):
        child = fork(3, *changes, out=out, until="4 steps")
        assert tuple(checkpoint(child)["optimizers"]["main"]["param_groups"][0]["betas"]) == betas


@pytest.mark.parametrize(
    ("tables", "change", "why"),
    [
        ({}, "loader.batch_size=4", "keeps its parent's"),
        ({}, "run.length=2 steps", "past 2 steps"),
        ({"loss": {"use": "./parts.py:Tempered"}}, "loss.temperature=2", "in its state"),
        ({"schedule": {"use": "./parts.py:Shrink"}}, "schedule.first=0.1", "in its state"),
        ({"schedule": {"use": "one_cycle"}}, "optimizer.betas=[0.5, 0.999]", "no effect"),
        ({"optimizer": {"use": "rmsprop"}}, "optimizer.momentum=0.9", "made its state"),
        ({"optimizer": {"use": "adagrad"}}, "optimizer.initial_accumulator_value=1", "its state"),
        ({"optimizer": {"use": "torch.optim:Rprop"}}, "optimizer.lr=0.5", "made its state"),
        (
            {"schedule": {"use": "torch.optim.lr_scheduler:StepLR", "step_size": 2}},
            "optimizer.lr=0.5",
            "torch scheduler",
        ),
    ],
)
def test_a_change_that_would_not_hold_is_refused_by_name_and_leaves_nothing(tables, change, why):
    train_parent(until="3 steps", **tables)
    with pytest.raises(InputError, match=why) as refusal:
        fork(3, change)
    assert change.partition("=")[0].partition(".")[2] in str(refusal.value)
    assert not Path("fork").exists()


def test_a_change_that_made_no_difference_gets_a_warning(capsys):
    train_parent(run__length="4 steps")
    fork(2, "run.clip_norm=1e6", quiet=True)
    assert "run.clip_norm made no difference after step 2" in "".join(capsys.readouterr())
    fork(2, "run.clip_norm=1e-3", out="other")
    assert "no difference" not in "".join(capsys.readouterr())


def test_a_step_that_cannot_be_rebuilt_is_refused_with_the_steps_that_have_checkpoints():
    train_parent(loss={"use": "./parts.py:by_the_clock"}, until="3 steps")
    with pytest.raises(InputError, match=r"(?s)differs from its record at step 1.*rebuilding: 3\."):
        fork(2)
    assert fork(3, until="4 steps").status == "paused"


def test_a_run_that_diverged_goes_on_from_before_it_did():
    with pytest.raises(pipetrain.RunFailed):
        train_parent(
            schedule={"use": "set_rate", "at": "7 steps", "lr": 1e38}, optimizer={"use": "sgd"}
        )
    last = len(pipetrain.open_run("parent").train)
    with pytest.raises(InputError, match="not finite"):
        fork(last, "schedule.lr=0.01")
    assert fork(7, "schedule.lr=0.01").status == "finished"


def test_no_saver_writes_into_the_parents_folder():
    train_parent(
        savers__own={"use": "./parts.py:Appends", "path": "parent/log.txt"}, run__length="4 steps"
    )
    before = files_in("parent")
    with pytest.raises(InputError, match=r"add --set savers\.own\.path=PATH"):
        fork(2)
    fork(2, "savers.own.path=other.txt")
    assert (files_in("parent"), Path("other.txt").read_text()) == (before, "xx")


def test_a_stopped_fork_resumes_with_its_changes_and_without_its_parent():
    train_parent(until="5 steps")
    changes = {"optimizer.lr": 0.1, "run.seed": 3}
    unbroken = pipetrain.fork("parent", step=4, out="unbroken", overrides=changes)
    with pytest.raises(SystemExit):
        pipetrain.fork("parent", step=4, out="fork", overrides=changes | stop_at(8))
    shutil.rmtree("parent")
    assert_same_run_and_best(
        pipetrain.resume("fork", overrides=['drop=["reporters.stop"]']), unbroken
    )
    with pytest.raises(InputError, match=r"run\.seed"):
        pipetrain.resume("fork", overrides=["run.seed=4", "run.length=20 steps"])


@pytest.mark.slow
def test_a_fork_that_is_killed_before_a_checkpoint_of_its_own_resumes():
    rare = {"savers__checkpoint": {"every": "never", "monitor": []}, "model__pause": 0.1}
    train_parent(until="2 steps", **rare, run__validate_every="never", run__length="20 steps")
    changes = ["--set=optimizer.lr=0.1", "--set=run.seed=3"]
    with start("fork", "parent", "--step=1", "--out=fork", *changes) as process:
        wait_until(lambda: steps_recorded("fork") > 1)
        process.kill()
    assert pipetrain.open_run("fork").status == "killed"
    unbroken = fork(1, "optimizer.lr=0.1", "run.seed=3", out="unbroken", until="6 steps")
    assert_same_run(pipetrain.resume("fork", until="6 steps"), unbroken)


def test_a_kill_while_its_files_are_moved_into_place_loses_nothing(monkeypatch):
    parent = train_parent(run__length="3 steps")

    def dies_at_the_record(source, path):
        if path.name == "stats.h5":
            raise KeyboardInterrupt
        source.rename(path)

    with monkeypatch.context() as patch:
        patch.setattr("pipetrain.diagnostics.fork.launch.rename", dies_at_the_record)
        with pytest.raises(KeyboardInterrupt):
            fork(1)
    with pytest.raises(InputError, match="go on with: pipetrain resume"):
        fork(1)
    assert_same_run_and_best(pipetrain.resume("fork"), parent)


def test_the_command_and_its_mistakes(capsys):
    train_parent(run__length="4 steps")
    for flags, why in (
        ("--step 5 --out fork", "has steps 0 to 4"),
        ("--step 2 --out parent", "in the parent's folder"),
        ("--step 2 --out fork --set optimizer.rate=1", "rate"),
        ("--step 4 --out fork --set optimizer.lr=1", "would have no effect"),
    ):
        status, _, errors = command(capsys, "fork", "parent", *flags.split())
        assert (status, why in errors, Path("fork").exists()) == (2, True, False), errors
    flags = ["--step=2", "--out=fork", "--set=optimizer.lr=0.1", "--json"]
    assert json.loads(command(capsys, "fork", "parent", *flags)[1])["status"] == "finished"

    compared = json.loads(command(capsys, "compare", "parent", "fork", "--json")[1])
    assert compared["forks"] == [{"run": "fork", "parent": "parent", "step": 2}]
    assert compared["partings"][0]["step"] == 3
    assert (
        "fork branched from parent after step 2." in command(capsys, "compare", "fork", "parent")[1]
    )
    command(capsys, "plot", "parent", "fork", "--out=plot.svg", "--x=samples")
    assert "branches" in Path("plot.svg").read_text()
    command(capsys, "report", "fork", "--out=report.html")
    assert "fork branches" in Path("report.html").read_text(encoding="utf-8")
