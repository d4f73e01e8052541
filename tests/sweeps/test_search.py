"""What a sweep decides, with made-up scores in place of training."""

import math
import random
import re
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
from search_kit import decisions, pipeline

from pipetrain.records.sweep import read_sweep
from pipetrain.sweeps.jobs import Result
from pipetrain.sweeps.launch import run_sweep

SEARCH = """
run.length = "27 epochs"
[sweep]
monitor = "accuracy"
trials = 27
halving = { first = "1 epoch", factor = 3 }
[sweep.values]
"optimizer.lr" = { low = 1e-4, high = 1, log = true }
"model.hidden" = [[4], [8, 8]]
"""


@pytest.fixture(autouse=True)
def without_records(monkeypatch):
    monkeypatch.setattr("pipetrain.sweeps.launch._write_best", lambda *_: None)
    monkeypatch.setattr("os.fsync", lambda _: None)


def score(options, epochs, seed=0, fold=None):
    """Rounded, so that some trials tie."""
    noise = random.Random(repr((options["optimizer.lr"], epochs, seed, fold))).random()
    return round(noise - abs(math.log10(options["optimizer.lr"]) + 2), 1)


class Killed(BaseException):
    pass


class FakeExecutor:
    """Ends its jobs in any order, and is killed with some `chance` before each."""

    def __init__(self, seed=0, chance=0.0, fault=lambda job, epochs: None):
        self.random, self.chance, self.fault = random.Random(seed), chance, fault
        self.batches = []

    def run(self, jobs):
        self.batches.append([job.folder.name for job in jobs])
        for job in self.random.sample(jobs, len(jobs)):
            if self.random.random() < self.chance:
                raise Killed
            yield None
            epochs = min(job.until.count, 27) if job.until else 27
            fake_score = score(
                job.options, int(epochs), job.options["run.seed"], job.options.get("split.fold")
            )
            done = Result("done", score=fake_score, finished=epochs == 27, higher_is_better=True)
            yield job, self.fault(job, epochs) or done

    def close(self):
        pass


def sweep(*overrides, out="out", executor=None):
    executor = executor or FakeExecutor()
    while True:
        with suppress(Killed):
            return run_sweep(Path("sweep.toml"), overrides, Path(out), lambda _: executor)


def diverging(job, epochs):
    return Result("failed", "it diverged") if job.options["optimizer.lr"] * epochs > 0.5 else None


def test_a_grid_has_every_combination_in_order_on_every_seed_and_fold():
    pipeline("""
        run.seed = 5
        split.folds = 2
        data.valid = 0
        [sweep]
        seeds = 2
        [sweep.values]
        "optimizer.lr" = [0.1, 0.01]
        "model.hidden" = [[4], [8, 8], []]
    """)
    trials = sweep().trials
    assert [tuple(trial.options.values()) for trial in trials] == list(
        product([0.1, 0.01], [[4], [8, 8], []])
    )
    for trial in trials:
        cells = list(product([5, 6], [1, 2]))
        assert [(run.seed, run.fold) for run in trial.runs] == cells
        assert trial.scores == [score(trial.options, 27, *cell) for cell in cells]


def test_halving_promotes_as_a_plain_loop_does():
    pipeline(SEARCH)
    sweep_state = sweep()
    left, reached = sweep_state.trials, {}
    for rung, epochs in enumerate([1, 3, 9, 27]):
        reached |= {trial.number: rung for trial in left}
        left = sorted(left, key=lambda trial: (-score(trial.options, epochs), trial.number))
        left = left[: max(len(left) // 3, 1)]
    assert {trial.number: trial.rung for trial in sweep_state.trials} == reached
    assert sweep_state.winner == left[0].number
    assert Counter(trial.status for trial in sweep_state.trials) == {"cut": 26, "finished": 1}


def test_the_winner_is_chosen_on_new_seeds_alone():
    def lucky_once(job, epochs):
        is_first = job.options["run.seed"] == 0
        fake_score = job.options["optimizer.lr"] * (1 if is_first else -1)
        return Result("done", score=fake_score, finished=epochs == 27, higher_is_better=True)

    pipeline(SEARCH)
    sweep_state = sweep("sweep.seeds=3", executor=FakeExecutor(fault=lucky_once))
    second, first = sorted(sweep_state.trials, key=lambda trial: trial.options["optimizer.lr"])[-2:]
    assert sweep_state.leaderboard()[:2] == [second, first]
    assert sweep_state.winner == second.number
    assert [run.seed for run in second.judged_by] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_kills_and_the_order_of_arrival_change_nothing(sampler):
    pipeline(SEARCH)
    settings = (f"sweep.sampler={sampler}", "sweep.seeds=2")
    unbroken = sweep(*settings, executor=FakeExecutor(fault=diverging))
    assert any(trial.status == "failed" for trial in unbroken.trials)
    killed = sweep(*settings, out="killed", executor=FakeExecutor(1, 0.3, diverging))
    assert decisions(killed) == decisions(unbroken) == decisions(read_sweep(Path("killed")))


@pytest.mark.slow
def test_raising_trials_gives_the_search_that_the_higher_number_would_have():
    pipeline(SEARCH)
    sweep("sweep.trials=11")
    extended, whole = sweep(executor=(executor := FakeExecutor())), sweep(out="whole")
    for extended_trial, whole_trial in zip(
        extended.leaderboard(), whole.leaderboard(), strict=True
    ):
        for name in ("number", "options", "status", "rung", "scores"):
            assert getattr(extended_trial, name) == getattr(whole_trial, name)
    assert executor.batches[0] == [f"{number:03d}-seed0" for number in range(12, 17)]


@pytest.mark.slow
def test_tpe_closes_in_on_the_best_values():
    pipeline(SEARCH)
    means = {}
    for sampler in ("tpe", "random"):
        trials = sweep("sweep.trials=40", f"sweep.sampler={sampler}", out=sampler).trials[16:]
        means[sampler] = sum(score(trial.options, 1) for trial in trials) / len(trials)
    assert means["tpe"] > means["random"] + 0.2


def test_a_search_repeats_no_trial_and_says_when_it_has_run_out():
    pipeline("""
        sweep.trials = 20
        [sweep.values]
        "optimizer.lr" = { low = 0.1, high = 0.3, step = 0.1 }
        "loader.batch_size" = { low = 2, high = 5 }
    """)
    sweep_state = sweep()
    drawn = sorted(tuple(trial.options.values()) for trial in sweep_state.trials)
    assert drawn == list(product([0.1, 0.2, 0.3], [2, 3, 4, 5]))
    assert sweep_state.notes == ["The values allow only 12 different trials."]


def test_when_all_that_are_promoted_fail_the_next_best_get_their_turn():
    pipeline(SEARCH)
    first = sweep("sweep.trials=3").leaderboard()

    def fault(job, epochs):
        is_leader = job.folder.name == first[0].runs[0].name
        return Result("failed", "it diverged") if is_leader and epochs > 3 else None

    sweep_state = sweep("sweep.trials=3", out="failing", executor=FakeExecutor(fault=fault))
    assert sweep_state.winner == first[1].number
    assert (sweep_state.leaderboard()[-1].number, sweep_state.leaderboard()[-1].cause) == (
        first[0].number,
        "it diverged",
    )


def crashing(name, times):
    left = iter(range(times))

    def fault(job, epochs):
        if job.folder.name == name and next(left, None) is not None:
            return Result("crashed", "it was killed")
        return None

    return FakeExecutor(fault=fault)


def test_a_crash_is_tried_again_and_then_recorded_until_the_next_command():
    pipeline(SEARCH)
    unbroken = decisions(sweep("sweep.trials=3"))
    assert (
        decisions(sweep("sweep.trials=3", out="a", executor=crashing("002-seed0", 3))) == unbroken
    )

    sweep_state = sweep("sweep.trials=3", out="b", executor=crashing("002-seed0", 4))
    assert (sweep_state.trials[1].status, sweep_state.trials[1].cause) == (
        "failed",
        "it was killed",
    )
    assert "will try trial 2 again" in sweep_state.notes[0]
    # Trial 3 has meanwhile gone further in its place, which is not held for it or against it.
    again = sweep("sweep.trials=3", out="b")
    assert [(trial.number, trial.status, trial.scores) for trial in again.leaderboard()] == [
        (trial.number, trial.status, trial.scores)
        for trial in read_sweep(Path("out")).leaderboard()
    ]


def test_a_run_that_gets_further_between_kills_is_never_given_up(monkeypatch):
    steps = iter(range(1, 100))
    monkeypatch.setattr("pipetrain.sweeps.search._saved_step", lambda _: next(steps))
    pipeline(SEARCH)
    sweep_state = sweep("sweep.trials=3", executor=crashing("002-seed0", 10))
    assert sweep_state.trials[1].status != "failed"


def test_each_line_names_the_trial_that_leads_so_far(capsys):
    rates = [0.5, 0.1, 0.001, 0.01, 0.02, 1.0]
    pipeline(f'sweep.monitor = "accuracy"\nsweep.values."optimizer.lr" = {rates}')
    sweep()
    lines = re.findall(r"(\d+)-seed0 .*trial (\d+) leads", capsys.readouterr().err)
    ended = [int(number) for number, _ in lines]
    places = {
        position + 1: (-score({"optimizer.lr": lr}, 27), position)
        for position, lr in enumerate(rates)
    }
    leaders = [min(ended[: count + 1], key=places.get) for count in range(len(rates))]
    assert [int(leader) for _, leader in lines] == leaders
