"""Copies of a run's state in CPU memory, which later steps cannot change."""

import copy
import mmap
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from pipetrain.torch_utils.nested import tensors_in

_ALIGNMENT = 64
# Linux's advice, by number since Python does not name the second. Huge pages are quicker to touch
# for the first time. Without "wipe on fork", each fork of the loader's workers would make the next
# copy allocate every page anew, while the workers kept the old ones.
_HUGE_PAGES, _WIPE_ON_FORK = 14, 18
# With ACCESS_COPY, Windows would commit the memory twice.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY

# A control group's limit, its use, and the part of that which is only a cache of files.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)")
_CGROUP_V2 = ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)")


class Buffer:
    """One block of memory that is reused for every copy.

    Touching new pages is the slow part of a copy. With new tensors, each pause for a large
    checkpoint takes about five times as long.
    """

    def __init__(self) -> None:
        self._block: mmap.mmap | None = None

    def copy(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """The copy is valid until the next call. Returns None if there is no memory to spare."""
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
                if sys.platform == "linux":
                    self._block.madvise(_WIPE_ON_FORK)
                    self._block.madvise(_HUGE_PAGES)
        return self._block


def on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Moves tensors to the CPU, so that the file loads on a machine without the device."""
    if all(tensor.is_cpu for tensor in tensors_in(state)):
        return state
    return _copied(state, Tensor.cpu, Tensor.cpu)


def size_of(state: dict[str, Any]) -> int:
    """The bytes of the state's plain tensors, with shared memory counted once."""
    return sum(_padded(_span(group)) for group in _sharing_memory(state))


def is_plain(value: Any) -> bool:
    """Whether `value` is a dense tensor whose values are simply the bytes in its memory."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    is_special = value.is_quantized or value.is_meta or value.is_conj() or value.is_neg()
    return not is_special and value.numel() > 0


def _copied(
    state: dict[str, Any], plain: Callable[[Tensor], Tensor], other: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """Tensors that share memory, as tied weights do, share it in the copy and so in the file."""
    copies = {id(tensor): other(tensor) for tensor in tensors_in(state) if not is_plain(tensor)}
    for group in _sharing_memory(state):
        span = _span(group)
        copied = plain(span)
        shift = copied.storage_offset() - span.storage_offset()
        for view in group:
            copies[id(view)] = copied.as_strided(
                view.shape, view.stride(), view.storage_offset() + shift
            )
    return copy.deepcopy(state, copies)


def _sharing_memory(state: dict[str, Any]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in filter(is_plain, tensors_in(state)):
        storage = tensor.untyped_storage()
        groups[tensor.device, storage.data_ptr(), storage.nbytes(), tensor.dtype].append(tensor)
    return list(groups.values())


def _span(group: Sequence[Tensor]) -> Tensor:
    """A flat view of all the memory that the tensors in `group` lie in."""

    def last(tensor: Tensor) -> int:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        return int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in axes)

    first = min(int(view.storage_offset()) for view in group)
    return group[0].as_strided([max(map(last, group)) + 1 - first], [1], first)


def _padded(span: Tensor) -> int:
    return span.nbytes + -span.nbytes % _ALIGNMENT


def spare_memory(root: Path = Path("/")) -> int:
    """How many more bytes this process can take without being killed for it.

    Between two steps the activations are gone, so room is left for their return.
    """
    free = min([psutil.virtual_memory().available, *_left_in_control_groups(root)])
    with suppress(OSError, KeyError):
        status = (root / "proc/self/status").read_text(encoding="utf-8", errors="replace")
        kib = dict(re.findall(r"^Vm(HWM|RSS):\s*(\d+)", status, re.MULTILINE))
        free -= (int(kib["HWM"]) - int(kib["RSS"])) * 1024
    return free


def _left_in_control_groups(root: Path) -> Iterator[int]:
    """A container or a cluster's job has limits that the machine's own figures do not show."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller not in ("", "memory"):
            continue
        path = Path(name.lstrip("/"))
        limit, use, cache = _CGROUP_V1 if controller else _CGROUP_V2
        for group in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            with suppress(OSError, ValueError):  # The group is not mounted, or has no limit.
                allowed, used, counts = (
                    (folder / file).read_text(encoding="utf-8")
                    for file in (limit, use, "memory.stat")
                )
                cached = sum(map(int, re.findall(cache, counts, re.MULTILINE)))
                yield int(allowed) - int(used) + cached
