"""A stream that is resumed inside an epoch loses no sample and repeats none."""

import itertools
import random

import pytest
import torch
from torch.utils.data import IterableDataset
from training_kit import assert_same_run, small

import pipetrain
from pipetrain import InputError

SIZE = 60


def sample(number):
    return torch.tensor([number / SIZE]), number % 2


class Plain(IterableDataset):
    classes = "ab"

    def __iter__(self):
        return map(sample, range(SIZE))


class Buffered(Plain):
    """As Hugging Face's: its state lacks the buffer, and shows a load only in the next pass."""

    def __init__(self, seed=0, buffer=20):
        self.seed, self.buffer = seed, buffer
        self.epoch, self.loaded, self.reads = 0, None, 0
        self.state = {"epoch": 0, "read": 0}

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        is_current = self.loaded and self.loaded["epoch"] == self.epoch
        self.state = dict(self.loaded) if is_current else {"epoch": self.epoch, "read": 0}
        while waiting := list(range(SIZE)[self.state["read"] :][: self.buffer]):
            self.state["read"] += len(waiting)
            self.reads += len(waiting)
            random.Random(self.seed + self.epoch).shuffle(waiting)
            yield from map(sample, waiting)

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.loaded = state


def pipeline(make):
    return small(run={"length": "16 steps"}, data={"use": lambda: {"train": make()}})


@pytest.mark.parametrize("make", [Plain, Buffered, lambda: Buffered(buffer=1)])
def test_each_epoch_has_every_sample_however_often_it_is_resumed(make):
    for step in (1, 3, 8, 9, 13):
        pipetrain.train(pipeline(make), out="run", resume=True, until=f"{step} steps")
    run = pipetrain.train(pipeline(make), out="run", resume=True)
    assert list(run.summary["train"]["size"]) == [SIZE, SIZE]
    assert_same_run(run, pipetrain.train(pipeline(make)))


def test_a_state_that_works_spares_reading_the_epoch_again():
    def reads_to_go_on_after(step):
        pipetrain.train(pipeline(lambda: Buffered(buffer=1)), out=f"{step}", until=f"{step} steps")
        stream, until = Buffered(buffer=1), f"{step + 1} steps"
        pipetrain.train(pipeline(lambda: stream), out=f"{step}", resume=True, until=until)
        return stream.reads

    assert reads_to_go_on_after(2) == reads_to_go_on_after(5)


def test_a_shuffle_with_no_seed_is_refused():
    pipetrain.train(pipeline(Buffered), out="run", until="3 steps")
    with pytest.raises(InputError, match="If it shuffles, give that a seed"):
        pipetrain.train(pipeline(lambda: Buffered(seed=1)), out="run", resume=True)


def test_a_live_feed_skips_nothing():
    def feed(first):
        return pipeline(lambda: map(sample, itertools.count(first)))

    pipetrain.train(feed(0), out="run", until="3 steps")
    run = pipetrain.train(feed(600), out="run", resume=True, until="4 steps")
    assert (run.last_batch.input.flatten() * SIZE).round().tolist() == list(range(600, 608))
