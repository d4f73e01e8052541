"""The same numbered samples as a table, a folder of images, arrays or tensors."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.training import evaluate as evaluation
from pipetrain.training import held_out

KINDS = ("table", "folder", "arrays", "arrays on disk", "tensors")


def label(number):
    return "abc"[number % 3]


def patient(number):
    return number // 4


def saved_as(kind, numbers, column="amount"):
    """Writes these samples in this order, and gives the pipeline's [data]."""
    numbers, labels = np.array(numbers), [label(number) for number in numbers]
    inputs = np.stack([numbers, numbers * 7 % 5], 1).astype(np.float32)
    if kind == "table":
        columns = {column: numbers, "other": inputs[:, 1], "patient": patient(numbers)}
        # A first column that counts up would be left out, as the rows' numbers.
        pd.DataFrame({"y": labels} | columns).to_csv("d.csv", index=False)
        return {"use": "table", "path": "d.csv", "target": "y", "exclude": ["patient"]}
    if kind == "folder":
        shutil.rmtree("photos", ignore_errors=True)
        for position, number in enumerate(numbers):
            # Named by position, so that reordering renames them.
            file = Path("photos", label(number), f"p{patient(number)}", f"{position:03}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.array([[number, 0], [255, 9]], np.uint8)).save(file)
        return {"use": "vision.folder", "root": "photos", "size": 2, "cache": "cache"}
    if kind == "tensors":
        dataset = TensorDataset(torch.from_numpy(inputs), torch.from_numpy(numbers % 3))
        dataset.patient = patient(numbers)
        return {"train": dataset}
    np.savez("d.npz", x=inputs, y=np.array(labels), patient=patient(numbers))
    return {"use": "arrays", "path": "d.npz", "in_memory": kind == "arrays", "cache": "cache"}


def pipeline(data, **tables):
    return {
        "drop": ["reporters.progress"],
        "run": {"length": "1 epoch", "device": "cpu"},
        "data": data,
        "split": {"valid": 0.25, "group": False},
        "loader": {"workers": 0},
        "model": {"use": "mlp", "hidden": [6]},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.01},
    } | tables


def warm_start(data, parent, out=None, **tables):
    """Trains at a learning rate too small to change a weight."""
    overrides = {"run.weights": str(parent.folder), "optimizer.lr": 1e-30}
    return pipetrain.train(pipeline(data, **tables), overrides=overrides, out=out)


def numbers_in(samples):
    """Read from the samples themselves, with no use of what the run stored."""
    return [int(sample.flatten()[0]) for batch in samples.scan() for sample in batch.input]


def splits_of(run, data=None):
    """The numbers in each split, while the data is as the run had it."""
    splits = _opened(run, data).data.prepared.splits
    return {name: set(numbers_in(samples)) for name, samples in splits.items()}


def scored(run, split=None, data=None, **overrides):
    return held_out.choose_samples(_opened(run, data, overrides), split)


def evaluated(run, split=None, data=None, **overrides):
    return evaluation.evaluate(_opened(run, data, overrides), split, None)[1]


def notes(run):
    details = run.events[run.events["kind"] == "note"]["detail"]
    return "\n".join(detail["message"] for detail in details)


def audit(run):
    return run.events[run.events["kind"] == "audit"]["detail"].iloc[0]


def doubts(run):
    return audit(run)["doubts"]


def _opened(run, data, overrides=None):
    live = {"data": data} if data and "use" not in data else {}
    return TrainedRun.open(run.folder, "last", live | (overrides or {}))
