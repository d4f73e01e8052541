"""The work that every contestant does, as plain torch and as a pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import datasets, transforms

MEAN, STD = 0.286, 0.353


@dataclass(frozen=True)
class Work:
    model: Callable[[], nn.Module]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    dataset: Dataset[Any]
    batch_size: int
    pipeline: dict[str, Any]
    worker_counts: tuple[int, ...] = (0, 1, 2)


def linear(_root: Path) -> Work:
    inputs = torch.randn(32 * 5000, 16, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, inputs[:, :4].argmax(1))
    pipeline = {
        "data": {"train": data},
        "model": {"use": nn.Linear, "in_features": 16, "out_features": 4},
        "optimizer": {"use": "sgd", "lr": 0.1},
    }
    return Work(
        lambda: nn.Linear(16, 4),
        lambda params: torch.optim.SGD(params, 0.1),
        data,
        32,
        pipeline,
        (0,),
    )


def _fashion(
    root: Path,
    model: Callable[[], nn.Module],
    table: dict[str, Any],
    samples: int = 60_000,
    augment: bool = False,
) -> Work:
    steps = [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip()] * augment
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    data = Subset(datasets.FashionMNIST(root, transform=transforms.Compose(steps)), range(samples))
    whole_batch = [{"use": "vision.random_crop", "padding": 2}, {"use": "vision.flip"}]
    pipeline = {
        "data": {"use": "vision.dataset", "name": "FashionMNIST", "root": root},
        "split": {"train": samples, "shuffle": False},
        "loader": {"augment": whole_batch * augment},
        "model": table,
        "optimizer": {"use": "adam", "lr": 1e-3},
    }
    return Work(model, lambda params: torch.optim.Adam(params, 1e-3), data, 128, pipeline)


def mlp(root: Path, augment: bool = False) -> Work:
    def model() -> nn.Module:
        hidden = [nn.Linear(784, 256), nn.Linear(256, 128), nn.Linear(128, 100)]
        layers = [layer for linear_layer in hidden for layer in (linear_layer, nn.ReLU())]
        return nn.Sequential(nn.Flatten(), *layers, nn.Linear(100, 10))

    return _fashion(root, model, {"use": "mlp", "hidden": [256, 128, 100]}, augment=augment)


def plain_cnn() -> nn.Module:
    """The layers of pipetrain's `cnn`, as one would write them."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 32), (32, 64)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = [nn.Dropout(0.2), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


def cnn(root: Path) -> Work:
    return _fashion(root, plain_cnn, {"use": "cnn"}, samples=128 * 50)


WORKS: dict[str, Callable[[Path], Work]] = {
    "linear": linear,
    "mlp": mlp,
    "augmented": lambda root: mlp(root, augment=True),
    "cnn": cnn,
}
