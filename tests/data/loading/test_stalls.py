"""A stop signal reaches a run whose loader hangs."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from training_kit import assert_same_run, checkpoint, events, points, small, train_until_stopped

import pipetrain
from pipetrain.data.loading import stalls

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs alarms")


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(stalls, "SECONDS_BEFORE_SAVING", 0.05)
    monkeypatch.setattr(stalls, "SECONDS_BEFORE_FAILING", 0.1)


class Hanging:
    """Once the run has begun, the sample at `hangs_at` has it signalled and never comes."""

    classes = "abc"

    def __init__(self, size, hangs_at=None):
        self.points, self.hangs_at, self.run_pid = points(size), hangs_at, os.getpid()

    def sample(self, index):
        x, y = self.points[index]
        x = x + torch.rand(())
        if index == self.hangs_at and Path("run/stats.h5").exists() and not Path("hung").exists():
            Path("hung").touch()
            os.kill(self.run_pid, signal.SIGTERM)
            self.hang()
        return x, y

    def hang(self):
        time.sleep(1000)


class Items(Hanging):
    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.sample(index)


class Swallowing(Items):
    def hang(self):
        try:  # noqa: SIM105
            super().hang()
        except:  # noqa: E722
            pass


class Stream(Hanging):
    position = 0

    def __iter__(self):
        while self.position < len(self.points):
            self.position += 1
            yield self.sample(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class CountingReads(Items):
    reads = 0

    def __getitem__(self, index):
        self.reads += Path("run/stats.h5").exists()
        return self.sample(index)

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def pipeline(kind, split, hangs_at, workers=0):
    def data():
        return {name: kind(30, hangs_at if name == split else None) for name in ("train", "valid")}

    return small(
        run={"length": "2 epochs"},
        data={"use": data},
        loader={"workers": workers},
        model={"use": "mlp", "hidden": [8], "dropout": 0.3},
        schedule={"use": "ema"},
    )


@pytest.mark.parametrize(
    ("kind", "split", "hangs_at", "steps"),
    [
        (Items, "train", 0, 0),
        (Items, "train", 19, 2),
        (Items, "valid", 19, 4),
        (Swallowing, "train", 19, 2),
        (Stream, "train", 19, 1),  # It is read one batch ahead.
        (Stream, "valid", 19, 4),
    ],
)
def test_the_run_saves_without_the_batch_and_resumes_exactly(kind, split, hangs_at, steps):
    hanging = pipeline(kind, split, hangs_at)
    stopped = train_until_stopped(hanging, "run", {})
    assert stopped.status == "interrupted"
    assert checkpoint(stopped)["step"] == len(stopped.train) == steps
    assert f"The {split} loader gave no batch" in events(stopped, "note")[-1]["message"]
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    assert_same_run(pipetrain.train(hanging, out="run", resume=True), pipetrain.train(hanging))


@pytest.mark.slow
def test_a_worker_that_hangs_is_killed():
    before, hanging = psutil.Process().children(), pipeline(Items, "train", 3, workers=2)
    assert len(train_until_stopped(hanging, "run", {}).train) == 0
    assert psutil.Process().children() == before
    assert_same_run(pipetrain.train(hanging, out="run", resume=True), pipetrain.train(hanging))


def test_a_dataset_whose_state_is_halfway_through_a_batch_is_not_saved():
    hanging = pipeline(CountingReads, "train", 19) | {"savers": {"checkpoint": {"every": "1 step"}}}
    with pytest.raises(pipetrain.RunFailed, match="cannot be saved without it"):
        pipetrain.train(hanging, out="run")
    assert checkpoint(pipetrain.open_run("run"))["components"]["data:train"] == {"reads": 16}
    assert pipetrain.train(hanging, out="run", resume=True).status == "finished"
