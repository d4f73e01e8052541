import torch
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import assert_same_run, small

import pipetrain


def test_a_factory_gets_samples_from_all_over_the_training_split_alone():
    numbers, seen = torch.arange(100.0).view(-1, 1), []

    def model(run: pipetrain.RunView, looks: bool):
        if looks:
            seen.extend(run.training_samples(count).input.flatten().tolist() for count in (8, 500))
        return nn.Sequential(nn.Dropout(), nn.Linear(1, 2))

    def train(looks):
        pipeline = small(
            data={"train": TensorDataset(numbers, torch.arange(100) % 2)},
            split={"valid": 20, "shuffle": False},
            model={"use": model, "looks": looks},
        )
        return pipetrain.train(pipeline, out=str(looks))

    assert_same_run(train(looks=True), train(looks=False))
    few, every = seen
    assert every == list(range(80))
    assert len(few) == 8
    assert few[-1] >= 70
