"""The state of a simulated GPU: its memory, its random numbers, and the waits for it."""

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

_NOT_THE_CALLER = (Path(torch.__file__).parent, Path(__file__).parent, Path(compat.__file__))


class Gpu:
    """A tensor is on it if its storage is, so that views and `.data` follow by themselves."""

    def __init__(self, kind: str, memory: int) -> None:
        self.device, self.memory = torch.device(kind, 0), memory
        self.storages: WeakSet[UntypedStorage] = WeakSet()
        self.pinned: WeakSet[UntypedStorage] = WeakSet()
        self.syncs: Counter[str] = Counter()
        self.counts_syncs = False
        self.is_computing = False
        """Inside a call that has its tensors here. What that makes from nothing is here too."""
        self.generator = torch.Generator()
        self.rnn_generator: torch.Generator | None = None
        """cuDNN's, which is seeded anew whenever `generator` has been set."""
        self._process = os.getpid()

    def holds(self, tensor: Tensor) -> bool:
        return compat.storage_of(tensor) in self.storages

    def take(self, value: T) -> T:
        """From now on, the tensors in it are on the GPU."""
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
        """The host waits here until the GPU has done all that it was given."""
        if self.counts_syncs:
            frames = ((f.f_code.co_filename, line) for f, line in traceback.walk_stack(None))
            file, line = next(
                (file, line)
                for file, line in frames
                if not any(map(Path(file).is_relative_to, _NOT_THE_CALLER))
            )
            self.syncs[f"{file}:{line}: {cause}"] += 1

    @contextmanager
    def computing(self, here: bool) -> Iterator[None]:
        outer, self.is_computing = self.is_computing, here
        try:
            yield
        finally:
            self.is_computing = outer


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """The CPU's kernels use its global generator, so that stands in for a moment."""
    own = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(own)
