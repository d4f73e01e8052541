"""Reads the training loss.

NaN has two meanings here: the loss diverged, or the batch had no loss at all.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.run.options import components
from pipetrain.api.protocols import Rows
from pipetrain.records.record import Record, columns_of

# A mean over fewer samples than this says little about the level of the loss.
_SAMPLES_FOR_MEAN = 64


def rows_with_loss(record: Record) -> Rows:
    train = record.tables["train"]
    finite = np.isfinite(train["loss"])
    return train if finite.all() else train[finite]


def loss_curve(record: Record) -> Rows:
    """The rows by which to judge the loss's trend: none, if the loss was redefined part-way."""
    return record.tables["train"][:0] if loss_edits(record) else rows_with_loss(record)


def loss_edits(record: Record) -> list[tuple[int, str]]:
    """The step and the name of each option or file of a loss that changed part-way."""
    events = [event for event in record.events_of("change") if event["step"]]
    if not events:
        return []
    uses = [str(loss.get("use")) for loss in components(record, "losses").values()]
    return [
        (event["step"], key)
        for event in events
        if (key := event["detail"].get("key", "")).startswith("losses.")
        or any(f"/{key}:" in use for use in uses)
    ]


def loss_change_notes(record: Record) -> list[str]:
    """A sentence for each option or file of a loss that changed part-way."""
    return [
        f"{key} changed at step {step}, so the loss before cannot be compared with the loss after."
        for step, key in loss_edits(record)
    ]


def first_non_finite_row(record: Record) -> np.void | None:
    """The training row from which the loss was never finite again.

    Training stops when the loss diverges, so an earlier NaN means a batch with no loss, as when all
    its targets are ignored. If a run has such batches, a NaN at its end counts only if the run
    failed.
    """
    train = record.tables["train"]
    finite = np.flatnonzero(np.isfinite(train["loss"]))
    end = finite[-1] + 1 if len(finite) else 0
    has_gaps = len(finite) < end
    if end == len(train) or (has_gaps and record.attributes["status"] != "failed"):
        return None
    row: np.void = train[end]
    return row


def blocks(values: NDArray[Any], width: int) -> NDArray[Any]:
    """The values in rows of `width`, without the remainder."""
    return values[: len(values) // width * width].reshape(-1, width)


def steps_for_mean(train: Rows) -> int:
    """How many steps it takes for a mean of the loss to be reliable."""
    return math.ceil(_SAMPLES_FOR_MEAN / max(train["size"][:1].sum(), 1))


def starting_loss(train: Rows) -> float:
    """The untrained model's loss, which gives the scale for what counts as a large change."""
    return float(train["loss"][: steps_for_mean(train)].mean())


def is_adversarial(train: Rows) -> bool:
    """With several optimizers and losses, as in a GAN, the first loss is not expected to fall."""
    names = columns_of(train)
    return all(sum(name.startswith(kind) for name in names) > 1 for kind in ("lr_", "loss_"))
