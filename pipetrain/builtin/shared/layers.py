"""Input and output handling that the built-in networks share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_MAX_MAP_SIDE = 8


def as_float(inputs: Tensor) -> Tensor:
    return inputs / 255 if inputs.dtype == torch.uint8 else inputs.float()


def fastest_memory_format(images: Tensor) -> Tensor:
    # On MPS, channels last would make BatchNorm's gradients wrong.
    layout = torch.contiguous_format if images.is_mps else torch.channels_last
    return images.contiguous(memory_format=layout)


def append_avg_pool(body: nn.Sequential, sides: Sequence[int]) -> list[int]:
    """Pools large feature maps down, which keeps the head small. Returns their new sides."""
    if (window := math.ceil(max(sides) / _MAX_MAP_SIDE)) > 1:
        body.append(nn.AvgPool2d(window, ceil_mode=True))
    return [math.ceil(side / window) for side in sides]


def reshape_outputs(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    return rows if len(shape) == 1 else rows.reshape(-1, *shape)
