import torch
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain.toolkit import Count, Seed


def spirals(
    *, arms: Count = 2, train: Count = 2000, valid: Count = 500, seed: Seed = 0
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
