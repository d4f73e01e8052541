"""What a worker process does. It never trains: each job runs in a fork of it, which then ends.

    worker             has imported torch
      data's process   has prepared the data for one `Job.data_key`
        job's process  trains one run

So a job starts warm, and nothing that it changes or allocates outlives it.
"""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipetrain.api.reading import reading_as
from pipetrain.distributed import orphans
from pipetrain.records.paths import OUTPUT_FOLDER
from pipetrain.sweeps.jobs import Job, Result

if TYPE_CHECKING:
    from pipetrain.sweeps.data import KeptData

SECONDS_TO_SAVE = 30

# Slow to import, and known to leave training as it is. Once a job has used one, the next has it.
_LIBRARIES = (
    *("torch", "torchvision", "torchmetrics", "timm", "transformers", "numpy", "scipy"),
    *("pandas", "pyarrow", "sklearn", "PIL", "loky", "pipetrain"),
    *sys.stdlib_module_names,
)
_LOCAL_CODE = "pipetrain.pipeline.local_code."

_on_gpu = False
_shares_data = True
_wanted: list[str] = []
_data_process: "tuple[str, _Fork] | None" = None
_kept: "KeptData | None" = None


class Died(Exception):
    """A fork has ended without an answer."""


def environment(threads: int) -> dict[str, str]:
    """Fixed, so that NumPy's sums and the order of a set of strings are the same in all workers."""
    limits = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    return limits | {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}


def begin(parent: int) -> None:
    # A terminal sends Ctrl-C to every process. Only a run that is training should heed it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # The standard output is for the sweep's result.
    orphans.end_with(parent, SECONDS_TO_SAVE)


def warm_up(may_fork: bool, on_gpu: bool) -> bool:
    """Says whether jobs can run in forks. If not, this process can do only one."""
    global _on_gpu
    _on_gpu = on_gpu
    import_module("pipetrain.sweeps.training")
    if not may_fork:
        return False
    import_module("pipetrain.torch_utils.compat").import_compiler()
    with closing(_Fork()) as fork:
        return not on_gpu or bool(fork.call(_can_use_cuda))


def do(job: Job) -> Result:
    global _data_process
    try:
        if _on_gpu or job.only_check or not _shares_data:
            return _in_a_fork(job)
        if _data_process is None or _data_process[0] != job.data_key:
            _drop_data()
            _data_process = job.data_key, _Fork()
            if not _keeps(_data_process[1], job):
                _drop_data()
                return _in_a_fork(job)
        result: Result = _data_process[1].call(_in_a_fork, job)
    except Died as death:
        _drop_data()
        return Result("crashed", str(death))
    return result


def do_here(job: Job) -> Result:
    from pipetrain.sweeps.training import run_job

    with _output_to(job.folder.parents[1] / OUTPUT_FOLDER / f"{job.folder.name}.txt"):
        try:
            return run_job(job, _kept)
        except (KeyboardInterrupt, SystemExit):
            return Result("crashed", "its process was told to stop")


def _in_a_fork(job: Job) -> Result:
    with closing(_Fork()) as fork:
        try:
            result: Result = fork.call(do_here, job)
        except Died as death:
            return Result("crashed", str(death))
    return result


def _keeps(fork: "_Fork", job: Job) -> bool:
    global _shares_data
    answer = fork.call(_keep_data, job)
    _shares_data = answer is not False
    return bool(answer)


def _keep_data(job: Job) -> bool | None:
    """Whether such data can be kept, or None after an error, which the job will meet and report."""
    from pipetrain.sweeps.data import KeptData

    global _kept
    with suppress(Exception, SystemExit), reading_as({"reading_version": job.reading_version}):
        _kept = KeptData.prepare(job)
        return _kept is not None
    return None


def _drop_data() -> None:
    global _data_process
    if _data_process is not None:
        _data_process[1].close()
    _data_process = None


def _can_use_cuda() -> bool:
    """A fork cannot, if some import has started the driver."""
    with suppress(Exception):
        import_module("torch").cuda.init()
        return True
    return False


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Whatever the run prints, from Python or from C, for the rest of this process."""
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


class _Fork:
    """A copy of this process, which calls functions on request until it is closed."""

    def __init__(self) -> None:
        while _wanted and not _on_gpu:
            with suppress(Exception):
                import_module(_wanted.pop(0))
        gc.freeze()  # Or the copy's first collection would touch, and so copy, every object.
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs, os.getpid()))
        self._process.start()
        theirs.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with suppress(EOFError, OSError):
            self._pipe.send((function, arguments))
            # Its own children may hold the pipe open after it has died.
            while not self._pipe.poll(0.5) and self._process.is_alive():
                pass
            if self._pipe.poll():
                answer, imported = self._pipe.recv()
                _wanted.extend(name for name in imported if name not in sys.modules)
                return answer
        self.close()
        raise Died(how_it_died(self._process.exitcode))

    def close(self) -> None:
        self._pipe.close()
        self._process.join(SECONDS_TO_SAVE)
        self._process.kill()

    def _serve(self, pipe: Connection, parent: int) -> None:
        self._pipe.close()
        orphans.end_with(parent, SECONDS_TO_SAVE)
        known = set(sys.modules)
        with suppress(EOFError, BrokenPipeError, ConnectionResetError):
            while True:
                function, arguments = pipe.recv()
                answer = function(*arguments)
                new = [name for name in list(sys.modules) if name not in known]
                known.update(new)
                pipe.send((answer, list(filter(_is_library, new))))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.startswith(_LOCAL_CODE)


def how_it_died(code: int | None) -> str:
    if code is None or code == -9:
        return "its process was killed, perhaps for lack of memory"
    how = f"the signal {signal.strsignal(-code)!r}" if code < 0 else f"exit status {code}"
    return f"its process ended with {how}"
