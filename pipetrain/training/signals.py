"""Catches stop signals, which the loop obeys once the current step has ended."""

import pdb
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType

from pipetrain.api.view import RunView
from pipetrain.data.loading.stalls import STOP_SIGNALS, Watchdog
from pipetrain.toolkit import escape_controls

_ECHO_SECONDS = 0.1
_MENU = "[s]ave, [d]ebug, [q]uit (saves first) or [c]ontinue? "


class Interrupted(BaseException):
    """The run has saved and is leaving the loop."""

    def __init__(self, number: int) -> None:
        self.number = number


class Signals:
    """Catches the signals that stop a run, and shows the Ctrl-C menu if `interactive`."""

    def __init__(self, interactive: bool = True) -> None:
        self.received: int | None = None
        self.interactive = interactive
        self.watchdog = Watchdog(lambda: self.received is not None)
        self._is_reading_input = False
        self._received_at = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread()
        # nohup asks for a hang-up to be ignored.
        numbers = [
            number
            for number in STOP_SIGNALS
            if in_main
            and not (number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN)
        ]
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            with self.watchdog.watching():
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.received is not None:
            # A wrapper such as `timeout` passes on the Ctrl-C that the terminal has also sent.
            if monotonic() - self._received_at < _ECHO_SECONDS:
                return
            raise KeyboardInterrupt
        self.received, self._received_at = number, monotonic()
        self.watchdog.start_counting()
        if self._is_reading_input:
            raise EOFError

    @property
    def can_show_menu(self) -> bool:
        at_terminal = self.interactive and sys.stdin is not None and sys.stdin.isatty()
        return at_terminal and self.received == signal.SIGINT

    def show_menu(self, run: RunView, save: Callable[[], object]) -> None:
        """The Ctrl-C menu. Continuing clears the signal; quitting leaves it to be obeyed."""
        print(f"\nPaused after step {run.step}. Another Ctrl-C exits at once.", file=sys.stderr)
        while self.received == signal.SIGINT:
            match self._read_choice():
                case "s" | "save":
                    print(escape_controls(f"Saved {save()}"), file=sys.stderr)
                case "d" | "debug":
                    _debug(run)
                case "q" | "quit":
                    return
                case "c" | "continue":
                    self.received = None

    def _read_choice(self) -> str:
        print(_MENU, end="", file=sys.stderr, flush=True)
        try:
            self._is_reading_input = True
            return input().strip().lower()
        except EOFError:
            return "quit"
        finally:
            self._is_reading_input = False


def _debug(run: RunView) -> None:
    names = {"run": run, "model": next(iter(run.models.values()))}
    print("At hand: run (models, optimizers, batch, output) and model. c returns.", file=sys.stderr)
    pdb.Pdb(nosigint=True).run("pass", names)
