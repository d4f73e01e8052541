"""Suggests a learning rate from a range test's losses, or says why it cannot."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Noise alone falls this far in under one test in a hundred.
_MIN_STANDARD_ERRORS = 5.0
_MIN_RELATIVE_FALL = 1e-3


@dataclass(frozen=True)
class Suggestion:
    """The `rate` at which the loss fell fastest, or the `reason` why there is none."""

    smoothed: Floats
    """A value for each loss before the first that is not finite."""
    rate: float | None = None
    reason: str | None = None


def suggest(rates: Floats, losses: Floats, planned_steps: int, diverged: bool) -> Suggestion:
    """The rates must rise by the same factor at each step."""
    finite = np.isfinite(losses)
    losses = losses if finite.all() else losses[: finite.argmin()]
    if not len(losses):
        reason = "the loss is not finite before any update, so look at the data and the model"
        return Suggestion(losses, reason=reason)
    radius = max(planned_steps // 25, 1)
    # The median removes single bad batches, and the mean smooths the median's steps.
    smoothed = _windows(np.median(_windows(losses, radius), axis=1), radius).mean(axis=1)
    if len(losses) <= 4 * radius or _rose_at_once(losses, smoothed, radius):
        reason = f"the loss rose at once, from a rate of {rates[0]:.2g}; try a lower --start"
        return Suggestion(smoothed, reason=reason)
    if not _has_fallen(losses, smoothed, radius):
        advice = "a lower --start" if diverged else "a wider range"
        reason = (
            f"from {rates[0]:.2g} to {rates[-1]:.2g} the loss never fell by more than it varies "
            f"between batches; try {advice}, more --steps or a larger batch"
        )
        return Suggestion(smoothed, reason=reason)
    # Coming down again from a spike is no progress, so only new lows count.
    lowest = np.minimum.accumulate(smoothed)
    falls = lowest[: -2 * radius] - lowest[2 * radius :]
    steepest = int(falls.argmax()) + radius
    margin = 3 * radius  # Smoothing flattens both ends, which moves a fall there inwards.
    if steepest < margin:
        reason = "the loss fell fastest at the start of the range; try a lower --start"
    elif steepest >= len(losses) - margin and not diverged:
        reason = "the loss fell fastest at the end of the range; try a higher --end"
    else:
        return Suggestion(smoothed, rate=float(f"{rates[steepest]:.2g}"))
    return Suggestion(smoothed, reason=reason)


def _windows(values: Floats, radius: int) -> Floats:
    """A centred window for each value. A trailing one would shift the fall to a higher rate."""
    return sliding_window_view(np.pad(values, radius, mode="reflect"), 2 * radius + 1)


def _rose_at_once(losses: Floats, smoothed: Floats, radius: int) -> bool:
    """Whether the first updates raised the loss, and it never fell far below its first value."""
    untrained = losses[0]
    is_harmed = np.median(losses[: 4 * radius]) > untrained + abs(untrained)
    return bool(is_harmed and smoothed.min() > untrained - 0.1 * abs(untrained))


def _has_fallen(losses: Floats, smoothed: Floats, radius: int) -> bool:
    """Whether the loss fell by more than its noise, which is measured at the lowest rates."""
    early = losses[: max(len(losses) // 3, 4 * radius)]
    noise = np.diff(early).std() / np.sqrt(2)
    start = float(np.median(losses[: 4 * radius]))
    min_fall = max(
        _MIN_STANDARD_ERRORS * noise / np.sqrt(2 * radius + 1), _MIN_RELATIVE_FALL * abs(start)
    )
    return bool(start - smoothed[radius:-radius].min() > min_fall)
