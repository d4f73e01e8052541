"""Reads new samples for `predict`, in the form that the training samples were stored in."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from pipetrain.api.data import DataInfo, NewSamples
from pipetrain.api.errors import InputError
from pipetrain.api.reading import reading_as
from pipetrain.inference.arrays import read_array
from pipetrain.inference.models import TrainedRun
from pipetrain.pipeline.changes import changes_since
from pipetrain.toolkit import caller
from pipetrain.torch_utils.index_checks import checking_indices


def call_model(module: nn.Module, inputs: Any, info: DataInfo, source: Path) -> Any:
    holds_indices = isinstance(inputs, Tensor) and not inputs.is_floating_point()
    try:
        with checking_indices(inputs.device, [module]) if holds_indices else nullcontext():
            return caller(module)(inputs)
    except (RuntimeError, ValueError) as error:
        # Another shape is no mistake in itself: many models take any length or image size.
        if isinstance(inputs, Tensor) and inputs.shape[1:] != info.input_shape:
            raise InputError(
                f"{source} holds samples of shape {list(inputs.shape[1:])}, but the model was "
                f"trained on {list(info.input_shape or ())}"
            ) from error
        raise
    except IndexError as error:
        if holds_indices:
            raise InputError(
                f"{source} holds numbers from {inputs.min()} to {inputs.max()}, and the model does "
                f"not know them all: {error}"
            ) from error
        raise


def read_inputs(source: Path, trained: TrainedRun) -> Iterator[NewSamples]:
    parts = _read(source, trained)
    # With no start date, even a stored run takes no run's folder for samples.
    attributes = trained.attributes | {"started": None}
    while True:
        # Entered for each part, so that it does not reach the caller's code between them.
        with reading_as(attributes):
            part = next(parts, None)
        if part is None:
            return
        yield part


def _read(source: Path, trained: TrainedRun) -> Iterator[NewSamples]:
    read = trained.builder.view.data.preprocess_methods.read
    if (array := _open_array(source, trained)) is not None:
        yield from read_array(array, source, trained)
    elif read is not None:
        # A user's `read` may yield plain tuples of the first two or three fields.
        yield from (NewSamples(*part) for part in read(source, **_reading_options(trained, read)))
    else:
        raise InputError(
            f"{source}: this run's data does not say how to read new files; give a .npy array "
            "with one sample a row"
        )


def _open_array(source: Path, trained: TrainedRun) -> Any:
    """None if it is not a file of arrays."""
    if source.suffix.lower() == ".npy" and not source.is_dir():
        try:
            return np.lib.format.open_memmap(source, mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{source} cannot be read as an array of numbers: {error}") from None
    opener = trained.builder.view.data.preprocess_methods.open_array
    if opener is None:
        return None
    taken = inspect.signature(opener).parameters.keys() - {"path"}
    options = trained.builder.plan.data.options
    return opener(source, **{name: options[name] for name in taken if name in options})


def _reading_options(trained: TrainedRun, read: Callable[..., Any]) -> dict[str, Any]:
    """What `--set` has changed in `[data]`. Paths only say where the training data is."""
    plan, options = trained.builder.plan, {}
    for change in changes_since(trained.attributes["pipeline"], plan):
        value = plan.data.options.get(change.option)
        if change.key.startswith("data.") and not isinstance(value, Path):
            if change.option not in inspect.signature(read).parameters:
                raise InputError(f"{plan.locate(change.key)}: predict cannot make use of it")
            options[change.option] = value
    return options
