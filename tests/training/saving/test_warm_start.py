"""With `run.weights`, the weights go on meaning what they meant."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from changing_data import doubts, label, notes, pipeline, saved_as, scored, splits_of, warm_start
from PIL import Image
from pipeline_kit import command
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset
from training_kit import assert_same_run, checkpoint, weights

import pipetrain
from pipetrain import DataInfo, InputError
from pipetrain.toolkit import adopt_normalization

PRICES = {"Athens": 0, "Berlin": 100, "Cairo": 20, "Delhi": 300, "Essen": 50}
MSE = {"loss": {"use": "mse"}}


def month(name, cities, shift=0.0, **columns):
    random = np.random.default_rng(list(name.encode()))
    table = pd.DataFrame({"city": random.choice(cities, 80), "area": random.normal(shift, 1, 80)})
    table["y"] = table["city"].map(PRICES) + table["area"]
    table.assign(**columns).dropna(axis=1, how="all").to_csv(f"{name}.csv", index=False)
    return {"use": "table", "path": f"{name}.csv", "target": "y"}


def answers(capsys, run, source):
    status, printed, errors = command(capsys, "predict", run.folder, source, "--json")
    assert status == 0, errors
    return [row["prediction"] for row in json.loads(printed)]


def state_of(run):
    return checkpoint(run)["components"]["data:preprocess"]


def test_a_chain_of_tables_keeps_its_predictions_through_new_categories_and_columns(capsys):
    Path("new.csv").write_text("city,area,age\nAthens,1,7\nBerlin,-2,8\nCairo,0.5,9\n")
    run = pipetrain.train(pipeline(month("jan", list(PRICES)[:4]), **MSE))
    expected = answers(capsys, run, "new.csv")
    later = [
        month("feb", list(PRICES)[1:], shift=5),
        month("mar", ["Cairo", "Essen"], age=[None, 1, 2, 3] * 20),
        month("apr", list(PRICES), area=None),
        month("may", list(PRICES), shift=-3, age=range(80)),
    ]
    for data in later:
        run = warm_start(data, run, **MSE)
        if data["path"] != "apr.csv":
            assert answers(capsys, run, "new.csv") == pytest.approx(expected, rel=1e-5)
        else:
            assert "gets 0 for them: age, area" in notes(run).replace("area, age", "age, area")
    assert run.attributes["data"]["input_shape"] == [1 + 5 + 2]


def test_new_inputs_are_learnt_and_exported(capsys):
    fit = {"run": {"length": "150 steps"}, "optimizer": {"use": "adam", "lr": 0.03}, **MSE}
    first = pipetrain.train(pipeline(month("jan", ["Berlin", "Delhi"]), **fit))
    data, parent = month("feb", ["Athens", "Berlin", "Delhi"]), {"run.weights": str(first.folder)}
    run = pipetrain.train(pipeline(data, **fit), overrides=parent)
    Path("new.csv").write_text("city,area\nAthens,0\nBerlin,0\nDelhi,0\n")
    assert answers(capsys, run, "new.csv") == pytest.approx([0, 100, 300], abs=8)
    steps = json.loads(command(capsys, "export", run.folder, "--json")[1])["recipe"]["steps"]
    # The area, and then Athens, Berlin and Delhi, of which Athens is new.
    assert steps[-1]["positions"] == [0, 2, 3, 1]


def test_a_column_that_was_constant_starts_with_no_effect(capsys):
    first = pipetrain.train(pipeline(month("jan", list(PRICES), area=3.0), **MSE))
    run = warm_start(month("feb", list(PRICES)), first, **MSE)
    assert answers(capsys, run, "feb.csv") == pytest.approx(answers(capsys, first, "feb.csv"))
    assert "New inputs: area" in notes(run)


def test_another_target_gets_a_new_scaling():
    first = pipetrain.train(pipeline(month("jan", list(PRICES)), **MSE))
    data = month("feb", list(PRICES), y=None, rent=np.arange(80) + 5000.5) | {"target": "rent"}
    assert state_of(warm_start(data, first, **MSE))["target"]["mean"] > 5000


@pytest.mark.parametrize("kind", ["table", "folder", "arrays", "arrays on disk"])
def test_classes_keep_their_outputs_and_new_ones_come_last(kind):
    confusion = {"metrics": {"confusion": {"use": "confusion_matrix"}}}
    first = pipetrain.train(
        pipeline(saved_as(kind, [number for number in range(60) if label(number) != "a"]))
    )
    data = saved_as(
        kind, [number for number in range(60, 140) if label(number) != "b" and number % 6]
    )
    run = warm_start(data, first, **confusion)
    assert run.attributes["data"]["classes"] == ["b", "c", "a"]
    for key, known in weights(first)["main"].items():
        assert torch.equal(weights(run)["main"][key][: len(known)], known)
    valid = [label(number) for number in splits_of(run)["valid"]]
    assert run.arrays["valid/confusion"].sum(1).tolist() == [valid.count(name) for name in "bca"]
    assert "New, after those: a. Kept, with no samples now: b." in notes(run)


def named(classes, labels=None):
    """Each sample's input says which letter its class has."""
    labels = torch.arange(30) % len(classes) if labels is None else labels
    letters = torch.tensor([ord(name) - ord("a") for name in classes])[labels]
    inputs = nn.functional.one_hot(letters, 8) + torch.rand(30, 8) / 10
    return pipetrain.Data(TensorDataset(inputs, labels), classes=list(classes))


def test_a_model_of_a_fixed_size_gets_its_classes_in_its_own_order():
    fit = {"run": {"length": "60 steps"}, "optimizer": {"use": "adam", "lr": 0.1}}
    model = {"use": "torch.nn:Linear", "in_features": 8, "out_features": 3}
    first = pipetrain.train(pipeline(named("abc"), model=model, **fit))
    run = warm_start(named("cab"), first, model=model)
    assert run.summary["valid"]["accuracy"].item() == run.train["accuracy"].item() == 1


@pytest.mark.parametrize("classes", ["def", "defg", "de"])
def test_with_no_class_in_common_only_the_output_layer_is_reset(classes):
    first = pipetrain.train(pipeline(named("abc"), run={"seed": 5}))
    run = warm_start(named(classes), first)
    fresh = pipetrain.train(pipeline(named(classes)), overrides={"optimizer.lr": 1e-30})
    for key, value in weights(run)["main"].items():
        assert torch.equal(value, weights(fresh if "head" in key else first)["main"][key])
    assert "are reset: head.weight, head.bias" in notes(run)


def doubled(data: DataInfo):
    width = 2 * data.num_classes
    return nn.Sequential(nn.Linear(8, 5), nn.Linear(5, width), nn.Linear(width, data.num_classes))


def test_weights_that_cannot_be_matched_are_named():
    first = pipetrain.train(pipeline(named("abc"), model={"use": doubled}))
    run = warm_start(named("abcd"), first, model={"use": doubled})
    assert "are reset: 1.weight, 1.bias, 2.weight." in notes(run)
    assert torch.equal(weights(run)["main"]["0.weight"], weights(first)["main"]["0.weight"])


def test_another_model_is_refused_though_the_classes_have_grown():
    first = pipetrain.train(pipeline(named("abc")))
    with pytest.raises(InputError, match="does not fit the weights"):
        warm_start(named("abcd"), first, model={"use": "mlp", "hidden": [7]})


def test_images_keep_their_normalisation_unless_it_is_stated():
    model = {"model": {"use": "cnn", "channels": [2, 2], "hidden": 4}}
    first = pipetrain.train(pipeline(saved_as("folder", range(30)), **model))
    data = saved_as("folder", range(200, 230))
    assert state_of(pipetrain.train(pipeline(data, **model)))["mean"] != state_of(first)["mean"]
    larger = warm_start(data | {"size": 4}, first, **model)
    assert state_of(larger) == state_of(first) | {"shape": [3, 4, 4]}
    stated = warm_start(data | {"mean": 0.5}, first, **model)
    assert state_of(stated) == state_of(first) | {"mean": [0.5] * 3}
    assert "states another normalisation" in notes(stated)


class Centre:
    def fit(self, batches):
        self.mean = torch.cat([batch.input for batch in batches]).mean(0)

    def __call__(self, batch):
        return batch._replace(input=batch.input - self.mean)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def test_a_users_preprocessor_gets_the_parents_state():
    def data(numbers):
        return pipetrain.Data(**saved_as("tensors", numbers), preprocess=Centre())

    first = pipetrain.train(pipeline(data(range(30))))
    run = warm_start(data(range(100, 130)), first)
    assert torch.equal(state_of(run)["mean"], state_of(first)["mean"])


@pytest.mark.parametrize("split", [{"valid": 0.25}, {"folds": 4, "fold": 2}])
def test_the_parents_held_out_samples_stay_held_out(split):
    data, split = saved_as("table", range(60)), split | {"group": False}
    first = pipetrain.train(pipeline(data, split=split))
    before = splits_of(first)
    assert splits_of(warm_start(data, first, split=split)) == before
    after = splits_of(warm_start(saved_as("table", range(99, -1, -1)), first, split=split))
    assert (len(after["valid"]), len(after["train"])) == (25, 75)
    assert before["valid"] < after["valid"]


def test_a_parent_that_trained_on_everything_leaves_nothing_to_validate_on():
    data = saved_as("table", range(60))
    run = warm_start(data, pipetrain.train(pipeline(data, split={})))
    assert run.attributes["data"]["sizes"] == {"train": 60}
    assert "That leaves no valid split" in notes(run)


def test_the_datas_own_valid_file_loses_what_the_parent_trained_on():
    first = pipetrain.train(pipeline(saved_as("table", range(60)), split={}))
    saved_as("table", range(50, 70))
    Path("d.csv").rename("v.csv")
    run = warm_start(saved_as("table", range(100, 160)) | {"valid": "v.csv"}, first, split={})
    assert splits_of(run)["valid"] == set(range(60, 70))
    assert "That leaves 10 valid samples of 20" in notes(run)


@pytest.mark.parametrize("loss", ["its splits", "its folder"])
def test_a_parent_with_unknown_training_samples_leaves_a_lasting_warning(loss):
    first = pipetrain.train(pipeline(saved_as("table", range(60))))
    source = Path(shutil.copy(first.folder / "checkpoints/last.pt", "copied.pt"))
    if loss == "its splits":
        (source := first.folder).joinpath("splits.h5").unlink()
    data = saved_as("table", range(70))
    run = pipetrain.train(pipeline(data), overrides={"run.weights": str(source)})
    assert state_of(run)["fields"] == state_of(first)["fields"]
    for trained in (run, warm_start(data, run)):
        assert "the first weights may have trained on its samples" in doubts(trained)["valid"]
        assert not scored(trained).held_out


def test_a_warm_start_resumes_and_replays_exactly(capsys):
    first = pipetrain.train(
        pipeline(saved_as("table", [number for number in range(60) if number % 3]))
    )
    tables = {
        "run": {"length": "6 steps", "weights": str(first.folder)},
        "loader": {"batch_size": 16},
    }
    tables["savers"] = {"checkpoint": {"every": "2 steps", "keep": 9}}
    data = saved_as("table", range(90, 10, -1))
    unbroken = pipetrain.train(pipeline(data, **tables))
    pipetrain.train(pipeline(data, **tables), out="run", until="3 steps")
    assert command(capsys, "replay", unbroken.folder, "--step", 2)[0] == 0
    shutil.rmtree(first.folder)
    assert_same_run(pipetrain.resume("run"), unbroken)
    assert command(capsys, "replay", unbroken.folder, "--step", 4)[0] == 0
    Path("run/splits.h5").unlink()
    with pytest.raises(InputError, match="a warm start cannot go on without that file"):
        pipetrain.resume("run", overrides={"run.length": "9 steps"})


def test_targets_with_a_column_for_each_class_are_put_in_the_weights_order():
    def labelled(classes):
        inputs = (torch.rand(40, 4, generator=torch.Generator().manual_seed(0)) > 0.5).float()
        targets = inputs[:, ["abcd".index(name) for name in classes]]
        dataset = TensorDataset(inputs, targets)
        return pipetrain.Data(dataset, task="classification", classes=list(classes))

    tables = {"loss": {"use": "bce"}, "split": {}, "loader": {"shuffle": False}}
    run = warm_start(
        labelled("dca"), pipetrain.train(pipeline(labelled("abc"), **tables)), **tables
    )
    assert run.attributes["data"]["classes"] == list("abcd")
    assert torch.equal(run.last_batch.target, run.last_batch.input * torch.tensor([1, 0, 1, 1]))


def pretrained(data: DataInfo, mean: float):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))
    adopt_normalization(model, data, [mean] * 3, [1.0] * 3)
    return model


def test_the_parents_normalisation_comes_before_a_pretrained_models():
    data, model = saved_as("folder", range(30)), {"use": pretrained, "mean": 0.25}
    first = pipetrain.train(pipeline(data | {"mean": 0.75}, model=model))
    assert state_of(warm_start(data, first, model=model))["mean"] == [0.75] * 3


def test_deep_images_keep_their_levels():
    def folder(brightest):
        for number in range(12):
            file = Path(f"to-{brightest}", label(number), f"{number}.tif")
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.array([[number, 0], [brightest, 9]], np.float32)).save(file)
        return {"use": "vision.folder", "root": f"to-{brightest}", "size": 2, "cache": "cache"}

    first = pipetrain.train(pipeline(folder(500)))
    assert state_of(first)["levels"]["white"] == 500
    assert state_of(warm_start(folder(900), first)) == state_of(first)


class Stream(IterableDataset):
    def __init__(self, classes):
        self.classes, self.items = list(classes), list(named(classes).train)

    def __iter__(self):
        return iter(self.items)


def test_a_streams_classes_are_matched_and_its_scores_carry_a_warning():
    def data(classes):
        return {"train": Stream(classes), "valid": Stream(classes)}

    fit = {"run": {"length": "60 steps"}, "optimizer": {"use": "adam", "lr": 0.1}}
    first = pipetrain.train(pipeline(data("abc"), split={}, **fit))
    run = warm_start(data("bca"), first, split={})
    assert run.summary["valid"]["accuracy"].item() == 1
    assert "a stream" in doubts(run)["valid"]
    assert not scored(run, data=data("bca")).held_out
