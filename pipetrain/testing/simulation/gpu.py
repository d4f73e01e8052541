"""The state of a simulated GPU: its memory, its random numbers, and the host's syncs with it."""

import os
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from pipetrain.torch_utils import compat
from pipetrain.torch_utils.nested import tensors_in

T = TypeVar("T")

_INTERNAL_PATHS = (Path(torch.__file__).parent, Path(__file__).parent, Path(compat.__file__))


class SimulatedGpu:
    """A tensor is on the GPU if its storage is, so views and `.data` need no tracking."""

    def __init__(self, kind: str, memory: int) -> None:
        self.device, self.memory = torch.device(kind, 0), memory
        self.storages: WeakSet[UntypedStorage] = WeakSet()
        self.pinned: WeakSet[UntypedStorage] = WeakSet()
        self.syncs: Counter[str] = Counter()
        self.counts_syncs = False
        self.is_computing = False
        """True inside a call on GPU tensors. Any tensor that the call creates is on the GPU."""
        self.generator = torch.Generator()
        self.rnn_generator: torch.Generator | None = None
        """cuDNN's dropout generator, which is seeded again whenever `generator` is set."""
        self._process = os.getpid()

    def holds(self, tensor: Tensor) -> bool:
        return compat.storage_of(tensor) in self.storages

    def adopt(self, value: T) -> T:
        """Marks the tensors in `value` as being on the GPU."""
        for tensor in tensors_in(value):
            if os.getpid() != self._process:
                raise RuntimeError("a forked process, such as a loader's worker, cannot use a GPU")
            if self.device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
                raise TypeError(f"MPS has no {tensor.dtype}")
            if (storage := compat.storage_of(tensor)) is not None:
                self.storages.add(storage)
        return value

    def free_memory(self) -> int:
        return max(0, self.memory - sum(storage.nbytes() for storage in self.storages))

    def sync(self, cause: str) -> None:
        """Counts a wait of the host for the GPU, under the line of the code that caused it."""
        if self.counts_syncs:
            frames = (
                (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)
            )
            file, line = next(
                (file, line)
                for file, line in frames
                if not any(map(Path(file).is_relative_to, _INTERNAL_PATHS))
            )
            self.syncs[f"{file}:{line}: {cause}"] += 1

    @contextmanager
    def computing(self, on_gpu: bool) -> Iterator[None]:
        outer, self.is_computing = self.is_computing, on_gpu
        try:
            yield
        finally:
            self.is_computing = outer


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """CPU kernels draw from the global generator, so it gets `generator`'s state meanwhile."""
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)
