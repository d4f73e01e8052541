"""Whose score ranks a trial, and when there is no winner."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pipeline_kit import command, write
from search_kit import Here, pipeline, run_of, sweep_here
from stored_kit import STORED
from training_kit import assert_same_run

import pipetrain
from pipetrain import InputError
from pipetrain.pipeline.sweep.load import load_sweep
from pipetrain.records.sweep import read_sweep

pytestmark = pytest.mark.slow

TABLE = """
run.length = "1 epoch"
data = { use = "table", path = "rows.csv", target = "y" }
split.valid = 0.25
"""
OVERFITS = """
run.length = "12 epochs"
model.hidden = [64]
optimizer = { use = "adam" }
[sweep.values]
"optimizer.lr" = [0.003, 0.1, 1.0]
"""


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr("pipetrain.sweeps.pool.LocalExecutor", Here)


def rows(name="rows.csv", seed=0):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(60, 3)), columns=list("abc"))
    frame.assign(y=["u", "v"] * 30, size=np.arange(60) % 5 + 3).to_csv(name, index=False)


@pytest.mark.parametrize("stated", ["sweep.monitor", "savers.checkpoint.monitor"])
def test_the_monitor_chooses_the_weights_whose_score_ranks_a_trial(stated):
    pipeline(OVERFITS)
    sweep_state = sweep_here(f"{stated}=accuracy")
    passes = [run_of(trial.runs[0].name).summary["valid"] for trial in sweep_state.trials]
    assert [trial.mean for trial in sweep_state.trials] == [
        valid["accuracy"].max() for valid in passes
    ]
    assert any(valid["accuracy"].max() > valid["accuracy"].iloc[-1] for valid in passes)
    for trial in sweep_state.trials:
        run = run_of(trial.runs[0].name)
        step = torch.load(run.folder / "checkpoints/best.pt")["step"]
        assert run.summary["valid"].set_index("step")["accuracy"][step] == trial.mean
        assert run.summary["test"]["step"].item() == step
    again = pipetrain.train("out/best.toml", quiet=True)
    assert_same_run(again, run_of(sweep_state.leaderboard()[0].runs[0].name))


def test_the_default_monitor_is_the_whole_loss():
    write("small.py", "def loss(output, target):\n    return output.square().mean()\n")
    pipeline(f'losses.small.use = "./small.py:loss"\n{OVERFITS}')
    sweep_state = sweep_here("run.length=3 epochs")
    totals = [
        run_of(trial.runs[0].name).summary["valid"]["loss_total"] for trial in sweep_state.trials
    ]
    assert sweep_state.monitor == "valid.loss_total"
    assert [trial.mean for trial in sweep_state.trials] == [losses.min() for losses in totals]
    assert sweep_here("run.length=3 epochs").winner == sweep_state.winner


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ('sweep = { monitor = "loss", values."loss.label_smoothing" = [0, 0.1] }', "the loss"),
        ('sweep.values."step.weights.main" = [1, 2]', "the loss"),
        ('losses.b.use = "cross_entropy"\nsweep.values.drop = [[], ["losses.b"]]', "the loss"),
        ('loss.reduction = "sum"\nsweep.values."loader.batch_size" = [4, 8]', "the loss"),
        ('sweep = { monitor = "accuracy", values."metrics.accuracy.top_k" = [1, 2] }', "accuracy,"),
        ('sweep.values."task.use" = ["classification", "regression"]', "what is scored"),
    ],
)
def test_a_value_that_redefines_the_score_is_a_mistake(settings, problem):
    torch_loss = 'loss.use = "torch.nn:CrossEntropyLoss"\n' * ("sum" in settings)
    with pytest.raises(InputError, match=f"sweep.values.* changes {problem}"):
        load_sweep(pipeline(torch_loss + settings))


@pytest.mark.parametrize(
    ("key", "values"),
    [("split.seed", "[0, 1]"), ("split.valid", "[10, 20]"), ("data.path", '["rows.csv", "b.csv"]')],
)
def test_other_validation_samples_are_refused_before_any_training(key, values):
    rows(), rows("b.csv", seed=1)
    pipeline(f'{TABLE}sweep.values."{key}" = {values}')
    with pytest.raises(InputError, match=rf"values of {key}, .* other samples.* split\.folds"):
        sweep_here()
    assert not list(Path("out").rglob("stats.*"))


@pytest.mark.parametrize("swept", ['"data.exclude" = [["a"], ["b"]]', '"split.train" = [20, 40]'])
def test_data_options_that_keep_the_validation_samples_have_a_winner(swept):
    rows()
    pipeline(f"{TABLE}sweep.values.{swept}")
    assert sweep_here().winner
    assert Path("out/best.toml").exists()


def test_a_winner_that_is_no_better_than_a_constant_is_called_so(capsys):
    rows()
    pipeline(f'{TABLE}loss.use = "mse"\nsweep.values."optimizer.lr" = [1e-4, 1e-5]')
    printed = command(capsys, "sweep", "sweep.toml", "--out", "out", "--set", "data.target=size")[1]
    assert "no better than chance. valid.r2 is -" in " ".join(printed.split())


def test_two_losses_for_two_classes_are_ranked_by_accuracy():
    rows()
    pipeline(f'{TABLE}sweep.values."loss.use" = ["cross_entropy", "bce"]')
    assert sweep_here("sweep.monitor=accuracy").winner


def test_losses_that_read_the_target_differently_are_ranked_by_a_metric():
    rows()
    pipeline(f"""{TABLE}
        metrics.mae.use = "mae"
        sweep.monitor = "mae"
        sweep.values.loss = [{{ use = "mse" }}, {{ use = "torch.nn:PoissonNLLLoss" }}]
    """)
    sweep_state = sweep_here("data.target=size")
    assert [trial.status for trial in sweep_state.trials] == ["finished"] * 2
    assert sweep_state.winner


def test_a_difference_that_only_training_shows_leaves_no_winner(capsys):
    write(
        "net.py",
        """
import torch, pipetrain
class Net(torch.nn.Linear):
    def __init__(self, penalty: bool = False):
        super().__init__(10, 3)
        self.penalty = penalty
    def forward(self, x):
        if self.penalty:
            pipetrain.add_loss("size", self.weight.square().sum())
        return super().forward(x)
""",
    )
    pipeline('model.use = "./net.py:Net"\nsweep.values."model.penalty" = [true, false]')
    status, printed, _ = command(capsys, "sweep", "sweep.toml", "--out", "out")
    assert (status, read_sweep(Path("out")).winner) == (1, None)
    assert "names no winner" in " ".join(printed.split())
    assert not Path("out/best.toml").exists()


def test_a_stored_sweep_trains_and_ranks_its_new_runs_as_it_would_have():
    shutil.copytree(STORED / "format-1/sweep", ".", dirs_exist_ok=True)
    for trial in sweep_here("sweep.trials=4").trials:
        run = run_of(trial.runs[0].name)
        assert run.attributes.get("reading_version", 1) < 3
        assert trial.runs[0].scores[-1] == run.summary["valid"]["loss"].iloc[-1]
