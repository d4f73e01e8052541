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
from pipetrain.api.predicting import Predicted, Predicts
from pipetrain.inference.heads import Heads, as_columns, named_parts
from pipetrain.inference.models import TrainedRun
from pipetrain.torch_utils import rng


class StepPredictions:
    """A row for each sample, or for a whole batch if its output is not by sample."""

    def __init__(self, trained: TrainedRun, batches: Iterable[Batch] | None) -> None:
        self._trained, self._batches = trained, batches
        self.columns = ["name"]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for name, parts in self.by_sample():
            yield {"name": name, **as_columns(parts, {})}

    def by_sample(self) -> Iterator[tuple[str, Heads]]:
        """Samples are named by their number, from 0."""
        done = Counter[str | None]()
        for output, size, part in self._outputs():
            first, prefix = done[part], "" if part is None else f"{part}/"
            done[part] += size
            parts = list(_parts("", output, size))
            if not any(is_by_sample for *_, is_by_sample in parts):
                if whole := dict(pair for name, it, _ in parts for pair in _leaves(name, it)):
                    yield f"{prefix}{first}" + (f"-{first + size - 1}" if size > 1 else ""), whole
                continue
            for row in range(size):
                own = (_leaves(name, it[row] if by_sample else it) for name, it, by_sample in parts)
                yield f"{prefix}{first + row}", dict(pair for pairs in own for pair in pairs)

    def _outputs(self) -> Iterator[Predicted]:
        builder = self._trained.builder
        factory = builder.plan.step.factory
        assert isinstance(factory, Predicts)
        self._trained.module(None)
        with builder.switches.applied(), rng.fork_rng(builder.device, builder.plan.run.seed):
            data_option = partial(builder.option, builder.plan.data)
            yield from factory.predict(builder.view, self._batches, data_option)


def _parts(name: str, value: Any, size: int) -> Iterator[tuple[str, Any, bool]]:
    """Each with its name, and whether it has an item for each sample."""
    is_by_sample = _has_rows(value, size) or (
        isinstance(value, list | tuple)
        and len(value) == size
        and not all(_has_rows(item, size) or _has_items(item, size) for item in value)
        and (isinstance(value, list) or all(isinstance(item, str) for item in value))
    )
    if is_by_sample or not (inner := named_parts(name, value)):
        yield name or "prediction", value, is_by_sample
        return
    for own_name, item in inner:
        yield from _parts(own_name, item, size)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray | np.generic):
        value = torch.tensor(value) if value.dtype.kind in "biufc" else value.tolist()
    if isinstance(value, Tensor | int | float | str):
        yield name, value
    elif isinstance(value, Mapping | list | tuple) or named_parts(name, value):
        for own_name, item in named_parts(name, value):
            yield from _leaves(own_name, item)
    elif value is not None:
        raise InputError(
            f"the model's answer holds a {type(value).__name__}, which cannot be written; let it "
            "give tensors, arrays, numbers and texts"
        )


def _has_rows(value: Any, size: int) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (size,)


def _has_items(value: Any, size: int) -> bool:
    return isinstance(value, tuple) and len(value) == size and isinstance(value[0], str)


def read_batches(source: Path, size: int) -> Iterator[Batch]:
    """A .npy gives tensors. A .npz gives dicts, or lists if its arrays were saved without names."""
    arrays = _arrays(source)
    listed = list(arrays.values()) if isinstance(arrays, dict) else [arrays]
    for array in listed:
        if array.dtype.kind not in "biufc":
            raise InputError(f"{source} holds {array.dtype}, and not numbers")
    lengths = {array.shape[:1] for array in listed}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = ", ".join(str(list(array.shape)) for array in listed) or "no array"
        raise InputError(f"{source} holds {shapes}; give arrays with a row for each sample")
    is_unnamed = isinstance(arrays, dict) and list(arrays) == [
        f"arr_{n}" for n in range(len(listed))
    ]
    for start in range(0, len(listed[0]), size):
        rows = (array[start : start + size] for array in listed)
        tensors = [torch.from_numpy(it.astype(it.dtype.newbyteorder("="), "C")) for it in rows]
        if isinstance(arrays, Mapping) and not is_unnamed:
            yield Batch(dict(zip(arrays, tensors, strict=True)), None, len(tensors[0]))
        else:
            yield Batch(tensors if is_unnamed else tensors[0], None, len(tensors[0]))


def _arrays(source: Path) -> Any:
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if source.is_dir() or source.suffix.lower() not in (".npy", ".npz"):
        raise InputError(
            f"{source}: this run's own code reads its samples. Give a .npy or a .npz of what its "
            "batches hold, or give no INPUT, and have the data say which samples to predict"
        )
    try:
        found = np.load(source, mmap_mode="r")
        if isinstance(found, np.ndarray):
            return found
        with found:
            return {name: np.asarray(array) for name, array in found.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{source} cannot be read as arrays of numbers: {error}") from None
