"""Findings for a validation score that is well below what it has been."""

import math
from dataclasses import dataclass

import numpy as np

from pipetrain.analysis.findings.advice import about_best, rate
from pipetrain.analysis.findings.finding import Finding
from pipetrain.analysis.formatting import number
from pipetrain.analysis.run.options import components_using
from pipetrain.analysis.run.scores import is_loss
from pipetrain.api.protocols import Rows
from pipetrain.records import builtin_names
from pipetrain.records.record import Record, columns_of
from pipetrain.records.sweep import paused_at
from pipetrain.records.weights import run_weights

_LEAST_FALL = 0.05


@dataclass(frozen=True)
class Fall:
    """From `peak` at `step` to `last`. `thaw` is the step of a thaw that came between."""

    name: str
    peak: float
    step: int
    last: float
    is_clear: bool
    """Whether it is more than the noise of so few samples."""
    thaw: int | None

    def __str__(self) -> str:
        return (
            f"valid.{self.name} went from {number(self.peak)} at step {self.step} to "
            f"{number(self.last)} at the last validation"
        )


def setback(record: Record) -> Finding | None:
    if (fall := fall_of(record)) is None or not fall.is_clear:
        return None
    if fall.thaw is None:
        title, cause = "The validation score fell back", ""
        remedy = f"Stop sooner, or let {rate(record)} fall towards the end."
    else:
        title, cause = "The score fell after a thaw", f" Layers thawed after step {fall.thaw}."
        remedy = f"Give them a lower rate than {rate(record)} in `groups`, or keep them frozen."
    kind = "setback" if fall.thaw is None else "thaw"
    return Finding(kind, title, f"{fall}.{cause}", about_best(record) + remedy, fall.step)


def passed_over(record: Record) -> Finding | None:
    """The loss often turns upwards while the answers still improve."""
    weights, passes = run_weights(record), record.tables["summary/valid"]
    if not is_loss((weights.monitor or "").partition(".")[2]):
        return None
    chosen = passes[passes["step"] == weights.step][-1:]
    for name in (
        name for name in builtin_names.UNIT_SCORES if name in columns_of(passes) and len(chosen)
    ):
        # As if the chosen pass had come last.
        if (fall := _fall(np.concatenate([passes, chosen]), name, None)) and fall.is_clear:
            return Finding(
                "monitor",
                f"Other weights had a better {name}",
                f"valid.{name} was {number(fall.peak)} at step {fall.step}. The weights of step "
                f"{weights.step}, the best by {weights.monitor}, have {number(fall.last)}.",
                f'To have it choose the weights, set savers.checkpoint.monitor = "{name}".',
                fall.step,
            )
    return None


def fall_of(record: Record) -> Fall | None:
    """A clear one if there is any, and one across a thaw before any other."""
    passes = record.tables["summary/valid"]
    names = [name for name in builtin_names.UNIT_SCORES if name in columns_of(passes)]
    spans = (
        table.get("until")
        for table in components_using(record, "schedules", builtin_names.FREEZE_SCHEDULE).values()
    )
    thaws: list[int | None] = [step for span in spans if (step := paused_at(record, span))]
    falls = [_fall(passes, name, thaw) for thaw in thaws for name in names or ["loss"]]
    # While the loss is at its lowest, a lower score is only the noise of a threshold.
    if len(passes) and passes["loss"][-1] > passes["loss"].min():
        falls += [_fall(passes, name, None) for name in names]
    return max(filter(None, falls), key=lambda fall: fall.is_clear, default=None)


def _fall(passes: Rows, name: str, thaw: int | None) -> Fall | None:
    passes = passes[np.isfinite(passes[name])]
    before = passes if thaw is None else passes[passes["step"] <= thaw][-1:]
    if not len(before):
        return None
    best, last = before[before[name].argmax()], float(passes[name][-1])
    peak, step = float(best[name]), int(best["step"])
    if name == "loss":
        return Fall(name, peak, step, last, True, thaw) if last > 1.25 * peak > 0 else None
    if peak - last <= _LEAST_FALL:
        return None
    level = min(max((peak + last) / 2, 0.05), 0.95)
    error = math.sqrt(level * (1 - level) / max(int(best["size"]), 1))
    # The highest of many passes has had luck, which the one before a thaw has not.
    return Fall(name, peak, step, last, peak - last > (3 if thaw is None else 2) * error, thaw)
