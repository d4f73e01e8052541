"""Sweeps in real worker processes."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml
import pytest
from pipeline_kit import command, write
from search_kit import GATED, HALVING, assert_same_sweep, pipeline, run_of, sweep_here
from training_kit import assert_same_run, events, start, steps_recorded, wait_until

import pipetrain
from pipetrain.pipeline.load import load_plan
from pipetrain.records.sweep import read_sweep
from pipetrain.sweeps.pool import visible_gpus

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")

# Each trial spoils all that it can reach.
UNTIDY = """
import os, signal, torch
from torch.utils.data import TensorDataset
built = []
def data():
    with open("prepared.txt", "a") as file:
        file.write("once\\n")
    x = torch.randn(48, 4)
    built.append(x)
    return {"train": TensorDataset(x[:32], x[:32, :3].argmax(1)),
            "valid": TensorDataset(x[32:], x[32:, :3].argmax(1))}
class Net(torch.nn.Linear):
    def __init__(self, fate: str = ""):
        super().__init__(4, 3)
        if fate == "abort":
            os.kill(os.getpid(), signal.SIGKILL)
        print("building", fate)
        built[0].mul_(2)
        built.append(self)
        self.scale = len(built) * float(os.environ.get("SPOILT", 1))
    def forward(self, x):
        if "spoilt" not in built and os.path.exists("spoil"):
            built.append("spoilt")
            os.environ["SPOILT"] = "3"
            torch.nn.Linear.reset_parameters = lambda self: None
        return super().forward(x) * self.scale
"""


def held_at(step, jobs):
    """The command and all its processes, once a run has come to that step."""
    Path("held").unlink(missing_ok=True)
    Path(f"hold-{step}").touch()
    sweep = start("sweep", "sweep.toml", "--out", "out", "--jobs", jobs)
    wait_until(lambda: Path("held").exists() or sweep.poll() is not None)
    assert sweep.poll() is None, sweep.communicate()[0]
    return sweep, psutil.Process(sweep.pid).children(recursive=True)


def have_ended(processes):
    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


@on_linux
@pytest.mark.slow
def test_kills_stops_and_the_number_of_jobs_change_no_bit(capsys):
    write("gate.py", GATED)
    pipeline(f'reporters.gate.use = "./gate.py:Gate"\n{HALVING}')
    settings = Path("sweep.toml").read_text().replace("trials = 4", "trials = 4\nseeds = 2")
    write("sweep.toml", settings)
    sweep_here(out="unbroken")

    sweep, workers = held_at(2, jobs=2)
    status, _, errors = command(capsys, "sweep", "sweep.toml", "--out", "out")
    assert (status, "is being written by another process" in errors) == (2, True)
    for process in (sweep, *workers):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    sweep.communicate()
    Path("hold-2").unlink()
    assert read_sweep(Path("out")).status == "killed"

    sweep, workers = held_at(5, jobs=1)
    sweep.kill()  # The others must notice, and end by themselves.
    Path("hold-5").unlink()
    wait_until(lambda: have_ended(workers))
    sweep.communicate()

    sweep, workers = held_at(8, jobs=1)
    sweep.terminate()
    wait_until(lambda: sum(have_ended([worker]) for worker in workers))
    Path("hold-8").unlink()
    assert "Give the same command again" in sweep.communicate()[0]
    assert (sweep.returncode, read_sweep(Path("out")).status) == (128 + signal.SIGTERM, "paused")
    wait_until(lambda: have_ended(workers))
    stopped = [
        run for run in map(pipetrain.open_run, Path("out/trials").iterdir()) if events(run, "stop")
    ]
    assert any(steps_recorded(run.folder) == 8 for run in stopped)

    status, _, errors = command(capsys, "sweep", "sweep.toml", "--out", "out", "--jobs", 2)
    assert status == 0, errors
    assert_same_sweep("out", "unbroken")


@on_linux
@pytest.mark.slow
def test_a_warm_worker_prepares_data_once_leaks_nothing_and_outlives_a_death(capsys):
    write("untidy.py", UNTIDY)
    pipeline("""
        data.use = "./untidy.py:data"
        model.use = "./untidy.py:Net"
        sweep.values."model.fate" = ["a", "abort", "b", "c"]
    """)
    Path("spoil").touch()
    status, printed, errors = command(capsys, "sweep", "sweep.toml", "--out", "out", "--jobs", 1)
    Path("spoil").unlink()
    assert status == 0, errors
    assert Path("prepared.txt").read_text() == "once\n"
    assert "trial 2 failed: its process was killed" in printed
    assert Path("out/output/003-seed0.txt").read_text() == "building b\n"
    plain = pipetrain.train("sweep.toml", quiet=True)
    for name in ("001-seed0", "003-seed0", "004-seed0"):
        assert_same_run(run_of(name), plain)


@pytest.mark.slow
def test_without_fork_each_run_has_a_new_process(capsys, monkeypatch):
    monkeypatch.setattr("pipetrain.sweeps.pool.MAY_FORK", False)
    pipeline("sweep.seeds = 2")
    status, _, errors = command(capsys, "sweep", "sweep.toml", "--out", "out", "--jobs", 1)
    assert status == 0, errors
    sweep_here(out="here")
    assert_same_sweep("out", "here")
    first, second = (run_of(f"001-seed{seed}").attributes["process"]["pid"] for seed in (0, 1))
    assert first != second


@pytest.mark.parametrize(
    ("device", "stated", "expected"),
    [
        ("auto", None, ["0", "1", "2"]),
        ("cuda", "2, 0", ["2", "0"]),
        ("cuda:1", "2,0", ["2,0"]),
        ("auto", "", []),
        ("cpu", None, []),
    ],
)
def test_the_gpus_that_workers_get(device, stated, expected, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 3)
    monkeypatch.delenv("PIPETRAIN_DEVICE")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if stated is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", stated)
    assert visible_gpus(load_plan(pipeline(""), {"run.device": device})) == expected
