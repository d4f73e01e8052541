"""Puts pretrained weights into a model whose channels and classes may differ from theirs."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from pipetrain import DataInfo, InputError
from pipetrain.builtin.images import ImagePreprocess
from pipetrain.builtin.shapes import image_shape

_WRAPPERS = ("state_dict", "model_state_dict", "model")


def comes_from_checkpoint(data: DataInfo) -> bool:
    """Whether a trained run is being loaded, so that the first weights would only be replaced."""
    return isinstance(data.preprocess, ImagePreprocess) and data.preprocess.restored


def normalise(
    model: nn.Module, data: DataInfo, mean: Sequence[float], std: Sequence[float]
) -> None:
    """Has the images normalised as the weights expect. Other float inputs are the user's affair."""
    channels = image_shape(data)[0]
    mean, std = (
        list(each) if len(each) == channels else [fmean(each)] * channels for each in (mean, std)
    )
    if isinstance(data.preprocess, ImagePreprocess):
        data.preprocess.adopt(mean, std)
    else:
        model.register_forward_pre_hook(partial(_normalise_bytes, mean, std), prepend=True)


def _normalise_bytes(
    mean: list[float], std: list[float], model: nn.Module, inputs: tuple[Tensor, ...]
) -> Tensor | None:
    if inputs[0].dtype != torch.uint8:
        return None
    moments = torch.tensor([mean, std], device=inputs[0].device)[:, :, None, None]
    return (inputs[0] / 255 - moments[0]) / moments[1]


@contextmanager
def downloading(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(
            f"the weights {source} cannot be fetched: {error}; check the name and the network, "
            "or set `weights` to a local file",
            option="name",
        ) from error


def read(file: Path) -> dict[str, Tensor]:
    """A state dict, bare or as training scripts wrap it. No code in the file is run."""
    if not file.is_file():
        raise InputError(f"there is no file {file}", option="weights")
    state: Any
    try:
        if file.suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(file)
        else:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling a stray file can raise anything at all.
        raise InputError(
            f"{file} is damaged, or holds more than weights; save `model.state_dict()` "
            "with torch.save or as .safetensors",
            option="weights",
        ) from error
    if isinstance(state, Mapping):
        state = next((state[key] for key in _WRAPPERS if key in state), state)
    if not (isinstance(state, Mapping) and all(isinstance(v, Tensor) for v in state.values())):
        raise InputError(
            f"{file} holds no state dict; for a pipetrain checkpoint, set [run] weights",
            option="weights",
        )
    return {str(key).removeprefix("module."): value for key, value in state.items()}


def load(
    model: nn.Module, state: Mapping[str, Tensor], heads: Sequence[str], source: object
) -> None:
    """Every weight must be there and fit, except that a head of another shape stays new."""
    own, in_head = model.state_dict(), tuple(f"{head}." for head in heads)
    stem = next((key for key, value in own.items() if value.ndim == 4), None)
    faults = [f"{key} is not in the model" for key in state if key not in own]
    for key, wanted in own.items():
        found = state.get(key)
        if key == stem and found is not None and found.ndim == 4:
            found = _for_channels(found, wanted.shape[1])
        if found is not None and found.shape == wanted.shape:
            own[key] = found
        elif not (key.startswith(in_head) or key.endswith("num_batches_tracked")):
            shapes = (
                found is not None and f"has shape {list(found.shape)}, not {list(wanted.shape)}"
            )
            faults.append(f"{key} {shapes or 'is missing'}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(
            f"{source} does not fit this model: {'; '.join(faults[:3])}{more}", option="weights"
        )
    model.load_state_dict(own)


def _for_channels(kernel: Tensor, channels: int) -> Tensor:
    """A first layer that answers a grey image as the pretrained one did."""
    if kernel.shape[1] == channels:
        return kernel
    return kernel.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
