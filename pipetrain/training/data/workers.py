"""Reads batches in DataLoader workers that obey the run's stops and never outlive it."""

import itertools
import multiprocessing
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pipetrain.api.errors import InputError
from pipetrain.toolkit import usable_cores
from pipetrain.training import orphans
from pipetrain.training.signals import STOP_SIGNALS
from pipetrain.training.stalls import LoaderStalled, waiting_for_data
from pipetrain.training.torch_utils import compat

# Elsewhere a worker starts by importing the user's script again, which must be asked for.
CAN_FORK = sys.platform == "linux"
_MOST_BY_DEFAULT = 8
_SECONDS_TO_END = 5.0


def default_count() -> int:
    return min(usable_cores(), _MOST_BY_DEFAULT) if CAN_FORK else 0


def load(dataset: Dataset[Any], count: int, pin: bool, **options: Any) -> Generator[Any]:
    """The dataset's items, which are whole batches. Closing the iterator ends the workers."""
    others = set(multiprocessing.active_children())
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=count,
        pin_memory=pin,
        worker_init_fn=_serve_the_run,
        multiprocessing_context="fork" if CAN_FORK else "spawn",
        # Without its own generator, starting the workers would draw from the global one.
        generator=torch.Generator(),
        **options,
    )
    items = _started(loader)
    workers, seconds_to_end = set(multiprocessing.active_children()) - others, _SECONDS_TO_END
    try:
        while True:
            with waiting_for_data(brief=True):
                item = next(items, None)
            if item is None:
                return
            yield item
    except LoaderStalled:
        seconds_to_end = 0.2
        raise
    finally:
        _end(items, workers, seconds_to_end)


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    if CAN_FORK:
        with _stop_signals_held():
            return iter(loader)
    # The first lock starts a helper process of multiprocessing, which lets held signals through.
    multiprocessing.get_context("spawn").Lock()
    try:
        with _stop_signals_held():
            return iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            "loader.workers: on this system a worker gets a pickled copy of the data and the "
            f"transforms, and that failed ({error}). Use functions and classes from the top level "
            "of a file, open files only when reading, or set workers = 0."
        ) from error


@contextmanager
def _stop_signals_held() -> Iterator[None]:
    """A worker inherits this, so no signal kills it in the seconds before it can ignore them."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end(items: Iterator[Any], workers: Collection[BaseProcess], seconds: float) -> None:
    """torch waits for each worker in turn, so those that hang are killed after `seconds` in all."""

    def kill() -> None:
        for worker in workers:
            worker.kill()

    timer = threading.Timer(seconds, kill)
    try:
        timer.start()
        with suppress(RuntimeError):  # How torch reports that a worker was killed.
            compat.shut_down_workers(items)
    finally:
        timer.cancel()
        kill()
    for worker in workers:
        worker.join(seconds)


def map_in_workers(
    function: Callable[[Any], Any], jobs: Iterable[Any], count: int, pin: bool, must_go_on: bool
) -> Generator[Any]:
    """With `must_go_on`, this process does the jobs itself once it has given up on the workers."""
    jobs, unanswered = itertools.tee(jobs)
    try:
        with closing(load(_Calls(function), count, pin, sampler=jobs)) as results:
            for result in results:
                next(unanswered)
                yield result
    except LoaderStalled:
        if not must_go_on:
            raise
        yield from map(function, unanswered)


def iterate_in_workers(
    function: Callable[[], Iterator[Any]], count: int, pin: bool
) -> Generator[Any]:
    return load(_Iterates(function), count, pin)


class _Iterates(IterableDataset[Any]):
    """Has each worker go through what a function yields."""

    def __init__(self, function: Callable[[], Iterator[Any]]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        return self._function()


class _Calls(Dataset[Any]):
    """Has the workers call a function on each job that the sampler gives."""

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
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert parent.pid is not None
    orphans.end_with(parent.pid)
