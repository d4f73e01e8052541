import math

from torch import nn

import pipetrain
from pipetrain.toolkit import Count


# pipetrain fills in `data`, because of its annotation. `width` is an option of the TOML table.
def wide(data: pipetrain.DataInfo, *, width: Count = 512) -> nn.Module:
    """One wide hidden layer over the flattened input.

    Args:
        width: The size of that layer.
    """
    if data.input_shape is None:
        raise pipetrain.InputError("it needs data whose input is one tensor")
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(data.input_shape), width),
        nn.ReLU(),
        nn.Linear(width, data.output_size),
    )
