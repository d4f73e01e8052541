"""The set-up and the checks for the examples in each section of the documentation.

If an example needs files or names, or defines what something must call, give its section a function
here. Up to `yield` it prepares, and after that it uses and checks the result.
"""

import runpy
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from chat_kit import tiny_chat_model
from example_kit import ROOT, examples_on
from PIL import Image
from pipeline_kit import write
from search_kit import Here
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import events, points, small

import pipetrain

SECTIONS = {}
PIPELINE = """
    drop = ["reporters.progress"]
    run.length = "4 epochs"
    data = { use = "vision.folder", root = "photos", size = 16 }
    split.valid = 0.2
    model = { use = "mlp", hidden = [8] }
    loss.use = "cross_entropy"
    optimizer = { use = "adam", lr = 0.01 }
"""


def section(page, *headings):
    def register(function):
        SECTIONS.update({(page, heading): contextmanager(function) for heading in headings})

    return register


@section("README.md", "A pipeline")
def _(reader):
    shutil.rmtree("runs/first")
    write("pipeline.toml", examples_on(ROOT / "README.md")[1].text)
    yield
    assert pipetrain.open_run("runs/first").summary["valid"]["accuracy"].max() == 1


@section("docs/arrays.md", "Arrays")
def _(reader):
    (x, y), (x_val, y_val) = points(20).tensors, points(9, seed=1).tensors
    reader.names |= {"x": x, "y": y, "x_val": x_val, "y_val": y_val}
    yield


@section("docs/images.md", "Fine-tuning")
def _(reader):
    pytest.importorskip("timm")
    model = {"use": "vision.timm", "name": "test_resnet.r160_in1k", "pretrained": False}
    reader.settings = {f"model.{key}": value for key, value in model.items()} | {"data.size": 32}
    yield


@section("docs/pipelines.md", "Components inside options")
def _(reader):
    code = """
        from torch import nn
        def Student(backbone: nn.Module, teacher: nn.Module):
            return nn.Sequential(backbone)
    """
    write("net.py", code)
    reader.settings = {"models.teacher": {"use": "mlp"}, "step.models": ["student"]}
    yield


@section("docs/pipelines.md", "Local code")
def _(reader):
    yield
    model, loss = {"use": reader.names["Net"]}, {"use": reader.names["scaled_l1"], "scale": 2.0}
    inputs = points(20).tensors[0]
    pipetrain.train(small(data={"train": TensorDataset(inputs, inputs)}, model=model, loss=loss))


@section("docs/pipelines.md", "Extending another pipeline")
def _(reader):
    base = PIPELINE.replace('drop = ["reporters.progress"]', 'schedule.use = "cosine"')
    write("base.toml", base)
    yield
    assert list(reader.run.train["lr"]) == pytest.approx([3e-4] * 2)


@section("docs/pipelines.md", "From Python")
def _(reader):
    reader.names |= {"net": nn.Linear(4, 3), "dataset": points(20)}
    yield


@section("docs/replay.md", "Replaying a step")
def _(reader):
    changes = {"run.length": "580 steps", "run.validate_every": "never", "loader.batch_size": 2}
    pipetrain.train(
        "pipeline.toml",
        overrides=changes | {"savers.checkpoint.every": "570 steps"},
        out="runs/fashion",
    )
    yield
    assert Path("runs/fashion/images/replay-00000580.png").exists()


@section("docs/reporters.md", "Image grids")
def _(reader):
    yield

    class Drawing(reader.names["Generator"], nn.Linear):
        def forward(self, noise):
            return super().forward(noise).view(-1, 1, 2, 2)

    data = {"train": TensorDataset(torch.rand(8, 64), torch.rand(8, 1, 2, 2))}
    grid = {"use": "vision.grid", "show": "samples", "every": "1 step"}
    tables = small(data=data, model=Drawing(64, 4), loss={"use": "mse"}, reporters={"grid": grid})
    assert list(pipetrain.train(tables).folder.glob("images/samples-*.png"))


@section("docs/resume.md", "Changing options")
def _(reader):
    yield
    assert pipetrain.open_run("runs/first").train["epoch"].max() == 20


@section("docs/splits.md", "Groups")
def _(reader):
    inputs, labels = points(40).tensors
    np.savez("visits.npz", x=inputs, y=labels, patient=np.arange(40) // 2)
    reader.settings = {"data": {"use": "arrays", "path": "visits.npz"}}
    yield


@section("docs/splits.md", "Time")
def _(reader):
    inputs, labels = points(40).tensors
    np.savez("sales.npz", x=inputs, y=labels, sold=np.arange(40) // 2)
    reader.settings = {"data": {"use": "arrays", "path": "sales.npz"}}
    yield


@section("docs/splits.md", "Folds")
def _(reader):
    reader.settings = {"drop": ["split.valid"]}
    yield


@section("docs/sweeps.md", "Cross-validating a table")
def _(reader):
    rows = pd.DataFrame({"x": np.arange(40) % 7, "patient": np.arange(40) // 2})
    rows.assign(outcome=np.where(rows["x"] > 3, "ill", "well")).to_csv("visits.csv", index=False)
    write("pipeline.toml", PIPELINE.replace("split.valid = 0.2", "").replace("4 epochs", "1 epoch"))
    yield
    assert len(list(Path("sweeps/folds/trials").iterdir())) == 15
    write("pipeline.toml", PIPELINE)


@section("docs/sweeps.md", "On a Slurm cluster")
def _(reader):
    shutil.copytree("sweeps/search", "sweeps/cluster")  # So that nothing is left to train.
    write("search.toml", Path("search.toml").read_text().replace("trials = 9", "trials = 10"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shutil.which", str)
        patch.setattr("pipetrain.sweeps.slurm.SlurmExecutor", Here)
        yield


@section("docs/tables.md", "Tables")
def _(reader):
    shutil.copy("pipelines/flats.csv", ".")
    reader.settings = {"loss.use": "mse"}
    yield


@section("docs/tables.md", "In your own code")
def _(reader):
    pytest.importorskip("openpyxl")
    pd.DataFrame({"review": ["Good", "Bad"], "stars": [5, 1]}).to_excel("reviews.xlsx", index=False)
    write("new.csv", "stars\n4\nmany\n")
    yield
    assert list(reader.names["table"]["stars"]) == [5, 1]
    assert list(reader.names["new"].attrs["problems"]) == [3]


@section("docs/tasks.md", "A task of your own")
def _(reader):
    yield
    tables = small(task={"use": reader.names["Grades"]}, model={"use": "mlp"})
    tables["loss"] = lambda output, target: (output.flatten() - target).square().mean()
    run = pipetrain.train(tables)
    inputs, targets = tables["data"]["valid"].tensors
    output = pipetrain.load_model(run.folder, overrides={"task.use": reader.names["Grades"]})(
        inputs
    )
    answers = [row["prediction"] for row in reader.names["Grades"]().predictions(output, 21)]
    exact = np.mean(np.array(answers) == targets.numpy())
    assert run.summary["valid"]["exact"].item() == pytest.approx(exact)


@section("docs/training.md", "From Python")
def _(reader):
    shutil.rmtree("runs/first")
    yield
    assert reader.names["run"].summary["valid"]["accuracy"].iloc[-1] > 0.9


@section("docs/training.md", "Several models, losses and optimizers")
def _(reader):
    head = {"use": "torch.nn:Linear", "in_features": 1, "out_features": 1}
    reader.settings = {
        "drop": ["model", "loss", "optimizer"],
        "data": {"use": "random_table", "task": "regression"},
        "models": {"encoder": head | {"in_features": 10}, "decoder": head},
    }
    yield
    assert {"loss_total", "lr_head", "lr_body"} <= set(reader.run.train)


@section("docs/training.md", "Parameter groups")
def _(reader):
    layers = {"backbone": nn.Sequential(nn.Flatten(), nn.LazyLinear(2)), "norm": nn.LayerNorm(2)}
    reader.settings = {"model": nn.Sequential()}
    for name, layer in layers.items():
        reader.settings["model"].add_module(name, layer)
    yield


@section("docs/training.md", "Schedules")
def _(reader):
    yield
    schedule = {"use": reader.names["StopWhenSure"], "accuracy": 0.7}
    run = pipetrain.train(small(run={"length": "99 epochs"}, schedule=schedule))
    assert events(run, "stop") == [{"reason": "it is accurate enough"}]
    assert run.train["largest_logit"].notna().all()


@section("docs/using.md", "Predict")
def _(reader):
    yield
    answers = pd.read_csv("answers.csv")
    assert list(answers["prediction"]) == [name.partition("/")[0] for name in answers["name"]]
    assert len(answers) == 26


@section("docs/using.md", "Export")
def _(reader):
    batch = np.ones((5, 3, 16, 16), np.float32)
    reader.names |= {"onnxruntime": pytest.importorskip("onnxruntime"), "batch": batch}
    yield
    expected = pipetrain.load_model("runs/first")(torch.from_numpy(batch)).detach()
    np.testing.assert_allclose(reader.names["scores"], expected, rtol=1e-3)


@section("docs/labelled-photos.md", "A table of labels")
def _(reader):
    yield
    assert len(pd.read_csv("labels.csv")) == 48


@section("docs/labelled-photos.md", "Masks")
def _(reader):
    pytest.importorskip("segmentation_models_pytorch")
    reader.settings = {"model.pretrained": False, "model.encoder": "test_resnet"}
    yield
    assert Image.open("predicted/07.png").size == (64, 48)
    assert list(Path("runs/masks/images").glob("outputs-valid-*.png"))


@section("plugins/pipetrain-detection/README.md", "pipetrain-detection", "Your own boxes")
def _(reader):
    pytest.importorskip("pipetrain_detection")
    reader.settings = {"model.pretrained": False, "model.encoder": "test_resnet"}
    yield
    assert list(pd.read_csv("boxes.csv"))[:3] == ["name", "prediction", "confidence"]


@section("plugins/pipetrain-detection/README.md", "The detectors")
def _(reader):
    reader.settings = {
        "data": {"use": "detection.boxes", "root": "pipelines/shapes/images", "size": 32},
        "split": {"subset": 4, "valid": 2},
        "model.pretrained": False,
    }
    yield
    assert "map50" in reader.run.summary["valid"]


@section("plugins/pipetrain-lm/README.md", "Train a model on a text")
def _(reader):
    pytest.importorskip("pipetrain_lm")
    write("data/shakespeare.txt", "ROMEO:\nIs the day so young?\n" * 30)
    reader.settings = {"data.path": "data/shakespeare.txt", "model.layers": 1}
    yield
    assert reader.run.train["tokens"].sum() > 0


@section("plugins/pipetrain-lm/README.md", "Tune a pretrained model on chats")
def _(reader):
    reader.settings = {"model.name": str(tiny_chat_model(Path("base").resolve()))}
    yield
    assert list(Path("runs/bakery/texts").iterdir())


@section("plugins/pipetrain-lm/README.md", "Use the tuned model elsewhere")
def _(reader):
    yield
    tokens = torch.tensor([[5, 6, 7]])
    models = (
        reader.names["with_adapter"],
        reader.names["merged"],
        pipetrain.load_model("runs/bakery").model,
    )
    first, *others = (model(input_ids=tokens).logits for model in models)
    torch.testing.assert_close(others, [first, first])
    base = type(models[1]).from_pretrained("base")
    assert not torch.allclose(base(input_ids=tokens).logits, first, atol=1e-4)


@section("plugins/pipetrain-lightning/README.md", "pipetrain-lightning", "From Python")
def _(reader):
    pytest.importorskip("pipetrain_lightning")
    example = runpy.run_path("plugins/pipetrain-lightning/pipelines/spirals.py")
    reader.names |= {name: example[name] for name in ("Classifier", "Spirals")}
    yield
    assert Path("runs/spirals/checkpoints/best.pt").exists()


@section("plugins/pipetrain-gan/README.md", "pipetrain-gan")
def _(reader):
    pytest.importorskip("pipetrain_gan")
    # torchvision downloads nothing if the files are there.
    (raw := Path("data/FashionMNIST/raw")).mkdir(parents=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 4, 28, 28) + bytes(range(4)) * 784
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 4) + bytes(4))
    reader.settings = {"data.root": "data"}
    yield
    assert "loss_discriminator" in pipetrain.open_run("runs/gan").train


@section("plugins/pipetrain-tensorboard/README.md", "pipetrain-tensorboard", "Options")
def _(reader):
    pytest.importorskip("pipetrain_tensorboard")
    yield
    assert list(Path("runs").rglob("events.out.tfevents.*"))


@section("docs/tutorial.md", "Use the model")
def _(reader):
    yield
    prices, predicted = pd.read_csv("pipelines/flats.csv")["price"], pd.read_csv("prices.csv")
    assert prices.corr(predicted["prediction"]) > 0.8


def own_code(index, name):
    return write(name, examples_on(ROOT / "docs/own-code.md")[index].text)


@section("docs/own-code.md", "Your own dataset and model")
def _(reader):
    own_code(0, "mine.py")
    yield
    assert reader.run.summary["valid"]["size"].item() == 400
    data, model = {"use": reader.names["load"], "count": 20}, {"use": reader.names["network"]}
    pipetrain.train(small(data=data, model=model))


@section("docs/own-code.md", "Coming from a plain loop")
def _(reader):
    train, valid = (torch.utils.data.DataLoader(points(20, seed=seed), 5) for seed in (0, 1))
    reader.names |= {"train_loader": train, "valid_loader": valid, "model": nn.Linear(4, 3)}
    yield
    assert len(reader.names["run"].train) == 12
