"""Ends a process whose parent has been killed, which the operating system does not do."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.2


def end_with(parent: int, seconds_to_save: float = 0) -> None:
    """Once `parent` has ended, this process gets a SIGTERM and `seconds_to_save` to obey it."""
    threading.Thread(target=_watch, args=(parent, seconds_to_save), daemon=True).start()


def _watch(pid: int, seconds_to_save: float) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    if seconds_to_save:
        if sys.platform == "win32":  # There os.kill would end it without calling the handler.
            signal.raise_signal(signal.SIGTERM)
        else:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(seconds_to_save)
    os._exit(1)
