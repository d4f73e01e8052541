"""`predict` for a run whose step gives the answers itself, as `Predicts` describes."""

import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.api.step_hooks import Predicted, Predicts
from pipetrain.inference.extra_outputs import NamedValues, as_columns, named_children
from pipetrain.inference.predictor import advice_on_devices
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.torch_utils import rng


class StepPredictions:
    """Yields a row for each sample, or for a whole batch if its output is not by sample."""

    def __init__(self, trained: TrainedRun, batches: Iterable[Batch] | None) -> None:
        self._trained, self._batches = trained, batches
        self.columns = ["name"]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for name, parts in self.by_sample():
            yield {"name": name, **as_columns(parts)}

    def by_sample(self) -> Iterator[tuple[str, NamedValues]]:
        """Each sample's name and values. Samples are named by their number, from 0."""
        counts = Counter[str | None]()
        for output, size, subset in self._outputs():
            first, prefix = counts[subset], "" if subset is None else f"{subset}/"
            counts[subset] += size
            parts = list(_parts("", output, size))
            if any(is_by_sample for *_, is_by_sample in parts):
                for row in range(size):
                    yield f"{prefix}{first + row}", _values(parts, row)
            elif values := _values(parts, 0):
                yield f"{prefix}{first}" + (f"-{first + size - 1}" if size > 1 else ""), values

    def _outputs(self) -> Iterator[Predicted]:
        builder = self._trained.builder
        factory = builder.plan.step.factory
        assert isinstance(factory, Predicts)
        self._trained.build_model(None)
        with (
            builder.switches.applied(),
            rng.fork_rng(builder.device, builder.plan.run.seed),
            advice_on_devices(),
        ):
            data_option = partial(builder.option, builder.plan.data)
            yield from factory.predict(builder.view, self._batches, data_option)


def _parts(name: str, value: Any, size: int) -> Iterator[tuple[str, Any, bool]]:
    """Each part's name and value, and whether the value has an item for each sample."""
    is_by_sample = _has_rows(value, size) or (
        isinstance(value, list | tuple)
        and len(value) == size
        and not all(_has_rows(item, size) or _has_texts(item, size) for item in value)
        and (isinstance(value, list) or all(isinstance(item, str) for item in value))
    )
    if is_by_sample or not (children := named_children(name, value)):
        yield name or "prediction", value, is_by_sample
        return
    for child_name, child in children:
        yield from _parts(child_name, child, size)


def _values(parts: Iterable[tuple[str, Any, bool]], row: int) -> NamedValues:
    """One sample's values. A part that is not by sample is repeated for every sample."""
    values: NamedValues = {}
    for name, value, is_by_sample in parts:
        values.update(_leaves(name, value[row] if is_by_sample else value))
    return values


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray | np.generic):
        value = torch.tensor(value) if value.dtype.kind in "biufc" else value.tolist()
    if isinstance(value, Tensor | int | float | str):
        yield name, value
    elif isinstance(value, Mapping | list | tuple) or named_children(name, value):
        for child_name, child in named_children(name, value):
            yield from _leaves(child_name, child)
    elif value is not None:
        raise InputError(
            f"the model's answer holds a {type(value).__name__}, which cannot be written; let it "
            "give tensors, arrays, numbers and texts"
        )


def _has_rows(value: Any, size: int) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (size,)


def _has_texts(value: Any, size: int) -> bool:
    return isinstance(value, tuple) and len(value) == size and isinstance(value[0], str)


def read_batches(source: Path, size: int) -> Iterator[Batch]:
    """A .npy gives tensors. A .npz gives dicts, or lists if its arrays were saved without names."""
    arrays = _load_arrays(source)
    listed = list(arrays.values()) if isinstance(arrays, dict) else [arrays]
    for array in listed:
        if array.dtype.kind not in "biufc":
            raise InputError(f"{source} holds {array.dtype}, and not numbers")
    lengths = {array.shape[:1] for array in listed}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = ", ".join(str(list(array.shape)) for array in listed) or "no array"
        raise InputError(f"{source} holds {shapes}; give arrays with a row for each sample")
    is_unnamed = isinstance(arrays, dict) and list(arrays) == [
        f"arr_{index}" for index in range(len(listed))
    ]
    for start in range(0, len(listed[0]), size):
        rows = (array[start : start + size] for array in listed)
        tensors = [
            torch.from_numpy(part.astype(part.dtype.newbyteorder("="), "C")) for part in rows
        ]
        if isinstance(arrays, Mapping) and not is_unnamed:
            yield Batch(dict(zip(arrays, tensors, strict=True)), None, len(tensors[0]))
        else:
            yield Batch(tensors if is_unnamed else tensors[0], None, len(tensors[0]))


def _load_arrays(source: Path) -> Any:
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if source.is_dir() or source.suffix.lower() not in (".npy", ".npz"):
        raise InputError(
            f"{source}: this run's own code reads its samples. Give a .npy or a .npz of what its "
            "batches hold, or give no INPUT, and have the data say which samples to predict"
        )
    try:
        loaded = np.load(source, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return {name: np.asarray(array) for name, array in loaded.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{source} cannot be read as arrays of numbers: {error}") from None
