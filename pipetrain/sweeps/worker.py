"""A sweep's worker process. It never trains: each job runs in a fork, which then ends.

    worker           has imported torch
      data process   has prepared the data for one `Job.data_key`, where it can be shared
        job process  trains one run

So a job starts quickly, and nothing that the job changes or allocates outlives it. The data has a
process of its own so that the user's code, which preparing it imports, never enters the worker.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from pipetrain.api.reading import reading_as
from pipetrain.distributed import orphans
from pipetrain.records.paths import OUTPUT_FOLDER
from pipetrain.sweeps.forks import SECONDS_TO_SAVE, Fork, ForkDied
from pipetrain.sweeps.jobs import Job, Result

if TYPE_CHECKING:
    from pipetrain.sweeps.shared_data import SharedData

# The worker's state.
_on_gpu = False
_can_share_data = True
_data_process: tuple[str, Fork] | None = None
# Set only in the data process, and so in its forks.
_shared_data: "SharedData | None" = None


def environment(threads: int) -> dict[str, str]:
    """Variables that make NumPy's sums, and the order of a set of strings, equal in all workers."""
    limits = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    return limits | {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}


def initialize(parent: int) -> None:
    # A terminal sends Ctrl-C to every process. Only a run that is training should handle it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # The standard output is for the sweep's result.
    orphans.end_with(parent, SECONDS_TO_SAVE)


def warm_up(may_fork: bool, on_gpu: bool) -> bool:
    """Import torch, and return whether jobs can run in forks. If not, a worker runs one job."""
    global _on_gpu
    _on_gpu = on_gpu
    import_module("pipetrain.sweeps.run_job")
    if not may_fork:
        return False
    import_module("pipetrain.torch_utils.compat").import_compiler()
    with closing(_new_fork()) as fork:
        return not on_gpu or fork.call(_can_use_cuda)


def run_in_fork(job: Job) -> Result:
    try:
        if data_process := _data_process_for(job):
            return data_process.call(_run_in_new_fork, job)
    except ForkDied as death:
        _close_data_process()
        return Result("crashed", str(death))
    return _run_in_new_fork(job)


def run_here(job: Job) -> Result:
    from pipetrain.sweeps.run_job import run_job

    with _redirect_output(job.folder.parents[1] / OUTPUT_FOLDER / f"{job.folder.name}.txt"):
        try:
            return run_job(job, _shared_data)
        except (KeyboardInterrupt, SystemExit):
            return Result("crashed", "its process was told to stop")


def _new_fork() -> Fork:
    # An import may start the CUDA driver, which a fork then cannot use.
    return Fork(preload=not _on_gpu)


def _run_in_new_fork(job: Job) -> Result:
    with closing(_new_fork()) as fork:
        try:
            return fork.call(run_here, job)
        except ForkDied as death:
            return Result("crashed", str(death))


def _data_process_for(job: Job) -> Fork | None:
    """The process that holds the job's prepared data, or None if the job must prepare its own."""
    global _data_process, _can_share_data
    if _on_gpu or job.only_check or not _can_share_data:
        return None
    if _data_process is None or _data_process[0] != job.data_key:
        _close_data_process()
        _data_process = job.data_key, _new_fork()
        is_shared = _data_process[1].call(_prepare_shared_data, job)
        _can_share_data = is_shared is not False
        if not is_shared:
            _close_data_process()
            return None
    return _data_process[1]


def _prepare_shared_data(job: Job) -> bool | None:
    """Whether the data can be shared. None after an error, which the job will meet and report."""
    from pipetrain.sweeps.shared_data import SharedData

    global _shared_data
    with suppress(Exception, SystemExit), reading_as({"reading_version": job.reading_version}):
        _shared_data = SharedData.prepare(job)
        return _shared_data is not None
    return None


def _close_data_process() -> None:
    global _data_process
    if _data_process is not None:
        _data_process[1].close()
    _data_process = None


def _can_use_cuda() -> bool:
    """A fork cannot use CUDA if an import has started the driver before the fork."""
    with suppress(Exception):
        import_module("torch").cuda.init()
        return True
    return False


@contextmanager
def _redirect_output(path: Path) -> Iterator[None]:
    """Send stdout and stderr, from Python and from C, to a file for the rest of this process."""
    with suppress(OSError):  # If the disk is at fault, the run will say so.
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            if not path.stat().st_size:
                path.unlink()
