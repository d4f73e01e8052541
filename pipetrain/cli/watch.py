"""`show --watch`: the same text, kept current."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console

from pipetrain.analysis.selection import Selection
from pipetrain.api.errors import InputError
from pipetrain.records.reader import has_record
from pipetrain.records.sweep import is_sweep
from pipetrain.toolkit import escape_controls

_LEAST_SECONDS_BETWEEN, _SHARE_OF_TIME = 1.0, 0.1


def watch_runs(paths: Sequence[Path], look: Callable[[], tuple[Selection, str]]) -> None:
    """Until the runs have stopped. A folder of runs may get more, so only Ctrl-C ends that."""
    console, shown = Console(), None
    may_grow = any(it.is_dir() and not (has_record(it) or is_sweep(it)) for it in paths)
    with suppress(KeyboardInterrupt):
        while True:
            started = time.monotonic()
            try:
                selection, text = look()
                is_over = not may_grow and not _is_running(selection)
            except InputError as error:
                if shown is None and not may_grow:
                    raise
                text, is_over = str(error), not may_grow
            if text != shown:
                console.clear()  # This does nothing in a pipe.
                shown, end = text, "\n" if console.is_terminal else "\n\n"
                print(escape_controls(text), end=end, flush=True)
            if is_over:
                return
            # Reading a long record takes a core from the very run that is being watched.
            time.sleep(max(_LEAST_SECONDS_BETWEEN, (time.monotonic() - started) / _SHARE_OF_TIME))


def _is_running(selection: Selection) -> bool:
    statuses = [selection.sweep.status] if selection.sweep else [it.status for it in selection.runs]
    return "running" in statuses
