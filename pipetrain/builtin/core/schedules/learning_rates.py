"""Learning rates that are functions of how far the run has got, and so keep no state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from pipetrain import InputError, RunView, ScheduleMethods, Span
from pipetrain.toolkit import BelowOne, NonNegative, Positive, Probability

if TYPE_CHECKING:
    from torch.optim import Optimizer


class OneCycle(ScheduleMethods):
    """Rises to the optimizer's rate, then falls almost to zero, as torch's OneCycleLR does.

    The cycle takes the span `over`, by default the whole run. The other options are torch's.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        run: RunView,
        *,
        over: Span | None = None,
        pct_start: Annotated[float, Field(gt=0, lt=1)] = 0.3,
        div_factor: Positive = 25.0,
        final_div_factor: Positive = 1e4,
        cycle_momentum: bool = True,
        base_momentum: BelowOne = 0.85,
        max_momentum: BelowOne = 0.95,
    ) -> None:
        self._optimizer, self._run = optimizer, run
        self._over = _finite_span(run, over)
        self._pct_start = pct_start
        self._div_factor, self._final_div_factor = div_factor, final_div_factor
        self._momenta = (max_momentum, base_momentum, max_momentum) if cycle_momentum else None

    def rate(self, lr: float) -> float:
        first = lr / self._div_factor
        return self._interpolate(first, lr, first / self._final_div_factor)

    def before_step(self) -> None:
        if self._momenta is None:
            return
        momentum = self._interpolate(*self._momenta)
        for group in self._optimizer.param_groups:
            if "betas" in group:
                group["betas"] = (momentum, *group["betas"][1:])
            elif "momentum" in group:
                group["momentum"] = momentum

    def _interpolate(self, first: float, middle: float, last: float) -> float:
        steps = self._run.steps_in(self._over)
        if steps is None:
            position, peak, end = self._run.passed(self._over), self._pct_start, 1.0
        else:
            position, peak, end = self._run.step, self._pct_start * steps - 1, steps - 1
        if position <= peak:
            return _cosine(first, middle, position / peak if peak else 1.0)
        if end == 0:
            # torch would spend a cycle of one step at the last, negligible rate.
            return middle if position == 0 else last
        return _cosine(middle, last, min((position - peak) / (end - peak), 1.0))


class Warmup(ScheduleMethods):
    """Raises the rate in a straight line from `start_factor` of itself, `over` a span."""

    def __init__(self, run: RunView, *, over: Span, start_factor: Probability = 0.01) -> None:
        self._run, self._over, self._start_factor = run, _finite_span(run, over), start_factor

    def rate(self, lr: float) -> float:
        done = _progress(self._run, None, self._over)
        return lr if done == 1 else lr * (self._start_factor + (1 - self._start_factor) * done)


class Cosine(ScheduleMethods):
    """Lowers the rate along a half cosine.

    Args:
        after: Where the fall begins. The default is the start of the run.
        until: Where it ends. The default is the end of the run.
        min_lr: The rate at the end.
    """

    def __init__(
        self,
        run: RunView,
        *,
        after: Span | None = None,
        until: Span | None = None,
        min_lr: NonNegative = 0.0,
    ) -> None:
        self._run, self._min_lr = run, min_lr
        self._after, self._until = after, _finite_span(run, until, option="until")

    def rate(self, lr: float) -> float:
        done = _progress(self._run, self._after, self._until)
        return _cosine(lr, min(self._min_lr, lr), done)


class Linear(ScheduleMethods):
    """Takes the rate straight to `end_factor` of itself, between `after` and `until`."""

    def __init__(
        self,
        run: RunView,
        *,
        after: Span | None = None,
        until: Span | None = None,
        end_factor: NonNegative = 0.0,
    ) -> None:
        self._run, self._end_factor = run, end_factor
        self._after, self._until = after, _finite_span(run, until, option="until")

    def rate(self, lr: float) -> float:
        done = _progress(self._run, self._after, self._until)
        return lr * (1 + (self._end_factor - 1) * done)


class Decay(ScheduleMethods):
    """Multiplies the rate by `factor`, `every` so often or `at` each of some points."""

    def __init__(
        self,
        run: RunView,
        *,
        every: Span | None = None,
        at: Span | Sequence[Span] = (),
        factor: Annotated[float, Field(gt=0, le=1)] = 0.1,
    ) -> None:
        self._run, self._every, self._factor = run, every, factor
        self._points = [at] if isinstance(at, Span) else at
        if (every is None) == (not self._points):
            raise InputError(
                'decay takes one of every = "10 epochs" and at = ["30 epochs", "60 epochs"]'
            )

    def rate(self, lr: float) -> float:
        if self._every is not None:
            return lr * self._factor ** times_passed(self._run, self._every)
        return lr * self._factor ** sum(reached(self._run, point) for point in self._points)


class SetRate(ScheduleMethods):
    """Sets the rate to `lr` from the point `at` on."""

    def __init__(self, run: RunView, *, at: Span, lr: NonNegative) -> None:
        self._run, self._at, self._lr = run, at, lr

    def rate(self, lr: float) -> float:
        return self._lr if reached(self._run, self._at) else lr


def times_passed(run: RunView, span: Span) -> int:
    # Rounded first, because 0.3 epochs hold 2.9999999999999996 spans of 0.1.
    return math.floor(round(run.passed(span), 9))


def reached(run: RunView, point: Span) -> bool:
    return times_passed(run, point) >= 1


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) / 2.0 * (math.cos(math.pi * progress) + 1)


def _progress(run: RunView, after: Span | None, until: Span) -> float:
    """How far the run is, from 0 to 1, between two points."""
    first, last = 0 if after is None else run.steps_in(after), run.steps_in(until)
    if first is not None and last is not None:
        return min(max(run.step - first, 0) / max(last - first, 1), 1.0)
    done = min(run.passed(until), 1.0)
    if after is None or done == 1:
        return done
    if not reached(run, after):
        return 0.0
    # The two points may be in different units, so `after` is placed by the pace so far.
    start = done / run.passed(after)
    return (done - start) / (1 - start)


def _finite_span(run: RunView, span: Span | None, option: str = "over") -> Span:
    span = span or run.length
    if span.never:
        raise InputError(f"this schedule needs an end; set `{option}` to a span", option=option)
    return span
