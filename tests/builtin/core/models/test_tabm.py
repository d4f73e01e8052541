"""`tabm` trains each member by itself, and every score is that of the ensemble's answers."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from builtin.fake_run import class_data
from pipeline_kit import command, in_empty_folder  # noqa: F401
from sklearn import metrics
from torch.nn import functional
from torch.utils.data import TensorDataset
from training_kit import (
    assert_resumes_exactly,
    assert_same_run,
    assert_same_weights,
    events,
    points,
    small,
    weights,
)

import pipetrain
from pipetrain import DataInfo, InputError
from pipetrain.builtin.core.models import tabm
from pipetrain.toolkit import ensemble_outcome

OPTIONS = {"members": 3, "hidden": [8, 6], "embedding": 4}
MODEL = {"use": "tabm", **OPTIONS}


def write_table(name="t.csv", colours=("red", "green", "blue"), size=90):
    random = np.random.default_rng(0 if name == "t.csv" else 1)
    x, colour = random.normal(size=size), random.choice(colours, size)
    price = 1000 + 50 * x + 200 * (colour == "red")
    gaps = np.where(random.random(size) < 0.2, np.nan, random.lognormal(0, 2, size))
    grade = np.array(["low", "mid", "top"])[np.digitize(price, [990, 1100])]
    targets = {"price": price, "grade": grade, "dear": np.where(price > 1050, "yes", "no")}
    table = pd.DataFrame({"x": x, "gaps": gaps, "colour": colour, **targets})
    table.to_csv(name, index=False)
    return table


def on_table(target, loss, **tables):
    data = {"path": "t.csv", "valid": "v.csv", "target": target, "columns": ["x", "gaps", "colour"]}
    return small(
        run={"length": "5 epochs"},
        data={"use": "table", **data},
        model=MODEL | {"dropout": 0.1},
        loss={"use": loss},
        optimizer={"use": "adam", "lr": 0.02},
        **tables,
    )


def predictions_of(capsys, run, file="v.csv"):
    status, _, errors = command(capsys, "predict", str(run.folder), file, "--out", "answers.csv")
    assert status == 0, errors
    return pd.read_csv("answers.csv")


def test_each_member_is_a_plain_mlp_of_scaled_shared_weights():
    model = tabm(DataInfo(input_shape=(5,), task="regression", target_shape=(2,)), **OPTIONS)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model, rows = model.requires_grad_(False), torch.randn(7, 5)
    stem, periodic, middle = model.stem, model.stem.embedding, model.body[2]
    embedded = []
    for index, column in enumerate(rows.asinh().T):
        angles = 2 * torch.pi * torch.outer(column, periodic.frequencies[index])
        embedded.append(torch.hstack([angles.cos(), angles.sin()]) @ periodic.weight[index])
    embedded = (torch.hstack(embedded) + periodic.bias.flatten()).relu()
    answer, members = model(rows, with_members=True)
    for index, member in enumerate(members):
        first = (rows.asinh() * stem.scale[:, index]) @ stem.weight.T + stem.bias[index]
        first += (embedded * stem.embedded_scale[index]) @ stem.embedded_weight.T
        matrix = torch.outer(middle.output_scale[index], middle.input_scale[index]) * middle.weight
        second = (first.relu() @ matrix.T + middle.bias[index]).relu()
        expected = second @ model.head.weight[:, index].T + model.head.bias[:, index]
        torch.testing.assert_close(member, expected, rtol=1e-3, atol=1e-3)
    assert members.shape == (3, 7, 2)
    torch.testing.assert_close(answer, members.mean(0))


@pytest.mark.parametrize(
    ("outputs", "probabilities"), [(None, lambda logits: logits.softmax(-1)), (1, torch.sigmoid)]
)
def test_the_answer_for_classes_is_the_mean_of_the_probabilities(outputs, probabilities):
    model = tabm(class_data(), outputs=outputs, **OPTIONS)
    torch.nn.init.normal_(model.head.bias, std=3)
    answer, members = model(torch.randn(7, 4), with_members=True)
    torch.testing.assert_close(probabilities(answer), probabilities(members).mean(0))


def test_training_minimises_the_members_loss_and_records_the_ensembles_loss():
    run = pipetrain.train(small(model=MODEL))
    torch.manual_seed(run.pipeline["run"]["seed"])
    model = tabm(class_data(), **OPTIONS)
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), []
    for inputs, targets in zip(*(tensor.split(8) for tensor in points(50).tensors), strict=True):
        answer, members = model(inputs, with_members=True)
        loss = functional.cross_entropy(members.flatten(0, 1), targets.repeat(3))
        rows.append([functional.cross_entropy(answer, targets).item(), loss.item()])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    np.testing.assert_allclose(run.train[["loss", "members_loss"]], rows, rtol=1e-5)
    assert_same_weights(pipetrain.load_model(run.folder), model, tolerance=1e-6)
    assert "members_loss" not in run.valid


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "loss"),
    [("price", "mse"), ("grade", "cross_entropy"), ("grade", "nll"), ("dear", "bce")],
)
def test_the_scores_are_those_that_scikit_learn_gives_to_the_predictions(target, loss, capsys):
    train, truth = write_table(), write_table("v.csv", ("red", "blue", "unseen"), 37)[target]
    metric = "rmse" if target == "price" else "accuracy"
    run = pipetrain.train(on_table(target, loss, metrics={"score": {"use": metric}}))
    answers = predictions_of(capsys, run)
    found = run.summary["valid"].set_index("step").loc[run.weights.step]
    if target == "price":
        score = metrics.root_mean_squared_error(truth, answers.prediction)
        expected = score**2 / train.price.var(ddof=0)
    else:
        score = metrics.accuracy_score(truth, answers.prediction)
        expected = metrics.log_loss(truth, answers.filter(like="p_").astype("float32"))
    assert [found.loss, found.score] == pytest.approx([expected, score], rel=1e-4)
    assert found.loss < 0.6 * run.train.loss[:3].mean()


@pytest.mark.slow
def test_tabm_resumes_exactly_and_exports(capsys):
    write_table(), write_table("v.csv")
    run = assert_resumes_exactly(on_table("dear", "bce"))
    model = pipetrain.load_model(run.folder)
    assert model.stem.embedding.positions.tolist() == [
        0,
        1,
    ]  # Missing flags and categories are not embedded.
    assert command(capsys, "export", "paused", "--out", "m.onnx")[0] == 0
    for rows in (torch.randn(1, 6), torch.randn(9, 6)):
        (served,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": rows.numpy()})
        np.testing.assert_allclose(served, model(rows).detach(), atol=1e-5)


@pytest.mark.slow
def test_a_warm_start_with_a_new_category_begins_with_its_parents_answers(capsys):
    write_table(), write_table("v.csv")
    parent = pipetrain.train(on_table("price", "mse"), out="parent")
    write_table(colours=("red", "green", "blue", "amber"), size=120)
    no_learning = {"run.weights": "parent", "run.length": "1 step", "optimizer.lr": 1e-12}
    child = pipetrain.train(
        on_table("price", "mse"), overrides=no_learning | {"drop": ["data.valid"]}
    )
    assert not any("reset" in note["message"] for note in events(child, "note"))
    pd.testing.assert_frame_equal(predictions_of(capsys, child), predictions_of(capsys, parent))


def test_micro_batches_train_alike_under_a_weighted_loss():
    pipeline = small(model=MODEL, loss={"use": "cross_entropy", "weight": [1, 5, 0.2]})
    whole = pipetrain.train(pipeline)
    parts = pipetrain.train(pipeline, overrides={"loader.micro_batch_size": 3})
    np.testing.assert_allclose(parts.train.loss, whole.train.loss, rtol=1e-5)
    torch.testing.assert_close(weights(parts), weights(whole))


def test_the_task_still_sees_what_a_custom_loss_does():
    def poisson(output, target):
        return (output.exp() - target * output).mean()

    counts = TensorDataset(torch.randn(16, 4), torch.arange(16.0) + 0.5)
    run = pipetrain.train(small(model=MODEL, data={"train": counts}, loss=poisson))
    assert "logarithms" in str(run.attributes["task"])


def test_a_loss_may_be_a_sum_and_what_it_publishes_is_about_the_ensemble():
    def summed(output, target):
        pipetrain.publish("rows", len(output), reduce="sum")
        return functional.cross_entropy(output, target, reduction="sum")

    train = pipetrain.train(small(model=MODEL, loss=summed)).train
    assert list(train.rows) == list(train["size"])
    assert (train.members_loss / train.loss).between(1, 1.2).all()


def test_a_custom_step_trains_tabm_as_the_default_step_does():
    def step(run: pipetrain.RunView):
        def objective(batch):
            answers = run.models["main"](batch.input, with_members=True)
            return ensemble_outcome(*answers, batch.target, run.losses)

        return lambda batch, update: update(objective)

    custom = pipetrain.train(small(model=MODEL, step={"use": step}))
    default = pipetrain.train(small(model=MODEL))
    assert_same_run(custom, default, splits=["train"])


def test_too_many_embeddings_are_refused_with_advice():
    wide = class_data(input_shape=(100, 100))
    with pytest.raises(InputError, match="write 0 for none"):
        tabm(wide)
    assert tabm(wide, embedding=0, hidden=[2])(torch.rand(2, 100, 100)).shape == (2, 3)
