"""From the types and layouts that files hold to those that models take, also for `predict`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch, InputError, PreprocessMethods
from pipetrain.builtin.core.data.arrays.selection import NewSamples, find_new_samples
from pipetrain.builtin.shared.image_arrays import channels_first
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess


class _OpensArrays(PreprocessMethods):
    """Lets `predict` take every kind of file that `arrays` trains on."""

    def open_array(
        self, path: Path, input: str | None = None, cache: Path | None = None
    ) -> NewSamples | None:
        return find_new_samples(path, input, cache)


class ArrayPreprocess(_OpensArrays):
    """Keeps bytes, and gives other integers as int64 and anything else as float32."""

    keeps_shape = True

    def __init__(self, shape: Sequence[int] = (), dtype: str = "float32") -> None:
        self.load_state_dict({"shape": shape, "dtype": dtype})

    def __call__(self, batch: Batch) -> Batch:
        inputs = batch.input if batch.input.ndim > 1 else batch.input[:, None]
        if inputs.shape[1:] != self.shape:
            raise _wrong_shape(batch.input, self.shape)
        if inputs.is_floating_point() and self.dtype != "float32":
            raise InputError(f"the samples are floats, but the model was trained on {self.dtype}")
        if inputs.dtype == torch.float64:  # The host keeps float64 only for a float64 model.
            return batch._replace(input=inputs)
        return batch._replace(input=inputs.to(getattr(torch, self.dtype)))

    def recipe(self) -> dict[str, Any]:
        how = "Stack the samples in this shape and type, with no scaling."
        return {"kind": "array", "steps": [{"step": "cast", **self.state_dict(), "how": how}]}

    def state_dict(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "dtype": self.dtype}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.shape, self.dtype = tuple(state["shape"]), state["dtype"]


class ArrayImagePreprocess(ImagePreprocess, _OpensArrays):
    """Takes images with their channels first, last or absent."""

    def fit(self, batches: Iterable[Batch]) -> None:
        super().fit(map(self._channels_first, batches))

    def __call__(self, batch: Batch) -> Batch:
        return super().__call__(self._channels_first(batch))

    def _channels_first(self, batch: Batch) -> Batch:
        images = channels_first(batch.input)
        if images.shape[1:] != self.shape:
            raise _wrong_shape(batch.input, self.shape)
        return batch._replace(input=images)


def _wrong_shape(inputs: Tensor, shape: Sequence[int]) -> InputError:
    return InputError(
        f"the samples have shape {list(inputs.shape[1:])}, but the model was trained on "
        f"{list(shape)}"
    )
