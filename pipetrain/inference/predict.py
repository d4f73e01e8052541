"""`predict`: the answers for a file or folder of new samples, as the rows of a table."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.inference.extra_outputs import as_columns
from pipetrain.inference.inputs import read_inputs
from pipetrain.inference.predictor import NOT_FINITE, Answers, Predictor
from pipetrain.inference.trained_run import TrainedRun


def answer_batches(trained: TrainedRun, source: Path, model: str | None) -> Iterator[Answers]:
    """Reads the new samples batch by batch, and yields the model's predictions for each batch."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    predictor = Predictor(trained, model)
    for samples in read_inputs(source, trained):
        yield predictor(samples, source)


class Predictions:
    """Yields rows of a sample's `name` and the task's columns. A sample may have many rows.

    A sample without an answer has one row, in which those columns are empty and `problem` says why.
    """

    def __init__(self, trained: TrainedRun, source: Path, model: str | None) -> None:
        self._batches = answer_batches(trained, source, model)
        self.sample_count = 0
        """The number of samples read so far."""
        self.columns: list[str] = []
        """The header, known after the first sample, even if that sample has no rows."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for answers in self._batches:
            self.sample_count += len(answers.names)
            for name, columns, extras, problem in zip(
                answers.names, answers.columns(), answers.extras, answers.problems, strict=True
            ):
                extra_cells = as_columns(extras, taken=columns)
                self.columns = self.columns or ["name", *columns, *extra_cells]
                rows = [
                    dict(zip(columns, cells, strict=True))
                    for cells in zip(*columns.values(), strict=True)
                ]
                if problem is None and any(map(_is_not_finite, rows)):
                    problem = NOT_FINITE
                if problem:
                    empty_cells = dict.fromkeys([*columns, *extra_cells])
                    yield {"name": name, **empty_cells, "problem": problem}
                else:
                    yield from ({"name": name, **row, **extra_cells} for row in rows)


def _is_not_finite(row: Mapping[str, Any]) -> bool:
    """Whether the prediction, which is the row's first cell, is NaN or infinite."""
    prediction = next(iter(row.values()), None)
    return isinstance(prediction, Real) and not math.isfinite(prediction)
