"""`show` gives the scores of the run's weights, and claims only what it has checked."""

import numpy as np
import pytest
import torch
from pipeline_kit import in_empty_folder, write  # noqa: F401
from record_kit import as_json, command, made_up, save, with_tables
from sklearn import dummy, metrics
from stored_kit import reading_2
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import points, small

import pipetrain
from pipetrain.analysis.findings import find
from pipetrain.records.record import joined

INPUTS = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
GRID = torch.randn(600, 3, 6, generator=torch.Generator().manual_seed(1))
KINDS = {
    "classes": (INPUTS, INPUTS[:, :3].argmax(1), "cross_entropy", lambda: nn.Linear(4, 3)),
    "labels": (INPUTS, (INPUTS[:, :3] > 0.8).float(), "bce", lambda: nn.Linear(4, 3)),
    "numbers": (INPUTS, INPUTS[:, :1] * 3 + 5, "mse", lambda: nn.Linear(4, 1)),
    "positions": (GRID, GRID.argmax(1), "cross_entropy", lambda: nn.Conv1d(3, 3, 1)),
}


def shown(capsys, *runs):
    return " ".join(command(capsys, "show", *runs).split())


def trained(kind, shuffled=None):
    """With the loss alone. One held-out split may have its targets shuffled."""
    inputs, targets, loss, model = KINDS[kind]
    data = {}
    for split, rows in zip(("train", "valid", "test"), torch.arange(600).chunk(3), strict=True):
        data[split] = TensorDataset(inputs[rows], targets[rows.roll(int(split == shuffled))])
    pipeline = small(
        drop=["reporters.progress", "metrics.accuracy"],
        run={"length": "4 epochs"},
        loader={"batch_size": 20},
        data=data,
        model={"use": model},
        loss={"use": loss},
        optimizer={"use": "adam", "lr": 0.2},
    )
    return pipetrain.train(pipeline), data


@pytest.mark.parametrize("kind", KINDS)
def test_a_test_score_no_better_than_a_constants_is_a_finding(kind, capsys):
    assert "Nothing looks wrong" in shown(capsys, trained(kind)[0].folder)
    (run,) = as_json(capsys, "show", trained(kind, shuffled="test")[0].folder)["runs"]
    assert [(finding["kind"], finding["evidence"][:5]) for finding in run["findings"]] == [
        ("chance", "test.")
    ]


@pytest.mark.parametrize("kind", ["classes", "numbers"])
def test_the_scores_and_the_constants_are_scikit_learns(kind, capsys):
    run, data = trained(kind)
    inputs, targets = data["test"].tensors
    answers = pipetrain.load_model(run.folder)(inputs).detach()
    if kind == "classes":
        answers, constant = answers.argmax(1), dummy.DummyClassifier()
        scorers = [metrics.accuracy_score, metrics.balanced_accuracy_score]
        constants = [constant, constant]
    else:
        scorers = [metrics.r2_score, metrics.mean_absolute_error]
        constants = [dummy.DummyRegressor(strategy=name) for name in ("mean", "median")]
    expected = [
        (scorer(targets, answers), scorer(targets, baseline.fit(inputs, targets).predict(inputs)))
        for scorer, baseline in zip(scorers, constants, strict=True)
    ]
    found = as_json(capsys, "show", run.folder)["runs"][0]["baselines"]
    ours = [(row["score"], row["constant"]) for row in found if row["split"] == "test"]
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("tables", "gap"),
    [
        ({"data": {"train": points(50)}}, "there is no held-out score"),
        (
            {"run": {"sample_records": False}, "drop": ["metrics.accuracy"]},
            "what a constant answer scores on valid is not known",
        ),
    ],
)
def test_what_could_not_be_checked_is_named(tables, gap, capsys):
    run = pipetrain.train(small(**tables), overrides={"run.length": "12 epochs"})
    text = shown(capsys, run.folder)
    assert ("Nothing looks wrong" in text, gap in text) == (False, True)


CLEAN = {"also_in_train": {"valid": {"count": 0}}}


@pytest.mark.parametrize(
    ("audit", "words"),
    [
        (CLEAN, "Nothing looks wrong"),
        ({"also_in_train": {"valid": {"count": 9}}, "few_inputs": True}, "Nothing looks wrong"),
        ({"also_in_train": {"valid": {"count": 9}}}, "9 of the valid samples are also in train"),
        ({"also_in_train": {"valid": None}}, "were not compared"),
        (CLEAN | {"shared_ids": {"patient_id": {"valid": {"count": 7}}}}, '"patient_id"'),
        (CLEAN | {"shuffled_dates": ["day"]}, "a date (day) and were split at random"),
        (CLEAN | {"doubts": {"valid": "it is a stream"}}, "held out: it is a stream"),
    ],
)
def test_the_audits_warnings_are_repeated(audit, words, tmp_path, capsys):
    record = made_up()
    record.attributes["data"] |= {"task": "classification", "sizes": {"train": 9, "valid": 9}}
    record.tables["summary/train"] = record.tables["summary/valid"]
    record.events.append({"step": 0, "time": 0.0, "kind": "audit", "detail": audit})
    text = shown(capsys, save(tmp_path / "run", record))
    assert words in text
    assert ("Nothing looks wrong" in text) == (words == "Nothing looks wrong")


def test_an_evaluation_on_trained_samples_says_so(capsys):
    run = pipetrain.train(small())
    command(capsys, "evaluate", run.folder, "--split", "train")
    assert "not shown to be held out" in shown(capsys, *run.folder.glob("evaluations/*"))


def test_unfreezing_that_costs_accuracy_is_a_finding():
    accuracy = [0.7, 0.8, 0.85, 0.88, 0.9, 0.6, 0.7, 0.75, 0.78, 0.79]
    freeze = "[schedules.main]\nuse = 'freeze'\nuntil = '500 steps'"
    (finding,) = find(with_tables(made_up(valid_accuracy=accuracy), freeze))
    assert (finding.kind, finding.step) == ("thaw", 500)
    assert "from 0.9 at step 500 to 0.79" in finding.evidence
    losses = [1, 0.7, 0.5, 0.4, 0.3, 0.5, 0.4, 0.35, 0.33, 0.32]
    assert [
        finding.kind for finding in find(made_up(valid_accuracy=accuracy, valid_loss=losses))
    ] == ["setback"]


def test_best_weights_that_answer_far_worse_than_others_did_are_a_finding():
    record = made_up()
    record.attributes["best_weights"] = {"step": 700, "monitor": "valid.loss", "value": 0.4}
    (finding,) = find(record)
    assert finding.kind == "monitor"
    assert "0.875 at step 800" in finding.evidence


@pytest.mark.parametrize(("perplexity", "kinds"), [(9.9, ["chance"]), (6.0, [])])
def test_a_language_model_is_held_against_the_tokens_frequencies(perplexity, kinds):
    record = made_up()
    record.attributes["task"] = {"use": "lm.next_token", "chance_perplexity": 10.0}
    passes = record.tables["summary/valid"] = joined(
        [record.tables["summary/valid"]], ["perplexity"]
    )
    passes["perplexity"] = perplexity
    assert [finding.kind for finding in find(record)] == kinds


@pytest.mark.parametrize(("rate", "cell"), [(50.0, "0.1"), (0.2, "0.1 then 0.2")])
@pytest.mark.parametrize("how", ["resume", "fork"])
def test_a_score_is_shown_with_the_rate_that_it_was_trained_under(how, rate, cell, capsys):
    pipeline = small(run={"length": "4 epochs"}, data={"use": "random_table", "train": 56})
    pipetrain.train(pipeline, out="other", overrides={"optimizer.lr": 0.01})
    if how == "resume":
        pipetrain.train(pipeline, out="run", until="2 epochs")
        pipetrain.resume("run", overrides={"optimizer.lr": rate})
    else:
        pipetrain.train(pipeline, out="parent", until="2 epochs")
        command(
            capsys, "fork", "parent", "--step", 14, "--out", "run", f"--set=optimizer.lr={rate}"
        )
    (run,) = as_json(capsys, "show", "run")["runs"]
    is_earlier = run["weights"]["step"] <= 14
    assert (is_earlier, run["options"]["optimizer.lr"]) == (cell == "0.1", float(cell.split()[-1]))
    assert f"after step 14: optimizer.lr from 0.1 to {rate}" in shown(capsys, "run")
    lines = command(capsys, "compare", "run", "other").splitlines()
    assert f"optimizer.lr {cell} 0.01" in [" ".join(line.split()) for line in lines]
    frame = pipetrain.read_runs("run")
    assert list(frame["optimizer.lr"]) == [0.1] * 14 + [rate] * 14
    assert set(frame["weights_step"]) == {run["weights"]["step"]}


def test_a_groups_mean_is_of_the_best_weights_with_all_metrics_from_that_step(capsys):
    optimizer = {"use": "adam", "lr": 0.5}
    runs = [
        pipetrain.train(small(run={"length": "8 epochs", "seed": seed}, optimizer=optimizer))
        for seed in (0, 1)
    ]
    passes = [run.summary["valid"] for run in runs]
    best = [summary.loc[summary["loss"].idxmin()] for summary in passes]
    assert any(row["step"] < 56 for row in best)
    (group,) = as_json(capsys, "show", *(run.folder for run in runs))["groups"]
    for name in ("loss", "accuracy"):
        expected = np.mean([row[name] for row in best])
        assert group["metrics"][f"valid.{name}"]["mean"] == pytest.approx(expected)


def test_a_stored_runs_test_of_its_last_weights_is_not_given_to_its_best(tmp_path, capsys):
    folder, moved = reading_2("grades", tmp_path)
    pipetrain.resume(folder, overrides=moved | {"savers.checkpoint.monitor": "max loss"})
    (run,) = as_json(capsys, "show", folder)["runs"]
    assert run["weights"]["step"] < run["last"]["step"]
    assert ("test.loss" in run["weights"]["metrics"], "test.loss" in run["last"]["metrics"]) == (
        False,
        True,
    )
    assert "The test on record is of the last weights" in shown(capsys, folder)


def test_a_closing_validation_that_stays_the_best_is_the_one_that_is_judged(capsys):
    inputs, targets = KINDS["classes"][:2]
    data = {"train": TensorDataset(inputs[:300], targets[:300])}
    data["valid"] = TensorDataset(inputs[300:], targets[300:])
    pipeline = small(
        run={"length": "20 steps", "validate_every": "30 steps"},
        data=data,
        model={"use": lambda: nn.Linear(4, 3)},
        optimizer={"use": "sgd", "lr": 0.5},
    )
    folder = pipetrain.train(pipeline).folder
    accuracy = metrics.accuracy_score(
        targets[300:], pipetrain.load_model(folder)(inputs[300:]).argmax(1)
    )
    # First it has no other validation, and then a worse one.
    worse = {"run.length": "30 steps", "optimizer.lr": 1000}
    for overrides, until in ((worse, "21 steps"), ({}, None)):
        pipetrain.resume(folder, overrides=overrides, until=until)
        (run,) = as_json(capsys, "show", folder)["runs"]
        first = run["baselines"][0]
        assert (first["split"], first["step"]) == ("valid", 20)
        assert first["score"] == pytest.approx(accuracy)
        assert "there is no held-out score" not in shown(capsys, folder)


def test_outliers_do_not_make_a_good_regression_no_better_than_chance(capsys):
    targets = INPUTS[:, :1] * 3
    targets[::100] += 100
    data = {"train": TensorDataset(INPUTS[:300], targets[:300])}
    data["valid"] = TensorDataset(INPUTS[300:], targets[300:])
    pipeline = small(
        run={"length": "3 epochs"},
        data=data,
        model={"use": lambda: nn.Linear(4, 1)},
        loss={"use": "l1"},
        optimizer={"use": "adam", "lr": 0.1},
    )
    (run,) = as_json(capsys, "show", pipetrain.train(pipeline).folder)["runs"]
    assert {baseline["measure"]: baseline["result"] for baseline in run["baselines"]} == {
        "r2": "no better",
        "mae": "better",
    }
    assert "chance" not in [finding["kind"] for finding in run["findings"]]


@pytest.mark.parametrize("change", ["option", "code"])
def test_a_loss_that_was_changed_has_not_diverged(change, capsys):
    source = "import torch\ndef loss(a, b, times=1): return times * torch.nn.MSELoss()(a, b)"
    write("mine.py", source)
    noisy = TensorDataset(INPUTS[:, :3], INPUTS[:, :1] + INPUTS[:, 3:] / 2)
    pipeline = small(
        run={"length": "80 steps", "validate_every": "10 steps"},
        data={"train": noisy},
        split={"valid": 200},
        loader={"batch_size": 100},
        model={"use": lambda: nn.Linear(3, 1)},
        loss={"use": "./mine.py:loss"},
        optimizer={"use": "adam", "lr": 0.05},
    )
    folder = pipetrain.train(pipeline, until="40 steps").folder
    if change == "code":
        (folder / "code/mine.py").write_text(source.replace("times *", "50 *"))
    pipetrain.resume(folder, overrides={"loss.times": 50} if change == "option" else {})
    (run,) = as_json(capsys, "show", folder)["runs"]
    assert run["findings"] == []
    assert "the loss was changed after step 40" in shown(capsys, folder)
