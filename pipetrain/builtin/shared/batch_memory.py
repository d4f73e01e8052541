"""Reuses the memory of large CPU batches, and splits them into chunks that fit the CPU cache."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_MIN_POOLED_BYTES = 2**19
_ALIGNMENT = 64
_VALUES_IN_CPU_CACHE = 2**17
_MAX_SPARE_BUFFERS = 8

_spare: deque[np.ndarray] = deque(maxlen=_MAX_SPARE_BUFFERS)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but a large CPU tensor reuses the memory of one that was freed."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _MIN_POOLED_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    # Page faults on fresh memory take longer than the work itself, so buffers are reused. The
    # tensor holds a NumPy view of the buffer, and when that view is freed the buffer is spare.
    buffer = _take(size + _ALIGNMENT)
    start = -buffer.ctypes.data % _ALIGNMENT
    view = buffer[start : start + size]
    weakref.finalize(view, _spare.append, buffer)
    return torch.from_numpy(view).view(dtype).view(*shape)


def _take(size: int) -> np.ndarray:
    with suppress(IndexError):  # No buffer is spare.
        for _ in range(_MAX_SPARE_BUFFERS):
            buffer = _spare.popleft()
            if len(buffer) == size:
                return buffer
            _spare.append(buffer)
    return np.empty(size, np.uint8)


def chunks(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Splits the batches alike, into chunks that stay in the CPU cache across operations."""
    first = batches[0]
    count = _VALUES_IN_CPU_CACHE // math.prod(first.shape[1:]) if first.is_cpu else len(first)
    return zip(*(batch.split(max(count, 1)) for batch in batches), strict=True)
