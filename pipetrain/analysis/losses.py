"""Telling a loss that broke from one that a batch simply lacks. Both are stored as NaN."""

import numpy as np

from pipetrain.api.protocols import Rows
from pipetrain.stats.record import Record


def rows_with_loss(record: Record) -> Rows:
    train = record.tables["train"]
    finite = np.isfinite(train["loss"])
    return train if finite.all() else train[finite]


def broken_row(record: Record) -> np.void | None:
    """The training row from which the loss was never finite again.

    Training stops at a broken loss. So a NaN that it went past is a batch without one, such as a
    batch whose targets are all ignored, and in such a run a last NaN counts only if the run failed.
    """
    train = record.tables["train"]
    finite = np.flatnonzero(np.isfinite(train["loss"]))
    end = finite[-1] + 1 if len(finite) else 0
    has_gaps = len(finite) < end
    if end == len(train) or (has_gaps and record.attributes["status"] != "failed"):
        return None
    row: np.void = train[end]
    return row
