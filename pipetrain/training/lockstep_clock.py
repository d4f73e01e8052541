"""Keeps the ranks of a job flushing, stopping and running out of time at the same step."""

from collections.abc import Sequence
from time import perf_counter

from pipetrain.build.progress import FlushClock, Progress, RankStatus
from pipetrain.training.signals import Signals

_SECONDS_BETWEEN_SYNCS = 1.0
_MOST_BATCHES_BETWEEN_SYNCS = 200


class LockstepClock(FlushClock):
    """Counts batches, since the ranks' own clocks would disagree about when to flush.

    At each flush every rank takes rank 0's time and any rank's signal. From those, all work out the
    same number of batches until the next flush.
    """

    # A sync that comes a little early must not leave writing the record to the next one.
    _write_seconds = _SECONDS_BETWEEN_SYNCS / 2

    def __init__(self, progress: Progress, signals: Signals) -> None:
        super().__init__(progress, signals)
        signals.interactive = False  # The others would not wait while one rank shows a menu.
        self._stop_reason: str | None = None
        self._signal: int | None = None
        self._batches, self._batches_between_syncs = 0, 1

    @property
    def signal(self) -> int | None:
        return self._signal

    def tick(self, now: float, stop_reason: str | None) -> bool:
        self._stop_reason = self._stop_reason or stop_reason
        self._batches += 1
        return self._batches >= self._batches_between_syncs

    def status(self) -> RankStatus | None:
        return perf_counter() - self.origin, self._signals.received, self._stop_reason

    def sync_ranks(self, statuses: Sequence[RankStatus]) -> None:
        progress = self._progress
        clocks, signals, reasons = zip(*statuses, strict=True)
        if self._batches:
            batch_seconds = (clocks[0] - progress.seconds) / self._batches
            fitting = int(_SECONDS_BETWEEN_SYNCS / batch_seconds)
            self._batches_between_syncs = max(1, min(fitting, _MOST_BATCHES_BETWEEN_SYNCS))
        self._batches, progress.seconds = 0, clocks[0]
        self._signal = next(filter(None, signals), None)
        progress.stop_reason = progress.stop_reason or next(filter(None, reasons), None)

    def new_pass(self) -> None:
        self._batches_between_syncs = 1
