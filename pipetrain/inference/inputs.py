"""Reads new samples for `predict`, in the form that the training samples are stored in."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.api.data import NewSamples
from pipetrain.api.errors import InputError
from pipetrain.api.reading import reading_as
from pipetrain.inference.arrays import read_array
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.pipeline.changes import changes_since


def read_inputs(source: Path, trained: TrainedRun) -> Iterator[NewSamples]:
    """Yields batches of new samples, read by the same `Rule`s as the run's training data."""
    batches = _read(source, trained)
    # With no start date, `reading_as` has even an old run skip run folders among the new samples.
    attributes = trained.attributes | {"started": None}
    while True:
        # Entered for each batch, so that the rules do not apply to the caller's code in between.
        with reading_as(attributes):
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def _read(source: Path, trained: TrainedRun) -> Iterator[NewSamples]:
    read = trained.builder.view.data.preprocess_methods.read
    if (array := _open_array(source, trained)) is not None:
        yield from read_array(array, source, trained)
    elif read is not None:
        # A user's `read` may yield plain tuples of the first two or three fields.
        yield from (NewSamples(*batch) for batch in read(source, **_changed_options(trained, read)))
    else:
        raise InputError(
            f"{source}: this run's data does not say how to read new files; give a .npy array "
            "with one sample a row"
        )


def _open_array(source: Path, trained: TrainedRun) -> Any:
    """None if the source is not a file of arrays."""
    if source.suffix.lower() == ".npy" and not source.is_dir():
        try:
            return np.lib.format.open_memmap(source, mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{source} cannot be read as an array of numbers: {error}") from None
    opener = trained.builder.view.data.preprocess_methods.open_array
    if opener is None:
        return None
    accepted = inspect.signature(opener).parameters.keys() - {"path"}
    options = trained.builder.plan.data.options
    return opener(source, **{name: options[name] for name in accepted if name in options})


def _changed_options(trained: TrainedRun, read: Callable[..., Any]) -> dict[str, Any]:
    """The options of `[data]` that `--set` has changed, except paths to the training data."""
    plan, options = trained.builder.plan, {}
    for change in changes_since(trained.attributes["pipeline"], plan):
        value = plan.data.options.get(change.option)
        if change.key.startswith("data.") and not isinstance(value, Path):
            if change.option not in inspect.signature(read).parameters:
                raise InputError(f"{plan.locate(change.key)}: predict cannot make use of it")
            options[change.option] = value
    return options
