"""Keeps the run's clock, and says when it is time to flush or to look at a signal."""

from time import perf_counter
from typing import TypeVar

from pipetrain.training.processes.world import World
from pipetrain.training.progress import Progress
from pipetrain.training.stops import Stops

T = TypeVar("T")

_MEETING_SECONDS = 1.0
_MOST_BATCHES_APART = 200


class Pulse:
    _flush_seconds = 1.0

    def __init__(self, progress: Progress, stops: Stops) -> None:
        self._progress, self._stops = progress, stops
        self._flush_at = progress.seconds + self._flush_seconds
        self.restart_clock()

    @property
    def signal(self) -> int | None:
        """A signal that is to be obeyed now."""
        return self._stops.signal

    def restart_clock(self) -> None:
        """Time before this call, such as a pause, does not count."""
        self.origin = perf_counter() - self._progress.seconds

    def beat(self, now: float, stop_reason: str | None = None) -> bool:
        """Called after each batch. Says whether there is something to attend to."""
        progress = self._progress
        progress.seconds = now - self.origin
        if stop_reason:
            progress.stop_reason = stop_reason
        return progress.seconds >= self._flush_at or bool(stop_reason or self._stops.signal)

    def meet(self, news: T) -> list[T]:
        """Called at each flush. Gives every process's news, by rank."""
        return [news]

    def new_pass(self) -> None:
        """Batches of another split, which may take another time, are coming."""

    def take_second(self) -> bool:
        """True about once a second."""
        due = self._progress.seconds >= self._flush_at
        if due:
            self._flush_at = self._progress.seconds + self._flush_seconds
        return due


class SharedPulse(Pulse):
    """Processes must act at the same step, so clocks, signals and stops count only at meetings.

    Each meeting sets the number of batches until the next, and nothing is exchanged in between.
    """

    # A meeting that comes a little early must not leave the flush to the next one.
    _flush_seconds = _MEETING_SECONDS / 2

    def __init__(self, progress: Progress, stops: Stops, world: World) -> None:
        super().__init__(progress, stops)
        self._world = world
        self._stop_reason: str | None = None
        self._signal: int | None = None
        self._batches, self._apart = 0, 1

    @property
    def signal(self) -> int | None:
        return self._signal

    def beat(self, now: float, stop_reason: str | None = None) -> bool:
        self._stop_reason = self._stop_reason or stop_reason
        self._batches += 1
        return self._batches >= self._apart

    def meet(self, news: T) -> list[T]:
        progress = self._progress
        own = (perf_counter() - self.origin, self._stops.signal, self._stop_reason, news)
        clocks, signals, reasons, all_news = zip(*self._world.gather(own), strict=True)
        if self._batches:
            batch_seconds = (clocks[0] - progress.seconds) / self._batches
            self._apart = max(1, min(int(_MEETING_SECONDS / batch_seconds), _MOST_BATCHES_APART))
        self._batches, progress.seconds = 0, clocks[0]
        self._signal = next(filter(None, signals), None)
        progress.stop_reason = progress.stop_reason or next(filter(None, reasons), None)
        return list(all_news)

    def new_pass(self) -> None:
        self._apart = 1
