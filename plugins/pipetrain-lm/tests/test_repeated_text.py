"""Held-out windows that repeat the training text are not scored."""

import random
from pathlib import Path

import pytest
from changing_data import audit, scored
from pipeline_kit import in_empty_folder  # noqa: F401

import pipetrain
from pipetrain import InputError

CONTEXT = 16


def noise(seed, size):
    return "".join(random.Random(seed).choices("abcdefghijklmnop ", k=size))


BOOK = noise(0, 4000)


def trained(train, tokenizer="characters", **held_out):
    for name, text in ({"train": train} | held_out).items():
        Path(f"{name}.txt").write_text(text)
    data = {"use": "lm.text", "path": "train.txt", "context": CONTEXT, "cache": "cache"}
    return pipetrain.train(
        {
            "drop": ["reporters.progress"],
            "run": {"length": "1 step", "device": "cpu"},
            "data": data | {"tokenizer": tokenizer} | {name: f"{name}.txt" for name in held_out},
            "model": {"use": "lm.gpt", "layers": 1, "width": 8, "heads": 1},
            "loss": {"use": "cross_entropy"},
            "optimizer": {"use": "sgd", "lr": 0.1},
        }
    )


def scored_windows(run, split=None):
    chosen = scored(run, split)
    decode = chosen.samples.dataset._vocabulary.decode
    windows = [row[row >= 0] for batch in chosen.samples.scan() for row in batch.target]
    assert chosen.held_out
    return [decode(window.tolist()) for window in windows]


@pytest.mark.parametrize("tokenizer", ["characters", "bytes"])
def test_a_passage_of_train_is_left_out_at_any_offset(tokenizer):
    run = trained(BOOK, tokenizer, valid=noise(1, 501) + BOOK[1003:1603] + noise(2, 500))
    windows = scored_windows(run)
    assert not any(window in BOOK for window in windows)
    assert 800 < sum(map(len, windows)) == run.summary["valid"]["tokens"].item() <= 1000
    assert audit(run)["left_out"]["valid"]["copies of train"]["count"] == 100 - len(windows)


def test_a_passage_of_valid_is_left_out_of_test():
    valid = noise(1, 900)
    run = trained(BOOK, valid=valid, test=valid[205:605] + noise(2, 600))
    windows = scored_windows(run, "test")
    assert len(windows) > 30
    assert not any(window in valid for window in windows)


def test_a_valid_text_that_is_all_in_train_stops_the_run():
    with pytest.raises(InputError, match="no valid sample is left"):
        trained(BOOK, valid=BOOK[777:1500])


@pytest.mark.parametrize("copy", [BOOK, BOOK * 3, BOOK[100:900]], ids=["twice", "often", "a part"])
def test_the_held_out_end_is_taken_from_before_a_copy(copy):
    assert "".join(scored_windows(trained(BOOK + copy))) == BOOK[3601:]


def test_a_toy_text_of_one_line_still_trains():
    assert trained("the quick brown fox\n" * 200).summary["valid"]["tokens"].item() == 399


def test_a_text_that_has_grown_is_held_out_and_an_edited_one_is_not():
    run = trained(BOOK)
    Path("train.txt").write_text(BOOK + noise(1, 1000))
    assert scored(run).held_out
    Path("train.txt").write_text(BOOK[2000:] + BOOK[:2000])
    assert not scored(run).held_out
