"""`predict` gives every head of an output, and the classes' names as they were written."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from photo_kit import output_of
from pipeline_kit import command
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import points, small

import pipetrain
from pipetrain.analysis.output import tables
from pipetrain.cli.predictions_csv import write_csv

INPUTS = np.arange(20, dtype="f4").reshape(5, 4) / 10


class Heads(nn.Linear):
    def __init__(self, form):
        super().__init__(4, 3)
        self.form = form

    def forward(self, x):
        scores = super().forward(x)
        if self.form == "tuple":
            return scores, x[:, 1], x[:, 2:]
        if self.form == "dict":
            return {"more": {"a": x[:, :1]}, "logits": scores, "confidence": x[:, 3]}
        if self.form == "layers first":  # As many layers as a batch has samples.
            return {"logits": scores, "state": torch.stack([x[:, 0], x[:, 1]])}
        if self.form == "fixed":
            return {"logits": scores, "prior": torch.tensor([7.0, 8.0])}
        return {"logits": scores, "mean": x.mean(), "wide": x[:, :1].expand(-1, 10_001)}


def first_part(output, target):
    scores = output[0] if isinstance(output, tuple) else output["logits"]
    return nn.functional.cross_entropy(scores, target)


def answers(capsys, form):
    given = {"data": {"train": points(4)}, "loader": {"batch_size": 2}}
    pipetrain.train(small(model=Heads(form), loss=first_part, **given), out="run")
    np.save("x.npy", INPUTS)
    found = pd.read_csv(io.StringIO(output_of(capsys, "predict", "run", "x.npy")))
    return found.drop(columns=["name", "prediction", "confidence", "p_0", "p_1", "p_2"])


@pytest.mark.parametrize(
    ("form", "columns", "expected"),
    [
        ("tuple", ["output_1", "output_2_0", "output_2_1"], INPUTS[:, 1:]),
        ("dict", ["more_a", "output_confidence"], INPUTS[:, [0, 3]]),
        ("layers first", ["state_0", "state_1"], INPUTS[:, :2]),
        ("fixed", ["prior_0", "prior_1"], [[7, 8]] * 5),
    ],
)
def test_each_head_gets_columns(form, columns, expected, capsys):
    found = answers(capsys, form)
    assert list(found) == columns
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_mean_over_the_batch_is_each_samples_own_and_a_wide_head_is_one_cell(capsys):
    found = answers(capsys, "other")
    np.testing.assert_allclose(found["mean"], INPUTS.mean(1), rtol=1e-6)
    assert json.loads(found.wide[3]) == [INPUTS[3, 0]] * 10_001


class MaskAndDepth(nn.Conv2d):
    def forward(self, x):
        return {"logits": super().forward(x), "depth/m": x[:, 0] * 2}


def test_beside_a_mask_each_head_gets_a_file(capsys):
    images = torch.rand(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    data = {"train": TensorDataset(images, (images[:, 0] > 0.5).long())}
    pipetrain.train(small(data=data, model=MaskAndDepth(3, 2, 1), loss=first_part), out="run")
    np.save("x.npy", images)
    output_of(capsys, "predict", "run", "x.npy", "--out", "out")
    assert Path("out/2.png").exists()
    np.testing.assert_array_equal(np.load("out/2.depth_m.npy"), images[2, 0] * 2)


def test_a_column_that_only_later_rows_have_keeps_the_cells_in_place():
    rows = [{"name": "a", "x": 1}, {"name": "b", "problem": "bad"}, {"name": "c", "y": 3, "x": 2}]
    write_csv(rows, text := io.StringIO(), list)
    assert text.getvalue() == "name,x,problem,y\na,1,,\nb,,bad,\nc,2,,3\n"


@pytest.mark.slow
def test_class_names_come_back_as_written(capsys):
    names = ["+", "-", "-1", "007", "7", "NA", "a;b", "two words", "+ve", "-ve", "=x"]
    rows = pd.DataFrame({"kind": list("abcdefghijk") * 4, "y": names * 4})
    rows.to_csv("rows.csv", index=False)
    given = {"data": {"use": "table", "path": "rows.csv", "target": "y", "valid": "rows.csv"}}
    given |= {"run": {"length": "10 epochs"}, "optimizer": {"use": "adam", "lr": 0.1}}
    pipetrain.train(small(**given) | {"model": {"use": "mlp", "hidden": []}}, out="run")
    as_json = output_of(capsys, "predict", "run", "rows.csv", "--json")
    assert [row["prediction"] for row in as_json] == names * 4
    _, out, err = command(capsys, "predict", "run", "rows.csv")
    found = list(csv.DictReader(io.StringIO(out)))
    assert [row["prediction"] for row in found] == [*names[:-1], "'=x"] * 4
    assert "'=x'" in err
    assert "--json" in err
    assert {f"p_{name}" for name in names} <= set(found[0])


def test_exported_records_escape_formulas_as_predictions_do():
    tables.write_csv({"name": np.array(["-", "-1", "=x"], object)}, file := io.BytesIO())
    assert file.getvalue().decode().replace('"', "").split() == ["name", "-", "-1", "'=x"]
