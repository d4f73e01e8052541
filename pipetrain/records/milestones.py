"""Reads from a record where a run reached a given span, and its weights and score by then."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.span import Span
from pipetrain.records.paths import BEST_CHECKPOINT
from pipetrain.records.record import Record, columns_of
from pipetrain.records.weights import run_weights

_ROUNDING = 1e-9


def paused_at(record: Record, until: str | None) -> int | None:
    """The step at which the run pauses for the span `until`, or None if it ends by then.

    The rows tell it too, since a run that was resumed by hand may have gone past without a pause.
    """
    if until is None:
        return None
    rows, span = record.tables["train"], Span(until)
    reached = rows["step"][_progress_in(record, span.unit) >= span.count]
    # A rung falls at the end of a pass, which a stream reaches only with its epoch.
    passes = (record.tables[f"summary/{split}"]["step"] for split in ("train", "valid"))
    steps = [int(step) for ends in passes for step in ends if len(reached) and step >= reached[0]]
    pauses = record.events_of("pause")
    steps += [pause["step"] for pause in pauses if pause["detail"].get("until") == until]
    step = min(steps, default=None)
    is_last = step == rows["step"].max(initial=0)
    return None if is_last and record.attributes["status"] == "finished" else step


def _progress_in(record: Record, unit: str) -> NDArray[Any]:
    """How far the run had come after each step, in a span's unit."""
    rows = record.tables["train"]
    if unit == "tokens" and "tokens" in columns_of(rows):
        return np.nancumsum(rows["tokens"])
    if unit != "epochs" or not len(rows):
        return rows["samples" if unit == "samples" else "step"]
    batches = np.bincount(rows["epoch"]).astype(float)
    progress = record.attributes.get("progress", {})
    if progress.get("step") != len(rows):  # It is live or was killed, maybe within an epoch.
        batches[-1] = batches[-2] or math.inf
    elif progress["batch"]:
        share = progress["epochs"] - progress["whole_epochs"]
        batches[-1] = progress["batch"] / share if share else math.inf
    epochs: NDArray[Any] = rows["epoch"] - 1 + rows["batch"] / batches[rows["epoch"]]
    epochs *= 1 + _ROUNDING
    return epochs


def weights_step(record: Record, until: int | None = None) -> int | None:
    """The step of the best weights that the run had by the step `until`. With no best, `until`."""
    weights = run_weights(record)
    if not weights.is_best:
        return until
    if until is None or weights.step <= until:
        return weights.step
    saves = record.events_of("checkpoint")
    bests = [event["step"] for event in saves if event["detail"].get("path") == BEST_CHECKPOINT]
    return max((step for step in bests if step <= until), default=until)


def score_at(record: Record, monitor: str, step: int | None = None) -> float:
    """The monitor's latest value up to `step`, or at the end. It is NaN if there is none."""
    split, _, name = monitor.partition(".")
    passes = record.tables[f"summary/{split}"]
    if step is not None:
        passes = passes[passes["step"] <= step]
    return float(passes[name][-1]) if len(passes) and name in columns_of(passes) else math.nan
