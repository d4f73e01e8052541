"""What a run's own code sets on its dataset reaches the next epoch's batches."""

import os
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision.transforms import v2
from training_kit import small

import pipetrain
from pipetrain.data.loading import workers
from pipetrain.data.loading.attribute_changes import AttributeChanges
from pipetrain.testing import simulated_gpu

stage = [0.0]


class Staged:
    """It reads a global variable, of which no attribute tells."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((1, 1, 1), stage[0]), index % 2


def inputs_by_step(dataset, change, gpu=False, **loader):
    seen = []

    def make_step(run: pipetrain.RunView):
        def step(batch, update):
            seen.append(batch.input.max())
            if len(seen) % 2 == 0:
                change()

        return step

    pipeline = small(
        data={"train": dataset},
        run={"length": "4 epochs"},
        loader={"batch_size": 4} | loader,
        model={"use": "mlp", "hidden": []},
    )
    with simulated_gpu() if gpu else nullcontext():
        pipetrain.train(pipeline | {"step": {"use": make_step}})
        return [float(inputs) for inputs in seen]


def zeros():
    return TensorDataset(torch.zeros(8, 1, 1, 1), torch.arange(8) % 2)


@pytest.mark.parametrize(("count", "gpu"), [(1, False), (0, True)])
def test_a_dataset_is_not_read_ahead_across_an_epochs_end(count, gpu):
    def advance():
        stage[0] += 1

    stage[0] = 0.0
    assert inputs_by_step(Staged(), advance, gpu, workers=count) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_tensors_that_change_are_read_again(gpu, in_place):
    def advance():
        inputs, targets = dataset.tensors
        dataset.tensors = (inputs.add_(1) if in_place else inputs + 1, targets)

    dataset = zeros()
    assert inputs_by_step(dataset, advance, gpu) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Workers are slow to start here.")
def test_workers_of_a_librarys_code_start_again_only_after_a_change(monkeypatch):
    def advance():
        epochs.append(1)
        if len(epochs) == 2:
            shift.mean[0] = -5.0

    def counting(*given, load=workers.load, **options):
        starts.append(1)
        return load(*given, **options)

    shift, epochs, starts = v2.Normalize([0.0], [1.0]), [], []
    monkeypatch.setattr(workers, "load", counting)
    seen = inputs_by_step(zeros(), advance, workers=1, augment=[shift])
    assert (seen, len(starts)) == ([0] * 4 + [5] * 4, 2)


@pytest.mark.parametrize("weights", [np.ones(2), np.float32(1)])
def test_a_numpy_value_that_was_set_on_a_dataset_is_restored(weights):
    def watched():
        dataset, changes = Staged(), AttributeChanges()
        dataset.weights = weights * 0
        changes.watch("train", dataset)
        return dataset, changes

    (trained, changes), (resumed, after_resume) = watched(), watched()
    trained.weights = weights
    assert after_resume.load(changes.values()) == {}
    assert np.array_equal(resumed.weights, weights)
