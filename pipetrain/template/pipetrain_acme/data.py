import torch
from pydantic import PositiveInt
from torch.utils.data import TensorDataset

import pipetrain


def spirals(
    *, arms: PositiveInt = 2, train: PositiveInt = 2000, valid: PositiveInt = 500, seed: int = 0
) -> pipetrain.Data:
    """Points on the arms of a spiral, where each arm is a class."""
    generator = torch.Generator().manual_seed(seed)

    def points(count: int) -> TensorDataset:
        arm = torch.arange(count) % arms
        radius = 0.2 + torch.rand(count, generator=generator)
        angle = 2 * torch.pi * arm / arms + 4 * radius
        position = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        return TensorDataset(position + 0.03 * torch.randn(count, 2, generator=generator), arm)

    names = [f"arm {number}" for number in range(arms)]
    return pipetrain.Data(train=points(train), valid=points(valid), classes=names)
