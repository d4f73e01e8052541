"""A run's data and models are always built, and its data read, by the rules that it began with."""

from pathlib import Path

import pytest
from pipeline_kit import command, overlay, write

import pipetrain
from pipetrain.api.reading import LATEST, reading_as
from pipetrain.toolkit import reading_version

PARTS = """
import torch, pipetrain
from pipetrain.toolkit import reading_version
def note():
    with open("versions", "a") as file:
        file.write(str(reading_version()))
class Reader:
    def __call__(self, batch):
        return batch
    def read(self, path):
        note()
        yield ["one"], torch.ones(1, 3)
def data():
    note()
    points = torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3))
    return pipetrain.Data(points, preprocess=Reader())
def model():
    note()
    return torch.nn.Linear(3, 3)
"""


@pytest.mark.slow
def test_every_use_of_a_run_reads_by_its_own_version(capsys):
    write("parts.py", PARTS)
    tables = '[data]\nuse = "./parts.py:data"\n[model]\nuse = "./parts.py:model"'
    pipeline = overlay(f'[run]\nlength = "2 steps"\n{tables}')
    with reading_as({}):  # The attributes of a run from before there were versions.
        pipetrain.train(pipeline, out="old")
    for arguments in (
        ["resume", "old", "--set", "run.length=3 steps"],
        ["evaluate", "old"],
        ["predict", "old", "parts.py"],
        ["export", "old", "--out", "model.safetensors"],
        ["replay", "old", "--step", "1"],
    ):
        Path("versions").unlink()
        status, _, errors = command(capsys, *arguments)
        assert status == 0, errors
        assert set(Path("versions").read_text()) == {"1"}, arguments
    assert reading_version() == LATEST
    assert pipetrain.train("old/pipeline.toml", out="new").attributes["reading_version"] == LATEST
