"""`run.threads`, and runs that share their cores."""

import os
import sys
import threading
import time

import pytest
import torch
from training_kit import assert_same_run, each_batch, small

import pipetrain
from pipetrain.records import cpu_contention
from pipetrain.toolkit import usable_cores
from pipetrain.training import shared_cores

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the waits")


def sleepers():
    return sum(thread.name == "pipetrain-asleep" for thread in threading.enumerate())


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def load(monkeypatch):
    """The share of the time that threads seem to wait for a core."""
    now = {"percent": 0.0}
    monkeypatch.setattr(cpu_contention.CpuWaitMeter, "percent", lambda _: now["percent"])
    monkeypatch.setattr(shared_cores, "_PAUSE_SECONDS", 0.01)
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    return now


def test_the_stated_threads_hold_for_the_run_alone():
    seen, before = set(), torch.get_num_threads()
    watch = each_batch(lambda *_: seen.add(torch.get_num_threads()))
    run = pipetrain.train(small(run={"threads": 3}, reporters={"watch": watch}), out="run")
    assert (seen, run.attributes["threads"], torch.get_num_threads()) == ({3}, 3, before)


@on_linux
def test_only_the_cores_that_a_process_may_use_count():
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(before)])
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, before)


@on_linux
def test_threads_sleep_only_while_cores_are_short_and_no_bit_changes(load):
    def crowd(run, split, rows):
        if split == "train" and run.step in (2, 5):
            load["percent"] = 50.0 if run.step == 2 else 0.0
            eventually(lambda: bool(sleepers()) == (run.step == 2))

    wide = {"run": {"threads": 2}, "model": {"use": "mlp", "hidden": [512, 512]}}
    alone = pipetrain.train(small(**wide), out="alone")
    crowded = pipetrain.train(small(**wide, reporters={"crowd": each_batch(crowd)}), out="crowded")
    assert_same_run(alone, crowded)
    assert not sleepers()


def test_a_users_own_wait_policy_is_left_alone(load, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    names = set()
    watch = each_batch(lambda *_: names.update(thread.name for thread in threading.enumerate()))
    pipetrain.train(small(run={"threads": 2}, reporters={"watch": watch}), out="run")
    assert "MainThread" in names
    assert "pipetrain-cores" not in names


@on_linux
def test_two_busy_threads_on_one_core_are_seen_to_wait():
    def spin():
        os.sched_setaffinity(0, [core])
        while not ending.is_set():
            square @ square

    core, square, ending = min(os.sched_getaffinity(0)), torch.ones(300, 300), threading.Event()
    threads = [threading.Thread(target=spin) for _ in range(2)]
    for thread in threads:
        thread.start()
    waits = cpu_contention.CpuWaitMeter()
    time.sleep(0.4)
    percent = waits.percent()
    ending.set()
    for thread in threads:
        thread.join()
    assert percent > 30
