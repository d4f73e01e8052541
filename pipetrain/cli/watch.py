"""`show --watch`: prints the text again whenever it changes."""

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

_MIN_SECONDS_BETWEEN, _SHARE_OF_TIME = 1.0, 0.1


def watch_runs(paths: Sequence[Path], render: Callable[[], tuple[Selection, str]]) -> None:
    """Ends when the runs have stopped. A folder of runs may gain more, so only Ctrl-C ends that."""
    console, shown = Console(), None
    may_grow = any(path.is_dir() and not (has_record(path) or is_sweep(path)) for path in paths)
    with suppress(KeyboardInterrupt):
        while True:
            started = time.monotonic()
            try:
                selection, text = render()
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
            time.sleep(max(_MIN_SECONDS_BETWEEN, (time.monotonic() - started) / _SHARE_OF_TIME))


def _is_running(selection: Selection) -> bool:
    statuses = (
        [selection.sweep.status] if selection.sweep else [run.status for run in selection.runs]
    )
    return "running" in statuses
