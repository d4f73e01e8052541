"""Keeps a split's tensors on the GPU, where they leave the steps enough memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipetrain.torch_utils import compat

_SHARE_OF_MEMORY = 0.5
_BYTES_AT_ONCE = 2**26


class KeptRows:
    """A split's rows, kept on the GPU from its second pass on.

    Only then is it known how much memory the steps need, and one pass gains nothing by them.
    """

    def __init__(self, rows: Tensor, device: torch.device) -> None:
        self._rows, self._device = rows, device
        self._passes = 0
        self._kept: list[Tensor] | None = None
        self._sources: Sequence[Tensor] = ()
        self._writes: list[tuple[int, int]] = []

    def next_pass(self, tensors: Sequence[Tensor], may_change: bool) -> list[Tensor] | None:
        """Tensors that have changed since the last pass are copied again."""
        self._passes += 1
        writes = [(id(tensor), compat.times_written(tensor)) for tensor in tensors]
        if self._passes == 2 or (self._passes > 2 and may_change and writes != self._writes):
            self._kept = None  # Its memory counts as free.
            self._kept = _uploaded(tensors, self._rows, self._device)
        self._sources, self._writes = tensors, writes  # Held, so that no other gets their ids.
        return self._kept


def _uploaded(tensors: Sequence[Tensor], rows: Tensor, device: torch.device) -> list[Tensor] | None:
    """These rows of each tensor on the GPU, or None if that is needless or takes too much room."""
    is_there = all(tensor.device == device for tensor in tensors)
    if is_there or any(tensor.layout != torch.strided for tensor in tensors):
        return None
    row_bytes = sum(tensor[:1].nbytes for tensor in tensors)
    if row_bytes * len(rows) >= _spare_memory(device) * _SHARE_OF_MEMORY:
        return None
    copies = [each.new_empty((len(rows), *each.shape[1:]), device=device) for each in tensors]
    # In parts, so that the host needs no room for a second copy.
    count = max(1, _BYTES_AT_ONCE // max(row_bytes, 1))
    for tensor, copy in zip(tensors, copies, strict=True):
        for into, some in zip(copy.split(count), rows.split(count), strict=True):
            picked = tensor.detach().index_select(0, some.to(tensor.device, non_blocking=True))
            into.copy_(picked, non_blocking=True)
    return copies


def _spare_memory(device: torch.device) -> int:
    """What would be free at the peak so far. torch keeps the peak's memory, unless told not to."""
    given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    return torch.cuda.mem_get_info(device)[0] - given_back
