"""A pipeline's [sweep] table, checked: what to try, how often, and how to judge it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from pipetrain.api.monitor import Monitor
from pipetrain.api.span import Span
from pipetrain.pipeline.plan import Plan

MAX_TRIALS = 10_000
MAX_SEEDS = 1000
MAX_RUNS = 100_000

_LOSS = Monitor("loss")


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`, both included. It has `log` or `step`, or neither."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    whole: bool = False
    """The option takes whole numbers. `low`, `high` and `step` are then ints, and else floats."""


@dataclass(frozen=True, kw_only=True)
class Halving:
    """Successive halving: all trials train a little, and only the best go on.

    Args:
        first: How far every trial trains. It is in the unit of `run.length`, which may not be time,
            and a validation must fall there.
        factor: The best one in so many trials go on, and they go that many times as far.
    """

    first: Span
    factor: Annotated[int, Field(ge=2, le=100)] = 3


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """How many trials a sweep trains, and how it judges them.

    Args:
        monitor: What chooses each trial's best weights and ranks the trials, such as "accuracy"
            or "max my_score". The split is `valid` unless it is stated, and is never `test`. The
            default is the pipeline's own monitor, or else the whole loss.
        trials: How many trials to draw, up to 10,000. The default is every combination of the
            lists, so a range needs it.
        seeds: The runs of each trial, up to 1,000. With halving, they are new runs of the
            finalists.
        sampler: How the trials are drawn.
    """

    monitor: Monitor = _LOSS
    """Its direction is None unless it is stated or this is a loss. The runs then record it."""
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] | None = None
    seeds: Annotated[int, Field(gt=0, le=MAX_SEEDS)] = 1
    sampler: Literal["tpe", "random"] = "tpe"


@dataclass(frozen=True, kw_only=True)
class Sweep(SweepSettings):
    """A checked sweep. A trial is `load_plan(source, [*overrides, {KEY: VALUE, ...}])`."""

    plan: Plan
    """The pipeline without the swept values, as `run` would train it."""
    sets_monitor: bool = False
    """Whether a trial's saver must be given the monitor, since its default might differ."""
    halving: Halving | None = None
    values: Mapping[str, list[Any] | Range] = field(default_factory=dict)
    """By dotted key, in the order written. A choice is any TOML value, with its paths absolute."""
