"""A generator that the data keeps for itself never repeats its draws, and resumes exactly."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    TensorDataset,
    default_collate,
    get_worker_info,
)
from training_kit import assert_same_run, each_batch, events, small

import pipetrain
from pipetrain.api.reading import reading_as
from pipetrain.torch_utils.own_generators import OwnGenerators

SHARED = np.random.default_rng(0)


def shared_draw():
    return SHARED.random()


class Noisy:
    classes = "ab"

    def __init__(self):
        self.rng, self.old = np.random.default_rng(), np.random.RandomState(0)
        self.parts = [SimpleNamespace(rng=random.Random(0))]
        generator = torch.Generator().manual_seed(0)
        self.draw = lambda: torch.rand((), generator=generator).item()

    def __len__(self):
        return 16

    def __getitem__(self, index):
        own = [self.rng.random(), self.old.rand(), self.parts[0].rng.random(), self.draw()]
        return torch.tensor([*own, shared_draw()]), index % 2


def pipeline(dataset, **loader):
    return small(run={"length": "3 epochs"}, data={"train": dataset}, loader=loader)


def inputs_of(pipeline):
    seen = []
    keep = each_batch(lambda run, *_: seen.append(run.batch.input))
    return pipetrain.train(pipeline, overrides={"reporters.keep": keep}), torch.cat(seen)


@pytest.mark.slow
def test_no_draw_repeats_and_workers_change_nothing():
    run, drawn = inputs_of(pipeline(ConcatDataset([Noisy(), Noisy()]), workers=2))
    assert drawn.unique().numel() == 3 * 32 * 5
    assert drawn.equal(inputs_of(pipeline(ConcatDataset([Noisy(), Noisy()]), workers=0))[1])
    assert "seeded from run.seed" in str(events(run, "note"))


@pytest.mark.slow
def test_a_transform_does_not_repeat_either():
    def jitter(rng, image):
        return image + rng.random()

    zeros = TensorDataset(torch.zeros(16, 1), torch.arange(16) % 2)
    augment = [partial(jitter, np.random.default_rng(0))]
    assert inputs_of(pipeline(zeros, workers=2, augment=augment))[1].unique().numel() == 48


def test_a_resume_is_exact():
    pipetrain.train(pipeline(Noisy(), workers=0), out="run", until="3 steps")
    resumed = pipetrain.train(pipeline(Noisy(), workers=0), out="run", resume=True)
    assert_same_run(resumed, pipetrain.train(pipeline(Noisy(), workers=0)), splits=["train"])


def test_a_run_from_before_still_draws_from_the_datasets_own_seed():
    with reading_as({}):
        drawn = inputs_of(pipeline(Noisy(), workers=0))[1][:, 1]
    assert set(drawn.tolist()) < set(np.random.RandomState(0).rand(500).astype("float32").tolist())


class Flipped:
    """Flips the input with one generator, and the target with another."""

    def __init__(self, generator, seeds):
        self.generators = [generator(seed) for seed in seeds]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        values = torch.arange(4.0) + index
        return tuple(values.flip(0) if coin(source) else values for source in self.generators)


def coin(source):
    is_torch = isinstance(source, torch.Generator)
    return (torch.rand((), generator=source) if is_torch else source.random()) < 0.5


@pytest.mark.parametrize(
    "generator",
    [
        np.random.default_rng,
        np.random.RandomState,
        random.Random,
        lambda seed: torch.Generator().manual_seed(seed),
    ],
)
def test_generators_that_keep_an_input_and_its_target_in_step_are_refused(generator):
    def train(seeds):
        tables = small(data={"train": Flipped(generator, seeds)}, loss={"use": "mse"})
        return pipetrain.train(tables | {"model": torch.nn.Linear(4, 4)}, quiet=True)

    with pytest.raises(pipetrain.InputError, match="two random generators that give the same"):
        train(seeds=(0, 0))
    assert train(seeds=(0, 1)).attributes["status"] == "finished"
    with reading_as({"reading_version": 2}):
        assert train(seeds=(0, 0)).attributes["status"] == "finished"


class Positions(list):
    pass


class FlippedStream(IterableDataset):
    shards_by_worker = True

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


@pytest.mark.parametrize("holder", ["stream", "collate", "kept loader"])
def test_such_generators_are_refused_wherever_they_would_be_seeded(holder):
    flipped = Flipped(np.random.default_rng, (0, 0))
    tables = {
        "stream": {"data": {"train": FlippedStream(flipped)}},
        "collate": {
            "data": {"train": Positions(range(len(flipped)))},
            "loader": {"collate": lambda rows: default_collate([flipped[row] for row in rows])},
        },
        "kept loader": {
            "data": {"use": lambda: pipetrain.Data(DataLoader(flipped, 8), keep_loaders=True)},
            "step": {"use": lambda batch, update: None},
        },
    }
    with pytest.raises(pipetrain.InputError, match="two random generators that give the same"):
        pipetrain.train(small(**tables[holder], loss={"use": "mse"}, model=torch.nn.Linear(4, 4)))


class Shuffled(IterableDataset):
    """Every worker shuffles alike, and then takes its share."""

    classes, shards_by_worker = "ab", True

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        info = get_worker_info() or SimpleNamespace(id=0, num_workers=1)
        for number in self.rng.permutation(16)[info.id :: info.num_workers]:
            yield torch.tensor([float(number)]), 0


@pytest.mark.slow
def test_a_streams_workers_stay_in_step_and_each_epoch_is_new():
    run, drawn = inputs_of(pipeline(Shuffled(), workers=2) | {"run": {"length": "6 steps"}})
    epochs = drawn.view(3, 16).tolist()
    assert all(sorted(epoch) == list(range(16)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert "same draws in every worker" in str(events(run, "note"))


def test_generators_are_left_as_they_were_and_one_that_is_saved_is_not_touched():
    dataset, twin = Noisy(), Noisy()
    with OwnGenerators([dataset]).forked(seed=1):
        dataset[0]
    assert dataset[0][0][1:4].equal(twin[0][0][1:4])
    dataset.state_dict = lambda: {"rng": dataset.rng.bit_generator.state}
    assert OwnGenerators([dataset]).found == []
