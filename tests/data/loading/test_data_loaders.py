"""DataLoaders as data."""

import pytest
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader
from training_kit import assert_same_run

import pipetrain
from pipetrain import InputError

POINTS = data.TensorDataset(
    torch.randn(22, 3, generator=torch.Generator().manual_seed(0)), torch.arange(22) % 2
)


def tables(train, **splits):
    return {
        "run": {"length": "2 epochs", "device": "cpu"},
        "data": {"use": lambda: {"train": train, **splits}},
        "model": {"use": "torch.nn:Linear", "in_features": 3, "out_features": 2},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.1},
    }


def doubled(items):
    points, labels = data.default_collate(items)
    return 2 * points, labels


def test_a_loader_gives_the_losses_of_a_plain_loop_over_it():
    loader = DataLoader(POINTS, 5, drop_last=True, collate_fn=doubled)
    torch.manual_seed(0)
    model, losses = nn.Linear(3, 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for points, labels in [*loader, *loader]:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(points), labels)).backward()
        optimizer.step()
        losses.append(loss.item())
    run = pipetrain.train(tables(loader, valid=loader))
    assert run.train["loss"].tolist() == pytest.approx(losses)
    assert run.valid["size"].sum() == 2 * 22
    assert "batch_size" not in run.pipeline["loader"]


@pytest.mark.parametrize(
    ("options", "dataset"),
    [
        ({"shuffle": True}, POINTS),
        ({"sampler": data.SubsetRandomSampler(range(3, 9))}, data.Subset(POINTS, range(3, 9))),
    ],
)
def test_a_shuffling_loader_is_the_same_as_its_settings(options, dataset):
    stated = pipetrain.train(tables(dataset), overrides={"loader.batch_size": 4})
    assert_same_run(
        pipetrain.train(tables(DataLoader(POINTS, 4, **options))), stated, splits=("train",)
    )


def test_the_pipeline_wins_and_a_resume_notices_another_loader(capsys):
    run = pipetrain.train(tables(DataLoader(POINTS, 4)), overrides={"loader.batch_size": 128})
    assert run.train["size"].tolist() == [22, 22]
    assert "in place of the DataLoader's 4" in capsys.readouterr().err
    pipetrain.train(tables(DataLoader(POINTS, 4)), out="run", until="3 steps")
    with pytest.raises(InputError, match="data"):
        pipetrain.train(tables(DataLoader(POINTS, 5)), out="run", resume=True)
    assert pipetrain.resume("run").train["size"].tolist() == [4, 4, 4, 4, 4, 2] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampler": data.RandomSampler(POINTS, replacement=True)}, "RandomSampler that does not"),
        ({"batch_sampler": [[0, 1]]}, "the batch sampler list"),
        ({"batch_size": None}, "no batch_size"),
        ({"num_workers": 1, "worker_init_fn": print}, "worker_init_fn"),
        ({"collate_fn": doubled}, "different collate_fn"),
    ],
)
def test_settings_that_cannot_be_kept_are_named(options, words):
    with pytest.raises(InputError, match=words):
        pipetrain.train(tables(DataLoader(POINTS, **options), valid=DataLoader(POINTS)))
