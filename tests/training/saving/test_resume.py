"""A run that stops anywhere, and goes on, equals the unbroken run."""

import os
import random
import shutil
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from pipeline_kit import command, write
from torch import nn
from training_kit import (
    HARD_CODE,
    assert_same_run,
    checkpoint,
    each_batch,
    events,
    hard_pipeline,
    points,
    small,
    stop_at,
    train_until_stopped,
    weights,
)

import pipetrain
from pipetrain import InputError
from pipetrain.analysis.run.weights import kept_checkpoints
from pipetrain.records.reader import read_record
from pipetrain.training.saving import writer

NO_STOPPER = {"drop": ["reporters.stop"]}


@pytest.fixture
def unbroken():
    return pipetrain.train(hard_pipeline(), out="unbroken")


@pytest.mark.slow
def test_a_stop_after_every_single_step_changes_nothing(unbroken):
    for step in range(1, 16):
        stopped = train_until_stopped("hard.toml", "run", stop_at(step))
        assert (stopped.status, len(stopped.train), checkpoint(stopped)["step"]) == (
            "interrupted",
            step,
            step,
        )
    assert_same_run(pipetrain.train("hard.toml", out="run", resume=True), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "split"), [(5, "valid"), (16, "valid"), (16, "test")])
def test_a_stop_inside_an_evaluation_is_obeyed_at_once_and_changes_nothing(step, split):
    f1 = {"metrics.f1": {"use": "f1"}, "metrics.auroc": {"use": "auroc"}, "loader.batch_size": 4}
    unbroken = pipetrain.train(hard_pipeline(), overrides=f1)
    stopped = train_until_stopped("hard.toml", "run", f1 | stop_at(step, split, batch=1))
    assert getattr(stopped, split)["batch"].iloc[-1] == 1
    assert_same_run(pipetrain.resume("run", overrides=NO_STOPPER), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_the_worker_count_changes_nothing_even_across_a_resume(unbroken, workers):
    train_until_stopped("hard.toml", "run", stop_at(8) | {"loader.workers": workers})
    assert_same_run(pipetrain.resume("run", overrides=NO_STOPPER | {"loader.workers": 2}), unbroken)


@pytest.mark.slow
def test_every_kind_of_schedule_resumes_exactly_from_every_step():
    hard_pipeline()
    schedules = {
        "schedules.freeze": {
            "use": "freeze",
            "patterns": ["1", "2"],
            "after": "2 steps",
            "until": "1 epoch",
        },
        "schedules.warmup": {"use": "warmup", "over": "3 steps"},
        "schedules.plateau": {"use": "plateau", "patience": 0, "min_delta": 9},
        "schedules.ema": {"use": "ema"},
        "schedules.stop": {"use": "early_stop", "patience": 4, "min_delta": 9},
        "run.validate_every": "2 steps",
    }
    unbroken = pipetrain.train("hard.toml", overrides=schedules)
    assert len(unbroken.train) == 10
    for step in range(1, 10):
        train_until_stopped("hard.toml", "run", schedules | stop_at(step))
    assert_same_run(
        pipetrain.train("hard.toml", out="run", overrides=schedules, resume=True), unbroken
    )


def test_data_in_memory_resumes_exactly_from_inside_a_block():
    pipeline = small(
        run={"length": "3 epochs"}, loader={"shuffle": True}, model={"use": "mlp", "dropout": 0.2}
    )
    train_until_stopped(pipeline, "run", stop_at(10))
    assert_same_run(pipetrain.resume("run", overrides=NO_STOPPER), pipetrain.train(pipeline))


def contents(folder):
    files = sorted(file for file in folder.rglob("*") if file.is_file() and file.suffix != ".jsonl")
    return tuple((file.name, file.read_bytes()) for file in files)


@pytest.mark.slow
def test_a_death_at_any_rename_link_removal_or_sync_loses_nothing(unbroken, monkeypatch, tmp_path):
    """The folder is copied just before each such call, which is what a kill there would leave.

    The checkpoint at the end is written at once, and the others in the background.
    """
    copies, busy, one_thread = [], [], threading.RLock()

    def copying(original):
        def call(*arguments, **options):
            with one_thread:
                if not busy and Path("run").exists():
                    busy.append(True)
                    copies.append(shutil.copytree("run", tmp_path / f"cut-{len(copies)}"))
                    busy.clear()
                return original(*arguments, **options)

        return call

    fewer = {
        "savers.checkpoint.every": "7 steps",
        "savers.checkpoint.monitor": ["loss", "accuracy"],
    }
    with monkeypatch.context() as patch:
        patch.setattr(writer, "LEAST_BYTES_FOR_BACKGROUND", 0)
        for name in ("replace", "link", "unlink", "fsync"):
            patch.setattr(os, name, copying(getattr(os, name)))
        whole = pipetrain.train("hard.toml", out="run", overrides=fewer)
    distinct = {contents(copy): copy for copy in copies}
    assert len(distinct) > 30
    for copy in distinct.values():
        for file in copy.glob("checkpoints/[!.]*.pt"):
            assert "main" in torch.load(file, weights_only=True)["models"]
        if (copy / "stats.h5").exists():
            for saved in events(pipetrain.open_run(copy), "checkpoint")[-1:]:
                assert (copy / saved["path"]).exists()
        resumed = pipetrain.train("hard.toml", out=copy, overrides=fewer, resume=True)
        assert_same_run(resumed, unbroken)
        for best in ("best", "best-accuracy"):
            assert checkpoint(resumed, best)["step"] == checkpoint(whole, best)["step"]
        assert kept_checkpoints(read_record(copy)) == kept_checkpoints(read_record(whole.folder))


@pytest.mark.slow
def test_a_resume_loads_only_the_batches_that_are_left():
    reads = []

    class Counted(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    data = Counted(points(4000))
    data.fingerprint, data.targets = "same", [int(target) for _, target in data]
    train_until_stopped(small(data={"train": data}), "run", stop_at(490))
    reads.clear()
    pipetrain.resume("run", overrides=NO_STOPPER)
    assert reads[-80:] == list(range(3920, 4000))
    assert len(set(reads[:-80])) <= 8  # Those by which its `targets` are checked.


def test_observers_change_no_bit_of_training(unbroken):
    def meddle(run, split, rows):
        torch.rand(1), np.random.rand(), random.random()
        run.models["main"](run.batch.input)

    def meddling_saver(run: pipetrain.RunView):
        def save(snapshot, rows, summaries):
            meddle(run, None, None)
            snapshot.write(Path("elsewhere.pt"))

        return save

    observed = pipetrain.train(
        "hard.toml",
        overrides={
            "run.validate_every": "1 step",
            "reporters.meddle": each_batch(meddle),
            "savers.meddle": {"use": meddling_saver, "every": "2 steps"},
        },
    )
    assert_same_run(observed, unbroken, splits=["train", "test"])


@pytest.mark.slow
def test_a_longer_length_gives_the_run_that_was_that_long_from_the_start(unbroken):
    pipetrain.train("hard.toml", out="run", overrides={"run.length": "8 steps"})
    pipetrain.resume("run", overrides={"run.length": "10 steps"})
    run = pipetrain.resume("run", overrides={"run.length": "16 steps"})
    assert_same_run(run, unbroken)
    assert events(run, "change")[0] == {"key": "run.length", "old": "8 steps", "new": "10 steps"}


def test_a_lower_rate_is_applied_and_recorded_and_keeps_the_momentum():
    model, data = nn.Linear(4, 3), points(48)
    plain = nn.Linear(4, 3)
    plain.load_state_dict(model.state_dict())
    optimizer = {"use": "sgd", "lr": 0.1, "momentum": 0.9, "fused": False}
    pipeline = small(
        run={"length": "24 samples"}, data={"train": data}, model=model, optimizer=optimizer
    )
    pipetrain.train(pipeline, out="run")
    run = pipetrain.resume("run", overrides={"run.length": "48 samples", "optimizer.lr": 0.01})

    sgd = torch.optim.SGD(plain.parameters(), 0.1, 0.9)
    for step in range(6):
        sgd.param_groups[0]["lr"] = 0.1 if step < 3 else 0.01
        inputs, targets = data[step * 8 : step * 8 + 8]
        sgd.zero_grad()
        nn.functional.cross_entropy(plain(inputs), targets).backward()
        sgd.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert list(run.train["lr"]) == [np.float32(0.1)] * 3 + [np.float32(0.01)] * 3
    assert {"key": "optimizers.main.lr", "old": 0.1, "new": 0.01} in events(run, "change")


STEP_LR = {"use": "torch.optim.lr_scheduler:StepLR", "step_size": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "change", "why"),
    [
        (None, "run.seed=1", "cannot change"),
        (None, "loader.batch_size=4", "cannot change"),
        (None, "optimizer.use=sgd", "cannot change"),
        (None, "data.train=40", "cannot change"),
        (STEP_LR, "optimizer.lr=0.5", "torch scheduler"),
        (STEP_LR, "schedule.gamma=0.5", "torch scheduler"),
        ({"use": "set_rate", "at": "1 step", "lr": 0.3}, "optimizer.lr=0.5", "no effect"),
        ({"use": "one_cycle"}, "optimizer.betas=[0.5,0.6]", "no effect"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused_by_name(capsys, schedule, change, why):
    train_until_stopped(
        hard_pipeline(), "run", stop_at(4) | ({"schedule": schedule} if schedule else {})
    )
    before = Path("run/stats.h5").read_bytes()
    status, _, errors = command(
        capsys, "resume", "run", "--set", change, "--set", "drop=reporters.stop"
    )
    assert status == 2
    assert change.partition("=")[0].partition(".")[0] in errors
    assert why in errors
    assert Path("run/stats.h5").read_bytes() == before


def test_a_finished_run_is_left_alone(unbroken, capsys):
    before = Path("unbroken/stats.h5").read_bytes()
    assert command(capsys, "run", "hard.toml", "--out", "unbroken", "--resume")[0] == 0
    assert command(capsys, "resume", "unbroken")[0] == 0
    status, _, errors = command(capsys, "resume", "unbroken", "--set", "optimizer.lr=1")
    assert (status, "set a longer run.length" in errors) == (2, True)
    assert Path("unbroken/stats.h5").read_bytes() == before


@pytest.mark.slow
def test_a_requeued_job_keeps_the_code_that_it_began_with(unbroken):
    train_until_stopped("hard.toml", "run", stop_at(4))
    write("hard.py", HARD_CODE.replace("Dropout(0.3)", "Dropout(0.9)"))
    assert_same_run(pipetrain.train("hard.toml", out="run", resume=True), unbroken)


def test_one_changed_value_in_the_data_is_noticed():
    data = points(50)
    train_until_stopped(small(data={"train": data}), "run", stop_at(2))
    data.tensors[0][37, 1] += 1e-3
    with pytest.raises(InputError, match="the data has changed"):
        pipetrain.resume("run", overrides=NO_STOPPER)


def test_a_new_run_starts_from_the_weights_of_another():
    first = pipetrain.train(small(), out="first")
    idle = {"use": "sgd", "lr": 1e-30}
    second = pipetrain.train(small(run={"weights": "first", "seed": 9}, optimizer=idle))
    torch.testing.assert_close(weights(second), weights(first), rtol=0, atol=0)
    with pytest.raises(InputError, match="does not fit the weights"):
        pipetrain.train(small(run={"weights": "first"}, model={"use": "mlp", "hidden": [9]}))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    stored = torch.load(path, weights_only=True)["models"]["main"]["1.weight"].numpy().tobytes()
    content[content.index(stored) + 5] ^= 1
    path.write_bytes(content)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda path: os.truncate(path, 999), lambda path: torch.save(Trap(), path)],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(unbroken, capsys, damage):
    train_until_stopped("hard.toml", "run", stop_at(8))
    for name in ("last.pt", "step-00000008.pt"):
        damage(Path("run/checkpoints", name))
    run = pipetrain.resume("run", overrides=NO_STOPPER)
    errors = capsys.readouterr().err
    assert "last.pt is damaged" in errors
    assert "after step 6" in errors
    assert not Path("sprung").exists()
    assert_same_run(run, unbroken)


def test_the_best_score_is_remembered_across_a_resume():
    class Scripted:
        higher_is_better = False

        def __init__(self, run: pipetrain.RunView):
            self.run = run

        def __call__(self, output, target):
            return {1: 0.5, 2: 0.1}.get(self.run.step, 0.7)

    pipeline = small(
        run={"length": "2 steps", "validate_every": "1 step"},
        metrics={"score": {"use": Scripted}},
        savers={"checkpoint": {"monitor": "score"}},
    )
    pipetrain.train(pipeline, out="run")
    run = pipetrain.resume("run", overrides={"run.length": "3 steps"})
    assert list(run.summary["valid"]["score"]) == pytest.approx([0.5, 0.1, 0.7])
    assert checkpoint(run, "best")["step"] == 2


def test_the_best_accuracy_is_the_highest():
    run = pipetrain.train(
        small(
            run={"length": "9 steps", "validate_every": "1 step"},
            savers={"checkpoint": {"monitor": "accuracy"}},
        )
    )
    scores = run.summary["valid"].set_index("step")["accuracy"]
    assert checkpoint(run, "best")["step"] == scores.idxmax() != scores.idxmin()


class Keeper:
    state = None

    def before_step(self):
        pass

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.loaded = state


def test_numpy_values_and_paths_come_back_from_a_safely_loaded_checkpoint():
    keeper = Keeper()
    keeper.state = {
        "version": torch.__version__,
        "scalar": np.float32(1.5),
        "generator": np.random.RandomState(3).get_state(),
        "modern": np.random.default_rng(3).bit_generator.state,
        "more": [Path("a/b"), deque([1, 2], maxlen=2), {1, 2}],
    }
    train_until_stopped(small(schedule=keeper), "run", stop_at(2))
    pipetrain.resume("run", overrides=NO_STOPPER)
    assert keeper.loaded.pop("version") == str(keeper.state.pop("version"))
    np.testing.assert_equal(keeper.loaded, keeper.state)
    assert type(keeper.loaded["scalar"]) is np.float32


def test_state_that_a_checkpoint_cannot_hold_is_refused_before_step_one():
    keeper = Keeper()
    keeper.state = {"inner": [object()]}
    with pytest.raises(InputError, match=r"schedules.main\['inner'\]\[0\]: .* of type object"):
        pipetrain.train(small(schedule=keeper), out="run")
    assert not Path("run").exists()
