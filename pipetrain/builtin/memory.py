"""Room for large batches, and the pieces in which to fill it."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_LARGE_BYTES = 2**19
_ALIGNMENT = 64
_VALUES_IN_CPU_CACHE = 2**17
_MOST_SPARE = 4

_spare: deque[np.ndarray] = deque(maxlen=_MOST_SPARE)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    # Touching fresh pages takes longer than the work itself, so a batch's room is used again once
    # the last tensor that looks into it is gone. Each loan is a view, whose end tells us when.
    room = _take(size + _ALIGNMENT)
    start = -room.ctypes.data % _ALIGNMENT
    loan = room[start : start + size]
    weakref.finalize(loan, _spare.append, room)
    return torch.from_numpy(loan).view(dtype).view(*shape)


def _take(size: int) -> np.ndarray:
    with suppress(IndexError):  # There is none left.
        for _ in range(_MOST_SPARE):
            room = _spare.popleft()
            if len(room) == size:
                return room
            _spare.append(room)
    return np.empty(size, np.uint8)


def pieces(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few samples of each batch: as many as stay in the cache over several operations."""
    first = batches[0]
    count = _VALUES_IN_CPU_CACHE // math.prod(first.shape[1:]) if first.is_cpu else len(first)
    return zip(*(batch.split(max(count, 1)) for batch in batches), strict=True)
