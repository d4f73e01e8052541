"""Copies of a run's state in the host's memory, which later steps cannot change."""

import copy
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pipetrain.checkpoints.memory import spare_memory
from pipetrain.torch_utils.nested import tensors_in

_ALIGNMENT = 64
# Linux's advice, by number since Python does not name the second. Huge pages are quicker to touch
# for the first time. Without "wipe on fork", each fork of the loader's workers would make the next
# copy allocate every page anew, while the workers kept the old ones.
_HUGE_PAGES, _WIPE_ON_FORK = 14, 18
# Windows would set the memory aside twice for the other kind.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY


class Buffer:
    """One block of memory that serves copy after copy, since touching new pages is what is slow."""

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None

    def copy(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """It is valid until the next call. Gives None if there is no memory to spare for it."""
        if (block := self._reserve(size_of(state))) is None:
            return None
        used = 0

        def into_block(span: Tensor) -> Tensor:
            nonlocal used
            part = torch.frombuffer(block, dtype=span.dtype, count=len(span), offset=used)
            used += _padded(span)
            return part.copy_(span)

        return _copied(state, into_block, lambda tensor: tensor.cpu().clone())

    def release(self) -> None:
        self._block = None

    def _reserve(self, size: int) -> mmap.mmap | None:
        held = len(self._block) if self._block else 0
        is_tight = 2 * size > spare_memory() + held
        if is_tight or size > held:
            self.release()
        if self._block is None and not is_tight:
            with suppress(OSError):
                # Some state grows. Pages that are never touched cost nothing.
                self._block = mmap.mmap(-1, size + size // 16 + 1, access=_PRIVATE)
                for advice in (_WIPE_ON_FORK, _HUGE_PAGES) if sys.platform == "linux" else ():
                    self._block.madvise(advice)
        return self._block


def on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """So that the file also loads on a machine without the device. Nothing else is copied."""
    if all(tensor.is_cpu for tensor in tensors_in(state)):
        return state
    return _copied(state, Tensor.cpu, Tensor.cpu)


def size_of(state: dict[str, Any]) -> int:
    """The bytes of its plain tensors, with what they share counted once."""
    return sum(_padded(_span(group)) for group in _sharing_memory(state))


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose values are simply the bytes in its memory."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    is_odd = value.is_quantized or value.is_meta or value.is_conj() or value.is_neg()
    return not is_odd and value.numel() > 0


def _copied(
    state: dict[str, Any], plain: Callable[[Tensor], Tensor], other: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """Tensors that share memory, as tied weights do, share it in the copy and so in the file."""
    copies = {id(each): other(each) for each in tensors_in(state) if not is_plain(each)}
    for group in _sharing_memory(state):
        span = _span(group)
        copied = plain(span)
        shift = copied.storage_offset() - span.storage_offset()
        for each in group:
            copies[id(each)] = copied.as_strided(
                each.shape, each.stride(), each.storage_offset() + shift
            )
    return copy.deepcopy(state, copies)


def _sharing_memory(state: dict[str, Any]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for each in filter(is_plain, tensors_in(state)):
        storage = each.untyped_storage()
        groups[each.device, storage.data_ptr(), storage.nbytes(), each.dtype].append(each)
    return list(groups.values())


def _span(group: Sequence[Tensor]) -> Tensor:
    """A flat view of all the memory that they lie in."""

    def last(tensor: Tensor) -> int:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        return int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in axes)

    first = min(int(each.storage_offset()) for each in group)
    return group[0].as_strided([max(map(last, group)) + 1 - first], [1], first)


def _padded(span: Tensor) -> int:
    return span.nbytes + -span.nbytes % _ALIGNMENT
