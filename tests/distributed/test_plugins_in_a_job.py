"""Masks, boxes, text and chats in one job of two processes give the runs of one process."""

import json
from pathlib import Path

import numpy as np
import pytest
from chat_kit import chat_pipeline, tiny_chat_model, write_chats
from record_kit import as_json
from training_kit import assert_same_run, torchrun

import pipetrain

pytestmark = pytest.mark.slow

SHAPES = Path(__file__).parents[2] / "pipelines" / "shapes"
JOB = """
import json, pathlib, pipetrain
for name, tables in json.loads(pathlib.Path("pipelines.json").read_text()).items():
    pipetrain.train(tables, out=name)
"""


def pipelines(folder):
    photos = {"size": [24, 32], "cache": str(folder / "cache")}
    shared = {
        "run": {"length": "3 steps", "device": "cpu", "sync_batch_norm": True},
        "split": {"subset": 19, "valid": 6},
        "loader": {
            "batch_size": 5,
            "augment": [{"use": "vision.resized_crop"}, {"use": "vision.flip"}],
        },
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.01},
    }
    chats = folder / "chats.jsonl"
    return {
        "masks": shared
        | {
            "data": {"use": "vision.masks", "root": str(SHAPES)} | photos,
            "model": {
                "use": "torch.nn:Conv2d",
                "in_channels": 3,
                "out_channels": 3,
                "kernel_size": 1,
            },
            "loss": {"use": "dice"},
            "metrics": {"iou": {"use": "iou"}},
        },
        "boxes": shared
        | {
            "data": {"use": "detection.boxes", "root": str(SHAPES / "images")} | photos,
            "task": {"threshold": 0.001},
            "model": {"use": "detection.centers", "encoder": "test_resnet", "pretrained": False}
            | {"stages": 2, "stride": 4, "width": 8, "max_boxes": 20},
            "loss": {"use": "detection.centers"},
        },
        "text": shared
        | {
            "run": {"length": "100 tokens", "device": "cpu"},
            "data": {"use": "lm.text", "path": str(chats), "context": 8, "cache": photos["cache"]},
            "split": {},
            "loader": {"batch_size": 5},
            "model": {"use": "lm.gpt", "layers": 1, "width": 8, "heads": 2},
        },
        "overfitted": {
            "run": {"length": "6 epochs", "device": "cpu"},
            "data": {"use": "arrays", "path": str(folder / "noise.npz")},
            "split": {"valid": 15, "test": 15},
            "loader": {"batch_size": 8},
            "model": {"use": "mlp", "hidden": [32]},
            "loss": {"use": "cross_entropy"},
            "optimizer": {"use": "adam", "lr": 0.05},
            "schedule": {"use": "ema"},
        },
        "chats": chat_pipeline(
            folder / "base", chats, loader={"batch_size": 6, "micro_batch_size": 2}
        ),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    for plugin in ("pipetrain_detection", "pipetrain_lm"):
        pytest.importorskip(plugin)
    folder = tmp_path_factory.mktemp("plugins_job")
    tiny_chat_model(folder / "base")
    write_chats(folder / "chats.jsonl")
    random = np.random.default_rng(0)
    np.savez(folder / "noise.npz", x=random.normal(size=(60, 8)), y=random.integers(2, size=60))
    (folder / "pipelines.json").write_text(json.dumps(pipelines(folder)))
    (folder / "job.py").write_text(JOB)
    status, output = torchrun("job.py", 2, folder)
    assert status == 0, output
    return folder


@pytest.mark.parametrize("name", ["masks", "boxes", "text", "chats"])
def test_two_processes_give_the_run_of_one(name, folder):
    # One process also pads the chats, where two pack them.
    unpacked = {"model.pack": False, "loader.micro_batch_size": 6} if name == "chats" else {}
    alone = pipetrain.train(
        pipelines(folder)[name], out=folder / f"{name}-alone", overrides=unpacked
    )
    together = pipetrain.open_run(folder / name)
    assert together.attributes["processes"] == 2
    assert_same_run(together, alone, tolerance=1e-5, splits=("train", "valid"))


def test_two_processes_test_the_best_weights_that_evaluate_takes(folder, capsys):
    run = pipetrain.open_run(folder / "overfitted")
    valid, (test,) = run.summary["valid"], run.summary["test"].itertuples()
    assert test.step == valid["step"][valid["loss"].idxmin()] < len(run.train)
    best = as_json(capsys, "evaluate", run.folder)
    assert (best["step"], best["loss"]) == (test.step, pytest.approx(test.loss, rel=1e-5))
    last = as_json(capsys, "evaluate", run.folder, "--checkpoint", "last")
    assert last["loss"] != pytest.approx(test.loss, rel=0.05)
