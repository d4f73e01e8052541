"""Caches a split's tensors on the GPU, if that leaves enough memory for the steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipetrain.torch_utils import compat

_SHARE_OF_MEMORY = 0.5
_BYTES_AT_ONCE = 2**26


class GpuRows:
    """A split's rows, cached on the GPU from the second pass on.

    Only then is it known how much memory the steps need, and a single pass gains nothing.
    """

    def __init__(self, rows: Tensor, device: torch.device) -> None:
        self._rows, self._device = rows, device
        self._passes = 0
        self._cached: list[Tensor] | None = None
        self._sources: Sequence[Tensor] = ()
        self._writes: list[tuple[int, int]] = []

    def next_pass(self, tensors: Sequence[Tensor], may_change: bool) -> list[Tensor] | None:
        """Tensors that have changed since the last pass are copied again."""
        self._passes += 1
        writes = [(id(tensor), compat.version_counter(tensor)) for tensor in tensors]
        if self._passes == 2 or (self._passes > 2 and may_change and writes != self._writes):
            self._cached = None  # The old copy's memory then counts as free.
            self._cached = _uploaded(tensors, self._rows, self._device)
        # Held, so that no other tensor gets their ids.
        self._sources, self._writes = tensors, writes
        return self._cached


def _uploaded(tensors: Sequence[Tensor], rows: Tensor, device: torch.device) -> list[Tensor] | None:
    """These rows of each tensor on the GPU, or None if that is needless or takes too much room."""
    is_there = all(tensor.device == device for tensor in tensors)
    if is_there or any(tensor.layout != torch.strided for tensor in tensors):
        return None
    row_bytes = sum(tensor[:1].nbytes for tensor in tensors)
    if row_bytes * len(rows) >= _spare_memory(device) * _SHARE_OF_MEMORY:
        return None
    copies = [tensor.new_empty((len(rows), *tensor.shape[1:]), device=device) for tensor in tensors]
    # Copy in chunks, so that the host needs no memory for a second copy.
    count = max(1, _BYTES_AT_ONCE // max(row_bytes, 1))
    for tensor, copy in zip(tensors, copies, strict=True):
        for destination, chunk in zip(copy.split(count), rows.split(count), strict=True):
            picked = tensor.detach().index_select(0, chunk.to(tensor.device, non_blocking=True))
            destination.copy_(picked, non_blocking=True)
    return copies


def _spare_memory(device: torch.device) -> int:
    """The memory that is free at the peak so far. torch keeps that reserved until told not to."""
    released = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    return torch.cuda.mem_get_info(device)[0] - released
