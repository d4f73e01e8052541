"""What a prediction imports, how a task writes its files, and what its errors advise."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pipeline_kit import command, overlay, write

import pipetrain
from pipetrain.inference.predict import Predictions
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.testing import simulated_gpu

PARTS = """
import pipetrain, torch

class Shift:
    def __call__(self, batch):
        return batch._replace(input=batch.input + torch.ones(2))

class Shifting(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, inputs):
        return super().forward(inputs + torch.ones(2))

def points(*, shift: bool):
    dataset = torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2))
    return pipetrain.Data(dataset, preprocess=Shift() if shift else None)

def grids():
    inputs = torch.rand(4, 3, 5, 6, generator=torch.Generator().manual_seed(0))
    return pipetrain.Data(torch.utils.data.TensorDataset(inputs, inputs.argmax(1)))

def convolution():
    return torch.nn.Conv2d(3, 3, 1)

class Grids(pipetrain.Task):
    def prediction_arrays(self, output, size):
        return output.argmax(1)

class GridsAsText(Grids):
    def answer_file(self, answer, source, data):
        text = f"{source.name} {data.input_shape} {answer.tolist()}"
        return pipetrain.AnswerFile(".txt", text.encode(), note="It is text.")
"""

IMPORTS = """
import json, sys
import pipetrain
from pipetrain.cli import main

def imported_after(call):
    try:
        call()
    except SystemExit as stop:
        assert not stop.code
    return [name for name in sys.modules if name.startswith("pipetrain.")]

json.dump(imported_after(lambda: CALL), open("modules.json", "w"))
"""


def train(**overrides):
    write("parts.py", PARTS)
    pipetrain.train(overlay('[run]\nlength = "1 step"'), out="run", overrides=overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "main(['predict', 'run', 'new.npy'])",
        "main(['export', 'run', '--out', 'model.pt2'])",
        "pipetrain.load_model('run')",
    ],
)
def test_using_a_model_imports_nothing_of_training(call):
    train(data={"use": "./parts.py:points", "shift": True})
    np.save("new.npy", np.eye(2, dtype=np.float32))
    subprocess.run([sys.executable, "-c", IMPORTS.replace("CALL", call)], check=True)
    modules = json.loads(Path("modules.json").read_text())
    assert "pipetrain.inference.trained_run" in modules
    assert [name for name in modules if name.startswith("pipetrain.training")] == []


@pytest.mark.parametrize("culprit", ["preprocessor", "model"])
def test_a_cpu_tensor_on_a_gpu_gets_the_advice_that_training_gives(culprit):
    model = {"model": {"use": "./parts.py:Shifting"}} if culprit == "model" else {}
    train(data={"use": "./parts.py:points", "shift": culprit == "preprocessor"}, **model)
    np.save("new.npy", np.eye(2, dtype=np.float32))
    with simulated_gpu(), pytest.raises(RuntimeError, match="same device") as raised:
        list(Predictions(TrainedRun.open("run", None, ["run.device=cuda"]), Path("new.npy"), None))
    assert ["Move your own tensors" in note for note in raised.value.__notes__] == [True]


def predicted_grids(capsys, task):
    """Gives the classes that the model predicts, and what the command printed."""
    parts = {"data": "grids", "model": "convolution", "task": task}
    train(**{key: {"use": f"./parts.py:{name}"} for key, name in parts.items()})
    inputs = torch.rand(2, 3, 5, 6)
    np.save("new.npy", inputs.numpy())
    status, *printed = command(capsys, "predict", "run", "new.npy", "--out", "answers")
    assert status == 0
    return pipetrain.load_model("run")(inputs).argmax(1).tolist(), "".join(printed)


def test_a_task_chooses_the_format_of_its_files_and_its_note_is_printed_once(capsys):
    classes, printed = predicted_grids(capsys, "GridsAsText")
    written = {file.name: file.read_text() for file in Path("answers").glob("[01].*")}
    assert written == {f"{row}.txt": f"new.npy (3, 5, 6) {classes[row]}" for row in range(2)}
    assert printed.count("It is text.") == printed.count("For 2 of the files: It is text.") == 1


def test_the_masks_of_a_task_that_chooses_no_format_are_pngs(capsys):
    classes, _ = predicted_grids(capsys, "Grids")
    for row in range(2):
        with Image.open(f"answers/{row}.png") as mask:
            assert np.asarray(mask).tolist() == classes[row]
