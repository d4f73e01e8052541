"""A network that learns small images in a few epochs, after Jordan's airbench (2024)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipetrain.builtin.shared.layers import (
    append_avg_pool,
    as_float,
    fastest_memory_format,
    reshape_outputs,
)

_PATCH = 2
# A fraction of the mean variance. It keeps a constant direction, as in grey photos, finite.
_VARIANCE_FLOOR = 5e-4
# The weights change quickly in a short run, so BatchNorm's statistics must follow quickly too.
_NORM_MOMENTUM = 0.4
# The outputs are scaled by this over the number of features, so that one rate suits all layers.
_OUTPUT_GAIN = 240


class Whitening(nn.Module):
    """Fixed filters whose outputs are uncorrelated and of variance 1, each with its negative."""

    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        count = 2 * channels * _PATCH**2
        self.register_buffer("weight", torch.zeros(count, channels, _PATCH, _PATCH))
        self.register_buffer("bias", torch.zeros(count))

    def fit(self, images: Tensor) -> None:
        patches = functional.unfold(as_float(images).cpu(), _PATCH).mT.flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T.cov(correction=0))
        floor = _VARIANCE_FLOOR * (variances.mean() or 1)
        filters = (directions / (variances + floor).sqrt()).T
        # The ReLU that follows keeps one of each pair, so nothing is lost.
        filters = torch.cat([filters, -filters])
        self.weight.copy_(filters.view_as(self.weight))
        self.bias.copy_(-filters @ patches.mean(0))

    def forward(self, images: Tensor) -> Tensor:
        whitened = functional.conv2d(as_float(images), self.weight, self.bias)
        return fastest_memory_format(whitened.relu_())


class FastCNN(nn.Module):
    def __init__(
        self,
        input_shape: tuple[int, int, int],
        output_shape: tuple[int, ...],
        blocks: Sequence[Sequence[int]],
    ) -> None:
        super().__init__()
        self.whitening, self.body = Whitening(input_shape[0]), nn.Sequential()
        depth, sides = len(self.whitening.weight), [side - _PATCH + 1 for side in input_shape[1:]]
        for widths in blocks:
            block = nn.Sequential()
            for number, width in enumerate(widths):
                block.append(_layer(depth, width, pools=number == 0))
                depth = width
            self.body.append(block)
            sides = [math.ceil(side / 2) for side in sides]
        sides = append_avg_pool(self.body, sides)
        self.head = nn.Linear(depth * math.prod(sides), math.prod(output_shape))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.output_shape = output_shape
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(self.whitening(images)).permute(0, 2, 3, 1).flatten(1)
        outputs: Tensor = self.head(features) * (_OUTPUT_GAIN / self.head.in_features)
        return reshape_outputs(outputs, self.output_shape)


def _layer(inputs: int, outputs: int, pools: bool) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    # Starting as the identity keeps depth from slowing the first steps.
    nn.init.dirac_(convolution.weight.detach()[:inputs])
    norm = nn.BatchNorm2d(outputs, momentum=_NORM_MOMENTUM)
    norm.weight.requires_grad = False  # The next layer's filters can do the scaling.
    pool = [nn.MaxPool2d(2, ceil_mode=True)] if pools else []
    return nn.Sequential(convolution, *pool, norm, nn.ReLU(inplace=True))
