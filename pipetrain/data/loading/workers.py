"""Reads batches in DataLoader workers that obey the run's stops and never outlive it."""

import copy
import gc
import itertools
import multiprocessing
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from pipetrain.api.errors import InputError
from pipetrain.data.loading.stalls import STOP_SIGNALS, LoaderStalled, waiting_for_data
from pipetrain.distributed import orphans
from pipetrain.toolkit import usable_cores
from pipetrain.torch_utils import compat, nested

# On other systems a worker imports the user's script again, so the user must ask for workers.
CAN_FORK = sys.platform == "linux"
_MAX_DEFAULT_WORKERS = 8
_SECONDS_TO_END = 5.0


def default_count() -> int:
    return min(usable_cores(), _MAX_DEFAULT_WORKERS) if CAN_FORK else 0


class Pool:
    """A DataLoader's workers. They serve one pass, or every pass with `persistent_workers`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._items: Iterator[Any] | None = None
        self._processes: set[BaseProcess] = set()
        self._seconds_to_end = _SECONDS_TO_END

    @classmethod
    def of(cls, loader: DataLoader[Any], dataset: Any, count: int) -> "Pool":
        """For iterating a user's DataLoader as it is. `dataset` may wrap the loader's dataset."""
        copied = copy.copy(loader)
        vars(copied)["dataset"] = dataset  # A DataLoader refuses a new dataset once it is made.
        copied.num_workers, copied.prefetch_factor = count, loader.prefetch_factor or 2
        copied.worker_init_fn = partial(_init_user_worker, loader.worker_init_fn, loader.dataset)
        return cls(copied)

    @classmethod
    def calling(
        cls, function: Callable[[Any], Any], like: DataLoader[Any], count: int, pin: bool, seed: int
    ) -> "Pool":
        """For calling a function on each job, in workers set up as those of `like` are."""
        loader = DataLoader(
            _JobDataset(function),
            batch_size=None,
            sampler=_JobSampler(),
            collate_fn=_pinnable if pin else _unchanged,
            num_workers=count,
            pin_memory=pin,
            timeout=like.timeout,
            worker_init_fn=partial(_init_user_worker, like.worker_init_fn, like.dataset),
            multiprocessing_context=like.multiprocessing_context,
            generator=torch.Generator().manual_seed(seed),
            prefetch_factor=like.prefetch_factor,
            persistent_workers=like.persistent_workers,
        )
        return cls(loader)

    def start(self, jobs: Iterable[Any] = ()) -> Iterator[Any]:
        """The workers copy the dataset here, and not at the first item."""
        if isinstance(self._loader.sampler, _JobSampler):
            self._loader.sampler[:] = jobs
        others = set(multiprocessing.active_children())
        self._items = _started(self._loader)
        self._processes |= set(multiprocessing.active_children()) - others
        return self._results(self._items)

    def close(self) -> None:
        if self._items is not None:
            items, self._items = self._items, None
            _shut_down(items, self._processes, self._seconds_to_end)

    def _results(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            while True:
                with waiting_for_data(brief=True):
                    taken = list(itertools.islice(items, 1))
                if not taken:
                    return
                yield taken.pop()
        except LoaderStalled:
            self._seconds_to_end = 0.2
            raise


def load(dataset: Dataset[Any], count: int, pin: bool, **options: Any) -> Generator[Any]:
    """The dataset's items, which are whole batches. Closing the iterator ends the workers."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_pinnable if pin else _unchanged,
        num_workers=count,
        pin_memory=pin,
        worker_init_fn=_init_worker,
        multiprocessing_context="fork" if CAN_FORK else "spawn",
        # Without its own generator, starting the workers would draw from the global one.
        generator=torch.Generator(),
        **options,
    )
    with closing(Pool(loader)) as pool:
        yield from pool.start()


def _started(loader: DataLoader[Any]) -> Iterator[Any]:
    if CAN_FORK:
        with _stop_signals_blocked(), _garbage_collection_paused():
            return iter(loader)
    # The first lock starts a helper process of multiprocessing, which unblocks signals.
    multiprocessing.get_context("spawn").Lock()
    try:
        with _stop_signals_blocked():
            return iter(loader)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            "loader.workers: on this system a worker gets a pickled copy of the data and the "
            f"transforms, and that failed ({error}). Use functions and classes from the top level "
            "of a file, open files only when reading, or set workers = 0."
        ) from error


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A worker inherits the blocked signals, so none kills it before it can ignore them."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """A worker inherits this too, and so frees nothing before `_init_worker`."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _shut_down(items: Iterator[Any], workers: Collection[BaseProcess], seconds: float) -> None:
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
        with closing(load(_JobDataset(function), count, pin, sampler=jobs)) as results:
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
    return load(_GeneratorDataset(function), count, pin)


@dataclass(eq=False)
class _GeneratorDataset(IterableDataset[Any]):
    """Has each worker iterate over what a function yields."""

    function: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.function()


class _JobSampler(list[Any]):
    """A sampler that is filled anew for each pass."""


@dataclass(eq=False)
class _JobDataset(Dataset[Any]):
    """Has the workers call a function on each job that the sampler gives."""

    function: Callable[[Any], Any]

    def __getitem__(self, job: Any) -> Any:
        return self.function(job)


def _unchanged(item: Any) -> Any:
    return item


def _pinnable(item: Any) -> Any:
    """An expanded tensor cannot be pinned."""

    def is_expanded(tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and 0 in tensor.stride()

    if not any(map(is_expanded, nested.tensors_in(item))):
        return item
    return nested.map_tensors(
        lambda tensor: tensor.contiguous() if is_expanded(tensor) else tensor, item
    )


def _init_user_worker(init: Callable[[int], None] | None, dataset: Any, worker: int) -> None:
    _init_worker(worker)
    # `init` looks there for its copy of the dataset, and torch has frozen that object.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if init is not None:
        init(worker)


def _init_worker(_worker: int) -> None:
    # The parent's garbage may hold CUDA tensors, and freeing one aborts a forked process.
    gc.freeze()
    gc.enable()
    # Terminals and job schedulers signal every process, and the current step must still finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert parent.pid is not None
    orphans.end_with(parent.pid)
