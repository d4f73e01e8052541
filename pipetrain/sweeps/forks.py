"""A forked process that calls functions on request."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from pipetrain.distributed import orphans

T = TypeVar("T")

SECONDS_TO_SAVE = 30

# Libraries that are slow to import, and whose import does not affect training.
_LIBRARIES = (
    *("torch", "torchvision", "torchmetrics", "timm", "transformers", "numpy", "scipy"),
    *("pandas", "pyarrow", "sklearn", "PIL", "loky", "pipetrain"),
    *sys.stdlib_module_names,
)
_LOCAL_CODE = "pipetrain.pipeline.local_code."

_imported_by_forks: list[str] = []


class ForkDied(Exception):
    """A fork has ended without returning a result."""


class Fork:
    """A copy of this process, which calls functions on request until it is closed."""

    def __init__(self, preload: bool) -> None:
        """With `preload`, first import the libraries that earlier forks needed."""
        while preload and _imported_by_forks:
            with suppress(Exception):
                import_module(_imported_by_forks.pop(0))
        gc.freeze()  # Or the fork's first collection would touch, and so copy, every object.
        context = multiprocessing.get_context("fork")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=self._serve, args=(child_pipe, os.getpid()))
        self._process.start()
        child_pipe.close()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        with suppress(EOFError, OSError):
            self._pipe.send((function, arguments))
            # The fork's own children may hold the pipe open after it has died.
            while not self._pipe.poll(0.5) and self._process.is_alive():
                pass
            if self._pipe.poll():
                result: T
                result, imported = self._pipe.recv()
                _imported_by_forks.extend(name for name in imported if name not in sys.modules)
                return result
        self.close()
        raise ForkDied(describe_death(self._process.exitcode))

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
                result = function(*arguments)
                imported = [name for name in list(sys.modules) if name not in known]
                known.update(imported)
                pipe.send((result, list(filter(_is_library, imported))))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.startswith(_LOCAL_CODE)


def describe_death(exit_code: int | None) -> str:
    if exit_code is None or exit_code == -9:
        return "its process was killed, perhaps for lack of memory"
    if exit_code < 0:
        return f"its process ended with the signal {signal.strsignal(-exit_code)!r}"
    return f"its process ended with exit status {exit_code}"
