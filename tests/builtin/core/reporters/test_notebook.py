import base64
import io

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from PIL import Image

import pipetrain
from pipetrain.builtin.core.reporters.notebook import Buckets

PIPELINE = {
    "run": {"length": "10 steps", "device": "cpu"},
    "data": {"use": "random_images", "train": 30, "valid": 7, "test": 7, "size": 8},
    "loader": {"batch_size": 8},
    "model": {"use": "mlp", "hidden": [5]},
    "loss": {"use": "cross_entropy"},
    "optimizer": {"use": "adam"},
}


@pytest.mark.slow
def test_a_real_kernel_shows_one_picture_that_is_updated_in_place(tmp_path):
    cells = [
        f"import pipetrain\nrun = pipetrain.train({PIPELINE}, out='$a_{{$')",
        "run = pipetrain.resume(run.folder, overrides={'run.length': '20 steps'})",
        "print(*run.last_batch.output.shape)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in cells])
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    for cell, step in zip(notebook.cells, (10, 20), strict=False):
        (shown,) = [output.data for output in cell.outputs if output.get("name") != "stderr"]
        # The picture was first drawn after one epoch, so this is an update.
        assert f"step {step}  finished" in shown["text/plain"]
        assert "data wait" in shown["text/plain"]
        assert "test " in shown["text/plain"]
        picture = Image.open(io.BytesIO(base64.b64decode(shown["image/png"]))).convert("RGB")
        assert len(picture.getcolors(2**24)) > 100
    assert notebook.cells[2].outputs[0].text == "6 10\n"


def test_the_last_batch_is_that_of_the_last_training_step(tmp_path):
    run = pipetrain.train(PIPELINE, out=tmp_path)
    inputs, target, output = run.last_batch
    assert inputs.shape == (8, 1, 8, 8)
    assert torch.nn.functional.cross_entropy(output, target) == run.train["loss"].iloc[-1]
    assert pipetrain.open_run(tmp_path).last_batch is None


def test_a_long_curve_is_downsampled_to_exact_means_and_keeps_its_spike():
    rows = np.zeros(6400, [("step", "i8"), ("loss", "f4"), ("t_data", "f8"), ("t_batch", "f8")])
    rows["step"], rows["loss"] = np.arange(1, 6401), np.random.default_rng(0).random(6400)
    rows["loss"][77] = 50
    buckets = Buckets()
    for block in np.array_split(rows, 37):
        buckets.add(block)
    points, expected = buckets.points(), rows["loss"].reshape(400, 16)
    np.testing.assert_allclose(points["loss"], expected.mean(1), rtol=1e-6)
    np.testing.assert_array_equal(points["high"], expected.max(1))
