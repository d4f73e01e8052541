"""The module behind `tabm`: an ensemble of MLPs that share nearly all of their weights.

It follows "TabM: Advancing Tabular Deep Learning with Parameter-Efficient Ensembling" (Gorishniy,
Kotelnikov and Babenko, 2025). Hidden values have the shape (samples, members, width).
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipetrain import ModelMethods
from pipetrain.builtin.core.models.mlp_and_cnn import ACTIVATIONS
from pipetrain.builtin.shared.layers import as_float

_FREQUENCIES = 16


class TabM(nn.Module, ModelMethods):
    """Gives the ensemble's output. The default step also asks for the members', to train them."""

    is_ensemble = True

    def __init__(
        self,
        inputs: int,
        numbers: Sequence[int],
        output_shape: tuple[int, ...],
        gives_classes: bool,
        members: int,
        hidden: Sequence[int],
        embedding: int,
        frequency: float,
        activation: str,
        dropout: float,
    ) -> None:
        """`numbers` says which of the `inputs` are embedded."""
        super().__init__()
        self.stem = _Stem(inputs, numbers, members, hidden[0], embedding, frequency)
        self.body = nn.Sequential(ACTIVATIONS[activation](), nn.Dropout(dropout))
        for widths in pairwise(hidden):
            layer = _SharedLinear(*widths, members)
            self.body.extend([layer, ACTIVATIONS[activation](), nn.Dropout(dropout)])
        self.head = _Heads(hidden[-1], math.prod(output_shape), members)
        self.output_shape, self.gives_classes = output_shape, gives_classes

    def forward(
        self, inputs: Tensor, *, with_members: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The members' outputs have the shape (members, samples, ...)."""
        rows = as_float(inputs).to_dense() if inputs.is_sparse else as_float(inputs)
        members = self.head(self.body(self.stem(rows.reshape(inputs.shape[0], -1)))).float()
        if not self.gives_classes:
            output = members.mean(0)
        elif members.shape[-1] > 1:
            members = members.log_softmax(-1)
            output = members.logsumexp(0) - math.log(len(members))
        else:  # The log-odds of the mean probability.
            yes, no = functional.logsigmoid(members), functional.logsigmoid(-members)
            output = yes.logsumexp(0) - no.logsumexp(0)
        output = output.reshape(-1, *self.output_shape)
        return (output, members.reshape(-1, *output.shape)) if with_members else output


class _Stem(nn.Module):
    """The first layer, over all inputs and the embeddings of those that are numbers.

    Each member sees them with random scales of its own, which is what makes the members differ.
    The two parts have separate weights, so that a warm start can add categories to the first.
    """

    def __init__(
        self,
        inputs: int,
        numbers: Sequence[int],
        members: int,
        width: int,
        embedding: int,
        frequency: float,
    ) -> None:
        super().__init__()
        embedded = len(numbers) * embedding
        fan_in = inputs + embedded
        self.weight = _uniform(fan_in, width, inputs)
        self.scale = nn.Parameter(torch.randn(inputs, members))
        self.bias = nn.Parameter(_uniform(fan_in, width).detach().repeat(members, 1))
        self.embedding = _Periodic(numbers, embedding, frequency) if embedded else None
        if embedded:
            self.embedded_weight = _uniform(fan_in, width, embedded)
            # The values of one number's embedding start with the same scale.
            scales = torch.randn(members, len(numbers)).repeat_interleave(embedding, 1)
            self.embedded_scale = nn.Parameter(scales)

    def forward(self, rows: Tensor) -> Tensor:
        # Nearly the identity within one deviation. Far outliers would swamp the other inputs.
        rows = rows.asinh()
        weight: Tensor = self.weight
        scale = self.scale.T
        if self.embedding is not None:
            rows = torch.cat([rows, self.embedding(rows)], 1)
            weight = torch.cat([weight, self.embedded_weight], 1)
            scale = torch.cat([scale, self.embedded_scale], 1)
        # Scaling the weights, and not the rows, makes all members one product.
        weights = (scale[:, None] * weight).flatten(0, 1)
        return functional.linear(rows, weights, self.bias.flatten()).view(-1, *self.bias.shape)


class _Periodic(nn.Module):
    """Embeds each number by sines and cosines of learnt frequencies, so fine detail is in reach."""

    positions: Tensor

    def __init__(self, positions: Sequence[int], width: int, frequency: float) -> None:
        super().__init__()
        self.register_buffer("positions", torch.tensor(positions), persistent=False)
        self.frequencies = nn.Parameter(frequency * torch.randn(len(positions), _FREQUENCIES))
        self.weight = _uniform(2 * _FREQUENCIES, len(positions), 2 * _FREQUENCIES, width)
        self.bias = _uniform(2 * _FREQUENCIES, len(positions), width)

    def forward(self, rows: Tensor) -> Tensor:
        angles = math.tau * self.frequencies * rows[:, self.positions, None]
        waves = torch.cat([angles.cos(), angles.sin()], -1)
        return (torch.einsum("snw,nwe->sne", waves, self.weight) + self.bias).relu().flatten(1)


class _SharedLinear(nn.Module):
    """One matrix for all members. Each has its own scales before and after it, and its own bias."""

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        super().__init__()
        self.weight = _uniform(inputs, outputs, inputs)
        self.input_scale = nn.Parameter(torch.ones(members, inputs))
        self.output_scale = nn.Parameter(torch.ones(members, outputs))
        self.bias = nn.Parameter(_uniform(inputs, outputs).detach().repeat(members, 1))

    def forward(self, values: Tensor) -> Tensor:
        shared = functional.linear(values * self.input_scale, self.weight)
        return torch.addcmul(self.bias, shared, self.output_scale)


class _Heads(nn.Module):
    """A last layer for each member. Outputs are dimension 0, where a warm start seeks classes."""

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        super().__init__()
        self.weight = _uniform(inputs, outputs, members, inputs)
        self.bias = _uniform(inputs, outputs, members)

    def forward(self, values: Tensor) -> Tensor:
        return torch.einsum("smi,omi->mso", values, self.weight) + self.bias.T[:, None]


def _uniform(fan_in: int, *shape: int) -> nn.Parameter:
    """The initialisation of `nn.Linear`."""
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))
