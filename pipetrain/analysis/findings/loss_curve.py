"""Findings about the shape of the loss curve."""

import math

import numpy as np

from pipetrain.analysis.findings.advice import (
    best_weights_note,
    overfitting_advice,
    stability_advice,
    underfitting_advice,
)
from pipetrain.analysis.findings.finding import Finding
from pipetrain.analysis.formatting import join_steps, number, pluralize
from pipetrain.analysis.run.loss import (
    blocks,
    first_non_finite_row,
    is_adversarial,
    loss_curve,
    starting_loss,
    steps_for_mean,
)
from pipetrain.records.record import Record


def divergence(record: Record) -> Finding | None:
    if (first := first_non_finite_row(record)) is not None:
        return Finding(
            "divergence",
            "The loss stopped being a finite number",
            f"It was {first['loss']} at step {first['step']}.",
            f"Look for a bad sample with `pipetrain replay RUN --step {first['step']}`. "
            + stability_advice(record, int(first["step"])),
            int(first["step"]),
        )
    train = loss_curve(record)
    width = max(len(train) // 20, steps_for_mean(train), 3)
    if len(train) < 2 * width or is_adversarial(train):
        return None
    start = starting_loss(train)
    levels = np.append(start, np.median(blocks(train["loss"], width), axis=1))
    lowest, last = levels.min(), np.median(train["loss"][-width:])
    margin = max(abs(start) / 2, abs(lowest))
    if last - lowest <= margin:
        return None
    last_low = np.flatnonzero(levels <= lowest + margin)[-1]
    step = int(train["step"][max(last_low * width - 1, 0)])
    return Finding(
        "divergence",
        "The loss rose and did not come back",
        f"The loss had been down at {number(lowest)}, rose from about step {step}, and was "
        f"{number(last)} over the last {width:,} steps.",
        best_weights_note(record) + stability_advice(record, step),
        step,
    )


def spikes(record: Record) -> Finding | None:
    train = loss_curve(record)
    if len(train) < 10 or is_adversarial(train):
        return None
    # Each step is judged by the block of steps before its own.
    width = min(max(len(train) // 20, 5), 50)
    before = np.sort(blocks(train["loss"], width), axis=1)
    usual, high = before[:, width // 2], before[:, width * 9 // 10]
    later = train[width:]
    excess = later["loss"] - usual.repeat(width)[: len(later)]
    noise = np.maximum(8 * (high - usual), np.abs(usual)).repeat(width)[: len(later)]
    rows = np.flatnonzero(np.isfinite(excess) & (excess > noise))
    # Late in training the usual loss is tiny, and one hard sample in a small batch towers over it.
    notable = abs(starting_loss(train)) * np.maximum(0.5, 8 / later["size"][rows])
    rows = rows[excess[rows] > notable]
    # A rise that lasts to the end is divergence.
    recovered = np.median(train["loss"][-width:]) - usual[rows // width] < excess[rows] / 2
    rows = rows[recovered]
    if not len(rows):
        return None
    onsets = rows[np.diff(rows, prepend=-2) > 1]
    worst = onsets[excess[onsets].argmax()]
    step = int(later["step"][worst])
    evidence = (
        f"It jumped to {number(later['loss'][worst])} at step {step}, from about "
        f"{number(usual[worst // width])}."
    )
    if len(onsets) > 1:
        evidence += f" The spikes are at {join_steps(later['step'][onsets].tolist())}."
    return Finding(
        "spike",
        f"The loss had {pluralize(len(onsets), 'spike')}",
        evidence,
        f"List that batch's samples with `pipetrain replay RUN --step {step}`. They may be "
        f"fine, and the update too large. {stability_advice(record, step)}",
        step,
    )


def overfitting(record: Record) -> Finding | None:
    train, passes = loss_curve(record), record.tables["summary/valid"]
    passes = passes[np.isfinite(passes["loss"])]
    if len(passes) < 4 or not len(train):
        return None
    best = passes[passes["loss"].argmin()]
    rise = passes["loss"][-3:].min() - best["loss"]
    if not rise > max(0.15 * abs(best["loss"]), 0.02 * abs(starting_loss(train))):
        return None
    width = max(len(train) // 20, steps_for_mean(train))
    loss_at_best = train["loss"][: max(best["step"], 1)][-width:].mean()
    final_loss = train["loss"][-width:].mean()
    if not final_loss < loss_at_best - 0.1 * abs(loss_at_best):
        return None
    return Finding(
        "overfitting",
        "The model is overfitting",
        f"The validation loss rose from {number(best['loss'])} at step {best['step']} to "
        f"{number(passes['loss'][-1])}, while the training loss fell from "
        f"{number(loss_at_best)} to {number(final_loss)}.",
        best_weights_note(record) + overfitting_advice(record),
        int(best["step"]),
    )


def worsening(record: Record) -> Finding | None:
    train, passes = loss_curve(record), record.tables["summary/valid"]
    passes = passes[np.isfinite(passes["loss"])]
    if len(passes) < 2 or not len(train) or is_adversarial(train):
        return None
    best, last = passes[passes["loss"].argmin()], passes["loss"][-1]
    # Higher than for the untrained model, so that no noise in a low loss can count.
    if not (last > 2 * best["loss"] > 0 and last > starting_loss(train)):
        return None
    return Finding(
        "worsening",
        "The validation loss ended far above its best",
        f"It rose from {number(best['loss'])} at step {best['step']} to {number(last)}, which is "
        f"above the {number(starting_loss(train))} that training began with.",
        best_weights_note(record) + stability_advice(record, int(passes["step"][-1])),
        int(best["step"]),
    )


def plateau(record: Record) -> Finding | None:
    train = loss_curve(record)
    quarter = len(train) // 4
    if quarter < max(15, 4 * steps_for_mean(train)) or is_adversarial(train):
        return None
    # Medians, since a model that a high rate has wrecked lies flat between huge spikes.
    earlier, recent = (
        blocks(part, steps_for_mean(train)).mean(axis=1)
        for part in (train["loss"][quarter : 2 * quarter], train["loss"][-quarter:])
    )
    start, earlier_loss, final_loss = starting_loss(train), np.median(earlier), np.median(recent)
    uncertainty = recent.std() / math.sqrt(len(recent))
    is_flat = abs(earlier_loss - final_loss) < max(
        0.01 * final_loss, min(3 * uncertainty, 0.02 * final_loss)
    )
    # A wrecked classifier's loss may still be falling, but only back to that of a blind guess.
    classes = len(record.classes)
    is_guessing = classes > 1 and final_loss > max(0.95 * start, 0.98 * math.log(classes))
    # A loss that lies flat far below its start has converged, which is no fault.
    if not ((is_flat or is_guessing) and 0 < start / 3 < final_loss < 1.5 * start):
        return None
    step = int(train["step"][quarter])
    passes = record.tables["summary/valid"]
    valid = passes["loss"][passes["step"] > step]
    if len(valid) > 1 and valid[-1] < 0.98 * min(valid[0], start):
        return None
    has_fallen = bool(final_loss < 0.95 * start)
    return Finding(
        "plateau",
        "The loss is on a plateau" if has_fallen else "The model is not learning",
        f"The loss began at {number(start)}. It was about {number(earlier_loss)} over the "
        f"{quarter:,} steps from step {step}, and {number(final_loss)} over the last {quarter:,}.",
        underfitting_advice(record)
        + (" If this loss is good enough, train for less time." if has_fallen else ""),
        step,
    )
