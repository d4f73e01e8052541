"""Writes checkpoints to the disk one at a time, in the background where that is possible.

The background thread has a copy of the state. It touches nothing of the run but the checkpoint's
files and `Writer.write_now`.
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
from pipetrain.training.saving.pending import ATTRIBUTE, PendingCheckpoint
from pipetrain.training.state import RunState

LEAST_BYTES_FOR_BACKGROUND = 4 << 20
"""A smaller checkpoint takes milliseconds, so there is nothing to gain."""


class _Stopwatch:
    """Measures how long training has waited for a write, and how long the write has taken."""

    def __init__(self, paused_at: float) -> None:
        self._lap_started = paused_at
        self._paused_at: float | None = paused_at
        self._earlier_pause, self._in_background = 0.0, False

    def resume_training(self) -> None:
        self._earlier_pause = self.lap()["seconds"]
        self._paused_at, self._in_background = None, True

    def pause_training(self) -> None:
        self._paused_at = self._paused_at or perf_counter()

    def lap(self) -> dict[str, float]:
        """The timings for one event, since the previous call."""
        paused_at, started, now = self._paused_at, self._lap_started, perf_counter()
        seconds = self._earlier_pause + now - max(paused_at or now, started)
        self._lap_started, self._earlier_pause = now, 0.0
        background = {"background_seconds": now - started} if self._in_background else {}
        return {"seconds": seconds, **background}


@dataclass
class _Write:
    """One checkpoint, under all of its names."""

    pending: PendingCheckpoint
    then: Callable[[], object] | None  # The saver's callback, called once the files exist.
    stopwatch: _Stopwatch
    cancelled: Event = field(default_factory=Event)
    events: list[dict[str, Any]] = field(default_factory=list)
    in_use: list[str] = field(default_factory=list)
    """The names that another program has open."""


class CheckpointWriter:
    """Syncs the record's rows before writing a checkpoint, and lists it once it is on disk."""

    def __init__(self, state: RunState, record: RecordWriter, steps: dict[str, int]) -> None:
        """`steps` has the step of each checkpoint that a resume may pick, by its path."""
        self._state, self._record, self._resume_points = state, record, steps
        self._buffer = copies.Buffer()
        self._in_flight: tuple[_Write, Future[None]] | None = None
        self._in_use: set[str] = set()
        self._has_lacked_memory = False

    def write(
        self,
        saved: dict[str, Any],
        pending: PendingCheckpoint,
        then: Callable[[], object] | None,
        background: bool,
        paused_at: float,
    ) -> None:
        """Call `wait` first. `paused_at` is when training stopped for this checkpoint."""
        assert self._in_flight is None
        write = _Write(pending, then, _Stopwatch(paused_at))
        self._record.writer.set(**{ATTRIBUTE: asdict(pending)})
        self._record.writer.sync()
        if background and (copied := self._copy(saved)):
            write.stopwatch.resume_training()
            thread = ThreadPoolExecutor(1, "pipetrain-checkpoint")
            self._in_flight = write, thread.submit(self._to_disk, write, copied)
            thread.shutdown(wait=False)
            return
        try:
            self._to_disk(write, saved)
        finally:
            self._log(write)

    def raise_if_failed(self) -> None:
        """Raises the error of a background write that has failed. It never waits."""
        if self._in_flight is not None and self._in_flight[1].done():
            self.wait()

    def wait(self) -> None:
        """Waits for the background write, and raises its error."""
        if self._in_flight is None:
            return
        write, future = self._in_flight
        write.stopwatch.pause_training()
        wait([future])
        self._in_flight = None
        self._log(write)
        with self._state.in_stage("save"):
            future.result()

    @contextmanager
    def waiting_at_exit(self) -> Iterator[None]:
        """However the block ends, no write outlives it."""
        try:
            yield
            self.wait()
        except KeyboardInterrupt:  # A second Ctrl-C, which saves nothing.
            if self._in_flight is not None:
                self._in_flight[0].cancelled.set()
            raise
        finally:
            self._buffer.release()
            self._wait_after_an_error()

    def rename_staged(self) -> None:
        """Tries again to replace the files that other programs had open."""
        if self._in_use and self._in_flight is None:
            checkpoints.rename_staged(self._state.folder)

    def _to_disk(self, write: _Write, saved: dict[str, Any]) -> None:
        folder, pending = self._state.folder, write.pending
        first = folder / pending.paths[0]
        for name in pending.paths:
            if name == pending.paths[0]:
                is_in_place = checkpoints.write(first, saved, write.cancelled)
            else:
                is_in_place = checkpoints.duplicate(first, folder / name, write.cancelled)
            write.in_use += [] if is_in_place else [name]
            # Recorded at once, or after a kill the record would give this file's former step.
            event = pending.event(name, write.stopwatch.lap())
            steps = pending.added_to(self._resume_points, name)
            self._resume_points = {file: steps[file] for file in steps if (folder / file).exists()}
            attributes: dict[str, Any] = {ATTRIBUTE: {}} if name == pending.paths[-1] else {}
            if name == BEST_CHECKPOINT and "best" in saved:
                attributes[weights.ATTRIBUTE] = saved["best"]
            self._record.writer.write_now([event], resume_points=self._resume_points, **attributes)
            write.events.append(event)
        if write.then is not None:
            write.then()

    def _wait_after_an_error(self) -> None:
        """Only warns of a failed write, since the error that stopped the run matters more."""
        if self._in_flight is None:
            return
        write, stage = self._in_flight[0], self._state.stage
        try:
            self.wait()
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
                    "pipetrain reads in its place.",
                    "warning",
                )
