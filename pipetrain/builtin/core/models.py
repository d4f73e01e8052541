"""Small models that take their input and output shapes from the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from pipetrain import DataInfo, InputError
from pipetrain.builtin.options import BelowOne
from pipetrain.builtin.shapes import image_shape, output_shape

if TYPE_CHECKING:
    from torch import nn

Activation = Literal["relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid"]
Width = Annotated[int, Field(gt=0, le=1_000_000)]


def mlp(
    data: DataInfo,
    *,
    hidden: Sequence[Width] = (128,),
    activation: Activation = "relu",
    dropout: BelowOne = 0.0,
    batch_norm: bool = False,
    outputs: Width | None = None,
) -> nn.Module:
    """Fully connected layers of the `hidden` widths over the flattened input."""
    from pipetrain.builtin.core.networks import MLP

    if data.input_shape is None:
        raise InputError("mlp takes one tensor for each sample; choose it with [loader] input")
    shape = output_shape(data, outputs)
    return MLP(data.input_shape, shape, hidden, activation, dropout, batch_norm)


def cnn(
    data: DataInfo,
    *,
    channels: Annotated[Sequence[Width], Field(min_length=1)] = (32, 64),
    hidden: Width = 128,
    activation: Activation = "relu",
    dropout: BelowOne = 0.2,
    outputs: Width | None = None,
) -> nn.Module:
    """A convolution, pooling and BatchNorm block for each of `channels`, then one hidden layer."""
    from pipetrain.builtin.core.networks import CNN

    shape = output_shape(data, outputs)
    return CNN(image_shape(data), shape, channels, hidden, activation, dropout)
