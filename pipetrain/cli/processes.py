"""`--nproc`: starts torch's own launcher for this machine."""

import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from pipetrain.api.errors import RunFailed
from pipetrain.toolkit import usable_cores

_IS_WINDOWS = sys.platform == "win32"
_SIGKILL = 9  # Windows has no name for it.

NprocOption = Annotated[
    int, typer.Option(min=1, max=1024, metavar="N", help="Train in N processes on this machine.")
]


def launch(count: int, arguments: Sequence[object]) -> NoReturn:
    """Run `pipetrain ARGUMENTS` in `count` processes, and exit as they did."""
    # A process that fails says why; the launcher's own report would bury that. On Windows and
    # macOS it also warns as it is imported.
    logging.disable(logging.ERROR)
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from pipetrain.distributed.process_group import LAUNCHER_VARIABLE

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    # The launcher reads "$" as the start of a macro.
    command = [
        "-P",
        "-m",
        "pipetrain",
        *(str(argument).replace("$", "$$") for argument in arguments),
    ]
    try:
        with _rendezvous() as options:
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=count,
                run_id=str(uuid.uuid4()),
                rdzv_backend="c10d",
                local_addr="127.0.0.1",
                max_restarts=0,
                **options,
            )
            elastic_launch(config, sys.executable)(*command)
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        if cause := _describe_signal_exit(statuses):
            raise RunFailed(f"{cause}, so the job has ended. It can be resumed.") from None
        sys.exit(max(1, *statuses.values()))
    sys.exit(0)


@contextmanager
def _rendezvous() -> Iterator[dict[str, Any]]:
    """The launcher's options for the rendezvous, and for the signals that it forwards."""
    if not _IS_WINDOWS:
        yield {"rdzv_endpoint": "127.0.0.1:0", "signals_to_handle": "SIGTERM,SIGINT,SIGHUP,SIGUSR1"}
        return
    # The launcher's TCP stores need libuv, which Windows' builds lack (pytorch/pytorch#148283).
    # So it keeps its own state in a file, and rank 0 serves the job's store without libuv.
    os.environ.update(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", USE_LIBUV="0")
    # The console gives Ctrl-C to every process. If the launcher forwarded it too, they would take
    # it for a second Ctrl-C and exit without saving.
    signal.signal(signal.SIGINT, lambda *_: None)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield {
            "rdzv_endpoint": str(Path(folder, "store")),
            "rdzv_configs": {"store_type": "file"},
            "signals_to_handle": "SIGTERM",
        }


def _describe_signal_exit(statuses: Mapping[int, int]) -> str | None:
    """A process that a signal ends cannot say why. SIGTERM is how the launcher stops the rest."""
    for rank, status in statuses.items():
        if status == -_SIGKILL:
            return f"Process {rank} was killed, perhaps for lack of memory"
        if status < 0 and status != -signal.SIGTERM:
            return f'Process {rank} crashed with "{signal.strsignal(-status)}"'
    return None
