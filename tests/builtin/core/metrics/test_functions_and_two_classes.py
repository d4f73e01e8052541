"""Two-class scores, and functions as metrics, give scikit-learn's value for the whole pass."""

from functools import partial

import numpy as np
import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain import Data, InputError
from pipetrain.testing import simulated_gpu

GENERATOR = torch.Generator().manual_seed(0)
SCORES, NOISE = torch.randn(2, 100, 3, generator=GENERATOR)
CLASSES = (SCORES + NOISE).argmax(1)
RARE = (SCORES[:, 1] - SCORES[:, 0] + NOISE[:, 0] > 1).long()


class Identity(nn.Module):
    """Returns the input, and has a parameter for the optimizer."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return inputs + 0 * self.unused


def pipeline(outputs, targets, loss, wanted, classes=None, **tables):
    samples = TensorDataset(outputs, targets)
    return {
        "run": {"length": "1 epoch"},
        "data": Data(TensorDataset(outputs + 1e-3, targets), samples, classes=classes),
        "loader": {"batch_size": 16},
        "model": Identity(),
        "loss": {"use": loss} if isinstance(loss, str) else loss,
        "optimizer": {"use": "sgd", "lr": 0.1},
        "metrics": wanted,
    } | tables


def scores(*parts, **tables):
    run = pipetrain.train(pipeline(*parts, **tables), quiet=True)
    return run.summary["valid"].iloc[-1][list(parts[3])].to_dict()


def sklearns(name, **options):
    return {"use": f"sklearn.metrics:{name}", **options}


@pytest.mark.parametrize("shift", [0, -100], ids=["ordinary", "finds nothing"])
def test_two_class_scores_are_about_the_positive_class(shift):
    logits = SCORES[:, :2] + torch.tensor([0, shift])
    found = logits.argmax(1)
    wanted = {name: {"use": name} for name in ("f1", "precision", "recall", "iou", "dice")}
    wanted["macro"] = {"use": "f1", "average": "macro"}
    assert scores(logits, RARE, "cross_entropy", wanted) == pytest.approx(
        {
            "f1": metrics.f1_score(RARE, found),
            "precision": metrics.precision_score(RARE, found, zero_division=0),
            "recall": metrics.recall_score(RARE, found),
            "iou": metrics.jaccard_score(RARE, found),
            "dice": metrics.f1_score(RARE, found),
            "macro": metrics.f1_score(RARE, found, average="macro"),
        }
    )


def test_a_label_that_never_occurs_counts_as_zero():
    labels, logits = (SCORES + NOISE > 0).float(), SCORES.clone()
    labels[:, 2], logits[:, 2] = 0, -5
    right = metrics.f1_score(labels, logits > 0, average="macro", zero_division=0)
    assert scores(logits, labels, "bce", {"f1": {"use": "f1"}}) == pytest.approx({"f1": right})


def test_scikit_learns_functions_get_the_tasks_positive_class_or_pos_label():
    logits, is_fraud = SCORES[:, :2], RARE == 0
    probability, found = logits.softmax(1)[:, 0], logits.argmax(1) == 0
    wanted = {
        "f": sklearns("f1_score"),
        "other": sklearns("recall_score", pos_label="legit"),
        "roc": sklearns("roc_auc_score"),
        "ap": sklearns("average_precision_score"),
        "log": sklearns("log_loss"),
    }
    names, task = ["fraud", "legit"], {"positive": "fraud"}
    assert scores(logits, RARE, "cross_entropy", wanted, names, task=task) == pytest.approx(
        {
            "f": metrics.f1_score(is_fraud, found),
            "other": metrics.recall_score(~is_fraud, ~found),
            "roc": metrics.roc_auc_score(is_fraud, probability),
            "ap": metrics.average_precision_score(is_fraud, probability),
            "log": metrics.log_loss(is_fraud, probability),
        },
        rel=1e-5,
    )


def test_numbered_classes_reach_a_function_as_their_original_labels():
    labels = np.array([10, 2, 30])
    truth, found = labels[CLASSES], labels[SCORES.argmax(1)]
    wanted = {
        "error": sklearns("mean_absolute_error"),
        "kappa": sklearns("cohen_kappa_score", weights="quadratic"),
        "roc": sklearns("roc_auc_score", multi_class="ovr"),
    }
    assert scores(SCORES, CLASSES, "cross_entropy", wanted, labels.astype(str)) == pytest.approx(
        {
            "error": metrics.mean_absolute_error(truth, found),
            "kappa": metrics.cohen_kappa_score(truth, found, weights="quadratic"),
            "roc": metrics.roc_auc_score(CLASSES, SCORES.softmax(1), multi_class="ovr"),
        }
    )


def with_arrays(y_true, y_pred):
    return np.mean(np.abs(y_true - y_pred) / y_true)


def with_tensors(y_true, y_pred):
    return torch.mean((y_true - y_pred).abs() / y_true)


def target_first(target, output):
    return with_tensors(target, output)


def plain_r2(output, target):
    return 1 - (output - target).square().mean() / target.var(correction=0)


def test_a_function_of_numbers_gets_the_whole_pass_in_its_argument_order():
    outputs, targets = SCORES[:, 0] + 10, SCORES[:, 0] + NOISE[:, 0] + 10
    relative = metrics.mean_absolute_percentage_error(targets, outputs)
    wanted = {"a": with_arrays, "t": with_tensors, "first": target_first, "plain": plain_r2}
    wanted |= {"r2": metrics.r2_score, "pin": partial(metrics.mean_pinball_loss, alpha=0.9)}
    run = pipetrain.train(pipeline(outputs, targets, with_tensors, wanted), quiet=True)
    assert run.summary["valid"].iloc[-1][[*wanted, "loss"]].to_dict() == pytest.approx(
        dict.fromkeys(["a", "t", "first", "loss"], relative)
        | dict.fromkeys(["plain", "r2"], metrics.r2_score(targets, outputs))
        | {"pin": metrics.mean_pinball_loss(targets, outputs, alpha=0.9)},
        rel=1e-5,
    )
    assert (run.attributes["directions"]["r2"], run.attributes["directions"]["pin"]) == (1, 0)


def test_a_whole_pass_function_resumes_within_an_epoch():
    tables = pipeline(SCORES, CLASSES, "cross_entropy", {"m": sklearns("matthews_corrcoef")})
    paused = pipetrain.train(tables, until="3 steps", quiet=True)
    live = {key: tables[key] for key in ("data", "model")}
    run = pipetrain.resume(paused.folder, overrides=live, quiet=True)
    right = metrics.matthews_corrcoef(CLASSES, SCORES.argmax(1))
    assert run.summary["train"]["m"].item() == pytest.approx(right)


class TargetFirst(nn.Module):
    def forward(self, y_true, logits):
        return nn.functional.cross_entropy(logits, y_true)


@pytest.mark.parametrize(
    ("loss", "metric", "cause"),
    [
        ("cross_entropy", sklearns("f1_score"), r"metrics\.m.*average"),
        ("cross_entropy", sklearns("classification_report"), r"metrics\.m.*no score"),
        ("cross_entropy", sklearns("auc"), r"metrics\.m.*y_true"),
        ("sklearn.metrics:log_loss", {"use": "f1"}, "no gradients"),
        (TargetFirst(), {"use": "f1"}, "target first"),
    ],
)
def test_a_function_that_cannot_be_called_correctly_is_refused(loss, metric, cause):
    with pytest.raises(InputError, match=cause):
        scores(SCORES, CLASSES, loss, {"m": metric})


def share_of_first(output, target):
    return (output.argmax(1) == 0).float().mean()


@pytest.mark.slow
def test_whole_pass_functions_never_wait_for_the_gpu():
    wanted = {"m": sklearns("matthews_corrcoef"), "l": sklearns("log_loss"), "s": share_of_first}
    with simulated_gpu():
        tables = {"run": {"length": "1 epoch", "device": "cuda"}}
        on_gpu = scores(SCORES, CLASSES, "cross_entropy", wanted, **tables)
    assert on_gpu == pytest.approx(scores(SCORES, CLASSES, "cross_entropy", wanted))


def test_a_function_that_declares_its_tally_is_added_up_by_it():
    def rms(output, target):
        return output[:, 0].square().mean()

    rms.tally = lambda output, target: (output[:, 0].square(), torch.ones(len(target)))
    rms.from_mean = np.sqrt
    expected = SCORES[:, 0].square().mean().sqrt().item()
    assert scores(SCORES, CLASSES, "cross_entropy", {"m": rms})["m"] == pytest.approx(expected)
