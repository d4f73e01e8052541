"""Tells whether the process that writes a run is still alive."""

import socket
import time
from collections.abc import Mapping
from typing import Any

import psutil

_MAX_SILENCE_SECONDS = 600
# A start time is counted from the boot time, which moves when the clock is corrected.
_START_TOLERANCE_SECONDS = 5


def this_process() -> dict[str, Any]:
    process = psutil.Process()
    return {"host": socket.gethostname(), "pid": process.pid, "started": process.create_time()}


def is_alive(writer: Mapping[str, Any], last_write: float) -> bool:
    """A writer on another host counts as alive if it has written recently."""
    if writer.get("host") != socket.gethostname():
        return time.time() - last_write < _MAX_SILENCE_SECONDS
    try:
        process = psutil.Process(writer["pid"])
        same = abs(process.create_time() - writer["started"]) < _START_TOLERANCE_SECONDS
        return bool(same) and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
