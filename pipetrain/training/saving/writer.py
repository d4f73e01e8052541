"""Takes checkpoints to the disk one at a time, in the background where that is possible.

The background thread has its own copy of the state. It touches nothing of the run but the
checkpoint's files and `Writer.write_now`.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Event
from time import perf_counter
from typing import Any

from pipetrain.checkpoints import copies
from pipetrain.checkpoints import files as checkpoints
from pipetrain.records import weights
from pipetrain.records.paths import BEST_CHECKPOINT, staged_path
from pipetrain.training.reporting.record_writer import RecordWriter
from pipetrain.training.saving.pending import ATTRIBUTE, Pending
from pipetrain.training.state import RunState

LEAST_BYTES_FOR_BACKGROUND = 4 << 20
"""A smaller checkpoint takes milliseconds, so there is nothing to gain."""


class _Stopwatch:
    """Tells how long training has waited for a write apart from how long the write has taken."""

    def __init__(self, paused_at: float) -> None:
        self._lap_started = paused_at
        self._paused_at: float | None = paused_at
        self._earlier_pause, self._in_background = 0.0, False

    def go_on_training(self) -> None:
        self._earlier_pause = self.lap()["seconds"]
        self._paused_at, self._in_background = None, True

    def pause_training(self) -> None:
        self._paused_at = self._paused_at or perf_counter()

    def lap(self) -> dict[str, float]:
        """The timings of an event, since the one before it."""
        paused_at, started, now = self._paused_at, self._lap_started, perf_counter()
        seconds = self._earlier_pause + now - max(paused_at or now, started)
        self._lap_started, self._earlier_pause = now, 0.0
        background = {"background_seconds": now - started} if self._in_background else {}
        return {"seconds": seconds, **background}


@dataclass
class _Write:
    """One checkpoint, under all of its names."""

    pending: Pending
    then: Callable[[], object] | None
    stopwatch: _Stopwatch
    cancelled: Event = field(default_factory=Event)
    events: list[dict[str, Any]] = field(default_factory=list)
    in_use: list[str] = field(default_factory=list)
    """The names that another program has open."""


class CheckpointWriter:
    """Keeps the record in step with the files: its rows are synced first, and its claims follow."""

    def __init__(self, state: RunState, record: RecordWriter, points: dict[str, int]) -> None:
        self._state, self._record, self._points = state, record, points
        self._buffer = copies.Buffer()
        self._under_way: tuple[_Write, Future[None]] | None = None
        self._in_use: set[str] = set()
        self._has_lacked_memory = False

    def write(
        self,
        saved: dict[str, Any],
        pending: Pending,
        then: Callable[[], object] | None,
        background: bool,
        paused_at: float,
    ) -> None:
        """Call `finish` first. `paused_at` is when training stopped for this checkpoint."""
        assert self._under_way is None
        write = _Write(pending, then, _Stopwatch(paused_at))
        self._record.writer.set(**{ATTRIBUTE: asdict(pending)})
        self._record.writer.sync()
        if background and (copied := self._copy(saved)):
            write.stopwatch.go_on_training()
            thread = ThreadPoolExecutor(1, "pipetrain-checkpoint")
            self._under_way = write, thread.submit(self._to_disk, write, copied)
            thread.shutdown(wait=False)
            return
        try:
            self._to_disk(write, saved)
        finally:
            self._log(write)

    def check(self) -> None:
        """Raise the error of a write that has failed. It never waits."""
        if self._under_way is not None and self._under_way[1].done():
            self.finish()

    def finish(self) -> None:
        """Wait for the write that is under way, and raise its error."""
        if self._under_way is None:
            return
        write, future = self._under_way
        write.stopwatch.pause_training()
        wait([future])
        self._under_way = None
        self._log(write)
        with self._state.in_stage("save"):
            future.result()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """However the block ends, no write outlives it."""
        try:
            yield
            self.finish()
        except KeyboardInterrupt:  # A second Ctrl-C, which saves nothing.
            if self._under_way is not None:
                self._under_way[0].cancelled.set()
            raise
        finally:
            self._buffer.release()
            self._finish_after_an_error()

    def put_in_place(self) -> None:
        """Try again for the names that other programs had open."""
        if self._in_use and self._under_way is None:
            checkpoints.put_in_place(self._state.folder)

    def _to_disk(self, write: _Write, saved: dict[str, Any]) -> None:
        folder, pending = self._state.folder, write.pending
        first = folder / pending.paths[0]
        for name in pending.paths:
            if name == pending.paths[0]:
                is_in_place = checkpoints.write(first, saved, write.cancelled)
            else:
                is_in_place = checkpoints.duplicate(first, folder / name, write.cancelled)
            write.in_use += [] if is_in_place else [name]
            # At once, so that a kill does not leave the record naming the step of the file before.
            event = pending.event(name, write.stopwatch.lap())
            points = pending.added_to(self._points, name)
            self._points = {each: at for each, at in points.items() if (folder / each).exists()}
            done: dict[str, Any] = {ATTRIBUTE: {}} if name == pending.paths[-1] else {}
            if name == BEST_CHECKPOINT and "best" in saved:
                done[weights.ATTRIBUTE] = saved["best"]
            self._record.writer.write_now([event], resume_points=self._points, **done)
            write.events.append(event)
        if write.then is not None:
            write.then()

    def _finish_after_an_error(self) -> None:
        """Whatever stopped the run is the error to report."""
        if self._under_way is None:
            return
        write, stage = self._under_way[0], self._state.stage
        try:
            self.finish()
        except Exception as error:
            self._state.stage = stage
            cause = "it was cancelled" if write.cancelled.is_set() else error
            problem = f"The checkpoint of step {write.pending.step} was not finished: {cause}"
            self._state.log.say(problem, "warning")

    def _copy(self, saved: dict[str, Any]) -> dict[str, Any] | None:
        size = copies.size_of(saved)
        if size < LEAST_BYTES_FOR_BACKGROUND:
            return None
        copied = self._buffer.copy(saved)
        if copied is None and not self._has_lacked_memory:
            self._has_lacked_memory = True
            self._state.log.say(
                f"There is no memory to spare for a copy of the checkpoint ({size / 2**20:,.0f} "
                "MiB), so training waits while it is written."
            )
        return copied

    def _log(self, write: _Write) -> None:
        log = self._state.log
        for event in write.events:
            log.note("checkpoint", step=event["step"], **event["detail"])
        for name in write.in_use:
            if name not in self._in_use:
                self._in_use.add(name)
                log.say(
                    f"{self._state.folder / name} is open in another program. Until it can be "
                    f"replaced, the newer checkpoint is {staged_path(Path(name)).name}, which "
                    "pipetrain "
                    "reads in its place.",
                    "warning",
                )
