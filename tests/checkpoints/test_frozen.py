"""Checkpoints of a model that says that its frozen weights need not be saved."""

from pathlib import Path

import pytest
import torch
from pipeline_kit import command, write
from training_kit import assert_resumes_exactly, assert_same_weights, checkpoint, weights

import pipetrain
from pipetrain.checkpoints import frozen
from pipetrain.testing import simulated_gpu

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
def test_a_checkpoint_without_frozen_weights_works_like_a_full_one(more, capsys):
    run = assert_resumes_exactly(pipeline(more))
    whole = pipetrain.train("p.toml", out="all", overrides={"model.whole": True})
    assert list(weights(run)["main"]) == ["head.weight", "head.bias"]
    assert "base.weight" not in checkpoint(run).get("evaluation_models", {}).get("main", {})
    assert "base.weight" in weights(whole)["main"]
    assert_same_weights(*(pipetrain.load_model(trained.folder) for trained in (run, whole)))
    losses = []
    for trained in (run, whole):
        assert (
            command(capsys, "evaluate", trained.folder, "--out", f"{trained.name}-scores")[0] == 0
        )
        child = pipetrain.train("p.toml", overrides={"run.weights": trained.folder, "run.seed": 5})
        scored = pipetrain.open_run(f"{trained.name}-scores")
        losses.append([*child.train["loss"], *scored.test["loss"]])
    assert losses[0] == losses[1]


def test_a_frozen_weight_that_was_trained_for_a_while_is_saved():
    run = assert_resumes_exactly(pipeline('schedule.use = "./net.py:Thaw"'))
    saved = weights(run)["main"]
    assert "base.weight" not in saved
    assert not saved["base.bias"].equal(torch.load("pretrained.pt")["bias"])


def test_checkpoints_do_not_copy_frozen_weights_from_a_gpu(monkeypatch):
    def cpu(tensor, real=torch.Tensor.cpu):
        fetched.append(tensor.is_cuda and tensor.shape == (6, 10))
        return real(tensor)

    fetched = []
    monkeypatch.setattr(frozen, "_digests_by_checksum", {})
    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    file = pipeline('savers.checkpoint.every = "1 step"\nschedule.use = "./net.py:Thaw"')
    with simulated_gpu():
        run = pipetrain.train(file)
    assert (sum(fetched), list(weights(run)["main"])) == (
        1,
        ["base.bias", "head.weight", "head.bias"],
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "change",
    [
        torch.neg,
        lambda weight: weight.flip(0),
        lambda weight: weight.index_fill(1, weight.argmax(1), 0),
    ],
)
def test_any_change_on_a_gpu_is_seen_even_behind_autograds_back(dtype, change, monkeypatch):
    monkeypatch.setattr(frozen, "_WORDS_AT_ONCE", 8)
    model = torch.nn.Module()
    model.saves_frozen_weights = False
    model.base = torch.nn.Parameter(torch.arange(1, 13).view(3, 4).T.to(dtype), requires_grad=False)
    with simulated_gpu():
        digests = frozen.digests_as_built(model.cuda())
        assert not frozen.without_frozen(model.state_dict(), digests)
        model.base.data.copy_(change(model.base))
        assert list(frozen.without_frozen(model.state_dict(), digests)) == ["base"]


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
