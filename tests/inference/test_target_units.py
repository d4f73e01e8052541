"""`load_model` and every export give the numbers that `predict` gives."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from image_kit import write_images
from photo_kit import predicted
from pipeline_kit import write
from record_kit import as_json, command

import pipetrain
from pipetrain.inference.inputs import read_inputs
from pipetrain.inference.trained_run import TrainedRun

PARTS = """
import pipetrain, torch
from torch import nn
from torch.utils.data import TensorDataset

class Scaled:
    def __call__(self, batch):
        if batch.target is None:
            return batch
        return batch._replace(target=(batch.target - torch.tensor([900.0, -4])) / 50)
    def restore(self, output):
        return output * 50 + torch.tensor([900.0, -4])

class Logged:
    def __call__(self, batch):
        return batch if batch.target is None else batch._replace(target=batch.target.log())
    def restore(self, output):
        return output.exp()

def data(preprocess: str = ""):
    inputs = torch.rand(16, 2, generator=torch.Generator().manual_seed(0))
    made = globals()[preprocess]() if preprocess else None
    return pipetrain.Data(TensorDataset(inputs, inputs * 0.8 + 0.1), preprocess=made)

class Unscaled(Scaled):
    def __call__(self, batch):
        return batch

def by_name():
    return pipetrain.Data([(x, {"y": x}) for x in torch.eye(2)], preprocess=Unscaled())

def named_loss(output, target):
    return (output - target["y"]).square().mean()

class Net(nn.Module):
    def __init__(self, data: pipetrain.DataInfo, ending: str = ""):
        super().__init__()
        self.last, self.ending = nn.Linear(data.input_shape[0], data.output_size), ending
        nn.init.constant_(self.last.bias, 5 if ending == "relu" else 0)
    def forward(self, x):
        if self.ending == "dict":
            return {"out": self.last(x), "twice": 2 * x}
        return self.last(x).relu() if self.ending else self.last(x)
"""
HALF_PARTS = """
import pipetrain, torch

class Years:
    def __call__(self, batch):
        return batch if batch.target is None else batch._replace(target=(batch.target - 2003) / 3)
    def restore(self, output):
        return output * 3 + 2003

def data():
    inputs = torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
    splits = (torch.utils.data.TensorDataset(x, x * 3 + 2003) for x in inputs.split(32))
    return pipetrain.Data(*splits, preprocess=Years())

def net(dtype: str):
    return torch.nn.Linear(1, 1, dtype=getattr(torch, dtype))

def error(output, target):
    return (output - target).abs().mean()
"""
CUSTOM_MODEL = {"use": "./parts.py:Net"}


def train(data, model=CUSTOM_MODEL, loss="mse", **tables):
    write("parts.py", PARTS)
    tables = {"run": {"length": "2 steps"}, "drop": ["reporters.progress"]} | tables
    tables |= {"data": data, "loss": {"use": loss}, "optimizer": {"use": "adam"}}
    pipetrain.train(tables | ({"model": model} if model else {}), out="run")


def table():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(24, 2)), columns=["a", "b"])
    rows.assign(y=5000 + 1000 * rows.a).to_csv("rows.csv", index=False)
    return {"use": "table", "path": "rows.csv", "target": "y"}, "rows.csv"


def arrays():
    inputs = np.random.default_rng(0).normal(size=(24, 3)).astype("f4")
    np.savez("a.npz", x=inputs, y=300 + 20 * inputs[:, 0])
    np.save("new.npy", inputs[:5])
    return {"use": "arrays", "path": "a.npz"}, "new.npy"


def photos():
    files = [f"{number}.png" for number in range(12)]
    write_images(Path("photos"), *files)
    pd.DataFrame({"file": files, "age": np.arange(12) * 3.7 + 20}).to_csv("ages.csv", index=False)
    data = {"use": "vision.labelled", "root": "photos", "labels": "ages.csv", "file": "file"}
    return data | {"target": "age", "size": 8, "cache": "cache"}, "photos"


def custom_data(preprocess=""):
    np.save("new.npy", np.random.default_rng(0).random((5, 2), "f4"))
    return {"use": "./parts.py:data", "preprocess": preprocess}, "new.npy"


def inputs_and_answers(capsys, source):
    trained = TrainedRun.open("run", "last", None)
    trained.build_model(None)
    names, stored, *_ = next(read_inputs(Path(source), trained))
    batch = pipetrain.Batch(stored, None, len(names))
    batch = (trained.builder.view.data.preprocess or (lambda unchanged: unchanged))(batch)
    rows = pd.DataFrame(predicted(capsys, "run", source, "--checkpoint", "last"))
    return batch.input, rows.filter(like="prediction").astype(float).to_numpy()[: len(names)]


def assert_same(output, answers):
    output = output["out"] if isinstance(output, dict) else output
    output = output.detach().numpy() if isinstance(output, torch.Tensor) else output
    np.testing.assert_allclose(output.reshape(answers.shape), answers, rtol=1e-4, atol=1e-4)


def export(capsys, out):
    return as_json(capsys, "export", "run", "--out", out, "--checkpoint", "last")


def from_weights(capsys):
    export(capsys, "model.safetensors")
    plain = TrainedRun.open("run", "last", None).build_model(None)
    plain.load_state_dict(safetensors.torch.load_file("model.safetensors"))
    return plain


@pytest.mark.parametrize(
    ("source", "model"),
    [
        (table, CUSTOM_MODEL),
        (table, CUSTOM_MODEL | {"ending": "dict"}),
        (table, {"use": "tabm"}),
        (arrays, {"use": "mlp"}),
        (photos, {"use": "cnn"}),
        (lambda: custom_data("Scaled"), CUSTOM_MODEL),
    ],
)
@pytest.mark.slow
def test_a_scaled_target_comes_back_in_its_units(source, model, capsys):
    data, new = source()
    train(data, model)
    inputs, answers = inputs_and_answers(capsys, new)
    assert source is arrays or np.abs(answers).max() > 20
    assert_same(pipetrain.load_model("run", checkpoint="last")(inputs), answers)
    assert_same(from_weights(capsys)(inputs), answers)
    with safetensors.safe_open("model.safetensors", "pt") as file:
        metadata = json.loads(file.metadata()["pipetrain"])
    assert metadata["output"] is None
    assert "output" not in metadata["recipe"]


@pytest.mark.slow
def test_traced_formats_answer_in_the_targets_units(capsys):
    import onnxruntime

    data, new = table()
    train(data)
    inputs, answers = inputs_and_answers(capsys, new)
    export(capsys, "model.pt2")
    assert_same(torch.export.load("model.pt2").module()(inputs), answers)
    export(capsys, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    assert_same(session.run(["output"], {"input": inputs.numpy()})[0], answers)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_models_answers_have_the_score_on_record(dtype, capsys):
    write("half.py", HALF_PARTS)
    metrics = {"mae": {"use": "mae"}, "own": {"use": "./half.py:error"}}
    train({"use": "./half.py:data"}, {"use": "./half.py:net", "dtype": dtype}, metrics=metrics)
    inputs = torch.randn(64, 1, generator=torch.Generator().manual_seed(0))[32:]
    np.save("new.npy", inputs)
    _, answers = inputs_and_answers(capsys, "new.npy")
    error = np.abs(answers - (inputs * 3 + 2003).numpy()).mean()
    recorded = pipetrain.open_run("run").summary["valid"].iloc[-1]
    assert [recorded["mae"], recorded["own"]] == pytest.approx([error, error], abs=1e-3)
    loaded = pipetrain.load_model("run")(inputs.to(getattr(torch, dtype)))
    np.testing.assert_allclose(loaded.detach(), answers, atol=1e-3)


def test_the_loaded_model_keeps_its_class_and_survives_a_copy(capsys):
    data, new = table()
    train(data)
    inputs, answers = inputs_and_answers(capsys, new)
    model = pipetrain.load_model("run", checkpoint="last")
    assert (type(model).__name__, list(model.state_dict())) == ("Net", ["last.weight", "last.bias"])
    assert_same(copy.deepcopy(model)(inputs), answers)
    assert_same(pickle.loads(pickle.dumps(model))(inputs), answers)


@pytest.mark.parametrize(("preprocess", "ending"), [("Logged", ""), ("Scaled", "relu")])
def test_weights_that_cannot_hold_the_scaling_are_refused(preprocess, ending, capsys):
    data, new = custom_data(preprocess)
    train(data, CUSTOM_MODEL | {"ending": ending}, task={"strict": False})
    inputs, answers = inputs_and_answers(capsys, new)
    assert_same(pipetrain.load_model("run", checkpoint="last")(inputs), answers)
    assert ".pt2 or .onnx" in command(capsys, "export", "run", status=2)
    assert not Path("run/model.safetensors").exists()


def test_restore_is_applied_without_a_task_too(capsys):
    new = custom_data()[1]
    model = {"use": "torch.nn:Linear", "in_features": 2, "out_features": 2}
    train({"use": "./parts.py:by_name"}, model, "./parts.py:named_loss")
    assert pipetrain.open_run("run").attributes["task"]["use"] == "none"
    inputs, answers = inputs_and_answers(capsys, new)
    assert answers.max() > 800
    assert_same(pipetrain.load_model("run", checkpoint="last")(inputs), answers)


def test_the_sigmoid_of_a_regression_on_logits_is_applied(capsys):
    data, new = custom_data()
    train(data, loss="bce", task={"use": "regression"})
    inputs, answers = inputs_and_answers(capsys, new)
    plain = from_weights(capsys)
    assert_same(plain(inputs).sigmoid(), answers)
    assert_same(pipetrain.load_model("run", checkpoint="last")(inputs), answers)
    assert "gives logits" in command(capsys, "export", "run")


def test_an_encoders_output_is_not_scaled(capsys):
    linear = {"use": "torch.nn:Linear", "in_features": 2}
    models = {"encoder": linear | {"out_features": 2}, "head": linear | {"out_features": 1}}
    train(table()[0], None, models=models)
    inputs, answers = inputs_and_answers(capsys, "rows.csv")
    encoder, head = (pipetrain.load_model("run", checkpoint="last", model=name) for name in models)
    assert_same(head(encoder(inputs)), answers)
    rows = predicted(capsys, "run", "rows.csv", "--model", "encoder", "--checkpoint", "last")
    assert_same(encoder(inputs), pd.DataFrame(rows).drop(columns="name").astype(float).to_numpy())


def test_a_loaded_model_trains_on_and_still_answers_in_the_targets_units():
    x = np.random.default_rng(0).normal(size=40)
    for name, shift in (("first", 900), ("second", 5000)):
        pd.DataFrame({"x": x, "y": 50 * x + shift}).to_csv(f"{name}.csv", index=False)
    inputs = torch.tensor((x - x.mean()) / x.std()).float()[:, None]
    train({"use": "table", "path": "first.csv", "target": "y"})
    model = pipetrain.load_model("run")
    before = model(inputs).detach()
    again = {"run": {"length": "1 step"}, "model": model, "loss": {"use": "mse"}}
    again |= {"data": {"use": "table", "path": "second.csv", "target": "y"}}
    with pytest.raises(pipetrain.InputError, match="nothing_like_it"):
        pipetrain.train(again | {"optimizer": {"use": "sgd", "lr": 0, "params": "nothing_like_it"}})
    torch.testing.assert_close(model(inputs), before)

    run = pipetrain.train(again | {"optimizer": {"use": "sgd", "lr": 0}})
    standardised = (before[:, 0].numpy() - (50 * x + 900)) / (50 * x.std())
    assert run.train["loss"][0] == pytest.approx(np.mean(standardised**2), rel=1e-4)
    for loaded in (model, pipetrain.load_model(run.folder)):
        torch.testing.assert_close(loaded(inputs), before + 4100)
