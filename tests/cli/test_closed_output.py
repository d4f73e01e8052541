"""A command ends as it would have, whether or not anybody reads what it prints."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pipeline_kit import in_empty_folder, overlay, write  # noqa: F401
from training_kit import events

import pipetrain
from pipetrain.cli import main

SMALL = """
run = { length = "3 steps", device = "cpu" }
data = { train = 20, valid = 10, test = 10, size = 8 }
loader = { batch_size = 10 }
loss = { use = "./talk.py:loss" }
"""
TALK = """
import sys, torch
def loss(output, target):
    print("x" * 100_000)
    print("y", file=sys.stderr, flush=True)
    return torch.nn.functional.cross_entropy(output, target)
"""


def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w", encoding="utf-8")  # noqa: PTH123


def status_of(line, stream=broken_pipe, names=("stdout", "stderr")):
    streams = {name: stream() for name in names}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
        for name, opened in streams.items():
            patch.setattr(sys, name, opened)
        main(line.split())
    for opened in filter(None, streams.values()):
        opened.close()  # As Python does when it exits, which must not fail.
    return ended.value.code


@pytest.mark.slow
def test_every_command_keeps_its_status():
    write("talk.py", TALK)
    overlay(SMALL)
    np.save("x.npy", np.zeros((3, 1, 8, 8), np.uint8))
    for line in [
        *("run p.toml --out run", "run p.toml --out other --json", "resume run", "check p.toml"),
        *("evaluate run", "predict run x.npy", "export run", "replay run --step 1", "show run"),
        *("compare run other", "records run", "records run --json", "plugins", "schema"),
        *("verify p.toml --steps 2", "init start", "--help", "--version"),
    ]:
        assert status_of(line) == 0, line
    assert status_of("check p.toml missing.toml") == 2
    for line in ("run p.toml --out closed", "records run", "show run"):
        assert status_of(line, stream=lambda: None) == 0, line
    for run in map(pipetrain.open_run, ("run", "closed")):
        assert (run.status, events(run, "reporter_failed")) == ("finished", [])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_result_that_is_lost_to_a_full_disk_is_an_error(capsys):
    assert status_of("schema", lambda: Path("/dev/full").open("w"), ["stdout"]) == 1  # noqa: SIM115
    assert "no room left for the standard output" in capsys.readouterr().err


@pytest.mark.slow
def test_the_program_itself_exits_quietly_into_a_closed_pipe():
    with broken_pipe() as pipe:
        arguments = [sys.executable, "-m", "pipetrain", "--help"]
        result = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")
