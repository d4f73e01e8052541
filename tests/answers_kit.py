"""One set of samples, saved as each data source takes it, and scored without pipetrain.

A sample is 12 levels from 0 to 255. It becomes a table's row, an array's row, a photo or a text.
"""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pipeline_kit import command, write
from sklearn import metrics

import pipetrain

FEATURES = 12
LABELS = ["red", "green", "blue"]


def levels(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, FEATURES))


@dataclass
class Samples:
    """`y` has a value for each sample, or a row of them. `fields` go beside the inputs."""

    x: np.ndarray
    y: np.ndarray
    fields: dict = field(default_factory=dict)
    stems: list | None = None
    """The photos' names, without their suffix."""

    def __post_init__(self):
        self.stems = self.stems or [f"{row:04}" for row in range(len(self.x))]

    def __getitem__(self, rows):
        fields = {name: np.asarray(values)[rows] for name, values in self.fields.items()}
        return Samples(self.x[rows], self.y[rows], fields, list(np.array(self.stems)[rows]))

    @property
    def targets(self):
        return {"y": self.y} if self.y.ndim == 1 else dict(zip(LABELS, self.y.T, strict=True))


def _table(samples, path):
    inputs = pd.DataFrame(samples.x / 255).add_prefix("x")
    path = path.with_suffix(".csv")
    inputs.assign(**samples.fields, **samples.targets).to_csv(path, index=False)
    return {"use": "table", "path": path, "target": "y"}, path


def _arrays(samples, path):
    x = samples.x / 128 - 1
    np.savez(path.with_suffix(".npz"), x=x, y=samples.y, **samples.fields)
    np.save(path.with_suffix(".npy"), x)
    return {"use": "arrays", "path": path.with_suffix(".npz")}, path.with_suffix(".npy")


_USER_CODE = """
from pathlib import Path
import numpy as np, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = torch.tensor(x).float(), torch.tensor(y)
    def __len__(self):
        return len(self.x)
    def __getitem__(self, row):
        return self.x[row], self.y[row]

def rows(path: Path):
    with np.load(path) as arrays:
        return Rows(arrays["x"], arrays["y"])

def tensors(path: Path):
    return torch.utils.data.TensorDataset(rows(path).x, rows(path).y)
"""


def _user_code(factory):
    def save(samples, path):
        data, inputs = _arrays(samples, path)
        return data | {"use": f"{write('own_data.py', _USER_CODE).absolute()}:{factory}"}, inputs

    return save


def _save_photo(values, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = values.reshape(2, 2, 3).repeat(4, 0).repeat(4, 1).astype(np.uint8)
    Image.fromarray(pixels).save(path)


def _photos(root):
    return {"root": root, "size": 8, "cache": root.parent / "cache"}


def _labelled(samples, path):
    files = [f"{stem}.png" for stem in samples.stems]
    for values, file in zip(samples.x, files, strict=True):
        _save_photo(values, path / file)
    table = path.with_suffix(".csv")
    pd.DataFrame({"file": files, **samples.fields, **samples.targets}).to_csv(table, index=False)
    target = "y" if samples.y.ndim == 1 else LABELS
    data = {"use": "vision.labelled", "labels": table, "file": "file", "target": target}
    return data | _photos(path), path


def _folder(samples, path):
    for values, label, stem in zip(samples.x, samples.y, samples.stems, strict=True):
        _save_photo(values, path / str(label) / f"{stem}.png")
    return {"use": "vision.folder", **_photos(path)}, path


def _texts(samples, path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("pipetrain_huggingface")
    words = np.array([[f"w{index}x{level}" for level in range(8)] for index in range(FEATURES)])
    folder, path = path.parent / "bert", path.with_suffix(".csv")
    if not folder.exists():
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words.flatten().tolist()]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 16}
        shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.1}
        shape |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=len(tokens), **sizes, **shape)
        transformers.BertModel(config).save_pretrained(folder)
    texts = [" ".join(words[range(FEATURES), values // 32]) for values in samples.x]
    pd.DataFrame({"text": texts, **samples.fields, **samples.targets}).to_csv(path, index=False)
    data = {"use": "huggingface.text", "path": path, "text": "text", "target": "y"}
    return data | {"pretrained_folder": folder}, path


@dataclass(frozen=True)
class Source:
    save: Callable
    """Gives the [data] table for these samples, and what `predict` takes for them."""
    model: dict = field(default_factory=lambda: {"use": "mlp", "hidden": [64]})
    names_by_file: bool = False
    lr: float = 0.01

    def rows_of(self, listed, samples):
        """For each row of a table that pipetrain printed, its index in `samples`."""
        if not self.names_by_file:
            return listed["index"].astype(int).to_numpy()
        return np.array([samples.stems.index(Path(name).stem) for name in listed["name"]])


SOURCES = {
    "table": Source(_table),
    "arrays": Source(_arrays),
    "tensors": Source(_user_code("tensors")),
    "dataset": Source(_user_code("rows")),
    "labelled": Source(_labelled, names_by_file=True),
    "folder": Source(_folder, names_by_file=True),
    "texts": Source(_texts, model={"use": "huggingface.transformer"}, lr=0.003),
}


def train(source, samples, loss, scores=(), epochs=8, data=None, precision="fp32"):
    """The rate stays high, so that the best weights are seldom the last."""
    table, _ = source.save(samples, Path("samples").absolute())
    pipeline = {
        "run": {"length": f"{epochs} epochs", "precision": precision},
        "data": table | (data or {}),
        "split": {"valid": 0.2, "test": 0.25},
        "loader": {"batch_size": 32, "workers": 0},
        "model": source.model,
        "loss": loss,
        "optimizer": {"use": "adam", "lr": source.lr},
        "metrics": {name: {"use": name} for name in scores},
    }
    return pipetrain.train(pipeline, out="run", quiet=True)


def printed(capsys, *arguments):
    capsys.readouterr()
    status, text, errors = command(capsys, *arguments)
    assert status == 0, errors
    return text


def as_written(text):
    return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)


def split_rows(capsys, run, source, samples):
    """The indices of each split's samples."""
    listed = as_written(printed(capsys, "records", run.folder, "--table", "splits"))
    return {split: source.rows_of(rows, samples) for split, rows in listed.groupby("split")}


def predict(capsys, run, source, samples):
    """The answers for these samples, saved anew as raw files, and in their order."""
    _, inputs = source.save(samples, Path("held-out").absolute())
    answers = as_written(printed(capsys, "predict", run.folder, inputs))
    return (
        answers.iloc[source.rows_of(answers, samples).argsort()]
        if source.names_by_file
        else answers
    )


def evaluate(capsys, run):
    return json.loads(printed(capsys, "evaluate", run.folder, "--json"))


def score(name, truth, answers, positive=None):
    """scikit-learn's score of `predict`'s table against the raw labels."""
    if name in ("mae", "r2"):
        numbers = answers.filter(regex="^prediction").astype(float).to_numpy().reshape(truth.shape)
        return {"mae": metrics.mean_absolute_error, "r2": metrics.r2_score}[name](truth, numbers)
    if truth.ndim > 1:
        names = [column.removeprefix("p_") for column in answers.filter(regex="^p_")]
        names = LABELS if set(names) == set(LABELS) else names
        found = np.array(
            [[name in row.split(";") for name in names] for row in answers["prediction"]]
        )
        if name == "accuracy":
            return 1 - metrics.hamming_loss(truth, found)
        return metrics.f1_score(truth, found, average="macro")
    truth, found = truth.astype(str), answers["prediction"].to_numpy(str)
    if name == "accuracy":
        return metrics.accuracy_score(truth, found)
    if positive is None:
        return metrics.f1_score(truth, found, average="macro")
    return metrics.f1_score(truth == positive, found == positive)
