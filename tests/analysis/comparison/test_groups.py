"""Folders of runs that differ in seed or fold, and sweeps, in show, plot, report and read_runs."""

import json

import numpy as np
import pandas as pd
import pytest
from dashboard_kit import saved_in
from record_kit import EPOCH, as_json, command, healthy_loss, made_up, save, with_tables
from scipy import stats
from training_kit import points, small

import pipetrain
from pipetrain.analysis.comparison.leaderboard import leaderboard
from pipetrain.analysis.output.plot import plot
from pipetrain.analysis.selection import open_selection
from pipetrain.records.record import make_rows
from pipetrain.records.sweep import SweepState, Trial, TrialRun, write_sweep

FALL = np.linspace(1, 0, 10)


def run(folder, name, final, seed=0, lr=0.001, epochs=10, status="finished", more="", **attributes):
    """Its validation loss falls to `final`, and its test loss ranks the other way round."""
    record = made_up(name, lr, FALL + final, loss=healthy_loss(seed))
    record.attributes |= attributes
    record.tables["summary/test"] = make_rows(
        {"step": [1000], "epoch": 10, "size": 9, "time": 10, "loss": 5 - final}
    )
    for table, rows in record.tables.items():
        record.tables[table] = rows[rows["step"] <= epochs * EPOCH]
    for epoch in (1, 3):
        until = {"until": f"{epoch} epochs"}
        record.events.append({"step": epoch * EPOCH, "time": 0, "kind": "pause", "detail": until})
    return save(folder / name, with_tables(record, f"[run]\nseed = {seed}\n{more}"), status)


def seeds(folder, name, finals, **options):
    for seed, final in enumerate(finals):
        run(folder, f"{name}-{seed}", final, seed, **options)


def shown(capsys, *arguments):
    return " ".join(command(capsys, "show", *arguments).split())


def drawn(folder, *columns, **options):
    selection = open_selection([folder])
    return plot(selection.runs, columns, ranked=leaderboard(selection), **options)


def test_seeds_are_grouped_best_first_with_students_interval(tmp_path, capsys):
    seeds(tmp_path, "a", [0.5, 0.62, 0.55], lr=0.1)
    seeds(tmp_path, "b", [0.3, 0.4, 0.36], lr=0.2)
    result = as_json(capsys, "show", tmp_path)
    best, other = result["groups"]
    assert len(result["runs"]) == 6
    assert (best["options"], best["runs"]) == ({"optimizer.lr": 0.2}, ["b-0", "b-1", "b-2"])
    assert (other["mean"], other["sd"]) == pytest.approx((0.556667, 0.0602771))
    interval = stats.ttest_1samp([0.3, 0.4, 0.36], 0).confidence_interval()
    assert best["interval"] == pytest.approx(interval)
    assert best["metrics"]["test.loss"]["mean"] == pytest.approx(5 - best["mean"])
    assert "b-* is better than a-*" in shown(capsys, tmp_path)
    assert "Sorted by valid.loss" in shown(capsys, tmp_path, "--separate")
    assert "no unbiased test score" in shown(capsys, tmp_path, "--sort", "test.loss")


@pytest.mark.parametrize(
    "difference",
    [
        {"data_fingerprint": "other"},
        {"code": {"net.py": "edited"}},
        {"more": 'length = "9 epochs"'},
    ],
)
def test_runs_that_differ_in_more_are_not_grouped(tmp_path, capsys, difference):
    seeds(tmp_path, "a", [0.5, 0.6])
    run(tmp_path, "a-2", 0.1, seed=2, **difference)
    groups = as_json(capsys, "show", tmp_path)["groups"]
    assert [group["runs"] for group in groups] == [["a-2"], ["a-0", "a-1"]]
    assert groups[1]["name"] == "a-0 +1"


def test_a_run_that_was_changed_on_the_way_is_not_one_that_began_so(tmp_path, capsys):
    run(tmp_path, "a", 0.5)
    record = with_tables(made_up("b"), "[run]\nseed = 1")
    change = {"key": "optimizers.main.lr", "old": 0.1, "new": 0.001}
    record.events.append({"step": 500, "time": 5, "kind": "change", "detail": change})
    save(tmp_path / "b", record)
    assert len(as_json(capsys, "show", tmp_path)["groups"]) == 2


def test_unfinished_and_failed_runs_rank_after_finished_ones(tmp_path, capsys):
    seeds(tmp_path, "whole", [2.0, 2.1], lr=0.1)
    run(tmp_path, "whole-2", 0.0, seed=2, lr=0.1, epochs=9, status="paused")
    seeds(tmp_path, "short", [0.1, 0.2], lr=0.2, epochs=8, status="paused")
    seeds(tmp_path, "lucky", [0.01, 0.02, np.nan], lr=0.3)
    run(tmp_path, "uneven-0", 0.0, lr=0.4, epochs=9, status="paused")
    run(tmp_path, "uneven-1", 0.0, seed=1, lr=0.4, epochs=2, status="paused")
    result = as_json(capsys, "show", tmp_path)
    whole, short, lucky, uneven = result["groups"]
    assert (whole["mean"], whole["left_out"]) == (pytest.approx(2.05), ["whole-2"])
    assert (short["status"], short["steps"]) == ("paused", [800, 800])
    assert (lucky["status"], lucky["left_out"]) == ("failed", ["lucky-2"])
    assert uneven["mean"] is None
    assert [run["status"] for run in result["runs"][:5]] == ["finished"] * 4 + ["paused"]
    text = shown(capsys, tmp_path)
    assert "too optimistic" in text
    assert "is better than" not in text


@pytest.mark.slow
def test_real_folds_and_seeds_are_one_group_unless_the_data_changed(tmp_path, capsys):
    def train(name, seed, fold, data_seed=0):
        pipeline = small(data={"train": points(60, data_seed)}, split={"folds": 3, "fold": fold})
        return pipetrain.train(pipeline, out=tmp_path / name, overrides={"run.seed": seed})

    runs = [train(f"{seed}-{fold}", seed, fold) for seed in (0, 1) for fold in (1, 2, 3)]
    result = as_json(capsys, "show", tmp_path)
    [group] = result["groups"]
    assert group["mean"] == pytest.approx(
        np.mean([run.summary["valid"].loss.iloc[-1] for run in runs])
    )
    assert "differs" not in shown(capsys, tmp_path)
    train("edited", 2, 1, data_seed=5)
    assert [len(group["runs"]) for group in as_json(capsys, "show", tmp_path)["groups"]] == [6, 1]
    assert "The mean is of 1 of the 3 folds" in shown(capsys, tmp_path)


def test_a_band_spans_the_runs_around_their_mean(tmp_path):
    seeds(tmp_path, "a", [0.1, 0.2, 0.6])
    [panel] = drawn(tmp_path, "valid.loss").axes
    [line], [band] = panel.lines, panel.collections
    assert line.get_ydata() == pytest.approx(FALL + 0.3)
    at_end = {round(y, 5) for x, y in band.get_paths()[0].vertices if x == 1000}
    assert at_end == {0.1, 0.6}
    [panel] = drawn(tmp_path, "train.loss", window=0).axes
    assert panel.lines[0].get_ydata() == pytest.approx(np.mean([*map(healthy_loss, range(3))], 0))


def test_a_mean_curve_ends_with_the_run_that_stopped_first(tmp_path):
    run(tmp_path, "a-0", 0.1)
    run(tmp_path, "a-1", 0.5, seed=1, epochs=4)
    mean, tail = drawn(tmp_path, "valid.loss").axes[0].lines
    assert mean.get_ydata() == pytest.approx(FALL[:4] + 0.3)
    assert tail.get_ydata() == pytest.approx(FALL[3:] + 0.1)


@pytest.fixture
def sweep(tmp_path):
    """Halving with two new seeds. Trial 3 was cut with the best score, and trial 4 failed."""
    folder, trials = tmp_path / "sweep", []
    for number, finals in enumerate([[0.1, 0.5, 0.6], [0.2, 0.3, 0.45], [-0.9], [np.nan]], 1):
        trial = Trial(number=number, options={"optimizer.lr": number / 10})
        for seed, final in enumerate(finals):
            name, is_whole = f"{number:03d}-seed{seed}", number < 3
            epochs, status = (10, "finished") if is_whole else (1, "paused")
            run(folder / "trials", name, final, seed, number / 10, epochs, status)
            scores = [final] if seed else [final + 1, final + FALL[2], final][: 1 + 2 * is_whole]
            role = "confirm" if seed else "search"
            entry = TrialRun(name=name, seed=seed, role=role, scores=scores, finished=is_whole)
            trial.runs.append(entry)
        trial.status, trial.rung, trial.confirmed = "finished", 2, True
        trials.append(trial)
    for trial, status in zip(trials[2:], ("cut", "failed"), strict=True):
        trial.status, trial.rung, trial.confirmed = status, 0, False
    trials[3].cause, trials[3].runs[0].scores = "the loss is <nan>", []
    rungs = ["1 epochs", "3 epochs", "9 epochs"]
    sweep_state = SweepState(
        monitor="valid.loss", higher_is_better=False, status="finished", winner=2, rungs=rungs
    )
    sweep_state.trials = trials
    write_sweep(folder, sweep_state)
    return folder, sweep_state


def test_a_sweep_is_ranked_as_its_state_says(sweep, capsys):
    folder, sweep_state = sweep
    result = as_json(capsys, "show", folder)
    groups = result["groups"]
    assert [group["trial"] for group in groups] == [
        trial.number for trial in sweep_state.leaderboard()
    ]
    assert [group["mean"] for group in groups] == pytest.approx([0.375, 0.55, 0.1, None])
    assert (groups[0]["runs"], groups[0]["left_out"]) == (["002-seed1", "002-seed2"], ["002-seed0"])
    assert [group["steps"][0] for group in groups] == [1000, 1000, 100, None]
    assert result["runs"][0]["name"].startswith("002")
    assert result["sweep"] == {"status": "finished", "winner": 2}
    text = shown(capsys, folder)
    assert "trial 2 cannot be told apart from trial 1" in text
    assert "trial 4 failed: the loss is <nan>" in text


def test_only_a_sweeps_winner_has_test_scores(sweep, capsys):
    folder, _ = sweep
    result = as_json(capsys, "show", folder)
    assert {run["name"][:3] for run in result["runs"] if "test.loss" in run["metrics"]} == {"002"}
    assert ["test.loss" in group["metrics"] for group in result["groups"]] == [True] + [False] * 3
    assert set(pipetrain.read_runs(folder, table="summary/test").group) == {"trial 2"}
    assert "no part" in command(capsys, "show", folder, "--sort", "test.loss", status=2)


def test_a_trial_is_judged_at_its_rung_though_a_run_is_past_it(sweep, capsys):
    folder, sweep_state = sweep
    first = sweep_state.trials[0]
    first.status, first.rung, first.confirmed, first.runs = "running", 1, False, first.runs[:1]
    sweep_state.status, sweep_state.winner = "paused", None
    write_sweep(folder, sweep_state)
    group = as_json(capsys, "show", folder, "--sort", "accuracy")["groups"][1]
    assert (group["trial"], group["steps"], group["mean"]) == (1, [300], pytest.approx(0.3))
    text = shown(capsys, folder)
    assert "paused before its end" in text
    assert "told apart" not in text


def test_a_sweep_shows_without_its_runs(sweep, capsys):
    folder, _ = sweep
    (folder / "trials").rename(folder / "moved")
    assert as_json(capsys, "show", folder)["groups"][0]["mean"] == pytest.approx(0.375)
    assert "0.375" in shown(capsys, folder, "--separate")
    assert "no runs" in command(capsys, "plot", folder, "--out", folder / "p.png", status=2)
    (folder / "sweep.json").write_text("{")
    assert "damaged" in command(capsys, "show", folder, status=2)


def test_read_runs_says_which_rows_are_in_which_mean(sweep):
    frame = pipetrain.read_runs(sweep[0], table="summary/valid")
    last = frame[frame.in_mean].groupby("run", observed=True).tail(1)
    means = last.groupby("group", observed=True).loss.mean()
    assert means.to_dict() == pytest.approx({"trial 1": 0.55, "trial 2": 0.375, "trial 3": 0.1})
    assert pd.unique(last.status).tolist() == ["finished", "paused"]


def test_a_sweeps_plot_and_report_lead_with_the_winner(sweep, capsys):
    folder, _ = sweep
    figure = drawn(folder)
    assert figure.legends[0].texts[0].get_text() == "trial 2: optimizer.lr=0.2"
    assert figure.axes[0].lines[0].get_ydata()[-1] == pytest.approx(0.375)
    command(capsys, "report", folder, "--out", folder / "report.html")
    saved = saved_in(folder / "report.html")
    leader = json.dumps(saved["table"]["groups"][0]["drawn"], separators=(",", ":"))
    assert "0.375" in saved["table"]["leaderboard"][0][1]
    assert all("band" in curve for curve in saved["curves"][leader]["loss"]["curves"])
    assert "the loss is <nan>" in " ".join(saved["table"]["leaderboard_notes"])
