"""Gives an array of new samples the type and shape of the training inputs, or says why not.

Each row is converted independently, so that its answer does not depend on the other rows.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.api.data import NewSamples
from pipetrain.api.errors import InputError
from pipetrain.data.stored_input import StoredInput
from pipetrain.inference.trained_run import TrainedRun

Problems = list[str | None]

_MAX_CHANNELS = 4
# Values this many times the training's are in other units, such as bytes in place of 0..1.
_SCALE_RATIO = 16
# A row with fewer values than this may lie within 0..1 by chance.
_MIN_VALUES = 16


def read_array(array: Any, source: Path, trained: TrainedRun) -> Iterator[NewSamples]:
    """`array` has a shape and a dtype, and can be sliced. Rows are named by number, from 0."""
    if array.dtype.kind not in "biuf":
        held = "text" if array.dtype.kind in "US" else array.dtype
        raise InputError(f"{source} holds {held}, and not real numbers")
    if not array.shape or 0 in array.shape:
        what = f"no samples (its shape is {list(array.shape)})" if array.shape else "one number"
        raise InputError(f"{source} holds {what}; give an array with one sample a row")
    converter = _Converter(source, trained)
    if converter.is_one_sample(array.shape):
        array = array[:][None]
    size = trained.builder.plan.loader.batch_size
    starts = range(0, array.shape[0], size)
    # If no row can be used, the whole file is refused. The first batch usually has a good row.
    if all(all(converter.convert(array[start : start + size])[1]) for start in starts):
        _, (problem,) = converter.convert(array[:1])
        raise InputError(f"{source}: no row can be used. In row 0, {problem}")
    for start in starts:
        inputs, problems = converter.convert(array[start : start + size])
        names = [str(start + row) for row in range(len(problems))]
        yield NewSamples(names, inputs, problems)


class _Converter:
    """Converts rows by the preprocessor's `from_array`, or else to the run's stored form."""

    def __init__(self, source: Path, trained: TrainedRun) -> None:
        info = trained.builder.view.data
        self._source, self._from_array = source, info.preprocess_methods.from_array
        self._keeps_shape = info.preprocess is None or bool(info.preprocess_methods.keeps_shape)
        self._stored: StoredInput | None = None
        if recorded := trained.attributes.get("stored_input"):
            self._stored = StoredInput(**recorded)
        elif (
            (self._keeps_shape or self._from_array)
            and info.input_dtype
            and info.input_shape is not None
        ):
            self._stored = StoredInput(info.input_dtype, list(info.input_shape))
        if self._stored is not None and self._stored.is_time_first:
            raise InputError(
                f"{source}: this run's batches have their samples along the second axis, so rows "
                "would be taken for time steps; call pipetrain.load_model from Python instead"
            )
        has_nan = self._stored.has_nan if self._stored else None
        # A preprocessor of the user's own may be there to fill in missing values.
        self._takes_nan = (
            not (self._keeps_shape or self._from_array) if has_nan is None else has_nan
        )
        self._has_warned = False

    def is_one_sample(self, shape: Sequence[int]) -> bool:
        if self._stored is None:
            return False
        layouts = [_squeezed(layout) for layout in _layouts(self._stored.shape)]
        return _squeezed(shape) in layouts and _squeezed(shape[1:]) not in layouts

    def convert(self, rows: np.ndarray) -> tuple[Tensor, Problems]:
        # A copy, in this machine's byte order. torch has no long double.
        dtype = np.float64 if rows.dtype.itemsize > 8 else rows.dtype.newbyteorder("=")
        rows = np.array(rows, dtype, order="C")
        problems: Problems = [None] * len(rows)
        if rows.dtype.kind == "f" and not self._takes_nan:
            unusable = ~(np.abs(rows.astype(np.float64)) <= np.finfo(np.float32).max)
            for row in np.flatnonzero(unusable.reshape(len(rows), -1).any(1)):
                place = np.argwhere(unusable[row : row + 1])[0, 1:].tolist()
                at = f" at {place}" if place else ""
                problems[row] = f"it has {rows[row, *place]}{at}, which is not a finite float32"
                rows[row] = 0
        try:
            inputs, later_problems = (self._from_array or self._as_stored)(rows)
        except InputError as error:
            raise InputError(f"{self._source}: {error}") from None
        problems = [first or second for first, second in zip(problems, later_problems, strict=True)]
        if any(problems):
            inputs[torch.tensor([problem is not None for problem in problems])] = 0
        return inputs, problems

    def _as_stored(self, rows: np.ndarray) -> tuple[Tensor, Problems]:
        stored = self._stored
        if stored is None:
            return torch.from_numpy(rows), [None] * len(rows)
        rows = np.ascontiguousarray(self._reshaped(rows, tuple(stored.shape)))
        dtype: torch.dtype = getattr(torch, stored.dtype)
        if dtype.is_floating_point and rows.dtype == np.uint8 and stored.least_peak is None:
            raise InputError(
                "it holds uint8, but the model was trained on floats, whose scale is not on "
                "record; save it as float32, scaled as the training inputs were"
            )
        given = torch.from_numpy(rows)
        inputs, values = given.to(dtype), given.double().reshape(len(rows), -1)
        changed = (inputs.double().reshape(len(rows), -1) != values).any(1)
        if dtype.is_floating_point:
            changed.zero_()  # Rounding to a shorter float is allowed.
        problems: Problems = [None] * len(rows)
        for row in (changed | _in_other_units(values, stored)).nonzero().flatten().tolist():
            known = values[row].nan_to_num()
            trained = stored.dtype + (
                f" up to {stored.largest_peak:g}" if stored.largest_peak else ""
            )
            problems[row] = (
                f"it has {rows.dtype} values from {known.min():g} to {known.max():g}, but the "
                f"model was trained on {trained}; scale it as the training inputs were"
            )
        return inputs, problems

    def _reshaped(self, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        given = rows.shape[1:]
        is_flattened = self._keeps_shape and given == (math.prod(shape),)
        if _squeezed(given) == _squeezed(shape) or is_flattened:
            return rows.reshape(len(rows), *shape)
        if given in _layouts(shape):
            return np.moveaxis(rows, *((3, 1) if given == (*shape[1:], shape[0]) else (1, 3)))
        fault = f"the samples have shape {list(given)}, but the model was trained on {list(shape)}"
        if sorted(given) == sorted(shape) or (self._keeps_shape and len(given) != len(shape)):
            raise InputError(fault)
        # Another size is only a warning, since many models take inputs of any size.
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(f"{self._source}: {fault}.")
        return rows


def _in_other_units(values: Tensor, stored: StoredInput) -> Tensor:
    """A flag for each row whose values as a whole have another scale. One outlier is allowed."""
    sizes = values.nan_to_num(0, 0, 0).abs()
    peaks, flags = sizes.amax(1), torch.zeros(len(values), dtype=torch.bool)
    if stored.largest_peak:
        beyond = (sizes > stored.largest_peak).sum(1)
        flags |= (peaks > _SCALE_RATIO * stored.largest_peak) & (beyond >= min(2, sizes.shape[1]))
    if (stored.least_peak or 0) >= _SCALE_RATIO and sizes.shape[1] >= _MIN_VALUES:
        flags |= (peaks > 0) & (peaks <= 1)
    return flags


def _layouts(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The shape and, if it may have channels first or last, the same with them at the other end."""
    layouts = [tuple(shape)]
    if len(shape) == 3 and shape[0] <= _MAX_CHANNELS:
        layouts.append((*shape[1:], shape[0]))
    elif len(shape) == 3 and shape[2] <= _MAX_CHANNELS:
        layouts.append((shape[2], *shape[:2]))
    return layouts


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
