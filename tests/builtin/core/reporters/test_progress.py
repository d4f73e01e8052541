import re
import sys

import numpy as np
import pytest
from builtin.fake_run import FakeRun

from pipetrain import Span
from pipetrain.builtin.core.reporters import progress

COLUMNS = [(name, "i8") for name in ("step", "epoch", "size")] + [
    (name, "f8") for name in ("loss", "accuracy", "t_data", "t_batch")
]
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


def two_batches(run):
    run.step += 2
    run.time += 1.0
    first = (run.step - 1, run.epoch, 30, 1.0, 0.5, 0.1, 0.5)
    return np.array([first, (run.step, run.epoch, 10, 3.0, 0.9, 0.1, 0.5)], COLUMNS)


def summary(run):
    return {"step": run.step, "epoch": run.epoch, "size": 9, "loss": 0.25, "t_data": 1.0}


@pytest.fixture
def terminal(capsys, monkeypatch):
    for name, value in {"COLUMNS": "80", "TERM": "xterm", "TTY_COMPATIBLE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True)
    return capsys


def test_piped_output_is_plain_lines_of_means_over_samples(capsys):
    run = FakeRun()
    reporter = progress(run)
    reporter.report("train", two_batches(run))
    reporter.summary("test", summary(run))
    assert capsys.readouterr().out.splitlines() == [
        "trial  2%     epoch 1  step 2  loss 1.5000  accuracy 0.6000  40 samples/s  "
        "data wait 20%  0:00:49 left",
        "trial  test   epoch 1  step 2  loss 0.2500",
    ]


def test_counts_are_written_out(capsys):
    run = FakeRun()
    progress(run).summary("test", summary(run) | {"tokens": 81_730.0, "hits": 12.0, "f1": 1.0})
    assert capsys.readouterr().out.endswith("tokens 81,730  hits 12  f1 1.0000\n")


@pytest.mark.parametrize(("every", "lines"), [(None, 3), (Span("2 steps"), 30)])
def test_lines_are_sparse_unless_an_interval_is_stated(capsys, every, lines):
    run = FakeRun()
    reporter = progress(run, every=every)
    for _ in range(30):
        reporter.report("train", two_batches(run))
    assert len(capsys.readouterr().out.splitlines()) == lines


def test_very_short_epochs_do_not_flood_the_output_and_the_last_is_shown(capsys):
    run = FakeRun()
    reporter = progress(run)
    for run.step in range(1, 5001):
        reporter.summary("valid", summary(run))
    reporter.end("finished")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 150
    assert "step 5000" in lines[-1]


def test_the_bar_fits_the_terminal_and_shows_the_name_as_text(terminal):
    run = FakeRun(name="[/red]:smile:" + "x" * 90)
    reporter = progress(run)
    reporter.report("train", two_batches(run))
    reporter.summary("valid", summary(run))
    reporter.end("finished")
    shown = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", terminal.readouterr().out)
    assert max(map(len, shown.splitlines())) <= 80
    for part in ("[/red]:smile:", "epoch 1", "0:00:49 left", "data wait 20%", "loss 0.2500"):
        assert part in shown


def test_a_pause_frees_the_terminal_until_the_next_report(terminal):
    run = FakeRun()
    reporter = progress(run)
    for _ in range(2):
        reporter.report("train", two_batches(run))
        assert HIDE_CURSOR in terminal.readouterr().out
        reporter.pause()
        assert SHOW_CURSOR in terminal.readouterr().out
