"""The finding for a model that learned, and then lost most of what it had gained."""

from dataclasses import dataclass

import numpy as np

from pipetrain.analysis.findings.advice import best_weights_note, stability_advice
from pipetrain.analysis.findings.chance import Chance, chance_of
from pipetrain.analysis.findings.finding import Finding
from pipetrain.analysis.formatting import number
from pipetrain.analysis.run.loss import (
    blocks,
    first_non_finite_row,
    is_adversarial,
    loss_curve,
    starting_loss,
    steps_for_mean,
)
from pipetrain.analysis.run.options import setting
from pipetrain.api.protocols import Rows
from pipetrain.records.record import Record, columns_of, make_rows


@dataclass(frozen=True)
class _Drop:
    """A score that had been at `peak` by `step`, and ended at `last`."""

    name: str
    peak: float
    step: int
    last: float

    def __str__(self) -> str:
        return (
            f"{self.name} reached {number(self.peak)} at step {self.step}, and ended at "
            f"{number(self.last)}"
        )


def collapse(record: Record) -> Finding | None:
    if first_non_finite_row(record) is not None:
        return None
    if (chance := chance_of(record)) is None:
        in_training, held_out = _loss_drop(record), None
    else:
        passes = record.tables["summary/valid"]
        held_out = _score_drop("valid", passes, chance)
        in_training = _score_drop("train", _block_means(record, chance.metric), chance)
        if in_training and not held_out and _validation_held(passes, in_training, chance):
            return None  # The last batches were merely hard ones.
    drop = held_out or in_training
    if drop is None:
        return None
    remedy = (
        stability_advice(record, in_training.step)
        if in_training
        else "The training score held, so this is overfitting, or something that acts only in "
        "evaluation, such as BatchNorm's running statistics."
    )
    return Finding(
        "collapse",
        "The model learned, and then collapsed",
        f"{drop}; {chance}." if chance else f"{drop}, about where it began or worse.",
        # If no validation saw the peak, the best checkpoint is from after the fall.
        (best_weights_note(record) if held_out or not chance else "") + remedy,
        drop.step,
    )


def _block_means(record: Record, metric: str) -> Rows:
    """The training score over blocks of steps, which show a peak that an epoch's mean hides."""
    train = record.tables["train"]
    if metric not in columns_of(train) or not len(train):
        return record.tables["summary/train"]
    width = max(len(train) // 100, 4 * steps_for_mean(train))
    steps, sizes, scores = (
        blocks(train[name][len(train) % width :], width) for name in ("step", "size", metric)
    )
    means = np.nansum(scores * sizes, axis=1) / (sizes * np.isfinite(scores)).sum(axis=1)
    return make_rows({"step": steps[:, -1], "size": sizes.sum(axis=1), metric: means})


def _score_drop(split: str, rows: Rows, chance: Chance) -> _Drop | None:
    if chance.metric not in columns_of(rows):
        return None
    rows = rows[np.isfinite(rows[chance.metric])]
    if len(rows) < 2:
        return None
    peak, last = rows[rows[chance.metric].argmax()], rows[-1]
    gain, lost = peak[chance.metric] - chance.level, peak[chance.metric] - last[chance.metric]
    noise = 5 * chance.error(min(peak["size"], last["size"]))
    if gain < max((1 - chance.level) / 5, noise) or lost < max(gain * 2 / 3, noise):
        return None
    name = f"{split}.{chance.metric}"
    return _Drop(name, float(peak[chance.metric]), int(peak["step"]), float(last[chance.metric]))


def _validation_held(passes: Rows, drop: _Drop, chance: Chance) -> bool:
    """Whether validation, since the peak, has kept half of what training had gained."""
    later = passes[passes["step"] > drop.step]
    if not len(later) or chance.metric not in columns_of(later):
        return False
    return bool(later[chance.metric][-1] > (drop.peak + chance.level) / 2)


def _loss_drop(record: Record) -> _Drop | None:
    """For a run with no usable metric: a loss that fell by a third, and is back near its start."""
    train = loss_curve(record)
    width = max(len(train) // 20, 4 * steps_for_mean(train), 3)
    if (
        len(train) < 3 * width
        or is_adversarial(train)
        or setting(record, "loader.shuffle") is False
    ):
        return None
    means = blocks(train["loss"][len(train) % width :], width)
    levels, start = np.median(means, axis=1), starting_loss(train)
    # The start is a single batch, so the fall must also stand out from the batches' scatter.
    lowest, last, scatter = levels.min(), levels[-1], means[levels.argmin()].std()
    gain = start - lowest
    if not (gain > abs(start) / 3 and last - lowest > max(gain * 2 / 3, 3 * scatter)):
        return None
    step = train["step"][len(train) % width :][(levels.argmin() + 1) * width - 1]
    return _Drop("The training loss", float(lowest), int(step), float(last))
