"""Runs whose outputs are known beforehand, with scikit-learn's scores of them."""

import random
import warnings
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset


@dataclass(frozen=True, slots=True)
class Output:
    loss: object
    logits: torch.Tensor


Both = namedtuple("Both", "hidden scores")
WRAPS = {
    "plain": lambda scores: scores,
    "squeezed": lambda scores: scores.squeeze(),
    "tuple": lambda scores: (scores, scores.mean()),
    "named": lambda scores: Both(scores.new_zeros(len(scores), 11), scores),
    "dict": lambda scores: {"aux": -scores, "out": scores},
    "object": lambda scores: Output(None, scores),
}
UNWRAPS = {
    "tuple": lambda output: output[0],
    "named": lambda output: output.scores,
    "dict": lambda output: output["out"],
    "object": lambda output: output.logits,
}
KINDS = ("classification", "binary", "multilabel", "tokens", "segmentation", "binary_masks")
NUMBER_KINDS = ("regression", "columns", "image_to_image")
_SIZE = 45


class Echo(nn.Module):
    """Gives its input back, through `ending`. At a tiny learning rate it never changes."""

    def __init__(self, ending=None, wrap="plain"):
        super().__init__()
        self.gain, self.ending, self.wrap = nn.Parameter(torch.ones(())), ending, wrap

    def forward(self, x):
        x = x * self.gain
        return WRAPS[self.wrap](x if self.ending is None else self.ending(x))


def echoing(inputs, targets, loss, metrics=(), model=None, **tables):
    """A pipeline that trains for one epoch on these samples, and validates on the same."""
    samples = TensorDataset(inputs, targets)
    return {
        "drop": ["reporters.progress"],
        "data": {"train": samples, "valid": samples},
        "model": model or Echo(),
        "loss": {"use": loss} if isinstance(loss, str) else loss,
        "optimizer": {"use": "sgd", "lr": 1e-30, "fused": False},
        "metrics": metrics if isinstance(metrics, dict) else {m: {"use": m} for m in metrics},
    } | tables


def scores_of(run, split="valid"):
    return run.summary[split].iloc[-1]


@dataclass
class Case:
    pipeline: dict
    task: str
    expected: dict
    matrix: np.ndarray | None = None

    def check(self, run):
        assert run.attributes["task"]["use"] == self.task
        for split in ("train", "valid"):
            found = scores_of(run, split)
            for name, value in self.expected.items():
                close = pytest.approx(value, rel=2e-5, abs=1e-7)
                assert found[name] == close, f"{split} {name} is {found[name]}, not {value}"
        if self.matrix is not None:
            np.testing.assert_array_equal(run.arrays["valid/confusion_matrix"], self.matrix)


def case(kind, seed):
    draw = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    # Each form of output comes up in turn, so that few seeds cover them all.
    wrap = list(WRAPS)[seed % len(WRAPS)]
    made = (_numbers if kind in NUMBER_KINDS else _classes)(kind, draw, wrap)
    made.pipeline["loader"] = draw.choice(
        [{"batch_size": size} for size in (1, 4, 11, 64)]
        + [{"batch_size": 22, "micro_batch_size": 7}]
    )
    return made


def _classes(kind, draw, wrap):
    one_score = kind in ("binary", "multilabel", "binary_masks")
    count = 2 if one_score else draw.choice([2, 3, 6])
    positions = {"tokens": (7,), "multilabel": (4,)}.get(kind, ())
    positions = (5, 4) if kind in ("segmentation", "binary_masks") else positions
    labels = torch.randint(count, (_SIZE, *positions))
    logits = 2 * (torch.randn(*labels.shape, count) + functional.one_hot(labels, count))
    if count > 2 and draw.random() < 0.5:
        labels[labels == 1] = 0
    if kind == "multilabel" and draw.random() < 0.5:
        labels[:, 2] = 0
    form = draw.choice(["logits", "probabilities", "log_probabilities"])
    if form == "logits":  # torch's sigmoid may round equal values apart.
        logits[5:10] = logits[:5]
    logits *= draw.choice([1 / 64, 1, 32]) if form == "logits" else 1 / 4
    void = draw.choice([None, 255] if one_score else [None, 255, -100])
    counted = torch.ones_like(labels).bool() if void is None else torch.rand(labels.shape) > 0.2
    target = labels.where(counted, void or 0)
    types = [torch.int64, torch.int16] + [torch.uint8] * (void != -100)
    types += [torch.float32] + [torch.bool] * (void is None) if one_score else []
    target = target.to(draw.choice(types))

    if one_score:
        inputs = logits[..., 1] - logits[..., 0]
        inputs = inputs if kind == "multilabel" else inputs.unsqueeze(1)
        ending = {"probabilities": torch.sigmoid, "log_probabilities": functional.logsigmoid}
        loss, task = {"use": "bce"}, {} if void is None else {"ignore_index": void}
        task |= {} if form == "logits" else {"outputs": form}
        if void is None and form == "probabilities":
            loss, task = _own_binary_loss(wrap), {}
    else:
        axis = -1 if kind == "tokens" and draw.random() < 0.5 else 1
        inputs = logits.movedim(-1, axis)
        ending = {"probabilities": nn.Softmax(axis), "log_probabilities": nn.LogSoftmax(axis)}
        loss, task = {"use": "cross_entropy" if form == "logits" else "nll"}, {}
        loss |= {} if void is None else {"ignore_index": void}
        if form == "probabilities":
            loss = _own_class_loss(wrap, axis, -100 if void is None else void)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # scikit-learn warns of the absent classes.
        score = _label_scores if kind == "multilabel" else _class_scores
        expected, matrix = score(logits.double(), labels, counted)
    metrics = {name: {"use": name} for name in (*expected, "confusion_matrix") if "__" not in name}
    for name in expected.keys() - metrics.keys():
        metrics[name] = dict(zip(("use", "average"), name.split("__"), strict=True))
    if "top_k" in metrics:
        metrics["top_k"]["k"] = 2
    del metrics["f1" if kind == "multilabel" else "accuracy"]  # It is the task's default.
    model = Echo(ending.get(form), wrap)
    pipeline = echoing(inputs, target, loss, metrics, model, task=task)
    name = {"binary": "classification", "binary_masks": "segmentation"}.get(kind, kind)
    return Case(pipeline, name, expected, matrix)


def _own_binary_loss(wrap):
    def loss(output, target):
        scores = UNWRAPS.get(wrap, lambda plain: plain)(output)
        return functional.binary_cross_entropy(scores.flatten(), target.float().flatten())

    return loss


def _own_class_loss(wrap, axis, void):
    def loss(output, target):
        scores = UNWRAPS.get(wrap, lambda plain: plain)(output)
        scores = scores[None] if scores.ndim == target.ndim else scores
        logs = scores.log().movedim(axis, 1)
        return functional.nll_loss(logs, target.long(), ignore_index=void, reduction="sum")

    return loss


def _from_counts(true, guess, **options):
    functions = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}
    functions |= {"iou": sk.jaccard_score, "dice": sk.f1_score}
    return {
        name + suffix: function(true, guess, average=average, zero_division=0, **options)
        for name, function in functions.items()
        for suffix, average in (("", "macro"), ("__micro", "micro"), ("__weighted", "weighted"))
    }


def _ranked(pairs):
    """From each class's members and scores."""
    present = [(members, scores) for members, scores in pairs if members.any()]
    weights = [members.sum() for members, _ in present]
    expected = {}
    for name, function in (
        ("auroc", sk.roc_auc_score),
        ("average_precision", sk.average_precision_score),
    ):
        areas = [function(*pair) for pair in present]
        expected |= {name: np.mean(areas), f"{name}__weighted": np.average(areas, weights=weights)}
    return expected


def _class_scores(logits, labels, counted):
    logits, true, count = logits[counted], labels[counted].numpy(), logits.shape[-1]
    guess = logits.argmax(1).numpy()
    # Log-odds rank as probabilities do, and do not round to 1.
    rest = [logits[:, torch.arange(count) != label].logsumexp(1) for label in range(count)]
    odds = (logits - torch.stack(rest, 1)).numpy()
    pairs = [(true == label, odds[:, label]) for label in range(count)]
    expected = {"accuracy": sk.accuracy_score(true, guess)} | _from_counts(true, guess)
    if count == 2:  # Unless an average is asked for, scores are those of the second class.
        of_second = _from_counts(true, guess, labels=[1])
        expected |= {name: score for name, score in of_second.items() if "__" not in name}
        expected |= _ranked(pairs) | {
            key: area for key, area in _ranked(pairs[1:]).items() if "__" not in key
        }
    else:
        expected |= _ranked(pairs)
        expected["top_k"] = sk.top_k_accuracy_score(true, logits, k=2, labels=range(count))
    if logits.abs().max() < 12:  # scikit-learn clips smaller probabilities.
        expected["perplexity"] = np.exp(sk.log_loss(true, logits.softmax(1), labels=range(count)))
    return expected, sk.confusion_matrix(true, guess, labels=range(count))


def _label_scores(logits, labels, counted):
    odds, labels, counted = (
        (logits[..., 1] - logits[..., 0]).numpy(),
        labels.numpy(),
        counted.numpy(),
    )
    # An ignored target scores as a true negative would in everything that is made from counts.
    true, guess = labels * counted, (odds > 0) * counted
    expected = {"accuracy": sk.accuracy_score(true[counted], guess[counted])}
    expected |= _from_counts(true, guess, labels=np.flatnonzero((true | guess).any(0)))
    columns = list(zip(true.T, guess.T, odds.T, counted.T, strict=True))
    expected |= _ranked([(own[kept] == 1, scores[kept]) for own, _, scores, kept in columns])
    matrices = [
        sk.confusion_matrix(actual[kept], guessed[kept], labels=[0, 1])
        for actual, guessed, _, kept in columns
    ]
    return expected, np.stack(matrices)


def _numbers(kind, draw, wrap):
    shape = {"regression": draw.choice([(), (1,)]), "columns": (3,)}.get(kind, (2, 5, 4))
    target = torch.randn(_SIZE, *shape) * 30 + draw.choice([0, 1000])
    inputs = target + 10 * torch.randn_like(target)
    inputs = inputs.reshape(_SIZE, 1) if kind == "regression" else inputs
    target = target.to(draw.choice([torch.float32, torch.float64, torch.int64]))
    columns = 3 if kind == "columns" else 1
    true, guess = (values.double().reshape(-1, columns) for values in (target, inputs))
    expected = {
        "mae": sk.mean_absolute_error(true, guess),
        "mse": sk.mean_squared_error(true, guess),
        "rmse": sk.mean_squared_error(true, guess) ** 0.5,
        "r2": sk.r2_score(true, guess),
    }
    loss = draw.choice(["mse", "l1", "huber"])
    pipeline = echoing(inputs, target, loss, list(expected), Echo(wrap=wrap))
    return Case(pipeline, "regression" if kind == "columns" else kind, expected)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def task_of(run):
    return run.attributes["task"]


def task_notes(run):
    return " ".join(task_of(run)["assumed"])


def learning(inputs, targets, model, loss, **tables):
    """Sixty steps of Adam, which is enough for a linear problem."""
    tables = {"optimizer": {"use": "adam", "lr": 0.1}, "loader": {"batch_size": 32}} | tables
    run = {"length": "60 steps", "validate_every": "60 steps"}
    return echoing(inputs, targets, loss, model=model, run=run) | tables


def clear_of_zero(*shape):
    values = torch.randn(shape)
    return values + values.sign()
