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
from pipetrain.sweeps import worker as worker_process
from pipetrain.sweeps.forks import SECONDS_TO_SAVE, describe_death
from pipetrain.sweeps.jobs import Job, Result
from pipetrain.toolkit import usable_cores

# Windows has no fork, and macOS's own libraries do not survive one.
MAY_FORK = sys.platform == "linux"
_MAX_DEFAULT_WORKERS = 8
_MAX_FAILED_STARTS = 10


class _Worker:
    """A pool of one process, since the death of a process breaks its whole pool."""

    def __init__(self, threads: int, cores: int, gpu: str | None) -> None:
        env = worker_process.environment(threads)
        env["LOKY_MAX_CPU_COUNT"] = str(cores)  # What `usable_cores` gives a loader's workers.
        env["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # Or loky would take torch for a leak.
        env |= {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self.pool = loky.ProcessPoolExecutor(
            1, initializer=worker_process.initialize, initargs=(os.getpid(),), env=env
        )
        self.pid: Future[int] = self.pool.submit(os.getpid)
        self.can_fork: Future[bool] = self.pool.submit(
            worker_process.warm_up, MAY_FORK, gpu is not None
        )
        self.busy: Future[bool] | Future[Result] | None = self.can_fork
        self.job: Job | None = None

    def start(self, job: Job) -> None:
        run = worker_process.run_in_fork if self.can_fork.result() else worker_process.run_here
        self.busy, self.job = self.pool.submit(run, job), job

    def processes(self) -> list[psutil.Process]:
        """The worker's process, followed by its descendants."""
        with suppress(psutil.Error, BrokenExecutor):
            process = psutil.Process(self.pid.result())
            if process.ppid() == os.getpid():  # Otherwise it has died, and its pid was reused.
                return [process, *process.children(recursive=True)]
        return []


class LocalExecutor:
    """Starts up to `count` workers as they are needed. Each has one GPU, if there are any."""

    def __init__(self, plan: Plan, count: int | None = None) -> None:
        self._threads, self._gpus = plan.run.threads or 1, visible_gpus(plan)
        by_cores = min(max(usable_cores() // self._threads, 1), _MAX_DEFAULT_WORKERS)
        self._count = count or len(self._gpus) or by_cores
        self._workers: dict[int, _Worker] = {}
        self._failed_starts = 0

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Result] | None]:
        # Jobs with the same data follow each other, so that a worker prepares it once.
        waiting = deque(sorted(jobs, key=lambda job: job.data_key))
        while waiting or any(worker.job for worker in self._workers.values()):
            self._dispatch(waiting)
            busy: dict[Future[Any], int] = {
                worker.busy: slot for slot, worker in self._workers.items() if worker.busy
            }
            ended, _ = wait(busy, timeout=1, return_when=FIRST_COMPLETED)
            yield from [self._collect(busy[future]) for future in ended] or [None]

    def _dispatch(self, waiting: deque[Job]) -> None:
        for slot, worker in list(self._workers.items()):
            if waiting and worker.busy is None:
                try:
                    worker.start(waiting[0])
                    waiting.popleft()
                except BrokenExecutor:
                    self._shut_down(slot)
        warming = sum(worker.busy is worker.can_fork for worker in self._workers.values())
        free = [slot for slot in range(self._count) if slot not in self._workers]
        for slot in free[: max(len(waiting) - warming, 0)]:
            gpu = self._gpus[slot % len(self._gpus)] if self._gpus else None
            cores = max(usable_cores() // self._count, 1)
            self._workers[slot] = _Worker(self._threads, cores, gpu)

    def _collect(self, slot: int) -> tuple[Job, Result] | None:
        worker = self._workers[slot]
        future, job, worker.busy, worker.job = worker.busy, worker.job, None, None
        assert future is not None
        error = future.exception()
        if error or (job and not worker.can_fork.result()):
            self._shut_down(slot)
        if job is None:
            self._failed_starts = self._failed_starts + 1 if error else 0
            if self._failed_starts >= _MAX_FAILED_STARTS * self._count:
                raise RunFailed(f"The sweep's workers keep dying as they start: {error}")
            return None
        if error:
            killed = isinstance(error, BrokenExecutor)
            return job, Result("crashed", describe_death(None) if killed else repr(error))
        result = future.result()
        assert isinstance(result, Result)
        return job, result

    def _shut_down(self, slot: int) -> None:
        self._workers.pop(slot).pool.shutdown(kill_workers=True)

    def close(self) -> None:
        processes = [process for worker in self._workers.values() for process in worker.processes()]
        busy = [worker for worker in self._workers.values() if worker.job]
        try:
            _stop_and_save(busy)
        finally:
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            for slot in list(self._workers):
                self._shut_down(slot)


def _stop_and_save(workers: Sequence[_Worker]) -> None:
    """Stop the running jobs, and wait for their checkpoints. A second Ctrl-C ends the wait."""
    forking = [worker for worker in workers if worker.can_fork.result()]
    direct = [worker for worker in workers if worker not in forking]
    forks = [fork for worker in forking for fork in worker.processes()[1:]]
    # On Windows, terminate() kills at once. There, Ctrl-C has reached the runs already.
    if sys.platform != "win32":
        for process in [*forks, *(main for worker in direct for main in worker.processes()[:1])]:
            with suppress(psutil.Error):
                process.terminate()
    deadline = time.monotonic() + SECONDS_TO_SAVE
    wait([worker.busy for worker in direct], SECONDS_TO_SAVE)  # type: ignore[misc]
    for fork in forks:
        with suppress(psutil.Error):
            while fork.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


def visible_gpus(plan: Plan) -> list[str]:
    """The GPUs that runs may use, as CUDA_VISIBLE_DEVICES names them. This starts no driver."""
    device = plan.run.device
    device = os.environ.get("PIPETRAIN_DEVICE") or device if device == "auto" else device
    if device in ("cpu", "mps"):
        return []
    names = nvidia_gpus()
    # A device such as "cuda:1" is an index into all the GPUs, so each worker must see them all.
    return [",".join(names)] if names and ":" in device else names
