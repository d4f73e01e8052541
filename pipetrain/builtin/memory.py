"""Room for large batches, and the pieces in which to fill it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGES_FROM = 2**22
_ALIGNMENT = 64
_VALUES_IN_CPU_CACHE = 2**17


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGES_FROM:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks for huge pages. Touching torch's small ones takes longer than the work itself.
    room = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
    start = -room.data_ptr() % _ALIGNMENT
    return room[start : start + size].view(dtype).view(*shape)


def pieces(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few samples of each batch: as many as stay in the cache over several operations."""
    first = batches[0]
    count = _VALUES_IN_CPU_CACHE // math.prod(first.shape[1:]) if first.is_cpu else len(first)
    return zip(*(batch.split(max(count, 1)) for batch in batches), strict=True)
