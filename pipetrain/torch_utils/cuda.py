"""What only a CUDA device needs: its own clock, copies that overlap work, and CUDA graphs."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import chain, pairwise
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.pipeline.plan import Plan
from pipetrain.torch_utils import nested

T = TypeVar("T")

# Above this, launching kernels is a small part of a step, and graphs only cost memory.
_MAX_PARAMETERS_FOR_GRAPHS = 20_000_000


def is_usable() -> bool:
    """Whether CUDA itself can start a GPU."""
    # Importing Lightning sets this. torch then asks NVML, which also counts GPUs that CUDA cannot
    # use, and goes on to use them in its own code.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    return torch.cuda.is_available()


class DeviceClock:
    """The CPU's clock sees only the queueing of work, so batches are timed with events."""

    def __init__(self) -> None:
        # To look up the stream, or to make an event, costs more than to record one.
        self._stream = torch.cuda.current_stream()
        self._events: list[Any] = []
        self._recorded = 0

    def mark(self) -> float:
        """Record an event and return the CPU's time. Called at a batch's start, fetch and end."""
        if self._recorded == len(self._events):
            self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[self._recorded].record(self._stream)
        self._recorded += 1
        return perf_counter()

    def take(self, batches: int) -> NDArray[np.float64]:
        """`t_data` and `t_batch` of each batch. This waits for the device."""
        events, self._recorded = self._events[: 3 * batches], 0
        events[-1].synchronize()
        milliseconds = [
            (start.elapsed_time(fetched), start.elapsed_time(end))
            for start, fetched, end in zip(events[::3], events[1::3], events[2::3], strict=True)
        ]
        return np.asarray(np.transpose(milliseconds) / 1000, np.float64)


def uploader(device: torch.device) -> Callable[[T], T]:
    """A function that starts copying a value's tensors on a side stream, while the GPU computes.

    A call's result may be used only after the next call. To finish the last copy, pass None.
    """
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor
        # An expanded tensor cannot be pinned.
        pinned = tensor.contiguous() if 0 in tensor.stride() else tensor
        pinned = pinned if pinned.is_pinned() else pinned.pin_memory()
        with torch.cuda.stream(side):
            copied = pinned.to(device, non_blocking=True)
        copied.record_stream(main)
        return copied

    def upload(value: T) -> T:
        main.wait_stream(side)
        return nested.move_tensors(copy, value)  # type: ignore[no-any-return]

    return upload


def prefetched(items: Iterable[T], device: torch.device) -> Generator[T]:
    """Each item's tensors are copied while the item before is being used."""
    upload: Callable[[Any], Any] = uploader(device)
    for item, _ in pairwise(map(upload, chain(items, [None]))):
        yield item


def suits_graphs(
    plan: Plan, device: torch.device, models: Mapping[str, nn.Module], world_size: int
) -> bool:
    """A graph's next replay overwrites its outputs and gradients, so a batch may have only one."""
    one_pass = (
        plan.step.use == DEFAULT_STEP
        and not plan.step.options.get("updates")
        and plan.loader.micro_batch_size is None
        and world_size == 1
    )
    parameters = [parameter for model in models.values() for parameter in model.parameters()]
    if device.type != "cuda" or not one_pass or any(map(is_lazy, parameters)):
        return False  # A lazy module's size is not known yet.
    return sum(parameter.numel() for parameter in parameters) <= _MAX_PARAMETERS_FOR_GRAPHS
