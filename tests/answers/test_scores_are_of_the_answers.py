"""Every source, kind of target and loss: the score on record is that of `predict`'s answers.

Each case trains briefly, predicts on its raw test samples, and has scikit-learn score that against
the raw labels. A loss that suits the target must train. Any other may instead be refused.
"""

import re
from itertools import product

import numpy as np
import pytest
from answers_kit import SOURCES, Samples, evaluate, levels, predict, score, split_rows, train
from pipeline_kit import write

import pipetrain

pytestmark = pytest.mark.slow

X = levels(200)
NOISY = X[:, :3] / 128 - 1 + np.random.default_rng(1).normal(0, 0.2, (len(X), 3))
Z = NOISY[:, 0]

TARGETS = {
    "words": np.array(["low", "mid", "high"])[np.digitize(Z, [-0.3, 0.3])],
    "two words": np.where(Z > 0.3, "yes", "no"),
    "signs": np.where(Z > 0, "+", "-"),
    "0 to 2": np.digitize(Z, [-0.3, 0.3]),
    "0 and 1": (Z > 0.3).astype(int),
    "-1 and 1": np.where(Z > 0.3, 1, -1),
    "grades": (6 + 2.5 * Z).round().clip(3, 9).astype(int),
    "amounts": 50 + 10 * Z,
    "counts": np.random.default_rng(2).poisson(np.exp(2 * Z - 1)),
    "shares": 1 / (1 + np.exp(-3 * Z)),
    "labels": (NOISY > 0.4).astype(int),
    "several amounts": NOISY * [1, 2, 3] + [0, 5, -5],
}
POSITIVE = {"two words": "yes", "signs": "+", "0 and 1": "1", "-1 and 1": "1"}

CUSTOM_LOSSES = """
from torch.nn import functional
def over_classes(output, target):
    return functional.cross_entropy(output, target)
def squared(output, target):
    return (output.flatten() - target.flatten()).square().mean()
"""
_CLASSES = {"words", "0 to 2", "grades", *POSITIVE}
_NUMBERS = {"0 to 2", "0 and 1", "-1 and 1", "grades", "amounts", "counts", "shares"}
# By loss, the targets that it suits.
LOSSES = {
    "cross_entropy": _CLASSES,
    "bce": {"labels", "shares", *POSITIVE},
    "mse": {"several amounts", *_NUMBERS},
    "l1": {"grades", "amounts"},
    "torch.nn:PoissonNLLLoss": {"counts"},
    "./losses.py:over_classes": {"words", "two words"},
    "./losses.py:squared": {"amounts", "shares"},
}
# By loss, the unsuited targets on which a wrong score is a risk.
UNSUITED = {
    "cross_entropy": {"labels", "shares"},
    "bce": {"words", "grades", "amounts"},
    "mse": {"words", "labels"},
    "./losses.py:over_classes": {"0 to 2", "grades"},
    "./losses.py:squared": {"0 and 1", "grades", "counts"},
}


def can_hold(source, target):
    values = TARGETS[target]
    if source in ("tensors", "dataset"):
        return values.dtype.kind != "U"
    if source == "folder":
        return values.ndim == 1 and values.dtype.kind != "f" and target != "counts"
    return values.ndim == 1 or source in ("arrays", "labelled")


def cases(by_loss):
    return [
        pytest.param(source, target, loss, id=f"{source}-{target}-{loss.rpartition(':')[2]}")
        for source, (loss, targets) in product(SOURCES, by_loss.items())
        for target in sorted(targets)
        if can_hold(source, target)
    ]


def scores_for(target, loss):
    by_number = loss not in ("cross_entropy", "bce", "./losses.py:over_classes")
    return ("mae", "r2") if by_number or TARGETS[target].dtype.kind == "f" else ("accuracy", "f1")


def assert_scores_are_of_the_answers(capsys, source, target, loss, **settings):
    write("losses.py", CUSTOM_LOSSES)
    source, samples, names = SOURCES[source], Samples(X, TARGETS[target]), scores_for(target, loss)
    run = train(source, samples, {"use": loss}, names, **settings)
    held_out = samples[split_rows(capsys, run, source, samples)["test"]]
    answers, evaluated = predict(capsys, run, source, held_out), evaluate(capsys, run)
    for name in names:
        expected = pytest.approx(score(name, held_out.y, answers, POSITIVE.get(target)), abs=1e-4)
        assert run.summary["test"][name].item() == expected, name
        assert evaluated[name] == expected, name
    assert evaluated["held_out"]


@pytest.mark.parametrize(("source", "target", "loss"), cases(LOSSES))
def test_a_loss_that_suits_the_target_gives_the_score_of_the_answers(source, target, loss, capsys):
    assert_scores_are_of_the_answers(capsys, source, target, loss)


@pytest.mark.parametrize(
    ("source", "target", "loss"), cases({"mse": {"amounts"}, "bce": {"shares"}})
)
def test_a_run_under_autocast_gives_the_score_of_the_answers(source, target, loss, capsys):
    assert_scores_are_of_the_answers(capsys, source, target, loss, precision="bf16")


@pytest.mark.parametrize(("source", "target", "loss"), cases(UNSUITED))
def test_an_unsuited_loss_gives_the_score_of_the_answers_or_names_a_key(
    source, target, loss, capsys
):
    try:
        assert_scores_are_of_the_answers(capsys, source, target, loss)
    except pipetrain.InputError as refusal:
        names_a_key = re.search(r"\b(task|data|loss|losses|metrics)[.\]:]", str(refusal))
        assert names_a_key, refusal  # noqa: PT017
