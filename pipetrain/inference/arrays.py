"""Gives an array of new samples the type and shape of the training inputs, or says why not.

Each row is converted by itself, so that its answer does not depend on the others.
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
from pipetrain.inference.models import TrainedRun

Problems = list[str | None]

_MOST_CHANNELS = 4
# Values this many times those of training are in other units, as bytes are beside 0..1.
_OTHER_SCALE = 16
_LEAST_VALUES_TO_BE_FAINT = 16


def read_array(array: Any, source: Path, trained: TrainedRun) -> Iterator[NewSamples]:
    """`array` has a shape and a dtype, and can be sliced. Rows are named by number, from 0."""
    if array.dtype.kind not in "biuf":
        held = "text" if array.dtype.kind in "US" else array.dtype
        raise InputError(f"{source} holds {held}, and not real numbers")
    if not array.shape or 0 in array.shape:
        what = f"no samples (its shape is {list(array.shape)})" if array.shape else "one number"
        raise InputError(f"{source} holds {what}; give an array with one sample a row")
    rows = _Converter(source, trained)
    if rows.is_one_sample(array.shape):
        array = array[:][None]
    size = trained.builder.plan.loader.batch_size
    starts = range(0, array.shape[0], size)
    # If no row can be used, the fault is the file's. Usually the first batch settles that.
    if all(all(rows.convert(array[start : start + size])[1]) for start in starts):
        raise InputError(f"{source}: no row can be used. In row 0, {rows.convert(array[:1])[1][0]}")
    for start in starts:
        inputs, problems = rows.convert(array[start : start + size])
        names = [str(start + row) for row in range(len(problems))]
        yield NewSamples(names, inputs, problems)


class _Converter:
    """Converts rows by the preprocessor's `from_array`, or else to the run's stored form."""

    def __init__(self, source: Path, trained: TrainedRun) -> None:
        info = trained.builder.view.data
        self._source, self._own = source, info.preprocess_methods.from_array
        self._is_plain = info.preprocess is None or bool(info.preprocess_methods.keeps_shape)
        self._form: StoredInput | None = None
        if recorded := trained.attributes.get("stored_input"):
            self._form = StoredInput(**recorded)
        elif (self._is_plain or self._own) and info.input_dtype and info.input_shape is not None:
            self._form = StoredInput(info.input_dtype, list(info.input_shape))
        if self._form is not None and self._form.is_time_first:
            raise InputError(
                f"{source}: this run's batches have their samples along the second axis, so rows "
                "would be taken for time steps; call pipetrain.load_model from Python instead"
            )
        has_nan = self._form.has_nan if self._form else None
        # A preprocessor of the user's own may be there to fill in missing values.
        self._takes_nan = not (self._is_plain or self._own) if has_nan is None else has_nan
        self._has_warned = False

    def is_one_sample(self, shape: Sequence[int]) -> bool:
        if self._form is None:
            return False
        layouts = [_squeezed(each) for each in _layouts(self._form.shape)]
        return _squeezed(shape) in layouts and _squeezed(shape[1:]) not in layouts

    def convert(self, rows: np.ndarray) -> tuple[Tensor, Problems]:
        # A copy, in this machine's byte order. NumPy's longest floats are not torch's.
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
            inputs, more = (self._own or self._as_stored)(rows)
        except InputError as error:
            raise InputError(f"{self._source}: {error}") from None
        problems = [first or second for first, second in zip(problems, more, strict=True)]
        if any(problems):
            inputs[torch.tensor([each is not None for each in problems])] = 0
        return inputs, problems

    def _as_stored(self, rows: np.ndarray) -> tuple[Tensor, Problems]:
        form = self._form
        if form is None:
            return torch.from_numpy(rows), [None] * len(rows)
        rows = np.ascontiguousarray(self._shaped(rows, tuple(form.shape)))
        dtype: torch.dtype = getattr(torch, form.dtype)
        if dtype.is_floating_point and rows.dtype == np.uint8 and form.least_peak is None:
            raise InputError(
                "it holds uint8, but the model was trained on floats, whose scale is not on "
                "record; save it as float32, scaled as the training inputs were"
            )
        given = torch.from_numpy(rows)
        inputs, values = given.to(dtype), given.double().reshape(len(rows), -1)
        changed = (inputs.double().reshape(len(rows), -1) != values).any(1)
        if dtype.is_floating_point:
            changed.zero_()  # Rounding is no problem.
        problems: Problems = [None] * len(rows)
        for row in (changed | _off_scale(values, form)).nonzero().flatten().tolist():
            known = values[row].nan_to_num()
            trained = form.dtype + (f" up to {form.largest_peak:g}" if form.largest_peak else "")
            problems[row] = (
                f"it has {rows.dtype} values from {known.min():g} to {known.max():g}, but the "
                f"model was trained on {trained}; scale it as the training inputs were"
            )
        return inputs, problems

    def _shaped(self, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        given = rows.shape[1:]
        is_flattened = self._is_plain and given == (math.prod(shape),)
        if _squeezed(given) == _squeezed(shape) or is_flattened:
            return rows.reshape(len(rows), *shape)
        if given in _layouts(shape):
            return np.moveaxis(rows, *((3, 1) if given == (*shape[1:], shape[0]) else (1, 3)))
        fault = f"the samples have shape {list(given)}, but the model was trained on {list(shape)}"
        if sorted(given) == sorted(shape) or (self._is_plain and len(given) != len(shape)):
            raise InputError(fault)
        # Another size is no mistake in itself: many models take any length or image size.
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(f"{self._source}: {fault}.")
        return rows


def _off_scale(values: Tensor, form: StoredInput) -> Tensor:
    """Rows that are in other units as a whole. One outlying value is left to the model."""
    sizes = values.nan_to_num(0, 0, 0).abs()
    peaks, found = sizes.amax(1), torch.zeros(len(values), dtype=torch.bool)
    if form.largest_peak:
        beyond = (sizes > form.largest_peak).sum(1)
        found |= (peaks > _OTHER_SCALE * form.largest_peak) & (beyond >= min(2, sizes.shape[1]))
    if (form.least_peak or 0) >= _OTHER_SCALE and sizes.shape[1] >= _LEAST_VALUES_TO_BE_FAINT:
        found |= (peaks > 0) & (peaks <= 1)
    return found


def _layouts(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The shape, and for an image the same with its channels at the other end."""
    layouts = [tuple(shape)]
    if len(shape) == 3 and shape[0] <= _MOST_CHANNELS:
        layouts.append((*shape[1:], shape[0]))
    elif len(shape) == 3 and shape[2] <= _MOST_CHANNELS:
        layouts.append((shape[2], *shape[:2]))
    return layouts


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
