"""Keeps a closed or failing stdout or stderr from crashing a command, or changing its status."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from pipetrain.toolkit.disk_errors import explain_disk_error

# A pipe with no reader (EINVAL on Windows), or a descriptor that was closed.
_NO_READER_ERRNOS = (errno.EPIPE, errno.EINVAL, errno.EBADF, errno.ECONNRESET)


@contextmanager
def guarded_streams() -> Iterator[Callable[[], None]]:
    """Output that cannot be written is dropped, and a character that cannot be shown is escaped.

    Yields a function to call at the end. It raises if a file or a live pipe lost output.
    """
    errors: list[OSError] = []
    out, err = _GuardedStream(_usable(sys.stdout), errors), _GuardedStream(_usable(sys.stderr), [])

    is_terminal = out.isatty()  # A terminal may hang up during a long run.

    def check_output_written() -> None:
        out.flush()
        if errors and errors[0].errno not in _NO_READER_ERRNOS and not is_terminal:
            raise explain_disk_error(errors[0], "the standard output")

    with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
        try:
            yield check_output_written
        finally:
            out.flush()  # If it failed as Python exits, the status would be 120.


def use_utf8(stream: TextIO) -> None:
    """For data that goes to a pipe, where an escaped character would be a wrong value."""
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


def _usable(stream: TextIO | None) -> TextIO:
    if stream is None or stream.closed:
        # This takes the free descriptor. Otherwise a run's file would, for C code to print to.
        return open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: PTH123
    if isinstance(stream, io.TextIOWrapper):
        prints_all = stream.encoding.lower() == "utf-8" and stream.errors != "strict"
        if not prints_all:
            stream.reconfigure(errors="backslashreplace")
    return stream


class _GuardedStream:
    """A text stream, or the binary one under it, that adds its errors to a list."""

    def __init__(self, stream: Any, errors: list[OSError]) -> None:
        self._stream, self._errors = stream, errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> "_GuardedStream":
        return _GuardedStream(self._stream.buffer, self._errors)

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
            with suppress(OSError), open(os.devnull, "wb") as devnull:  # noqa: PTH123
                os.dup2(devnull.fileno(), self._stream.fileno())
