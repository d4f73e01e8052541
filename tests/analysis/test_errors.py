"""`errors` on real runs, against scikit-learn and what `predict` writes."""

import numpy as np
import pandas as pd
import pytest
import torch
from pipeline_kit import in_empty_folder, write  # noqa: F401
from record_kit import as_json, command, made_up, save
from sklearn import metrics
from sklearn.calibration import calibration_curve
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import points, small

import pipetrain

PIPELINE = """
drop = ["reporters.progress"]
run.length = "3 epochs"
data = {{ use = "table", path = "rows.csv", target = "y", name_column = "id" }}
split = {{ valid = 0.3, test = 0.2 }}
model = {{ use = "mlp", hidden = [8] }}
loss.use = "{loss}"
optimizer = {{ use = "adam", lr = 0.02 }}
"""
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 3))
NOISY = X + RANDOM.normal(size=X.shape)


def trained(capsys, y, loss, **overrides):
    """Gives the validation rows, with `predict`'s columns."""
    table = pd.DataFrame(X, columns=list("abc")).assign(
        y=y, id=[f"={index}" for index in range(300)]
    )
    table.to_csv("rows.csv", index=False)
    pipetrain.train(write("p.toml", PIPELINE.format(loss=loss)), out="run", overrides=overrides)
    command(capsys, "predict", "run", "rows.csv", "--out", "answers.csv")
    splits = pd.DataFrame(as_json(capsys, "records", "run", "--table", "splits"))
    answers = pd.read_csv("answers.csv").join(table)
    return answers.loc[splits["index"][splits["split"] == "valid"]]


def assert_figures(rows, expected):
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [np.nan if entry[name] is None else entry[name] for entry in rows] == pytest.approx(
            list(values), nan_ok=True
        )


def test_classes_pairs_and_the_worst_samples(capsys):
    y = np.array(["cat", "dog", "émeu"])[NOISY.argmax(1)]
    y[::50] = "rare"
    rows = trained(capsys, y, "cross_entropy")
    errors = as_json(capsys, "errors", "run", "--count", 4)
    names = [row["name"] for row in errors["classes"]]
    pair = rows["y"], rows["prediction"]
    assert_figures(
        errors["classes"],
        metrics.precision_recall_fscore_support(*pair, labels=names, zero_division=np.nan),
    )
    assert errors["classes"][names.index("rare")]["precision"] is None
    mistakes = rows[rows["y"] != rows["prediction"]].groupby(["y", "prediction"]).size()
    assert errors["wrong"] == mistakes.sum()
    assert [pair["count"] for pair in errors["confused"]] == list(mistakes.nlargest(4))
    assert all(
        mistakes[pair["target"], pair["prediction"]] == pair["count"] for pair in errors["confused"]
    )
    rows["loss"] = [-np.log(row[f"p_{row['y']}"]) for _, row in rows.iterrows()]
    worst = rows.nlargest(4, "loss").reset_index(names="at")
    assert [
        [sample[key] for key in ("index", "name", "target", "prediction")]
        for sample in errors["worst"]
    ] == (worst[["at", "id", "y", "prediction"]].values.tolist())
    assert [sample["loss"] for sample in errors["worst"]] == pytest.approx(
        list(worst["loss"]), rel=1e-4
    )
    assert worst["id"][0] in command(capsys, "errors", "run")
    assert "\"'=" in command(capsys, "records", "run", "--table", "samples/valid")


@pytest.mark.parametrize("loss", ["bce", "cross_entropy"])
def test_calibration_and_thresholds_are_about_the_positive_class(capsys, loss):
    task = {"task": {"use": "classification", "positive": "ill", "threshold": 0.3}}
    rows = trained(capsys, np.where(NOISY[:, 0] > 0.5, "ill", "well"), loss, **task)
    errors, truth = as_json(capsys, "errors", "run"), rows["y"] == "ill"
    observed, claimed = calibration_curve(truth, rows["p_ill"], n_bins=10)
    bins = pd.DataFrame(errors["calibration"]["bins"])
    np.testing.assert_allclose(bins[["observed", "probability"]].T, [observed, claimed], atol=1e-6)
    gap = np.average(abs(observed - claimed), weights=bins["count"])
    assert errors["calibration"]["error"] == pytest.approx(gap, rel=1e-4)
    for row in errors["thresholds"]:
        chosen = rows["p_ill"] > row["threshold"]
        assert row["recall"] == pytest.approx(metrics.recall_score(truth, chosen))
        assert row["f1"] == pytest.approx(metrics.f1_score(truth, chosen))
    at_own = next(row for row in errors["thresholds"] if row["threshold"] == 0.3)
    assert errors["classes"][0]["recall"] == at_own["recall"]


def test_residuals_are_in_the_targets_own_units(capsys):
    rows = trained(capsys, 1e9 + 1000 * NOISY[:, 0], "mse")
    errors = as_json(capsys, "errors", "run")
    [residuals], gaps = errors["residuals"], rows["y"] - rows["prediction"]
    pair = rows["y"], rows["prediction"]
    assert residuals["rmse"] == pytest.approx(metrics.root_mean_squared_error(*pair), rel=1e-5)
    assert residuals["mean"] == pytest.approx(gaps.mean(), abs=0.01)
    assert residuals["percentiles"]["95"] == pytest.approx(gaps.quantile(0.95), abs=0.01)
    assert errors["worst"][0]["index"] == gaps.abs().idxmax()
    assert "Residuals by prediction" in command(capsys, "errors", "run")


def test_several_labels(capsys):
    data = TensorDataset(torch.tensor(X).float(), torch.tensor(NOISY > 0.5).float())
    tables = small(data={"train": data, "valid": data}, loss={"use": "bce"})
    chances = pipetrain.load_model(pipetrain.train(tables, out="run").folder)(data.tensors[0])
    chances, truth = chances.sigmoid().detach().numpy(), NOISY > 0.5
    errors = as_json(capsys, "errors", "run")
    expected = metrics.precision_recall_fscore_support(truth, chances > 0.5, zero_division=np.nan)
    assert_figures(errors["classes"], expected)
    row = errors["thresholds"][3]
    assert row["f1"] == pytest.approx(metrics.f1_score(truth, chances > 0.3, average="micro"))
    worst = errors["worst"][0]
    assert worst["target"] == ";".join(map(str, np.flatnonzero(truth[worst["index"]])))


def test_masks_pool_their_pixels(capsys):
    inputs = torch.randn(20, 3, 5, 5, generator=torch.manual_seed(0))
    masks = (inputs + torch.randn_like(inputs)).argmax(1).masked_fill(inputs[:, 0] > 1, 255)
    data, task = TensorDataset(inputs, masks), {"use": "segmentation", "ignore_index": 255}
    tables = small(
        data={"train": data, "valid": data}, model=(net := nn.Conv2d(3, 3, 1)), task=task
    )
    pipetrain.train(tables, out="run")
    pair = masks[masks != 255], net(inputs).argmax(1)[masks != 255]
    classes = as_json(capsys, "errors", "run")["classes"]
    assert_figures(classes, metrics.precision_recall_fscore_support(*pair, zero_division=np.nan))
    assert [row["iou"] for row in classes] == pytest.approx(
        metrics.jaccard_score(*pair, average=None)
    )


def test_changed_labels_are_the_suspects_and_their_true_ones_are_suggested(capsys):
    true = torch.arange(200) % 4
    inputs = nn.functional.one_hot(true) + 0.1 * torch.randn(200, 4, generator=torch.manual_seed(0))
    given, changed = true.clone(), [3, 50, 101, 199]
    given[changed] = (true[changed] + 2) % 4
    tables = small(run={"length": "8 epochs"}, data={"train": TensorDataset(inputs, given)})
    pipetrain.train(tables, out="run", overrides={"model.hidden": [], "optimizer.lr": 0.5})
    errors = as_json(capsys, "errors", "run", "--count", 4)
    assert {sample["index"]: sample["prediction"] for sample in errors["suspects"]} == {
        index: str(int(true[index])) for index in changed
    }
    assert (errors["classes"], errors["worst"]) == ([], [])


def test_the_best_weights_are_analysed_and_the_test_of_the_last_comes_from_evaluate(capsys):
    trained(capsys, NOISY.argmax(1), "cross_entropy", **{"savers.checkpoint.monitor": "max loss"})
    best = as_json(capsys, "errors", "run")
    passes = pipetrain.open_run("run").summary["valid"].set_index("step")
    assert best["step"] == passes["loss"].idxmax() < passes.index[-1]
    assert 1 - best["wrong"] / best["samples"] == pytest.approx(passes["accuracy"][best["step"]])
    assert as_json(capsys, "errors", "run", "--split", "test")["step"] == best["step"]
    flags = ("--split", "test", "--checkpoint", "last")
    assert "pipetrain evaluate run --split test" in command(
        capsys, "errors", "run", *flags, status=2
    )
    command(capsys, "evaluate", "run", *flags)
    errors = as_json(capsys, "errors", "run", *flags)
    scored = pipetrain.open_run("run/evaluations/test-last").summary["test"]
    assert errors["step"] == passes.index[-1]
    assert 1 - errors["wrong"] / errors["samples"] == pytest.approx(scored["accuracy"].item())


def test_mistakes_and_runs_without_records_are_explained(tmp_path, capsys):
    pipetrain.train(small(data={"train": points(9), "valid": points(9, seed=1)}), out="run")
    for flags, problem in [
        (["--split", "val"], '"valid"'),
        (["--split", "test"], "only train and valid"),
        (["--checkpoint", "bets"], '"best"'),
    ]:
        assert problem in command(capsys, "errors", "run", *flags, status=2)
    old = save(tmp_path / "old", made_up())
    assert "`pipetrain evaluate RUN` makes them" in command(capsys, "errors", old, status=2)


def test_means_that_lack_the_first_steps_say_so(capsys):
    tables = small(run={"length": "3 epochs", "sample_records": False})
    pipetrain.train(tables, out="run", until="1 epoch")
    assert "run.sample_records is false" in command(capsys, "errors", "run", status=2)
    pipetrain.resume("run", overrides={"run.sample_records": True})
    assert "lack the steps from before" in as_json(capsys, "errors", "run")["notes"][0]
