"""Small models that take their input and output shapes from the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from pipetrain import DataInfo, Factories, InputError, hookimpl
from pipetrain.builtin.shared import by_name, image_shape, output_shape
from pipetrain.toolkit import BelowOne, Positive, check_widths

if TYPE_CHECKING:
    from torch import nn

Activation = Literal["relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid"]
Width = Annotated[int, Field(gt=0, le=1_000_000)]

_MAX_EMBEDDED = 100_000


@hookimpl
def pipetrain_models() -> Factories[nn.Module]:
    return by_name(mlp, cnn, tabm)


def mlp(
    data: DataInfo,
    *,
    hidden: Sequence[Width] = (128,),
    activation: Activation = "relu",
    dropout: BelowOne = 0.0,
    batch_norm: bool = False,
    outputs: Width | None = None,
) -> nn.Module:
    """Fully connected layers over the flattened input.

    Args:
        hidden: The widths of the hidden layers.
        dropout: The share of each hidden layer's values that training drops.
        batch_norm: Whether each hidden layer has a BatchNorm.
        outputs: The number of outputs. The default is what the data and the task need.
    """
    from pipetrain.builtin.core.models.mlp_and_cnn import MLP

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
    """A convolution, pooling and BatchNorm block for each of `channels`, then one hidden layer.

    The other options are those of `mlp`.
    """
    from pipetrain.builtin.core.models.mlp_and_cnn import CNN

    shape = output_shape(data, outputs)
    return CNN(image_shape(data), shape, channels, hidden, activation, dropout)


def tabm(
    data: DataInfo,
    *,
    members: Annotated[int, Field(gt=0, le=256)] = 8,
    hidden: Annotated[Sequence[Width], Field(min_length=1)] = (128, 128, 128),
    embedding: Annotated[int, Field(ge=0, le=1024)] = 16,
    frequency: Positive = 0.3,
    activation: Activation = "relu",
    dropout: BelowOne = 0.0,
    outputs: Width | None = None,
) -> nn.Module:
    """For tables: an ensemble of MLPs that share most of their weights.

    The other options are those of `mlp`.

    Args:
        members: The size of the ensemble. A step's time grows with it.
        embedding: Each number becomes this many values, made from its sines and cosines. With 0,
            the numbers go in as they are.
        frequency: How quickly those waves change at first, in cycles for each standard deviation.
    """
    from pipetrain.builtin.core.models.mlp_ensemble import TabM

    if data.input_shape is None:
        raise InputError("tabm takes one tensor for each sample; choose it with [loader] input")
    inputs, shape = math.prod(data.input_shape), output_shape(data, outputs)
    # Only a table can tell its numbers from its categories, which gain nothing by an embedding.
    if (numbers := data.preprocess_methods.number_inputs) is None:
        numbers = range(inputs)
    if len(numbers) * embedding > _MAX_EMBEDDED:
        raise InputError(
            f"{len(numbers):,} numbers would become {len(numbers) * embedding:,} values, and the "
            f"limit is {_MAX_EMBEDDED:,}; lower it, or write 0 for none",
            option="embedding",
        )
    widths = [inputs + len(numbers) * embedding, *hidden, members * math.prod(shape)]
    check_widths(widths, option="hidden")
    has_one_class = data.task == "classification" and math.prod(data.target_shape or ()) == 1
    gives_classes = has_one_class and list(shape) in ([1], [data.num_classes])
    layers = members, hidden, embedding, frequency, activation, dropout
    return TabM(inputs, numbers, shape, gives_classes, *layers)
