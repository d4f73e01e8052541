"""Lengths in tokens, on a dataset of the user's own."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import small

import pipetrain
from pipetrain import InputError

WORDS = torch.randint(1, 7, (10, 6), generator=torch.Generator().manual_seed(0))
LENGTHS = [1, 2, 3, 4, 5, 6, 1, 2, 3, 4]


def tagger(length):
    targets = (WORDS - 1).masked_fill(torch.arange(6) >= torch.tensor(LENGTHS)[:, None], -100)
    return {
        "run": {"length": length, "device": "cpu"},
        "data": {"train": TensorDataset(WORDS, targets)},
        "loader": {"batch_size": 4, "shuffle": False},
        "model": {"use": lambda: nn.Embedding(7, 7)},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.1},
    }


def test_only_the_targets_that_count_are_tokens():
    run = pipetrain.train(tagger("42 tokens"))
    assert run.train["tokens"].tolist() == [10, 14, 7, 10, 14]
    assert run.summary["train"]["tokens"].tolist() == [31, 24]


def test_a_resume_may_be_the_first_to_count_tokens():
    assert "tokens" not in pipetrain.train(tagger("4 steps"), out="run").train
    assert len(pipetrain.train(tagger("60 tokens"), out="run", resume=True).train) == 6


def test_other_tasks_refuse_spans_in_tokens():
    with pytest.raises(InputError, match="does not count tokens"):
        pipetrain.train(small(run={"length": "9 tokens"}))
    with pytest.raises(InputError, match="does not count tokens"):
        pipetrain.train(small(), until="9 tokens")


@pytest.mark.parametrize(
    "tables",
    [
        {"reporters": {"quiet": {"use": lambda split, rows: None, "every": "20 tokens"}}},
        {"schedule": {"use": "decay", "at": ["2 epochs", "20 Tokens"]}},
    ],
)
def test_a_token_span_in_any_option_turns_counting_on(tables):
    assert pipetrain.train(tagger("2 steps") | tables).train["tokens"].tolist() == [10, 14]


def test_text_that_only_looks_like_a_span_is_left_alone():
    def labelled(split, rows, *, label: str): ...

    run = pipetrain.train(small(reporters={"own": {"use": labelled, "label": "512 tokens"}}))
    assert (run.status, "tokens" in run.train) == ("finished", False)
