"""The modules behind `mlp` and `cnn`. Each has a `body` and a `head`, for patterns to name."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from pipetrain.builtin.shared.layers import (
    append_avg_pool,
    as_float,
    fastest_memory_format,
    reshape_outputs,
)
from pipetrain.toolkit import check_widths

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


class MLP(nn.Module):
    """A multilayer perceptron over the flattened input."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        output_shape: tuple[int, ...],
        hidden: Sequence[int],
        activation: str,
        dropout: float,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        widths = [math.prod(input_shape), *hidden]
        check_widths([*widths, math.prod(output_shape)], option="hidden")
        self.body = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.body.append(nn.Linear(inputs, outputs, bias=not batch_norm))
            if batch_norm:
                self.body.append(nn.BatchNorm1d(outputs))
            self.body.append(ACTIVATIONS[activation]())
            if dropout:
                self.body.append(nn.Dropout(dropout))
        self.head = nn.Linear(widths[-1], math.prod(output_shape))
        self.output_shape = output_shape

    def forward(self, inputs: Tensor) -> Tensor:
        rows = as_float(inputs)
        if rows.ndim != 2:  # Rows may be sparse, and those cannot be reshaped.
            rows = rows.reshape(inputs.shape[0], -1)
        return reshape_outputs(self.head(self.body(rows)), self.output_shape)


class CNN(nn.Module):
    """A small convolutional network for images of any size."""

    def __init__(
        self,
        input_shape: tuple[int, int, int],
        output_shape: tuple[int, ...],
        channels: Sequence[int],
        hidden: int,
        activation: str,
        dropout: float,
    ) -> None:
        super().__init__()
        depth, *sides = input_shape
        check_widths([depth, *channels], times=9, option="channels")
        self.body = nn.Sequential()
        for inputs, outputs in pairwise([depth, *channels]):
            # Pooling comes first, so that normalising and activating have a quarter of the work.
            block = nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.BatchNorm2d(outputs),
                ACTIVATIONS[activation](),
            )
            self.body.append(block)
            sides = [math.ceil(side / 2) for side in sides]
        sides = append_avg_pool(self.body, sides)
        features = channels[-1] * math.prod(sides)
        check_widths([features, hidden, math.prod(output_shape)], option="hidden")
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(features, hidden),
            ACTIVATIONS[activation](),
            nn.Linear(hidden, math.prod(output_shape)),
        )
        self.output_shape = output_shape
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(fastest_memory_format(as_float(images)))
        return reshape_outputs(self.head(features), self.output_shape)
