"""The reporter. Training only ever adds to a queue, and a thread talks to the server."""

import threading
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

import pandas as pd

from pipetrain import ReporterMethods, Rows, RunView, Span, Summary
from pipetrain.toolkit import quoted
from pipetrain_mlflow.sender import OutOfSync, Sender, create_database
from pipetrain_mlflow.server import cause_of
from pipetrain_mlflow.settings import Settings

_MAX_QUEUED = 1000
_SECONDS_BETWEEN_TRIES = (1, 2, 5, 15, 30)


class Tracker(ReporterMethods):
    """Queues rows for the thread. A full queue is dropped, and later read from the record."""

    def __init__(self, run: RunView, settings: Settings, patience: float, every: Span) -> None:
        self.every, self._run, self._patience = every, run, patience
        self._uri = settings.uri
        self._sender = Sender(run.folder, settings, self._note_response)
        self._queue: deque[tuple[str, Any]] = deque()
        self._wake, self._ending = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)
        self._is_out_of_sync, self._is_done, self._has_warned = True, False, False
        self._status, self._error, self._answered_at = "running", "", monotonic()

    def start(self, step: int) -> None:
        if not self._run.is_rehearsal:
            # In the thread, the end of a short run could leave the database half made.
            with suppress(Exception):  # The thread meets the same error, and reports it.
                create_database(self._uri)
            self._thread.start()

    def report(self, split: str, rows: Rows) -> None:
        if split == "train":
            self._enqueue("batches", rows)

    def summary(self, split: str, summary: Summary) -> None:
        self._enqueue(split, [dict(summary)])

    def _enqueue(self, series: str, rows: Any) -> None:
        if len(self._queue) >= _MAX_QUEUED:
            self._queue.clear()
            self._is_out_of_sync = True
        self._queue.append((series, rows))
        self._wake.set()
        if self._error and not self._has_warned:
            self._has_warned = True
            self._run.warn(
                "Nothing can be sent to MLflow for now. Training goes on. The cause is: "
                f"{self._error}"
            )

    def end(self, status: str) -> None:
        if self._run.is_rehearsal:
            return
        self._status, self._answered_at = status, monotonic()
        self._ending.set()
        self._wake.set()
        while (
            self._thread.is_alive()
            and (left := self._answered_at + self._patience - monotonic()) > 0
        ):
            self._thread.join(left)
        advice = f"Send the rest with: pipetrain mlflow-sync {quoted(self._run.folder)}"
        if not self._is_done:
            cause = self._error or "it is too slow"
            self._run.warn(f"MLflow does not have all of this run ({cause}). {advice}")
        elif left_out := self._sender.describe_refused():
            self._run.warn(f"MLflow has this run, except for {left_out}. {advice}")

    def _note_response(self) -> None:
        self._answered_at = monotonic()

    def _work(self) -> None:
        failures = 0
        while True:
            is_last = self._ending.is_set()
            self._wake.clear()
            try:
                self._send(is_last)
            except Exception as error:  # No error may reach training.
                self._is_out_of_sync = True
                if not isinstance(error, OutOfSync):
                    self._error = cause_of(error)
                # The record is up to a second behind training, so OutOfSync gets a second try.
                if is_last and not (isinstance(error, OutOfSync) and failures == 0):
                    return
                self._ending.wait(
                    _SECONDS_BETWEEN_TRIES[min(failures, len(_SECONDS_BETWEEN_TRIES) - 1)]
                )
                failures = 0 if self._ending.is_set() and not is_last else failures + 1
                continue
            failures, self._error, self._is_done = 0, "", is_last
            if is_last:
                return
            self._wake.wait()

    def _send(self, is_last: bool) -> None:
        if self._is_out_of_sync:
            self._is_out_of_sync = False
            self._sender.catch_up()
        while self._queue:
            if self._is_out_of_sync:  # Rows were dropped meanwhile, and these would hide the gap.
                raise OutOfSync
            series, rows = item = self._queue.popleft()
            try:
                self._sender.send(series, pd.DataFrame(rows))
            except BaseException:
                self._queue.appendleft(item)
                raise
        if is_last:
            if self._sender.describe_refused():  # The server may have recovered.
                self._sender.catch_up()
            self._sender.finish(self._status)
