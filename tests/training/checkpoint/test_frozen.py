"""Checkpoints of a model that says that its frozen weights need not be saved."""

from pathlib import Path

import pytest
import torch
from pipeline_kit import command, write
from training_kit import assert_resumes_exactly, assert_same_weights, checkpoint, weights

import pipetrain

CODE = """
import pathlib, torch
from pipetrain.toolkit import weights_from_checkpoint

class Adapted(torch.nn.Module):
    def __init__(self, whole: bool = False):
        super().__init__()
        self.saves_frozen_weights = whole
        self.base, self.head = torch.nn.Linear(10, 6).requires_grad_(False), torch.nn.Linear(6, 3)
        if not weights_from_checkpoint():
            self.base.load_state_dict(torch.load("pretrained.pt"))
    def forward(self, x):
        return self.head(self.base(x).relu())

class Thaw:
    def __init__(self, run: "pipetrain.RunView"):
        self.run = run
    def before_step(self):
        self.run.models["main"].base.bias.requires_grad = self.run.step == 1
import pipetrain
"""
PIPELINE = """
drop = ["reporters.progress"]
run.length = "8 steps"
data = { use = "random_table", train = 40, valid = 16, test = 8 }
loader.batch_size = 8
model.use = "./net.py:Adapted"
loss.use = "cross_entropy"
optimizer = { use = "adam", lr = 0.05 }
"""


def pretrain(seed):
    torch.manual_seed(seed)
    torch.save(torch.nn.Linear(10, 6).state_dict(), "pretrained.pt")


def pipeline(more=""):
    pretrain(1)
    write("net.py", CODE)
    return write("p.toml", PIPELINE + more)


@pytest.mark.parametrize("more", ["", 'schedule.use = "ema"'])
def test_the_checkpoint_lacks_them_and_every_use_of_it_is_as_with_a_whole_one(more, capsys):
    run = assert_resumes_exactly(pipeline(more))
    whole = pipetrain.train("p.toml", out="all", overrides={"model.whole": True})
    assert list(weights(run)["main"]) == ["head.weight", "head.bias"]
    assert "base.weight" not in checkpoint(run).get("evaluation_models", {}).get("main", {})
    assert "base.weight" in weights(whole)["main"]
    assert_same_weights(*(pipetrain.load_model(each.folder) for each in (run, whole)))
    losses = []
    for each in (run, whole):
        assert command(capsys, "evaluate", each.folder, "--out", f"{each.name}-scores")[0] == 0
        child = pipetrain.train("p.toml", overrides={"run.weights": each.folder, "run.seed": 5})
        scored = pipetrain.open_run(f"{each.name}-scores")
        losses.append([*child.train["loss"], *scored.test["loss"]])
    assert losses[0] == losses[1]


def test_one_that_was_trained_for_a_while_is_saved():
    run = assert_resumes_exactly(pipeline('schedule.use = "./net.py:Thaw"'))
    saved = weights(run)["main"]
    assert "base.weight" not in saved
    assert not saved["base.bias"].equal(torch.load("pretrained.pt")["bias"])


def test_other_pretrained_weights_are_refused_and_nothing_is_lost(capsys):
    pipetrain.train(pipeline(), out="run", until="4 steps")
    before = Path("run/checkpoints/last.pt").read_bytes()
    pretrain(2)
    for name in ("resume", "evaluate"):
        status, _, errors = command(capsys, name, "run")
        assert (status, "other values for base.weight and 1 more" in errors) == (2, True)
    assert Path("run/checkpoints/last.pt").read_bytes() == before
    pretrain(1)
    assert pipetrain.resume("run").status == "finished"
