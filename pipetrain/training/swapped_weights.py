"""Other weights, such as averages, in the models for a while."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def swapped_weights(
    modules: Mapping[str, nn.Module], weights: Mapping[str, Mapping[str, Tensor]]
) -> Iterator[None]:
    """Unlike `evaluating`, it leaves the modes alone."""
    trained = {name: copy.deepcopy(modules[name].state_dict()) for name in weights}
    try:
        for name, state in weights.items():
            modules[name].load_state_dict(state)
        yield
    finally:
        for name, state in trained.items():
            modules[name].load_state_dict(state)
