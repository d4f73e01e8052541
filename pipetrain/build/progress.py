"""How far a run has come, and what falls due next: a flush, a validation, a save, the end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, Protocol

from pipetrain.api.errors import InputError
from pipetrain.api.span import Span, Unit

# Three tenths of an epoch must count as three spans of "0.1 epochs".
_ROUNDING = 1e-9


@dataclass(slots=True)
class Progress:
    """A run's position. Checkpoints store these fields by name."""

    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    whole_epochs: int = 0
    batch: int = 0
    """The number of batches done in the current epoch."""
    epochs: float = 0.0
    validation: Literal["due", "final"] | None = None
    """A validation that has yet to end: "due" by `validate_every`, or the run's "final" one."""
    validated_step: int = 0
    stop_reason: str | None = None
    tokens: int | None = None
    """None in a run that does not count them."""

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, from 1."""
        return max(1, self.whole_epochs + (self.batch > 0))

    def advance(self, size: int, ends_epoch: bool, epoch_batches: int | None) -> None:
        self.step += 1
        self.samples += size
        self.batch = 0 if ends_epoch else self.batch + 1
        self.whole_epochs += ends_epoch
        self.epochs = self.whole_epochs + (self.batch / epoch_batches if epoch_batches else 0)

    def passed(self, span: Span) -> float:
        """How many times `span` has gone by: 2.5 for "10 steps" at step 25."""
        amount: float | None = self.step if span.unit == "steps" else getattr(self, span.unit)
        if amount is None:
            raise InputError(f'"{span}": this run does not count tokens; give steps or epochs')
        ratio = amount / span.count
        whole = round(ratio)
        return float(whole) if span.unit == "epochs" and abs(ratio - whole) < _ROUNDING else ratio


def steps_in(
    span: Span, epoch_samples: int | None, batch_size: int, sample_tokens: int | None = None
) -> int | None:
    """The first step at which `span` has gone by, where that can be known beforehand.

    `sample_tokens` is the number of tokens in a sample, if all have the same.
    """
    if span.unit == "tokens":
        if not sample_tokens:
            return None
        span = Span(f"{math.ceil(span.count / sample_tokens)} samples")
    if span.never or span.unit == "seconds":
        return None
    if span.unit == "steps":
        return int(span.count)
    if epoch_samples is None:
        return None
    epoch_batches = math.ceil(epoch_samples / batch_size)
    if span.unit == "epochs":
        return max(1, math.ceil(span.count * (1 - _ROUNDING) * epoch_batches))
    epochs, rest = divmod(int(span.count), epoch_samples)
    return epochs * epoch_batches + math.ceil(rest / batch_size)


class Timetable:
    """Each entry falls due when the run crosses a multiple of its span.

    That depends on the progress alone, so a timetable has no state to save.
    """

    def __init__(self, progress: Progress, spans: Mapping[str, Span]) -> None:
        self._progress = progress
        self._spans = {key: span for key, span in spans.items() if not span.never}
        self._counts = {key: int(progress.passed(span)) for key, span in self._spans.items()}
        self._look_ahead()

    def any_due(self) -> bool:
        """Cheap enough for every step. It may return True a moment early, but never late."""
        progress, soonest = self._progress, self._soonest
        return (
            progress.seconds >= soonest["seconds"]
            or progress.step >= soonest["steps"]
            or progress.epochs >= soonest["epochs"]
            or progress.samples >= soonest["samples"]
            or (progress.tokens or 0) >= soonest["tokens"]
        )

    def take_due(self) -> set[str]:
        counts = {key: int(self._progress.passed(span)) for key, span in self._spans.items()}
        due = {key for key, count in counts.items() if count > self._counts[key]}
        self._counts = counts
        self._look_ahead()
        return due

    def _look_ahead(self) -> None:
        units: tuple[Unit, ...] = ("seconds", "steps", "epochs", "samples", "tokens")
        self._soonest = dict.fromkeys(units, math.inf)
        for key, span in self._spans.items():
            at = (self._counts[key] + 1 - _ROUNDING) * span.count
            self._soonest[span.unit] = min(self._soonest[span.unit], at)


RankStatus = tuple[float, int | None, str | None]
"""A rank's seconds, the signal that it has received, and its reason to stop."""


class ReceivesSignals(Protocol):
    received: int | None
    """The number of a stop signal that has yet to be obeyed."""


class FlushClock:
    """Keeps the run's time, and asks for a flush once a second, at a signal and at a stop.

    This class serves one process. `LockstepClock` fills in the methods that concern other ranks.
    """

    _write_seconds = 1.0

    def __init__(self, progress: Progress, signals: ReceivesSignals) -> None:
        self._progress, self._signals = progress, signals
        self._write_at = progress.seconds + self._write_seconds
        self.restart()

    @property
    def signal(self) -> int | None:
        """A signal that is to be obeyed now."""
        return self._signals.received

    def restart(self) -> None:
        """Time since the last batch, such as that spent in the Ctrl-C menu, does not count."""
        self.origin = perf_counter() - self._progress.seconds

    def tick(self, now: float, stop_reason: str | None) -> bool:
        """Called after each batch. Returns whether to flush."""
        progress = self._progress
        progress.seconds = now - self.origin
        if stop_reason:
            progress.stop_reason = stop_reason
        return progress.seconds >= self._write_at or bool(stop_reason or self._signals.received)

    def is_time_to_write(self) -> bool:
        """True about once a second, when flushed rows should reach the disk."""
        due = self._progress.seconds >= self._write_at
        if due:
            self._write_at = self._progress.seconds + self._write_seconds
        return due

    def status(self) -> RankStatus | None:
        """What the other ranks need to hear at a flush."""
        return None

    def sync_ranks(self, statuses: Sequence[RankStatus]) -> None:
        """Agrees with the other ranks on the time, and on whether to stop."""

    def new_pass(self) -> None:
        """The split changes, so the time that a batch takes must be measured again."""
