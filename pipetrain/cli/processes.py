"""`--nproc`: starts torch's own launcher for this machine."""

import logging
import os
import sys
import uuid
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from pipetrain.api.errors import RunFailed
from pipetrain.toolkit import usable_cores

NprocOption = Annotated[
    int, typer.Option(min=1, max=1024, metavar="N", help="Train in N processes on this machine.")
]


def launch(count: int, arguments: Sequence[object]) -> NoReturn:
    """Run `pipetrain ARGUMENTS` in `count` processes, and exit as they did."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from pipetrain.training.parallel.process_group import LAUNCHER_VARIABLE

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    # A process that fails says why; the launcher's own account would bury that.
    logging.disable(logging.ERROR)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id=str(uuid.uuid4()),
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        signals_to_handle="SIGTERM,SIGINT,SIGHUP,SIGUSR1",
    )
    try:
        elastic_launch(config, sys.executable)("-P", "-m", "pipetrain", *map(str, arguments))
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        killed = [(rank, each) for rank, each in error.failures.items() if each.exitcode == -9]
        if killed:
            raise RunFailed(
                f"Process {killed[0][0]} was killed, perhaps for lack of memory, so the job has "
                "ended. It can be resumed."
            ) from None
        sys.exit(max(1, *(each.exitcode for each in error.failures.values())))
    sys.exit(0)
