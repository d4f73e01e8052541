"""Real processes, really signalled and killed."""

import os
import signal
import sys
import time

import h5py
import pexpect
import psutil
import pytest
from training_kit import (
    assert_same_run,
    checkpoint,
    hard_pipeline,
    start,
    steps_recorded,
    wait_until,
)

import pipetrain

SLOW = [
    "--set",
    "model.pause=0.02",
    "--set",
    "run.length=100000 steps",
    "--set",
    "loader.workers=2",
]


def job():
    return start("run", "hard.toml", "--out", "run", "--resume", *SLOW, start_new_session=True)


def all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


@pytest.mark.slow
def test_a_run_survives_every_kind_of_stop_in_turn():
    hard_pipeline()
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        before, process = steps_recorded("run"), job()
        try:
            wait_until(lambda: steps_recorded("run") > before + 5)  # noqa: B023
            assert pipetrain.open_run("run").status == "running"
            workers = psutil.Process(process.pid).children()
            assert workers
            # A job scheduler signals every process; the kernel's kill takes only one.
            (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
            output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
        wait_until(lambda: all_gone(workers), seconds=10)  # noqa: B023
        run = pipetrain.open_run("run")
        with h5py.File("run/stats.h5") as file:
            assert list(file["train"]["step"]) == list(range(1, len(file["train"]) + 1))
        if number == signal.SIGKILL:
            assert run.status == "killed"
        else:
            assert (process.returncode, run.status) == (128 + number, "interrupted"), output
            assert checkpoint(run)["step"] == len(run.train)
            assert "Traceback" not in output

    length = {"run.length": f"{len(run.train) + 5} steps"}
    resumed = pipetrain.resume("run", overrides=length)
    assert_same_run(resumed, pipetrain.train("hard.toml", overrides=length))


@pytest.fixture
def terminal():
    hard_pipeline()
    arguments = ["-m", "pipetrain", "run", "hard.toml", "--out", "run", "--resume", *SLOW]
    arguments += ["--set", "reporters.bar.use=progress"]
    child = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120)
    child.expect("samples/s")
    yield child
    child.close(force=True)


@pytest.mark.slow
def test_ctrl_c_at_a_terminal_offers_to_save_debug_continue_or_quit(terminal):
    terminal.sendintr()
    terminal.expect(r"Paused after step (\d+)")
    paused = int(terminal.match[1])
    terminal.expect(r"ontinue\? ")
    terminal.sendline("s")
    terminal.expect(r"(?s)Saved .*ontinue\? ")
    assert checkpoint(pipetrain.open_run("run"))["step"] == paused

    terminal.sendline("d")
    terminal.expect(r"\(Pdb\)")
    terminal.sendline("p run.step * 1000, model(run.batch.input).shape[1]")
    terminal.expect(rf"\({paused * 1000}, 3\)")
    terminal.sendline("c")
    terminal.expect(r"ontinue\? ")
    terminal.sendline("c")
    for _ in range(3):
        terminal.expect("valid")

    terminal.sendintr()
    terminal.expect(r"ontinue\? ")
    terminal.sendline("q")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130
    run = pipetrain.open_run("run")
    assert (run.status, len(run.train) > paused) == ("interrupted", True)
    length = {"run.length": f"{len(run.train) + 2} steps"}
    assert_same_run(
        pipetrain.resume("run", overrides=length), pipetrain.train("hard.toml", overrides=length)
    )


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once_and_takes_the_workers_along(terminal):
    workers = psutil.Process(terminal.pid).children()
    terminal.sendintr()
    terminal.expect(r"ontinue\? ")
    time.sleep(0.3)
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130
    assert "Traceback" not in terminal.before
    assert pipetrain.open_run("run").status == "interrupted"
    wait_until(lambda: all_gone(workers), seconds=10)
