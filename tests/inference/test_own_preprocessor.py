"""A preprocessor of the user's own has, in `predict`, the arguments that it had in training."""

from pathlib import Path

import pytest
import torch
from pipeline_kit import overlay, write

import pipetrain
from pipetrain.inference.trained_run import TrainedRun

PARTS = """
import pathlib, torch, pipetrain
class Scale:
    def __init__(self, factor=1.0, then=None):
        self._double, self.then = 2 * factor, then
    def fit(self, batches):
        self.mean = torch.cat([batch.input for batch in batches]).mean(0)
    def __call__(self, batch):
        inputs = (batch.input - self.mean) * self._double
        return batch._replace(input=self.then(inputs) if self.then else inputs)
    def state_dict(self):
        return {"mean": self.mean}
    def load_state_dict(self, state):
        self.mean = state["mean"]
def data():
    assert not pathlib.Path("data-is-gone").exists()
    points = torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2))
    return pipetrain.Data(points, preprocess=Scale(ARGUMENTS))
"""


def trained(arguments):
    write("parts.py", PARTS.replace("ARGUMENTS", arguments))
    pipetrain.train(overlay('[run]\nlength = "1 step"\n[data]\nuse = "./parts.py:data"'), out="run")
    return TrainedRun.open("run", "last", None)


def preprocessed_zero(run):
    run.build_model(None)
    return run.builder.view.data.preprocess(pipetrain.Batch(torch.zeros(1, 2), None, 1)).input[0, 0]


def test_plain_arguments_need_no_data(caplog):
    run = trained("factor=5")
    Path("data-is-gone").touch()
    assert preprocessed_zero(run) == -5
    assert not caplog.text


@pytest.mark.parametrize(
    ("arguments", "expected"), [("torch.tensor(5.0)", -5), ("then=lambda x: x + 8", 7)]
)
def test_other_arguments_come_from_the_data_factory(arguments, expected):
    assert preprocessed_zero(trained(arguments)) == expected


def test_a_run_with_no_record_of_the_arguments_asks_the_data_factory_or_else_stops():
    run = trained("factor=5")
    del run.attributes["preprocess_settings"]
    assert preprocessed_zero(run) == -5

    run = TrainedRun.open("run", "last", None)
    del run.attributes["preprocess_settings"]
    Path("data-is-gone").touch()
    with pytest.raises(pipetrain.InputError, match="other arguments in training"):
        preprocessed_zero(run)
