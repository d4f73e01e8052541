"""Small sweeps, a way to run one in this process, and ways to compare two."""

from dataclasses import asdict
from pathlib import Path

from pipeline_kit import write
from training_kit import assert_same_run

import pipetrain
from pipetrain.records.sweep import read_sweep
from pipetrain.sweeps.launch import run_sweep
from pipetrain.sweeps.run_job import run_job

BASE = """
[run]
length = "4 epochs"
[data]
use = "random_table"
train = 40
valid = 24
test = 8
[loader]
batch_size = 16
[model]
use = "mlp"
hidden = [8]
dropout = 0.1
[loss]
use = "cross_entropy"
[optimizer]
use = "sgd"
lr = 0.1
"""
HALVING = """
[sweep]
trials = 4
halving = { first = "1 epoch", factor = 2 }
[sweep.values]
"optimizer.lr" = { low = 0.01, high = 1, log = true }
"""
# A run waits for as long as the file `hold` names its step.
GATED = """
import pathlib, time, pipetrain
class Gate:
    every = pipetrain.Span("1 step")
    def __init__(self, run: pipetrain.RunView):
        self.run = run
    def report(self, split, rows):
        hold = pathlib.Path(f"hold-{self.run.step}")
        if split == "train" and hold.exists():
            pathlib.Path("held").touch()
            while hold.exists():
                time.sleep(0.01)
"""


def pipeline(text):
    write("base.toml", BASE)
    return write("sweep.toml", f'extends = "base.toml"\n{text}')


class Here:
    """An executor that does each job in this process."""

    def __init__(self, plan, **settings):
        pass

    def run(self, jobs):
        for job in jobs:
            yield job, run_job(job)

    def close(self):
        pass


def sweep_here(*overrides, out="out"):
    return run_sweep(Path("sweep.toml"), overrides, Path(out), Here)


def decisions(sweep_state):
    return sweep_state.winner, sweep_state.rungs, [asdict(trial) for trial in sweep_state.trials]


def run_of(name, out="out"):
    return pipetrain.open_run(Path(out, "trials", name))


def assert_same_sweep(folder, other_folder):
    sweep_state = read_sweep(Path(folder))
    assert decisions(sweep_state) == decisions(read_sweep(Path(other_folder)))
    assert Path(folder, "best.toml").read_text() == Path(other_folder, "best.toml").read_text()
    for run in (run for trial in sweep_state.trials for run in trial.runs if not run.cause):
        assert_same_run(run_of(run.name, folder), run_of(run.name, other_folder))
