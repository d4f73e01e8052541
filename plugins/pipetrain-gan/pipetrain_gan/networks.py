"""The two networks of a DCGAN, as deep as the data's images need."""

from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from pipetrain import DataInfo, InputError, ModelMethods
from pipetrain.toolkit import check_widths

Width = Annotated[int, Field(gt=0, le=4096)]
_MIN_SIDE = 4
_LEAK = 0.2


class Generator(nn.Module, ModelMethods):
    """Turns `latent_size` random numbers into an image with values from -1 to 1.

    Args:
        width: The channels next to the image. They double at each halving.
    """

    def __init__(self, data: DataInfo, *, latent_size: Width = 64, width: Width = 32) -> None:
        super().__init__()
        self.latent_size = latent_size
        (colours, *widths), sides = _pyramid(data, width)
        self.layers = nn.Sequential(
            nn.Linear(latent_size, widths[-1] * sides[0] * sides[1], bias=False),
            nn.Unflatten(1, (widths[-1], *sides)),
        )
        for inputs, outputs in pairwise([*reversed(widths), colours]):
            self.layers.append(nn.BatchNorm2d(inputs))
            self.layers.append(nn.ReLU())
            self.layers.append(nn.ConvTranspose2d(inputs, outputs, 4, stride=2, padding=1))
        _initialise(self)

    def forward(self, noise: Tensor) -> Tensor:
        return torch.tanh(self.layers(noise))

    def example_input(self, size: int) -> Tensor:
        """Noise, for the step, for `vision.grid` and for `pipetrain export`."""
        return torch.randn(size, self.latent_size, device=next(self.parameters()).device)


class Discriminator(nn.Module):
    """Gives each image one logit, high for those that it takes to be real.

    Args:
        width: The channels next to the image. They double at each halving.
    """

    def __init__(self, data: DataInfo, *, width: Width = 32) -> None:
        super().__init__()
        channels, sides = _pyramid(data, width)
        self.layers = nn.Sequential()
        for depth, (inputs, outputs) in enumerate(pairwise(channels)):
            self.layers.append(nn.Conv2d(inputs, outputs, 4, stride=2, padding=1))
            if depth:
                self.layers.append(nn.BatchNorm2d(outputs))
            self.layers.append(nn.LeakyReLU(_LEAK))
        self.layers.append(nn.Conv2d(channels[-1], 1, sides))
        _initialise(self)

    def forward(self, images: Tensor) -> Tensor:
        return torch.flatten(self.layers(images))


def _pyramid(data: DataInfo, width: int) -> tuple[list[int], tuple[int, int]]:
    """The channels at each halving of the image, and the height and width after the last."""
    if data.input_shape is None or len(data.input_shape) != 3:
        raise InputError(f"a DCGAN needs images; the inputs' shape is {data.input_shape}")
    colours, rows, columns = data.input_shape
    channels = [colours]
    while rows % 2 == columns % 2 == 0 and min(rows, columns) >= 2 * _MIN_SIDE:
        channels.append(width * 2 ** (len(channels) - 1))
        rows, columns = rows // 2, columns // 2
    if len(channels) == 1:
        raise InputError(f"a DCGAN needs even sides of 8 pixels or more, not {rows}x{columns}")
    check_widths(channels, times=16, option="width")
    return channels, (rows, columns)


def _initialise(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
