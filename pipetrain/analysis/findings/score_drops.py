"""Findings for a validation score that is well below an earlier one."""

import math
from dataclasses import dataclass

import numpy as np

from pipetrain.analysis.findings.advice import best_weights_note, describe_lr
from pipetrain.analysis.findings.finding import Finding
from pipetrain.analysis.formatting import number
from pipetrain.analysis.run.options import components_using
from pipetrain.analysis.run.scores import is_loss
from pipetrain.api.protocols import Rows
from pipetrain.records import builtin_names
from pipetrain.records.milestones import paused_at
from pipetrain.records.record import Record, columns_of
from pipetrain.records.weights import run_weights

_MIN_DROP = 0.05


@dataclass(frozen=True)
class Drop:
    """A score that went from `peak` at `step` to `last`, perhaps across an unfreezing of layers."""

    name: str
    peak: float
    step: int
    last: float
    is_clear: bool
    """Whether the drop is larger than the sampling noise."""
    unfreeze_step: int | None

    def __str__(self) -> str:
        return (
            f"valid.{self.name} went from {number(self.peak)} at step {self.step} to "
            f"{number(self.last)} at the last validation"
        )


def setback(record: Record) -> Finding | None:
    if (drop := find_drop(record)) is None or not drop.is_clear:
        return None
    if drop.unfreeze_step is None:
        title, cause = "The validation score fell back", ""
        remedy = f"Stop sooner, or let {describe_lr(record)} decay towards the end."
    else:
        title = "The score fell after unfreezing"
        cause = f" Layers were unfrozen after step {drop.unfreeze_step}."
        remedy = (
            f"Give them a lower learning rate than {describe_lr(record)} in `groups`, or keep "
            "them frozen."
        )
    kind = "setback" if drop.unfreeze_step is None else "thaw"
    return Finding(kind, title, f"{drop}.{cause}", best_weights_note(record) + remedy, drop.step)


def better_weights(record: Record) -> Finding | None:
    """The loss, which chose the best weights, often rises while the predictions still improve."""
    weights, passes = run_weights(record), record.tables["summary/valid"]
    if not is_loss((weights.monitor or "").partition(".")[2]):
        return None
    chosen = passes[passes["step"] == weights.step][-1:]
    if not len(chosen):
        return None
    for name in _unit_scores(passes):
        # As if the chosen pass had come last.
        if (drop := _drop(np.concatenate([passes, chosen]), name, None)) and drop.is_clear:
            return Finding(
                "monitor",
                f"Other weights had a better {name}",
                f"valid.{name} was {number(drop.peak)} at step {drop.step}. The weights of step "
                f"{weights.step}, the best by {weights.monitor}, have {number(drop.last)}.",
                f'To have it choose the weights, set savers.checkpoint.monitor = "{name}".',
                drop.step,
            )
    return None


def find_drop(record: Record) -> Drop | None:
    """The drop to report. A clear drop is preferred, and then one after an unfreezing."""
    passes = record.tables["summary/valid"]
    names = _unit_scores(passes)
    drops = []
    for freeze in components_using(record, "schedules", builtin_names.FREEZE_SCHEDULE).values():
        if unfreeze_step := paused_at(record, freeze.get("until")):
            drops += [_drop(passes, name, unfreeze_step) for name in names or ["loss"]]
    # While the loss is at its lowest, a lower score is only the noise of a threshold.
    if len(passes) and passes["loss"][-1] > passes["loss"].min():
        drops += [_drop(passes, name, None) for name in names]
    return max(filter(None, drops), key=lambda drop: drop.is_clear, default=None)


def _unit_scores(passes: Rows) -> list[str]:
    return [name for name in builtin_names.UNIT_SCORES if name in columns_of(passes)]


def _drop(passes: Rows, name: str, unfreeze_step: int | None) -> Drop | None:
    passes = passes[np.isfinite(passes[name])]
    before = passes if unfreeze_step is None else passes[passes["step"] <= unfreeze_step][-1:]
    if not len(before):
        return None
    best, last = before[before[name].argmax()], float(passes[name][-1])
    peak, step = float(best[name]), int(best["step"])
    if name == "loss":
        return Drop(name, peak, step, last, True, unfreeze_step) if last > 1.25 * peak > 0 else None
    if peak - last <= _MIN_DROP:
        return None
    level = min(max((peak + last) / 2, 0.05), 0.95)
    error = math.sqrt(level * (1 - level) / max(int(best["size"]), 1))
    # The highest of many passes is biased upwards. The pass before an unfreezing is not.
    is_clear = peak - last > (3 if unfreeze_step is None else 2) * error
    return Drop(name, peak, step, last, is_clear, unfreeze_step)
