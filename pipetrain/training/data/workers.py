"""Reads batches in DataLoader workers that obey the run's stops and never outlive it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pipetrain.training.stops import STOP_SIGNALS

# Elsewhere a worker starts by importing the user's script again, which must be asked for.
CAN_FORK = sys.platform == "linux"
_MOST_BY_DEFAULT = 8


def default_count() -> int:
    return min(len(psutil.Process().cpu_affinity()), _MOST_BY_DEFAULT) if CAN_FORK else 0


def load(dataset: Dataset[Any], count: int, pin: bool, **options: Any) -> Generator[Any]:
    """The dataset's items, which are whole batches. Closing the iterator ends the workers."""
    others = set(multiprocessing.active_children())
    items = iter(
        DataLoader(
            dataset,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=count,
            pin_memory=pin,
            worker_init_fn=_serve_the_run,
            multiprocessing_context="fork" if CAN_FORK else None,
            # Without its own generator, starting the workers would draw from the global one.
            generator=torch.Generator(),
            **options,
        )
    )
    workers = set(multiprocessing.active_children()) - others
    try:
        yield from items
    finally:
        # Dropping the iterator does this too, but a traceback may be keeping it alive.
        items._shutdown_workers()  # type: ignore[attr-defined]
        for worker in workers:
            worker.kill()
            worker.join()


def map_in_workers(
    function: Callable[[Any], Any], jobs: Iterable[Any], count: int, pin: bool
) -> Generator[Any]:
    return load(_Calls(function), count, pin, sampler=jobs)


def iterate_in_workers(
    function: Callable[[], Iterator[Any]], count: int, pin: bool
) -> Generator[Any]:
    return load(_Iterates(function), count, pin)


class _Iterates(IterableDataset[Any]):
    def __init__(self, function: Callable[[], Iterator[Any]]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        return self._function()


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, job: Any) -> Any:
        return self._function(job)


def _unchanged(item: Any) -> Any:
    return item


def _serve_the_run(_worker: int) -> None:
    # Terminals and job schedulers signal every process, and the step in hand must still finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None
    threading.Thread(target=_exit_with, args=(parent.pid,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
