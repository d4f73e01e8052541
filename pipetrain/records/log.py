"""A run's `log.jsonl`, and the few lines of it that are also printed."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog

from pipetrain.toolkit import escape_controls

_MAX_WAITING = 1000


class Log:
    """A run's log. `note` adds a line to it, and `say` also prints the line unless `quiet`.

    Lines wait in memory until `write_to`, so a run that never starts leaves no folder.
    """

    def __init__(self, quiet: bool = False, warns: bool = False) -> None:
        """With `warns`, even a quiet log prints warnings and errors."""
        self.quiet, self._warns = quiet, warns
        self._path: Path | None = None
        self._waiting: list[str] = []
        # Private processors leave the user's own structlog configuration alone.
        self._logger = structlog.BoundLogger(
            structlog.ReturnLogger(),
            [
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.format_exc_info,
                structlog.processors.JSONRenderer(),
            ],
            {},
        )

    def write_to(self, path: Path) -> None:
        self._path = path
        self._write()

    def note(self, event: str, level: str = "info", /, **fields: Any) -> None:
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(getattr(self._logger, level)(event, **fields) + "\n")
        self._write()

    def say(self, message: str, level: str = "info", /, **fields: Any) -> None:
        self.note(message, level, **fields)
        if sys.stderr is not None and (not self.quiet or (self._warns and level != "info")):
            # A terminal that has gone away is no reason to lose the run.
            with suppress(OSError, ValueError):
                print(escape_controls(message), file=sys.stderr, flush=True)

    def _write(self) -> None:
        if self._path is not None:
            # On a full disk the records raise the error; the log must not hide it with its own.
            with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.writelines(self._waiting)
            self._waiting.clear()
