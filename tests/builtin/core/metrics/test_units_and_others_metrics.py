"""The arguments that third-party metrics get, and their units."""

import numpy as np
import pandas as pd
import pytest
import torch
from pipeline_kit import command, in_empty_folder  # noqa: F401
from sklearn import metrics as sk
from task_kit import Echo, echoing, scores_of
from torch import nn

import pipetrain


def largest_error():
    return lambda output, target: (output.flatten() - target.flatten()).abs().max()


@pytest.mark.slow
def test_every_metric_of_a_table_is_in_the_targets_own_units(capsys):
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    table = pd.DataFrame({"x": x, "y": 3e7 + 100 * x + 30 * noise})
    table[:150].to_csv("train.csv", index=False)
    table[150:].to_csv("valid.csv", index=False)
    metrics = {name: {"use": name} for name in ("mae", "rmse", "r2")} | {
        "torchmetrics_rmse": {"use": "torchmetrics:MeanSquaredError", "squared": False},
        "mape": {"use": "torchmetrics:MeanAbsolutePercentageError"},
        "torchmetrics_r2": {"use": "torchmetrics:R2Score"},
        "worst": {"use": largest_error},
    }
    pipeline = {
        "data": {"use": "table", "path": "train.csv", "valid": "valid.csv", "target": "y"},
        "model": {"use": "mlp"},
        "loss": {"use": "mse"},
        "optimizer": {"use": "adam", "lr": 0.01},
        "metrics": metrics,
    }
    run = pipetrain.train(pipeline, out="run")
    assert command(capsys, "predict", "run", "valid.csv", "--out", "answers.csv")[0] == 0
    true, predicted = table["y"][150:], pd.read_csv("answers.csv")["prediction"]
    rmse, r2 = sk.mean_squared_error(true, predicted) ** 0.5, sk.r2_score(true, predicted)
    expected = [sk.mean_absolute_error(true, predicted), rmse, r2, rmse]
    expected += [
        sk.mean_absolute_percentage_error(true, predicted),
        r2,
        sk.max_error(true, predicted),
    ]
    assert list(scores_of(run)[list(metrics)]) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize("activation", [None, torch.sigmoid])
def test_torchmetrics_is_not_left_to_guess_logits_from_each_batch(batch_size, activation):
    torch.manual_seed(0)
    logits, targets = torch.randn(40, 1), torch.randint(2, (40,))
    metrics = {
        "f1": {"use": "torchmetrics.classification:BinaryF1Score"},
        "auroc": {"use": "torchmetrics.classification:BinaryAUROC"},
    }
    task = {"outputs": "probabilities"} if activation else {}
    pipeline = echoing(logits, targets, "bce", metrics, Echo(activation), task=task)
    run = pipetrain.train(pipeline | {"loader": {"batch_size": batch_size}})
    expected = [sk.f1_score(targets, logits > 0), sk.roc_auc_score(targets, logits)]
    assert list(scores_of(run)[["f1", "auroc"]]) == pytest.approx(expected)


@pytest.mark.slow
def test_torchmetrics_leaves_out_what_the_loss_ignores():
    torch.manual_seed(0)
    logits, masks = torch.randn(6, 3, 4, 4), torch.randint(3, (6, 4, 4))
    masks[:, 0] = 255
    metrics = {
        "iou": {"use": "torchmetrics.classification:MulticlassJaccardIndex", "num_classes": 3}
    }
    run = pipetrain.train(echoing(logits, masks, nn.CrossEntropyLoss(ignore_index=255), metrics))
    true, predicted = masks[:, 1:].flatten(), logits.argmax(1)[:, 1:].flatten()
    assert scores_of(run)["iou"] == pytest.approx(
        sk.jaccard_score(true, predicted, average="macro")
    )


def test_a_metric_may_have_its_own_ignore_index():
    torch.manual_seed(0)
    logits, targets = torch.randn(60, 3), torch.randint(3, (60,))
    metrics = {name: {"use": name, "ignore_index": 0} for name in ("accuracy", "f1")}
    run = pipetrain.train(echoing(logits, targets, "cross_entropy", metrics))
    true, predicted = targets[targets > 0], logits.argmax(1)[targets > 0]
    expected = [
        sk.accuracy_score(true, predicted),
        sk.f1_score(true, predicted, labels=[1, 2], average="macro"),
    ]
    assert list(scores_of(run)[["accuracy", "f1"]]) == pytest.approx(expected)


def test_a_confident_model_is_ranked_by_its_logits_and_not_their_rounded_probabilities():
    logits = torch.tensor([[0.0, 200, 0], [0, 300, 0], [0, 400, 0], [0, 500, 0]])
    pipeline = echoing(logits, torch.tensor([0, 0, 1, 1]), "cross_entropy", ["auroc"])
    assert scores_of(pipetrain.train(pipeline))["auroc"] == 1


def test_each_metric_states_its_direction():
    higher = ["top_k", "f1", "precision", "recall", "auroc", "average_precision", "iou", "dice"]
    pipeline = echoing(
        torch.randn(6, 3), torch.arange(6) % 3, "cross_entropy", [*higher, "perplexity"]
    )
    expected = dict.fromkeys(["accuracy", *higher], True) | {"perplexity": False}
    assert pipetrain.train(pipeline).attributes["directions"] == expected
    pipeline = echoing(torch.randn(6, 3), torch.randn(6, 3), "mse", ["mae", "mse", "rmse", "r2"])
    expected = {"mae": False, "mse": False, "rmse": False, "r2": True}
    assert pipetrain.train(pipeline).attributes["directions"] == expected


@pytest.mark.parametrize(
    "metric",
    [
        lambda output, target: (output - target).abs().mean(),
        lambda output, target: (output[:, 0] - target).abs().mean(),
        lambda output, target: (output - target.view(-1, 1)).abs().mean(),
    ],
    ids=["would broadcast", "takes a column", "makes a column"],
)
def test_a_function_compares_each_output_with_its_own_target(metric):
    torch.manual_seed(0)
    inputs, targets = torch.randn(21, 1), torch.randn(21)
    run = pipetrain.train(
        echoing(inputs, targets, "mse", {"own": metric}, loader={"batch_size": 4})
    )
    assert scores_of(run)["own"] == pytest.approx(sk.mean_absolute_error(targets, inputs))
