"""The built-ins as a pipeline names them, under the real host."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import pipetrain

# The fine-tuning example needs photos, and is trained in vision/models.
PIPELINES = Path(__file__).parents[2] / "pipelines"
EXAMPLES = sorted(set(PIPELINES.glob("*.toml")) - {PIPELINES / "finetune.toml"})
EVERYTHING = """
run = { length = "12 steps", validate_every = "2 steps", device = "cpu" }
data = { use = "random_images", train = 64, valid = 16, test = 16, classes = 3, size = [8, 10] }
model = { use = "cnn", channels = [4], hidden = 8 }

[loader]
batch_size = 8
augment = [
    { use = "vision.random_crop", padding = 1 },
    { use = "vision.flip" },
    { use = "vision.cutout", size = 2 },
]

[losses]
weighted = { use = "cross_entropy", weight = "balanced" }
smooth = { use = "cross_entropy", weight = [1, 2, 3], label_smoothing = 0.1 }

[optimizers]
body = { use = "sgd", params = "body", lr = 0.1, momentum = 0.9 }
head = { use = "adamw", params = "head", betas = [0.8, 0.9] }

[step]
use = "supervised"
weights = { smooth = 0.5 }
updates = [{ losses = ["weighted"], optimizers = ["head"] }, { losses = ["smooth"] }]

[schedules]
cycle = { use = "one_cycle", optimizer = "body", over = "12 steps" }
warmup = { use = "warmup", over = "24 samples" }
decay = { use = "decay", at = ["1 epoch", "10 steps"] }
halve = { use = "decay", every = "5 steps", factor = 0.5 }
plateau = { use = "plateau", patience = 1, min_delta = 10 }
freeze = { use = "freeze", patterns = "body", after = "3 steps", until = "8 steps" }
ema = { use = "ema", decay = 0.5 }

[metrics]
top = { use = "top_k", k = 2 }
f1 = { use = "f1" }
auroc = { use = "auroc" }
confusion = { use = "confusion_matrix" }

[savers.checkpoint]
monitor = ["f1", "loss"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_learns(tmp_path, path, monkeypatch):
    overrides = {"run.length": "40 steps", "run.device": "cpu"}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if tomllib.loads(path.read_text())["data"]["use"] == "vision.dataset":
        overrides |= {"data.use": "random_images", "data.noise": 0.5, "loader.batch_size": 32}
    if path.stem == "housing":  # Its own table is not shipped.
        overrides |= {"data.path": PIPELINES / "flats.csv", "data.target": "price"}
    if path.stem == "camvid":  # Nor are its photos. The other eight classes are absent here.
        overrides |= {"data.root": PIPELINES / "shapes", "data.size": 32, "split.valid": 4}
        overrides |= {"model.architecture": "linknet", "model.encoder": "test_resnet"}
        overrides |= {"drop": ["model.options"], "model.pretrained": False}
    losses = pipetrain.train(path, out=tmp_path / "run", overrides=overrides).train["loss"]
    assert losses.tail(5).mean() < 0.8 * losses.head(5).mean()


@pytest.mark.slow
def test_a_run_with_every_kind_of_built_in_resumes_exactly(tmp_path):
    tables = tomllib.loads(EVERYTHING)
    whole = pipetrain.train(tables, out=tmp_path / "whole")
    pipetrain.train(tables, out=tmp_path / "cut", overrides={"run.length": "6 steps"})
    cut = pipetrain.resume(tmp_path / "cut", overrides={"run.length": "12 steps"})
    for split in ("train", "valid", "test"):
        expected, found = (
            getattr(run, split).drop(columns=["time", "t_data", "t_batch"]) for run in (whole, cut)
        )
        np.testing.assert_array_equal(found, expected)
    for file in ("last.pt", "best.pt", "best-loss.pt"):
        expected, found = (
            torch.load(tmp_path / name / "checkpoints" / file, weights_only=True)["models"]
            for name in ("whole", "cut")
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
