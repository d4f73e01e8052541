"""`find-lr`: the range test, and the rate that it suggests."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pipeline_kit import command, write
from torch import nn
from training_kit import plain_loop, points

from pipetrain.diagnostics.find_lr.suggestion import suggest

PIPELINE = """
run.length = "3 steps"
data = { use = "./parts.py:data" }
loader = { batch_size = 32, shuffle = false }
model = { use = "torch.nn:Linear", in_features = 4, out_features = 3 }
loss = { use = "cross_entropy" }
optimizer = { use = "sgd", lr = 0.5, momentum = 0.9 }
schedules.cycle = { use = "one_cycle" }
reporters.csv = { use = "csv" }
"""
PARTS = """
import torch
from training_kit import points

class Unreadable(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return torch.full((4,), torch.nan), 0

def data():
    return {"train": points(1600), "test": Unreadable()}

def strict(output, target):
    if not output.isfinite().all():
        raise ValueError("it takes only numbers")
    return output.square().mean()

def nan_gradient(output, target):
    return strict(output, target) + (output * 0).abs().sqrt().mean()

def broken(output, target):
    raise ValueError("a bug")
"""
RATES = np.geomspace(1e-7, 10, 100)


@pytest.fixture
def find_lr(capsys):
    write("parts.py", PARTS)
    write("p.toml", PIPELINE)

    def find_lr(*flags, status=0):
        code, output, errors = command(capsys, "find-lr", "p.toml", "--steps=50", *flags)
        assert code == status, errors
        return errors if status else json.loads(output) if "--json" in flags else output

    return find_lr


def test_the_losses_match_torchs_exponential_schedule_and_no_run_is_left(
    find_lr, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("scratch")))
    result = find_lr("--start=1e-5", "--end=100", "--json")

    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1e7 ** (1 / 49))
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    assert result["losses"] == pytest.approx(plain_loop(model, optimizer, points(1600), 32), 1e-4)
    assert 0.01 < result["suggested"] == result["overrides"]["optimizer.lr"] < 1

    left = {path.name for path in Path().iterdir()} - {"__pycache__"}
    assert left == {"p.toml", "parts.py", "p-lr.png"}
    assert not list(scratch.glob("pipetrain*"))
    assert Image.open(result["plot"]).width > 500


def test_the_flags_that_it_prints_keep_the_groups_in_proportion(find_lr, capsys):
    groups = '--set=optimizer.groups=[{match="bias", lr=0.05}]'
    flags = find_lr(groups, "--start=1e-5").partition("Try: ")[2].splitlines()[0].split()
    assert command(capsys, "run", "p.toml", "--out=r", groups, *flags)[0] == 0
    saved = torch.load("r/checkpoints/last.pt", weights_only=True)
    weight, bias = (group["lr"] for group in saved["optimizers"]["main"]["param_groups"])
    assert (weight, bias) == pytest.approx((float(flags[1].partition("=")[2]), weight / 10))


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--end=1e-6"], "never fell"),
        (["--set=loss.use=./parts.py:strict", "--start=100", "--end=1e4"], "lower --start"),
        (["--set=loss.use=./parts.py:nan_gradient"], "rose at once"),
    ],
)
def test_it_says_when_no_rate_can_be_suggested(find_lr, flags, why):
    printed = find_lr(*flags, "--out=plots/lr.svg")
    assert why in printed.partition("No rate can be suggested: ")[2]
    assert "Try:" not in printed
    assert "No rate can be suggested" in Path("plots/lr.svg").read_text(encoding="utf-8")


def test_mistakes_are_refused(find_lr):
    assert "--start 0 must be above 0" in find_lr("--start=0", status=2)
    assert "finite --end" in find_lr("--end=nan", status=2)
    assert "must end in .png" in find_lr("--out=lr.txt", status=2)
    assert "must be above 0" in find_lr("--set=optimizer.lr=0", status=2)
    with pytest.raises(ValueError, match="a bug"):
        find_lr("--set=loss.use=./parts.py:broken")
    assert not Path("p-lr.png").exists()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("offset", [0, -10])
def test_it_finds_the_steepest_point_of_a_known_curve_through_noise_and_spikes(seed, offset):
    random = np.random.default_rng(seed)
    steepest = 10 ** random.uniform(-4.5, -2)
    losses = offset + 0.3 + 2 / (1 + (RATES / steepest) ** 1.5) + random.normal(0, 0.03, 100)
    losses += 50 * np.maximum(RATES - 1, 0)
    losses[[12, 80]] += 5
    assert 1 / 1.8 < suggest(RATES, losses, 100, True).rate / steepest < 1.8


def test_noise_and_a_fall_at_either_end_give_no_rate():
    random = np.random.default_rng(0)
    noise = [suggest(RATES, random.normal(2, 0.1, 100), 100, False).rate for _ in range(200)]
    assert sum(rate is not None for rate in noise) <= 2
    assert "higher --end" in suggest(RATES, 3 - RATES**0.3, 100, False).reason
    assert "lower --start" in suggest(RATES, 1 + RATES**-0.1, 100, False).reason
    recovers = np.r_[2.3, np.full(30, 90.0), np.full(69, 2.3)]
    assert "rose at once" in suggest(RATES, recovers, 100, False).reason
    assert "before any update" in suggest(RATES[:1], np.array([np.nan]), 100, True).reason
