"""Describes the training inputs before preprocessing, so that `predict` can check new arrays."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipetrain.data.samples import IndexedSplit, StreamSplit, evenly_spaced
from pipetrain.torch_utils import nested

_PROBED_SAMPLES = 32
_MAX_PROBED_VALUES = 2**22
# If the probed values are this small, the data is scaled, and the rest are not far larger.
_LARGEST_SCALED = 8


@dataclass(frozen=True)
class StoredInput:
    """A sample's dtype and shape. A sample's peak is its largest absolute value."""

    dtype: str
    shape: list[int]
    least_peak: float | None = None
    largest_peak: float | None = None
    has_nan: bool | None = None
    """None if that is not known."""
    is_time_first: bool = False
    """Whether an adapter or a collate function puts the samples along the second axis."""


def stored_input(train: IndexedSplit | StreamSplit) -> StoredInput | None:
    """None if the input is not one tensor, or if reading would advance the dataset's state."""
    if train.methods.state_dict is not None:
        return None
    first = train.first().input
    if not isinstance(first, Tensor) or first.is_complex() or first.layout != torch.strided:
        return None
    dtype, shape = nested.dtype_name(first.dtype), list(first.shape[1:])
    if first.shape[:1] != (1,):
        return StoredInput(dtype, shape, is_time_first=first.shape[1:2] == (1,))
    if isinstance(train, StreamSplit) or not first.numel():
        return StoredInput(dtype, shape)
    at_once = max(_MAX_PROBED_VALUES // first.numel(), 1)
    count = min(at_once, _PROBED_SAMPLES) if train.tensors is None else at_once
    try:
        inputs = train.peek(train.rows[evenly_spaced(len(train), count)]).input
    except Exception:
        # Samples of different shapes can train in batches of one, and training reports a broken
        # sample.
        return StoredInput(dtype, shape)
    if not isinstance(inputs, Tensor):  # A collate function may give a list of such samples.
        return StoredInput(dtype, shape)
    if not inputs.is_floating_point() and inputs.dtype != torch.uint8:
        return StoredInput(dtype, shape, has_nan=False)
    values = inputs.detach().cpu().reshape(len(inputs), -1).float()
    peaks = values.nan_to_num(0, 0, 0).abs().amax(1)
    least, largest = float(peaks.min()), float(peaks.max())
    saw_all = count >= len(train)
    has_nan = not bool(values.isfinite().all())
    return StoredInput(
        dtype,
        shape,
        least,
        largest if saw_all or largest <= _LARGEST_SCALED else None,
        has_nan if saw_all or has_nan else None,
    )
