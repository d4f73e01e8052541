"""Raw files, an export's recipe and ONNX Runtime are enough to give `predict`'s answers."""

import csv
import json
from datetime import UTC, datetime
from pathlib import Path

import image_kit
import numpy as np
import onnxruntime
import pytest
import safetensors
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import small

import pipetrain
from pipetrain import InputError
from pipetrain.inference.export import export
from pipetrain.inference.predict import Predictions
from pipetrain.inference.trained_run import TrainedRun

pytestmark = pytest.mark.slow


def exported(pipeline, name):
    pipetrain.train(pipeline, out="run", resume=True)
    export(TrainedRun.open("run", "last", None), Path(name), None)
    return name


def served(pipeline):
    """The model as a function of arrays, its metadata, and its recipe's steps by name."""
    session = onnxruntime.InferenceSession(exported(pipeline, "model.onnx"))
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["pipetrain"])
    steps = {step["step"]: step for step in metadata["recipe"]["steps"]}
    return lambda inputs: session.run(["output"], {"input": np.float32(inputs)})[0], metadata, steps


def predicted(source):
    return list(Predictions(TrainedRun.open("run", "last", None), Path(source), None))


def image_by_recipe(file, steps):
    image = Image.open(file)
    image.draft(None, steps["decode"]["jpeg_draft"])
    image = ImageOps.exif_transpose(image)
    resize, scale, normalize = steps["resize"], steps["scale"], steps["normalize"]
    fit = (resize["width"], resize["height"]), Image.Resampling[resize["method"].upper()]
    if image.mode == "I;16":
        black, white = (scale["deep"]["integer"][key] for key in ("black", "white"))
        values = (np.array(ImageOps.fit(image.convert("F"), *fit))[..., None] - black) / (
            white - black
        )
    else:
        background = Image.new("RGBA", image.size, tuple(steps["flatten_alpha"]["background"]))
        image = Image.alpha_composite(background, image.convert("RGBA"))
        image = ImageOps.fit(image.convert(steps["convert"]["mode"]), *fit)
        values = np.array(image) / scale["divide_by"]
    return ((values - normalize["mean"]) / normalize["std"]).transpose(2, 0, 1)


@pytest.mark.parametrize("is_deep", [False, True])
def test_the_recipe_leads_from_image_files_to_the_predictions(tmp_path, is_deep):
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    root = tmp_path / "photos"
    for number in range(8):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        size = random.integers(20, 200, 2)
        if is_deep:
            pixels, suffix = random.integers(90, 4096, size, np.uint16), "png"
        else:
            pixels = random.integers(256, size=(*size, 3 + number // 4), dtype=np.uint8)
            suffix = ("jpg", "png")[number // 4]
        Image.fromarray(pixels).save(folder / f"{number}.{suffix}", exif=exif)
    model, metadata, steps = served(image_kit.pipeline(root, size=[8, 12]))
    rows = predicted(root)
    scores = model([image_by_recipe(root / row["name"], steps) for row in rows])
    expected = [[row[f"p_{name}"] for name in metadata["classes"]] for row in rows]
    np.testing.assert_allclose(torch.tensor(scores).softmax(1), expected, atol=1e-5)


def row_by_recipe(cells, steps):
    options, row = steps["read"], dict(cells)
    for name, separator in options["decimal"].items():
        row[name] = float(row[name].replace(separator or ".", ".")) if row[name] else None
    for name in steps["split_dates"]["columns"]:
        date = datetime.strptime(row[name], options["date_format"]).replace(tzinfo=UTC)
        parts = {"month": date.month, "weekday": date.weekday(), "hour": date.hour}
        row |= {f"{name} ({part})": str(value) for part, value in parts.items()}
        row[name] = date.timestamp()
    inputs = [
        0
        if row[column["name"]] is None or not column["std"]
        else (row[column["name"]] - column["mean"]) / column["std"]
        for column in steps["standardize"]["columns"]
    ]
    inputs += [row[name] is None for name in steps["flag_missing"]["columns"]]
    for column in steps["one_hot"]["columns"]:
        inputs += [row[column["name"]] == label for label in column["labels"]]
    return inputs


def test_the_recipe_leads_from_a_table_to_the_predictions():
    lines = ["town;size;floor;sold;price"] + [
        f"{('Graz', '', 'Linz')[n % 3]};{f'{n},5' if n % 7 else ''};2;"
        f"{n % 28 + 1}/{n % 12 + 1}/2024 {n % 5};{n * n},25"
        for n in range(40)
    ]
    Path("old.csv").write_text("\n".join(lines))
    Path("new.csv").write_text("\n".join([*lines[:9], "Wien;3,5;7;1/2/2031 23;"]))
    data = {"use": "table", "path": "old.csv", "target": "price", "date_format": "%d/%m/%Y %H"}
    model, metadata, steps = served(small(data=data, loss={"use": "mse"}))
    with Path("new.csv").open() as file:
        outputs = model([row_by_recipe(row, steps) for row in csv.DictReader(file, delimiter=";")])
    assert "output" not in metadata["recipe"]
    expected = [row["prediction"] for row in predicted("new.csv")]
    np.testing.assert_allclose(outputs.ravel(), expected, rtol=1e-4)


def test_a_safetensors_file_has_the_metadata_and_ordinary_permissions():
    file = Path(exported(small(), "model.safetensors"))
    Path("plain").touch()
    assert file.stat().st_mode == Path("plain").stat().st_mode
    with safetensors.safe_open(file, "pt") as opened:
        metadata = json.loads(opened.metadata()["pipetrain"])
    assert (metadata["input_dtype"], metadata["recipe"]["kind"]) == ("float32", "custom")
    assert metadata["task"] == torch.load("run/checkpoints/last.pt").get("task")


class TwoInputs(nn.Linear):
    def forward(self, left, right):
        return super().forward(left + right)


def test_several_inputs_are_named_by_their_keys():
    items = [{"left": torch.ones(4), "right": torch.ones(4), "label": n % 3} for n in range(9)]
    file = exported(small(data={"train": items}, model=TwoInputs(4, 3)), "model.onnx")
    assert [node.name for node in onnxruntime.InferenceSession(file).get_inputs()] == [
        "left",
        "right",
    ]


class Sampling(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + torch.randn_like(inputs))


class SamplingByNumPy(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + np.random.rand())


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        return super().forward(inputs) + self.calls.add_(1)


def test_state_in_a_buffer_is_not_taken_for_randomness():
    program = torch.export.load(exported(small(model=Counting()), "model.pt2")).module()
    inputs = torch.ones(5, 4)
    torch.testing.assert_close(program(inputs), pipetrain.load_model("run")(inputs))


def test_a_model_that_samples_goes_on_sampling():
    program = torch.export.load(exported(small(model=Sampling(4, 3)), "model.pt2")).module()
    assert not program(torch.ones(5, 4)).equal(program(torch.ones(5, 4)))


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        (Sampling, "model.onnx", "draws random numbers"),
        (SamplingByNumPy, "model.pt2", "repeat one draw"),
        (Branching, "model.pt2", r"cannot make a \.pt2"),
    ],
)
def test_a_model_that_a_format_cannot_hold_is_refused_with_the_cause(kind, name, message):
    with pytest.raises(InputError, match=message):
        exported(small(model=kind(4, 3)), name)
    assert not Path(name).exists()


class TimeFirst(nn.Linear):
    def forward(self, steps):
        return super().forward(steps.float().cumsum(0)).mean(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_time_first_batches_are_exported_and_never_misread(dtype):
    sequences = torch.arange(16 * 8 * 4).view(16, 8, 4).remainder(5).to(dtype)
    pipeline = small(
        data={"train": TensorDataset(sequences, torch.arange(16) % 3)},
        loader={"adapter": lambda batch: (batch[0].transpose(0, 1), batch[1])},
        model=TimeFirst(4, 3),
    )
    program = torch.export.load(exported(pipeline, "model.pt2")).module()
    inputs = sequences[:5].transpose(0, 1)
    torch.testing.assert_close(program(inputs), pipetrain.load_model("run")(inputs))
    np.save("new.npy", sequences)
    with pytest.raises(InputError, match="taken for time steps"):
        predicted("new.npy")
