"""Finds where a model is wrong, from the per-sample tables of a run's record."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.errors import classes, probabilities, residuals
from pipetrain.analysis.errors.lookup import SamplesOfPass, find_samples
from pipetrain.analysis.errors.sample_table import SampleTable
from pipetrain.api.errors import InputError
from pipetrain.records.reader import read_record
from pipetrain.records.record import Record, columns_of
from pipetrain.records.samples import ATTRIBUTE

Entries = list[dict[str, Any]]


@dataclass
class Errors:
    """What `errors --json` prints, so the field names are public."""

    split: str | None = None
    checkpoint: str | None = None
    step: int | None = None
    samples: int = 0
    wrong: int | None = None
    classes: Entries = field(default_factory=list)
    confused: Entries = field(default_factory=list)
    calibration: dict[str, Any] | None = None
    thresholds: Entries = field(default_factory=list)
    residuals: Entries = field(default_factory=list)
    worst: Entries = field(default_factory=list)
    suspects: Entries = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_errors(path: Path, split: str | None, checkpoint: str | None, count: int) -> Errors:
    record = read_record(path, with_batches=False)
    return analyse_errors(record, find_samples(path, record, split, checkpoint), count)


def analyse_errors(record: Record, samples: SamplesOfPass | None, count: int) -> Errors:
    """The errors of one pass, if `samples` are given, and the suspect training labels."""
    result = Errors() if samples is None else _errors_of_pass(samples, count)
    metadata = record.attributes.get(ATTRIBUTE, {})
    step, rows = record.samples.get("train", (0, None))
    if rows is not None and "visits" in columns_of(rows):
        result.suspects = SampleTable(rows, metadata).worst(count)
        result.notes += _suspect_notes(record, step, rows["visits"])
    elif samples is None:
        raise InputError(_no_samples_message(record))
    elif reason := metadata.get("missing", {}).get("train"):
        result.notes.append(f"The training samples are not on record: {reason}.")
    return result


def _errors_of_pass(samples: SamplesOfPass, count: int) -> Errors:
    table = samples.table
    result = Errors(samples.split, samples.checkpoint, samples.step, len(table.rows), table.wrong())
    result.classes, result.confused = classes.by_class(table), classes.confused(table, count)
    result.calibration = probabilities.calibration(table)
    result.thresholds = probabilities.thresholds(table)
    result.residuals, result.worst = residuals.by_output(table), table.worst(count)
    result.notes = list(samples.notes)
    if "loss" in table.columns and samples.split not in table.metadata.get("own_loss", ()):
        result.notes.append(
            "The pipeline's loss gives no value for a single sample, so the loss here is the "
            "task's usual one: cross-entropy for classes, squared error for numbers, and the "
            "count of mistakes for boxes."
        )
    elif table.kind == "numbers" and table.metadata.get("scaled_loss"):
        result.notes.append(
            "The loss is on the target as the data scales it for the model. All else is in the "
            "target's own units."
        )
    return result


def _suspect_notes(record: Record, step: int, visits: NDArray[np.int32]) -> Iterator[str]:
    """Sentences on the steps that the training samples' mean losses leave out."""
    progress = record.attributes.get("progress", {})
    if record.attributes["status"] == "running" or step < progress.get("step", 0):
        yield f"The training samples' means are of the steps up to {step:,}."
    elif visits.sum() < progress.get("samples", 0):
        yield "The training samples' means lack the steps from before such records were kept."
    if visits.max() < 2:
        yield (
            "Each training sample has been seen once at most, so those that came first have the "
            "highest losses. The suspects are more reliable after a second epoch."
        )


def _no_samples_message(record: Record) -> str:
    if ATTRIBUTE not in record.attributes and record.attributes["status"] != "running":
        return "the run has no records of its samples; `pipetrain evaluate RUN` makes them"
    reasons = set(record.attributes.get(ATTRIBUTE, {}).get("missing", {}).values())
    return f"the run has no records of its samples: {'; '.join(sorted(reasons)) or 'none yet'}"
