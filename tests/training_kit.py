"""Small runs, and ways to stop and compare them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from pipeline_kit import write
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain.records.record import is_timing

# Everything that makes a resume hard: dropout, BatchNorm, and three generators in the dataset.
HARD_CODE = """
import os, random, signal, time
import numpy as np, torch
from torch import nn
import pipetrain

class Noisy(torch.utils.data.Dataset):
    classes = ["a", "b", "c"]
    def __init__(self, size, seed):
        self.x = torch.randn(size, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
        self.targets = self.x.flatten(1)[:, :3].argmax(1)
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        noise = torch.rand(()) + np.random.rand() + random.random()
        return self.x[index] + 0.1 * noise, self.targets[index]

def data(train: int = 44):
    return {"train": Noisy(train, 0), "valid": Noisy(21, 1), "test": Noisy(10, 2)}

class Net(nn.Sequential):
    def __init__(self, pause: float = 0.0):
        super().__init__(
            nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)
        )
        self.pause = pause
    def forward(self, x):
        time.sleep(self.pause)
        return super().forward(x + 0.01 * (np.random.rand() + random.random()))
"""
HARD_PIPELINE = """
drop = ["reporters.progress"]
[run]
length = "16 steps"
validate_every = "5 steps"
[data]
use = "./hard.py:data"
[loader]
batch_size = 8
workers = 0
augment = [{ use = "vision.flip" }]
[model]
use = "./hard.py:Net"
[loss]
use = "cross_entropy"
[optimizer]
use = "adam"
lr = 0.01
[schedule]
use = "decay"
every = "4 steps"
factor = 0.8
[savers.checkpoint]
every = "3 steps"
"""


def hard_pipeline():
    write("hard.py", HARD_CODE)
    return write("hard.toml", HARD_PIPELINE)


def points(size, seed=0, features=4, classes=3):
    inputs = torch.randn(size, features, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :classes].argmax(1))


def small(**tables):
    """A pipeline as a dict: 50 points in order, in batches of 8, through a small net."""
    pipeline = {
        "drop": ["reporters.progress"],
        "data": {"train": points(50), "valid": points(21, seed=1)},
        "loader": {"batch_size": 8, "shuffle": False},
        "model": {"use": "mlp", "hidden": [8]},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.1, "fused": False},
    }
    for name, table in tables.items():
        merges = name == "loader"
        pipeline[name] = pipeline[name] | table if merges else table
    return {name: table for name, table in pipeline.items() if table is not None}


class Calls:
    """A reporter that calls `action(run, split, rows)` after every batch."""

    def __init__(self, run, action):
        self.run, self.action, self.every = run, action, pipetrain.Span("1 step")

    def report(self, split, rows):
        self.action(self.run, split, rows)


def each_batch(action):
    def factory(run: pipetrain.RunView):
        return Calls(run, action)

    return {"use": factory}


def stop_at(step, split="train", batch=None, number=signal.SIGTERM):
    """Overrides under which the process signals itself at that row."""

    def action(run, reported, rows):
        if (reported, run.step) == (split, step) and batch in (None, rows["batch"][-1]):
            os.kill(os.getpid(), number)

    return {"reporters.stop": each_batch(action)}


def train_until_stopped(pipeline, out, overrides):
    with pytest.raises(SystemExit) as stopped:
        pipetrain.train(pipeline, out=out, overrides=overrides, resume=True)
    assert stopped.value.code == 143
    return pipetrain.open_run(out)


def checkpoint(run, name="last"):
    return torch.load(run.folder / "checkpoints" / f"{name}.pt", weights_only=True)


def weights(run, name="last"):
    return checkpoint(run, name)["models"]


def tensors_of(run):
    """The weights, without entries that are not tensors, such as a lazy layer's placeholders."""
    return {
        name: {key: value for key, value in state.items() if torch.is_tensor(value)}
        for name, state in weights(run).items()
    }


def untimed(table):
    return table[[name for name in table if name != "time" and not is_timing(name)]]


def assert_same_run(run, other, tolerance=0, splits=("train", "valid", "test")):
    close = (
        {"check_exact": False, "rtol": tolerance, "atol": tolerance}
        if tolerance
        else {"check_exact": True}
    )
    for split in splits:
        for table, other_table in (
            (getattr(run, split), getattr(other, split)),
            (run.summary[split], other.summary[split]),
        ):
            pd.testing.assert_frame_equal(
                untimed(table), untimed(other_table), check_like=True, **close
            )
    torch.testing.assert_close(*map(tensors_of, (run, other)), rtol=tolerance, atol=tolerance)
    for key in run.samples.keys() & other.samples.keys() & set(splits):
        # Within a tolerance, a near tie may be predicted either way.
        kept = "^(index|visits|loss)$" if tolerance else "."
        tables = (compared.samples[key].filter(regex=kept) for compared in (run, other))
        pd.testing.assert_frame_equal(*tables, **close)


def assert_resumes_exactly(pipeline, length="8 steps", pause="4 steps"):
    """Gives the run that was paused, which lies in the folder `paused`."""
    overrides = {"run.length": length}
    whole = pipetrain.train(pipeline, out="whole", overrides=overrides)
    pipetrain.train(pipeline, out="paused", overrides=overrides, until=pause)
    resumed = pipetrain.resume("paused")
    assert_same_run(resumed, whole)
    return resumed


def plain_loop(model, optimizer, data=None, size=8, loss=torch.nn.functional.cross_entropy):
    """One epoch as `small` trains it, with torch alone. Gives each batch's loss."""
    parts, losses = [tensor.split(size) for tensor in (data or points(50)).tensors], []
    for inputs, targets in zip(*parts, strict=True):

        def closure(inputs=inputs, targets=targets):
            model.zero_grad()
            value = loss(model(inputs), targets)
            value.backward()
            return value

        losses.append(optimizer.step(closure).item())
    return losses


def assert_same_weights(model, other, tolerance=0):
    states = model.state_dict(), other.state_dict()
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)


def events(run, kind):
    return list(run.events[run.events["kind"] == kind]["detail"])


def start(*arguments, module="pipetrain", **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, **pipes | options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def steps_recorded(folder):
    started = Path(folder, "stats.h5").exists()
    return len(pipetrain.open_run(folder).train) if started else 0


def torchrun(script, processes, cwd):
    """Runs a job on loopback to its end. Gives the launcher's status and its output."""
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = start(
        *meeting, f"--nproc-per-node={processes}", script, module="torch.distributed.run", cwd=cwd
    )
    try:
        # The ranks hold the pipe too, so this returns only when all of them have ended.
        output, _ = launcher.communicate(timeout=400)
    finally:
        launcher.terminate()
    return launcher.returncode, output
