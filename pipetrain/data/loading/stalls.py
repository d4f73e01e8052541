"""Gives up on a batch that does not come after a stop signal, so that the run can still end.

An alarm raises `LoaderStalled` in the main thread, and only inside `waiting_for_data`. The loaders
use that block where an exception leaves the run as it was after its last step.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")  # The last is Ctrl-Break.
    if hasattr(signal, name)
]
SECONDS_BEFORE_SAVING = 3.0
SECONDS_BEFORE_FAILING = 20.0
"""For waits where giving up loses work. torchrun kills its processes after 30 seconds."""


class LoaderStalled(BaseException):
    """Not an Exception, which a dataset that retries its reads would catch."""


class Watchdog:
    """Once `is_stopping()` is true, limits each wait for data to `seconds()`."""

    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self.seconds: Callable[[], float] = lambda: SECONDS_BEFORE_FAILING
        self._is_stopping = is_stopping
        self._is_waiting = self._is_brief = self._has_given_up = False
        self._alarm: ExitStack | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        if hasattr(signal, "setitimer"):  # Windows has no alarms, and no SIGTERM to obey.
            _watchdogs[_this_thread()] = self
        try:
            yield
        finally:
            _watchdogs.pop(_this_thread(), None)

    def start_counting(self) -> None:
        """Called at each signal, and at the start of each wait."""
        if self._is_waiting and self._is_stopping() and self._alarm is None:
            self._alarm = alarm = ExitStack()
            before = signal.signal(signal.SIGALRM, self._give_up)
            alarm.callback(signal.signal, signal.SIGALRM, before or signal.SIG_DFL)
            alarm.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            seconds = SECONDS_BEFORE_SAVING if self._is_brief else self.seconds()
            # It repeats, in case a bare `except:` swallows the first.
            signal.setitimer(signal.ITIMER_REAL, seconds, 1)

    @contextmanager
    def waiting(self, brief: bool) -> Iterator[None]:
        try:
            self._is_brief, self._is_waiting = brief, True
            self.start_counting()
            yield
        finally:
            self._is_waiting = False
            if self._alarm is not None:
                self._alarm.close()
                self._alarm = None
            # A dataset that swallowed the exception may have put other samples in the batch.
            if self._has_given_up:
                self._has_given_up = False
                raise LoaderStalled from None

    def _give_up(self, *_: object) -> None:
        if self._is_waiting:
            self._has_given_up = True
            raise LoaderStalled


_watchdogs: dict[tuple[int, int], Watchdog] = {}
"""By process and thread, so that a forked worker does not use its parent's watchdog."""


def waiting_for_data(brief: bool = False) -> AbstractContextManager[None]:
    """`brief` is for a wait that can always be given up without loss."""
    watchdog = _watchdogs.get(_this_thread())
    return nullcontext() if watchdog is None else watchdog.waiting(brief)


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
