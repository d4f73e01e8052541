"""Reads a rate off a range test's losses, or says why none can be."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# In standard errors. Noise alone passes it in under one test in a hundred.
_CLEAR_FALL = 5.0
_LEAST_SHARE_FALLEN = 1e-3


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
    reach = max(planned_steps // 25, 1)
    # The median takes out single bad batches, and the mean the steps that it leaves.
    smoothed = _around(np.median(_around(losses, reach), axis=1), reach).mean(axis=1)
    if len(losses) <= 4 * reach or _has_leapt(losses, smoothed, reach):
        reason = f"the loss rose at once, from a rate of {rates[0]:.2g}; try a lower --start"
        return Suggestion(smoothed, reason=reason)
    if not _has_fallen(losses, smoothed, reach):
        advice = "a lower --start" if diverged else "a wider range"
        reason = (
            f"from {rates[0]:.2g} to {rates[-1]:.2g} the loss never fell by more than it varies "
            f"between batches; try {advice}, more --steps or a larger batch"
        )
        return Suggestion(smoothed, reason=reason)
    # Coming down again from a spike is no progress, so only new lows count.
    lowest = np.minimum.accumulate(smoothed)
    falls = lowest[: -2 * reach] - lowest[2 * reach :]
    steepest = int(falls.argmax()) + reach
    margin = 3 * reach  # Smoothing flattens both ends, which moves a fall there inwards.
    if steepest < margin:
        reason = "the loss fell fastest at the start of the range; try a lower --start"
    elif steepest >= len(losses) - margin and not diverged:
        reason = "the loss fell fastest at the end of the range; try a higher --end"
    else:
        return Suggestion(smoothed, rate=float(f"{rates[steepest]:.2g}"))
    return Suggestion(smoothed, reason=reason)


def _around(values: Floats, reach: int) -> Floats:
    """A centred window for each value. One that trailed would put the fall at too high a rate."""
    return sliding_window_view(np.pad(values, reach, mode="reflect"), 2 * reach + 1)


def _has_leapt(losses: Floats, smoothed: Floats, reach: int) -> bool:
    """Whether the first updates did harm that no later one made up for."""
    untrained = losses[0]
    is_harmed = np.median(losses[: 4 * reach]) > untrained + abs(untrained)
    return bool(is_harmed and smoothed.min() > untrained - 0.1 * abs(untrained))


def _has_fallen(losses: Floats, smoothed: Floats, reach: int) -> bool:
    """By more than the batches differ among themselves, while the rate is still too low to act."""
    early = losses[: max(len(losses) // 3, 4 * reach)]
    noise = np.diff(early).std() / np.sqrt(2)
    start = float(np.median(losses[: 4 * reach]))
    least = max(_CLEAR_FALL * noise / np.sqrt(2 * reach + 1), _LEAST_SHARE_FALLEN * abs(start))
    return bool(start - smoothed[reach:-reach].min() > least)
