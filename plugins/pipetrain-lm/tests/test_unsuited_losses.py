"""A loss that does not suit a language model's output stops the run."""

import pytest
import torch
from pipeline_kit import in_empty_folder, write  # noqa: F401
from torch import nn

import pipetrain


@pytest.mark.parametrize(
    ("last_layer", "loss", "message"),
    [
        (nn.Softmax(2), "cross_entropy", "gives probabilities"),
        (nn.Identity(), "nll", "expects log-probabilities"),
        (nn.LogSoftmax(2), "nll", None),
    ],
)
def test_the_output_must_be_what_the_loss_takes(last_layer, loss, message):
    def model(data: pipetrain.DataInfo):
        return nn.Sequential(nn.Embedding(data.output_size, data.output_size), last_layer)

    torch.manual_seed(0)
    text = "".join(f"{number} tables fill\n" for number in range(60))
    pipeline = {
        "run": {"length": "2 steps"},
        "data": {"use": "lm.text", "path": write("a.txt", text), "context": 8, "cache": "cache"},
        "model": {"use": model},
        "loss": {"use": loss},
        "optimizer": {"use": "adam"},
    }
    if message is not None:
        with pytest.raises(pipetrain.InputError, match=rf"{message}.*task\.strict = false"):
            pipetrain.train(pipeline)
        pipeline["task"] = {"strict": False}
    assert "perplexity" in pipetrain.train(pipeline).train
