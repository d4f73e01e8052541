"""`quiet=True`, and programs that have no streams at all."""

import sys
from pathlib import Path

from training_kit import assert_same_run, each_batch, events, small

import pipetrain


def test_a_quiet_run_prints_nothing_and_is_the_same_run(capfd):
    pipeline = small(drop=None)
    pipetrain.train(pipeline, out="run", until="2 steps", quiet=True)
    pipetrain.resume("run", until="4 steps", quiet=True)
    assert capfd.readouterr() == ("", "")
    assert "Resuming run after step 2" in Path("run/log.jsonl").read_text()

    run = pipetrain.resume("run")
    assert "run  " in capfd.readouterr().out
    assert events(run, "change") == []
    assert_same_run(run, pipetrain.train(pipeline))


def test_a_quiet_run_still_warns(capsys):
    pipetrain.train(small(reporters={"bad": each_batch(lambda *_: 1 / 0)}), quiet=True)
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("reporters.bad failed")


def test_a_program_with_no_console_trains(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    run = pipetrain.train(small(drop=None))
    assert (run.status, events(run, "reporter_failed")) == ("finished", [])
