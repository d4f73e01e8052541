"""`--until`: a paused run is a prefix of the whole one."""

import json

import pandas as pd
import pytest
from pipeline_kit import command
from training_kit import assert_same_run, events, hard_pipeline, small, untimed

import pipetrain

ONE_CYCLE = {"schedule": {"use": "one_cycle"}}


@pytest.mark.parametrize(
    ("first", "second", "steps"),
    [
        ("4 steps", "10 steps", (4, 10)),
        ("1 epoch", "2 epochs", (6, 12)),
        ("20 samples", "1.5 epochs", (3, 9)),
    ],
)
def test_a_run_paused_twice_equals_the_unbroken_one(first, second, steps):
    whole = pipetrain.train(hard_pipeline(), out="whole", overrides=ONE_CYCLE)
    once = pipetrain.train("hard.toml", out="paused", overrides=ONE_CYCLE, until=first)
    twice = pipetrain.resume("paused", until=second)
    for run, step in zip((once, twice), steps, strict=True):
        assert (run.status, len(run.train), len(run.test)) == ("paused", step, 0)
        for table, full in (
            (run.train, whole.train),
            (run.summary["train"], whole.summary["train"]),
            (run.summary["valid"], whole.summary["valid"]),
        ):
            prefix = untimed(full[full["step"] <= step])
            if len(prefix) or len(table):
                pd.testing.assert_frame_equal(untimed(table), prefix, check_exact=True)
    assert events(twice, "pause") == [{"until": first}, {"until": second}]
    assert_same_run(pipetrain.resume("paused"), whole)


def test_a_pause_saves_even_without_a_saver():
    pipeline = small(drop=["reporters.progress", "savers.checkpoint"])
    pipetrain.train(pipeline, out="run", until="3 steps")
    run = pipetrain.resume("run")
    assert list(run.events[run.events["kind"] == "resume"]["step"]) == [3]


def test_a_span_that_has_gone_by_trains_nothing_and_one_past_the_end_finishes():
    pipetrain.train(small(), out="run", until="4 steps")
    run = pipetrain.resume("run", until="2 steps")
    assert (run.status, len(run.train)) == ("paused", 4)
    run = pipetrain.resume("run", until="1 epoch")
    assert (run.status, len(run.train), len(run.summary["valid"])) == ("finished", 7, 1)


def test_the_commands_pause_with_status_0_and_say_how_to_resume(capsys):
    run = ("run", hard_pipeline(), "--out", "run", "--resume", "--json")
    status, printed, said = command(capsys, *run, "--until", "2 steps")
    assert (status, json.loads(printed)["status"], json.loads(printed)["steps"]) == (0, "paused", 2)
    assert "pipetrain resume" in said
    assert json.loads(command(capsys, *run, "--until", "7 steps")[1])["steps"] == 7
    assert command(capsys, "resume", "run", "--until", "9 steps")[0] == 0
    assert "paused" in command(capsys, "show", "run")[1]


def test_a_mistaken_span_is_refused_before_anything_is_written(capsys, tmp_path):
    status, _, said = command(capsys, "run", hard_pipeline(), "--out", "run", "--until", "3")
    assert (status, "--until" in said, "is not a span" in said) == (2, True, True)
    with pytest.raises(pipetrain.InputError, match=r"until: .* not a unit"):
        pipetrain.train(small(), out="run", until="3 stepz")
    assert not (tmp_path / "run").exists()
