"""A sweep's worker process. It imports torch once, and runs each job in a fork of itself.

So a job starts quickly, and nothing that the job changes or allocates outlives it.
"""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from pipetrain.distributed import orphans
from pipetrain.records.paths import OUTPUT_FOLDER
from pipetrain.sweeps.jobs import Job, Result

T = TypeVar("T")

SECONDS_TO_SAVE = 30

# Libraries that are slow to import, and whose import does not affect training. Once a job has
# imported one of their modules, the worker imports it too, so that later forks have it.
_LIBRARIES = (
    *("torch", "torchvision", "torchmetrics", "timm", "transformers", "numpy", "scipy"),
    *("pandas", "pyarrow", "sklearn", "PIL", "loky", "pipetrain"),
    *sys.stdlib_module_names,
)
_LOCAL_CODE = "pipetrain.pipeline.local_code."

_on_gpu = False
_modules_to_preload: list[str] = []


class _ForkDied(Exception):
    """A fork has ended without returning a result."""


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
    return not on_gpu or _call_in_fork(_can_use_cuda)


def run_in_fork(job: Job) -> Result:
    try:
        return _call_in_fork(partial(run_here, job))
    except _ForkDied as death:
        return Result("crashed", str(death))


def run_here(job: Job) -> Result:
    from pipetrain.sweeps.run_job import run_job

    with _redirect_output(job.folder.parents[1] / OUTPUT_FOLDER / f"{job.folder.name}.txt"):
        try:
            return run_job(job)
        except (KeyboardInterrupt, SystemExit):
            return Result("crashed", "its process was told to stop")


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


def _call_in_fork(function: Callable[[], T]) -> T:
    # On a GPU nothing is preloaded, since an import may start the driver, which a fork cannot use.
    while _modules_to_preload and not _on_gpu:
        with suppress(Exception):
            import_module(_modules_to_preload.pop(0))
    gc.freeze()  # Or the fork's first collection would touch, and so copy, every object.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    fork = context.Process(target=_send_result, args=(function, receiver, sender, os.getpid()))
    fork.start()
    sender.close()
    try:
        with receiver, suppress(EOFError, OSError):
            # The fork's own children may hold the pipe open after it has died.
            while not receiver.poll(0.5) and fork.is_alive():
                pass
            if receiver.poll():
                result: T
                result, imported = receiver.recv()
                _modules_to_preload.extend(imported)
                return result
    finally:
        fork.join(SECONDS_TO_SAVE)
        fork.kill()
    raise _ForkDied(describe_death(fork.exitcode))


def _send_result(
    function: Callable[[], object], receiver: Connection, sender: Connection, parent: int
) -> None:
    """In the fork, call the function, and send its result with the libraries that it imported."""
    receiver.close()  # So that sending fails, and does not block, if the worker has died.
    orphans.end_with(parent, SECONDS_TO_SAVE)
    inherited = set(sys.modules)
    result = function()
    imported = [name for name in list(sys.modules) if name not in inherited and _is_library(name)]
    with suppress(BrokenPipeError):
        sender.send((result, imported))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.startswith(_LOCAL_CODE)


def describe_death(code: int | None) -> str:
    if code is None or code == -9:
        return "its process was killed, perhaps for lack of memory"
    how = f"the signal {signal.strsignal(-code)!r}" if code < 0 else f"exit status {code}"
    return f"its process ended with {how}"
