"""`evaluate`, `predict`, `export` and `load_model`."""

import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from pipeline_kit import command, overlay
from torch import nn
from training_kit import checkpoint, points, small

import pipetrain
from pipetrain.builtin.core.data import random_images
from pipetrain.inference.export import export
from pipetrain.inference.trained_run import TrainedRun

IMAGES = """
[run]
length = "20 steps"
validate_every = "5 steps"
[data]
train = 400
valid = 50
test = 50
[model]
use = "cnn"
channels = [4]
[schedule]
use = "ema"
decay = 0.5
[loader]
augment = [{ use = "vision.flip" }]
"""


@pytest.fixture
def run(capsys):
    run = pipetrain.train(overlay(IMAGES), out="run")
    capsys.readouterr()
    return run


def result_of(capsys, *arguments):
    status, output, errors = command(capsys, *arguments, "--json")
    assert status == 0, errors
    return json.loads(output)


def test_evaluate_repeats_the_runs_own_scores_and_touches_nothing(run, capsys):
    before = {file: file.read_bytes() for file in run.folder.rglob("*") if file.is_file()}
    test = result_of(capsys, "evaluate", "run")
    assert (test["split"], np.float32(test["loss"])) == ("test", run.summary["test"]["loss"].item())
    assert list(pipetrain.open_run(test["folder"]).test["loss"]) == list(run.test["loss"])
    best = result_of(capsys, "evaluate", "run", "--split", "valid", "--checkpoint", "best")
    assert np.float32(best["loss"]) == run.summary["valid"]["loss"].min()
    once, again = (result_of(capsys, "evaluate", "run", "--split", "train") for _ in range(2))
    assert (once["size"], once["loss"]) == (400, again["loss"])
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.slow
def test_load_model_gives_the_averaged_weights_in_evaluation_mode(run):
    model, saved = pipetrain.load_model("run"), checkpoint(run)
    assert not model.training
    torch.testing.assert_close(model.state_dict(), saved["evaluation_models"]["main"])
    assert not torch.equal(next(model.parameters()), next(iter(saved["models"]["main"].values())))


def test_loading_an_earlier_checkpoint_leaves_the_callers_model_alone():
    model = nn.Linear(4, 3)
    pipetrain.train(small(model=model, savers={"checkpoint": {"every": "4 steps"}}), out="run")
    trained = model.weight.clone()
    assert not torch.equal(pipetrain.load_model("run", checkpoint="step-00000004").weight, trained)
    assert torch.equal(model.weight, trained)


@pytest.mark.slow
def test_predictions_for_image_files_are_those_of_the_test_pass(run, capsys):
    images, labels = random_images(train=400, valid=50, test=50).test.tensors
    Path("new").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image[0].numpy()).save(f"new/={number:02}.png")
    assert result_of(capsys, "predict", "run", "new", "--out", "out.csv")["rows"] == 50
    table = pd.read_csv("out.csv")
    assert table["name"][3] == "'=03.png"
    probabilities = table[[f"p_{label}" for label in range(10)]].to_numpy()
    loss = -np.log(probabilities[range(50), labels]).mean()
    assert loss == pytest.approx(run.summary["test"]["loss"].item(), rel=1e-4)
    assert list(table["prediction"]) == list(probabilities.argmax(1))


@pytest.mark.slow
def test_predict_takes_an_array_and_refuses_one_of_another_shape(capsys):
    pipetrain.train(small(), out="run")
    pipetrain.train(small())  # The first run's data is now out of reach.
    inputs = points(5, seed=3).tensors[0]
    np.save("good.npy", inputs.double().numpy())
    np.save("bad.npy", np.zeros((5, 7)))
    table = pd.read_csv(io.StringIO(command(capsys, "predict", "run", "good.npy")[1]))
    assert list(table["prediction"]) == pipetrain.load_model("run")(inputs).argmax(1).tolist()
    status, _, errors = command(capsys, "predict", "run", "bad.npy")
    assert (status, "shape [7]" in errors) == (2, True)


@pytest.mark.slow
def test_a_new_table_may_be_saved_differently_from_the_training_one(capsys):
    rows = [f"{('Köln', 'Graz')[number % 2]},{number},{'ab'[number % 2]}" for number in range(40)]
    text = "\n".join(["town,size,kind", *rows])
    Path("old.csv").write_text(text, encoding="utf-8")
    Path("new.csv").write_text(text, encoding="cp1252")
    pipetrain.train(small(data={"use": "table", "path": "old.csv", "target": "kind"}), out="run")
    same = result_of(capsys, "predict", "run", "new.csv", "--set", "data.encoding=cp1252")
    assert same == result_of(capsys, "predict", "run", "old.csv")
    status, _, errors = command(capsys, "predict", "run", "old.csv", "--set", "data.target=size")
    assert (status, "predict cannot make use of it" in errors) == (2, True)


@pytest.mark.slow
def test_each_exported_format_gives_the_models_outputs_at_any_batch_size(run, capsys):
    model, inputs = pipetrain.load_model("run"), torch.randn(5, 1, 16, 16)
    metadata = result_of(capsys, "export", "run")
    assert metadata["classes"] == [str(label) for label in range(10)]
    torch.testing.assert_close(
        safetensors.torch.load_file(metadata["path"]), dict(model.state_dict())
    )

    result_of(capsys, "export", "run", "--out", "model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(inputs), model(inputs))

    result_of(capsys, "export", "run", "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    [output] = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(inputs))


@pytest.mark.slow
def test_an_export_with_no_difference_is_called_exact(run, capsys):
    assert "matches the model exactly" in command(capsys, "export", "run")[1]


class DiffersWhenExported(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + torch.compiler.is_exporting()


def test_an_export_that_differs_from_the_model_is_not_kept():
    pipetrain.train(small(model=DiffersWhenExported(4, 3)), out="run")
    with pytest.raises(pipetrain.RunFailed, match="differs from the trained one"):
        export(TrainedRun.open("run", "last", None), Path("model.pt2"), None)
    assert not Path("model.pt2").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "absent"], "not a run's folder"),
        (["evaluate", "run", "--checkpoint", "bets"], "choose from best, last"),
        (["evaluate", "run", "--split", "val"], "choose from test, train, valid"),
        (["predict", "run", "absent.png"], "does not exist"),
        (["predict", "run", "absent.png", "--out", "answers.xlsx"], "must end in .csv"),
        (["export", "run", "--out", "model.bin"], ".onnx"),
        (["export", "run", "--model", "mian"], 'did you mean "main"'),
    ],
)
def test_mistakes_are_explained(run, capsys, arguments, message):
    status, _, errors = command(capsys, *arguments)
    assert (status, message in errors) == (2, True), errors
