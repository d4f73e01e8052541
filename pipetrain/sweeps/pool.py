"""Runs a sweep's jobs on this machine, in workers that stay alive between them."""

import os
import sys
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from typing import Any

import loky
import psutil

from pipetrain.api.errors import RunFailed
from pipetrain.pipeline.plan import Plan
from pipetrain.records.system import nvidia_gpus
from pipetrain.sweeps import worker
from pipetrain.sweeps.jobs import Job, Result
from pipetrain.toolkit import usable_cores

# Windows has no fork, and macOS's own libraries do not survive one.
MAY_FORK = sys.platform == "linux"
_MOST_BY_DEFAULT = 8
_MOST_FALSE_STARTS = 10


class _Worker:
    """A pool of one process, since the death of a process breaks its whole pool."""

    def __init__(self, threads: int, cores: int, gpu: str | None) -> None:
        env = worker.environment(threads)
        env["LOKY_MAX_CPU_COUNT"] = str(cores)  # What `usable_cores` gives a loader's workers.
        env["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # Or loky would take torch for a leak.
        env |= {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self.pool = loky.ProcessPoolExecutor(
            1, initializer=worker.begin, initargs=(os.getpid(),), env=env
        )
        self.pid: Future[int] = self.pool.submit(os.getpid)
        self.can_fork: Future[bool] = self.pool.submit(worker.warm_up, MAY_FORK, gpu is not None)
        self.busy: Future[bool] | Future[Result] | None = self.can_fork
        self.job: Job | None = None

    def start(self, job: Job) -> None:
        self.busy = self.pool.submit(
            worker.run_in_fork if self.can_fork.result() else worker.run_here, job
        )
        self.job = job

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error, BrokenExecutor):
            process = psutil.Process(self.pid.result())
            if process.ppid() == os.getpid():  # Or it has died, and another has its number.
                return [process, *process.children(recursive=True)]
        return []


class LocalExecutor:
    """Starts up to `count` workers as they are needed. Each has one GPU, if there are any."""

    def __init__(self, plan: Plan, count: int | None = None) -> None:
        self._threads, self._gpus = plan.run.threads or 1, visible_gpus(plan)
        by_cores = min(max(usable_cores() // self._threads, 1), _MOST_BY_DEFAULT)
        self._count = count or len(self._gpus) or by_cores
        self._workers: dict[int, _Worker] = {}
        self._false_starts = 0

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Result] | None]:
        waiting = deque(jobs)
        while waiting or any(each.job for each in self._workers.values()):
            self._hand_out(waiting)
            busy: dict[Future[Any], int] = {
                each.busy: place for place, each in self._workers.items() if each.busy
            }
            ended, _ = wait(busy, timeout=1, return_when=FIRST_COMPLETED)
            yield from [self._take(busy[future]) for future in ended] or [None]

    def _hand_out(self, waiting: deque[Job]) -> None:
        for place, each in list(self._workers.items()):
            if waiting and each.busy is None:
                try:
                    each.start(waiting[0])
                    waiting.popleft()
                except BrokenExecutor:
                    self._dismiss(place)
        warming = sum(each.busy is each.can_fork for each in self._workers.values())
        free = [place for place in range(self._count) if place not in self._workers]
        for place in free[: max(len(waiting) - warming, 0)]:
            gpu = self._gpus[place % len(self._gpus)] if self._gpus else None
            cores = max(usable_cores() // self._count, 1)
            self._workers[place] = _Worker(self._threads, cores, gpu)

    def _take(self, place: int) -> tuple[Job, Result] | None:
        each = self._workers[place]
        future, job, each.busy, each.job = each.busy, each.job, None, None
        assert future is not None
        error = future.exception()
        if error or (job and not each.can_fork.result()):
            self._dismiss(place)
        if job is None:
            self._false_starts = self._false_starts + 1 if error else 0
            if self._false_starts >= _MOST_FALSE_STARTS * self._count:
                raise RunFailed(f"The sweep's workers keep dying as they start: {error}")
            return None
        if error:
            killed = isinstance(error, BrokenExecutor)
            return job, Result("crashed", worker.how_it_died(None) if killed else repr(error))
        result = future.result()
        assert isinstance(result, Result)
        return job, result

    def _dismiss(self, place: int) -> None:
        self._workers.pop(place).pool.shutdown(kill_workers=True)

    def close(self) -> None:
        processes = [process for each in self._workers.values() for process in each.processes()]
        busy = [each for each in self._workers.values() if each.job]
        try:
            _have_save(busy)
        finally:
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            for place in list(self._workers):
                self._dismiss(place)


def _have_save(workers: Sequence[_Worker]) -> None:
    """Stop the runs under way, and wait for their checkpoints. A second Ctrl-C cuts that short."""
    forks = [fork for each in workers if each.can_fork.result() for fork in each.processes()[1:]]
    others = [each for each in workers if not each.can_fork.result()]
    # On Windows this would kill them. There, Ctrl-C has reached them already.
    for process in [*forks, *(it for each in others for it in each.processes()[:1])]:
        with suppress(psutil.Error):
            if sys.platform != "win32":
                process.terminate()
    deadline = time.monotonic() + worker.SECONDS_TO_SAVE
    wait([each.busy for each in others], worker.SECONDS_TO_SAVE)  # type: ignore[misc]
    for fork in forks:
        with suppress(psutil.Error):
            while fork.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def visible_gpus(plan: Plan) -> list[str]:
    """Those that the runs may use, as CUDA_VISIBLE_DEVICES names them. This starts no driver."""
    device = plan.run.device
    device = os.environ.get("PIPETRAIN_DEVICE") or device if device == "auto" else device
    if device in ("cpu", "mps"):
        return []
    names = nvidia_gpus()
    # A device such as "cuda:1" counts among all of them, so each worker must see them all.
    return [",".join(names)] if names and ":" in device else names
