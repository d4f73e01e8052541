"""What only a CUDA device needs: its own clock, copies that overlap work, and CUDA graphs."""

from collections.abc import Generator, Iterable
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.training import nested
from pipetrain.training.view import Facts

T = TypeVar("T")

# Above this, launching kernels is a small part of a step, and graphs only cost memory.
_MOST_PARAMETERS_FOR_GRAPHS = 20_000_000


class DeviceClock:
    """The host's clock sees only the queueing of work, so batches are timed with events."""

    def __init__(self) -> None:
        self._events: list[Any] = []

    def mark(self) -> float:
        """Three times a batch. Gives the host's time."""
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        self._events.append(event)
        return perf_counter()

    def take(self, batches: int) -> NDArray[np.float64]:
        """`t_data` and `t_batch` of each. This waits for the device."""
        events, self._events = self._events[: 3 * batches], []
        events[-1].synchronize()
        milliseconds = [
            (start.elapsed_time(fetched), start.elapsed_time(end))
            for start, fetched, end in zip(events[::3], events[1::3], events[2::3], strict=True)
        ]
        return np.asarray(np.transpose(milliseconds) / 1000, np.float64)


def prefetched(items: Iterable[T], device: torch.device) -> Generator[T]:
    """Each item's tensors are copied on a side stream, while the item before is being used."""
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def copy(tensor: Tensor) -> Tensor:
        pinned = tensor if not tensor.is_cpu or tensor.is_pinned() else tensor.pin_memory()
        with torch.cuda.stream(side):
            copied = pinned.to(device, non_blocking=True)
        copied.record_stream(main)
        return copied

    ready: list[T] = []
    for item in items:
        main.wait_stream(side)
        ready.append(nested.map_tensors(copy, item))
        if len(ready) == 2:
            yield ready.pop(0)
    main.wait_stream(side)
    yield from ready


def suits_graphs(facts: Facts) -> bool:
    """A graph's next replay overwrites its outputs and gradients, so a batch may have only one."""
    plan = facts.plan
    one_pass = (
        plan.step.use == DEFAULT_STEP
        and not plan.step.options.get("updates")
        and plan.loader.micro_batch_size is None
        and facts.world.size == 1
    )
    size = sum(each.numel() for model in facts.models.values() for each in model.parameters())
    return facts.device.type == "cuda" and one_pass and size <= _MOST_PARAMETERS_FOR_GRAPHS
