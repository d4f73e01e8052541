"""Keeps a command going, with its own exit status, whatever has become of its output."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from pipetrain.toolkit.disk_errors import explain_disk_error

# A pipe with no reader (EINVAL on Windows), or a descriptor that was closed.
_NOBODY_READS = (errno.EPIPE, errno.EINVAL, errno.EBADF, errno.ECONNRESET)


@contextmanager
def guarded_streams() -> Iterator[Callable[[], None]]:
    """Output that cannot be written is dropped, and a character that cannot be shown is escaped.

    Gives a check for the end, which raises if output was lost although somebody wanted it.
    """
    errors: list[OSError] = []
    out, err = _Guarded(_usable(sys.stdout), errors), _Guarded(_usable(sys.stderr), [])

    is_terminal = out.isatty()  # It may hang up under a long run.

    def require_delivered() -> None:
        out.flush()
        if errors and errors[0].errno not in _NOBODY_READS and not is_terminal:
            raise explain_disk_error(errors[0], "the standard output")

    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        try:
            yield require_delivered
        finally:
            out.flush()  # If it failed as Python exits, the status would be 120.


def use_utf8(stream: TextIO) -> None:
    """For data in a pipe, in which an escape would be a wrong value."""
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


def _usable(stream: TextIO | None) -> TextIO:
    if stream is None or stream.closed:
        # It takes the free descriptor, which a run's file would get, and C code then print into.
        return open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: PTH123
    if isinstance(stream, io.TextIOWrapper):
        prints_all = stream.encoding.lower() == "utf-8" and stream.errors != "strict"
        if not prints_all:
            stream.reconfigure(errors="backslashreplace")
    return stream


class _Guarded:
    """A text stream, or the binary one under it, that adds its errors to a list."""

    def __init__(self, stream: Any, errors: list[OSError]) -> None:
        self._stream, self._errors = stream, errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> "_Guarded":
        return _Guarded(self._stream.buffer, self._errors)

    def write(self, content: str | bytes) -> int:
        self._try(self._stream.write, content)
        return len(content)

    def writelines(self, lines: Iterable[str | bytes]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., object], *arguments: object) -> None:
        try:
            method(*arguments)
        except OSError as error:
            self._errors.append(error)
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
