"""Sweeps that really train, in this process."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pipeline_kit import command, write
from search_kit import HALVING, Here, assert_same_sweep, pipeline, run_of, sweep_here
from training_kit import assert_same_run, events

import pipetrain
from pipetrain import InputError, RunFailed
from pipetrain.records.milestones import paused_at
from pipetrain.records.reader import read_record
from pipetrain.records.sweep import read_sweep
from pipetrain.testing import simulated_gpu

pytestmark = pytest.mark.slow

NET = """
import torch
def net(width: int = 4):
    assert width != 13, "unlucky"
    print("building")
    return torch.nn.Sequential(torch.nn.Linear(10, width), torch.nn.Linear(width, 3))
"""
TWO_RATES = 'run.length = "1 epoch"\nsweep.values."optimizer.lr" = [0.1, 0.2]\n'


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr("pipetrain.sweeps.pool.LocalExecutor", Here)


def test_each_run_is_the_ordinary_run_and_no_step_is_trained_twice():
    pipeline(HALVING)
    sweep_state = sweep_here()
    for trial in sweep_state.trials:
        run = run_of(trial.runs[0].name)
        until = None if trial.status == "finished" else sweep_state.rungs[trial.rung]
        plain = pipetrain.train("sweep.toml", overrides=trial.options, until=until, quiet=True)
        assert_same_run(run, plain)
        losses = plain.summary["valid"].set_index("epoch")["loss"]
        assert trial.runs[0].scores == list(losses.cummin()[[1, 2, 4][: trial.rung + 1]])
        steps = run.events.groupby("kind")["step"].agg(list)
        assert steps.get("resume", []) == steps["pause"][: trial.rung]
    best = pipetrain.train("out/best.toml", quiet=True)
    assert_same_run(best, run_of(sweep_state.leaderboard()[0].runs[0].name))


def test_grouped_cross_validation_over_seeds_needs_no_python(capsys):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.normal(size=60), "patient": np.arange(60) // 4})
    rows.assign(ill=np.where(rows["x"] + random.normal(size=60) > 0, "yes", "no")).to_csv(
        "visits.csv", index=False
    )
    pipeline("""
        run.length = "1 epoch"
        data = { use = "table", path = "visits.csv", target = "ill" }
        split = { folds = 5, group = "patient" }
        sweep = { monitor = "accuracy", seeds = 3 }
    """)
    status, printed, errors = command(capsys, "sweep", "sweep.toml", "--out", "out", "--json")
    assert status == 0, errors
    assert "Samples: train" in errors
    scores, held_out = [], {}
    for folder in Path("out/trials").iterdir():
        scores.append(pipetrain.open_run(folder).summary["valid"]["accuracy"].max())
        splits = pd.DataFrame(
            json.loads(command(capsys, "records", folder, "--table", "splits", "--json")[1])
        )
        patients = frozenset(splits["index"][splits["split"] == "valid"] // 4)
        assert patients.isdisjoint(splits["index"][splits["split"] == "train"] // 4)
        held_out.setdefault(folder.name[-1], set()).add(patients)
    assert sorted(patient for (fold,) in held_out.values() for patient in fold) == list(range(15))
    [group] = json.loads(printed)["groups"]
    assert len(scores) == 15
    assert (group["mean"], group["sd"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))


def test_failures_are_recorded_with_their_causes_and_local_code_goes_with_the_winner(capsys):
    write("net.py", NET)
    pipeline("""
        run.length = "1 epoch"
        model.use = "./net.py:net"
        [sweep.values]
        "optimizer.lr" = [1e30, 0.1]
        "model.width" = [13, 4]
    """)
    status, printed, _ = command(capsys, "sweep", "sweep.toml", "--out", "out")
    sweep_state = read_sweep(Path("out"))
    assert (status, sweep_state.winner) == (0, 4)
    assert sweep_state.trials[0].cause.startswith("AssertionError: unlucky")
    assert sweep_state.trials[1].cause == "it diverged: loss became nan at step 2"
    assert "unlucky" in printed
    Path("net.py").unlink()
    assert_same_run(pipetrain.train("out/best.toml", quiet=True), run_of("004-seed0"))


def test_a_sweep_in_which_every_trial_fails_has_no_winner():
    pipeline('sweep.values."optimizer.lr" = [1e30, 1e31]')
    with pytest.raises(RunFailed, match=r"Every trial in out has failed. Trial 1: it diverged"):
        sweep_here()
    assert (read_sweep(Path("out")).status, Path("out/best.toml").exists()) == ("failed", False)


def test_a_mistake_that_stops_every_run_is_the_users_and_can_be_fixed(capsys):
    write("rows.csv", "x,y\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(20)))
    pipeline(
        f'data = {{ use = "table", path = "rows.csv", target = "z" }}\nsplit.valid = 4\n{TWO_RATES}'
    )
    status, _, errors = command(capsys, "sweep", "sweep.toml", "--out", "out")
    assert (status, "Traceback" in errors) == (2, False)
    assert "sweep.toml:2" in errors.splitlines()[-1]
    assert sweep_here("data.target=y").status == "finished"


def test_only_more_trials_or_seeds_may_change():
    write("net.py", NET)
    pipeline(f'model.use = "./net.py:net"\n{TWO_RATES}')
    sweep_here("sweep.seeds=2")
    for overrides, problem in [
        ((), "sweep.seeds was 2 and is now 1"),
        (("sweep.seeds=2", "loader.batch_size=8"), "loader.batch_size was 16 and is now 8"),
        (("sweep.seeds=2", "sweep.monitor=accuracy"), "sweep.monitor was valid.loss"),
    ]:
        with pytest.raises(InputError, match=problem):
            sweep_here(*overrides)
    write("net.py", NET + "# edited")
    with pytest.raises(InputError, match=r"net\.py has been edited"):
        sweep_here("sweep.seeds=2")
    write("net.py", NET)
    assert read_sweep(Path("out")).status == "finished"
    sweep_here("sweep.seeds=3")
    sweep_here("sweep.seeds=3", out="whole")
    assert_same_sweep("out", "whole")


def test_an_edit_while_it_runs_stops_the_sweep(monkeypatch):
    write("net.py", NET)
    write("other.py", NET)
    pipeline('sweep.values."model.use" = ["./net.py:net", "./other.py:net"]')
    monkeypatch.setattr(
        "pipetrain.sweeps.display.Display.run_ended", lambda *_: write("other.py", NET * 2)
    )
    with pytest.raises(InputError, match=r"other\.py has been edited"):
        sweep_here()
    assert [path.name for path in Path("out/trials").iterdir()] == ["001-seed0"]


@pytest.mark.parametrize("swept", ["optimizer.lr", "split.train"])
def test_data_that_has_changed_is_refused(swept):
    rows = "x,y\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(20))
    write("rows.csv", rows)
    pipeline(f"""
        run.length = "1 epoch"
        data = {{ use = "table", path = "rows.csv", target = "y" }}
        split.valid = 0.2
        sweep = {{ trials = 1, values."{swept}" = {{ low = 0.2, high = 0.4 }} }}
    """)
    sweep_here()
    write("rows.csv", rows + "20,a\n")
    with pytest.raises(InputError, match="The data has changed since 001-seed0 began"):
        sweep_here("sweep.trials=2")
    write("rows.csv", rows)
    assert len(sweep_here("sweep.trials=2").trials) == 2


@pytest.mark.parametrize("span", ["1 epoch", "0.5 epochs", "2 steps", "20 samples"])
def test_a_rung_is_found_in_a_run_that_did_not_pause_there(span):
    settings = {"run.validate_every": span, "run.length": "2 epochs"}
    paused = pipetrain.train(pipeline(""), overrides=settings, until=span, quiet=True)
    for until in ("5 steps", None):
        other = pipetrain.train("sweep.toml", overrides=settings, until=until, quiet=True)
        assert paused_at(read_record(other.folder), span) == len(paused.train)
    assert paused_at(read_record(other.folder), "2 epochs") is None


def test_a_run_that_was_resumed_by_hand_keeps_its_place_unless_it_was_changed():
    pipeline(HALVING)
    whole = sweep_here("sweep.trials=8", out="whole")
    cut = {trial.number: trial.rung for trial in sweep_here("sweep.trials=3").trials}
    name = next(trial.runs[0].name for trial in whole.trials[:3] if trial.rung > cut[trial.number])
    shutil.copytree("out", "changed")
    pipetrain.resume(f"out/trials/{name}", quiet=True)
    extended = sweep_here("sweep.trials=8")
    assert [trial.scores for trial in extended.leaderboard()] == [
        trial.scores for trial in whole.leaderboard()
    ]

    pipetrain.resume(f"changed/trials/{name}", overrides={"optimizer.lr": 0.5}, quiet=True)
    with pytest.raises(InputError, match="was resumed with other options"):
        sweep_here("sweep.trials=8", out="changed")


def test_a_run_that_stops_early_keeps_its_score():
    pipeline(f'schedules.stop = {{ use = "early_stop", patience = 1, min_delta = 9 }}\n{HALVING}')
    winner = sweep_here("run.length=16 epochs").leaderboard()[0]
    run = run_of(winner.runs[0].name)
    assert events(run, "stop")
    assert winner.scores == [run.summary["valid"]["loss"].min()]


@pytest.mark.parametrize(
    ("taken", "problem"),
    [
        ("out/best.toml", "would overwrite"),
        ("out/trials/a", "would overwrite"),
        ("out", "is a file"),
    ],
)
def test_a_folder_that_is_in_use_is_refused(taken, problem, capsys):
    pipeline(TWO_RATES)
    write(taken, "mine")
    status, _, errors = command(capsys, "sweep", "sweep.toml", "--out", "out")
    assert (status, problem in errors, Path(taken).read_text()) == (2, True, "mine")


def test_on_a_gpu():
    pipeline(HALVING)
    with simulated_gpu("cuda"):
        sweep_state = sweep_here("sweep.trials=2")
    assert run_of(sweep_state.leaderboard()[0].runs[0].name).attributes["device"].startswith("cuda")
    assert sweep_state.winner == sweep_here("sweep.trials=2", out="cpu").winner


def test_a_stored_sweep_is_extended():
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/sweep", ".", dirs_exist_ok=True)
    before = read_sweep(Path("out"))
    after = sweep_here("sweep.trials=4")
    assert (before.status, len(before.trials), len(after.trials)) == ("finished", 2, 4)
    for old, new in zip(before.trials, after.trials, strict=False):
        assert (old.options, old.runs[0].scores[0]) == (new.options, new.runs[0].scores[0])
