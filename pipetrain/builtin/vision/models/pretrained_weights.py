"""Loads pretrained weights into a model whose input channels and classes may differ from theirs."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from pipetrain import DataInfo, InputError
from pipetrain.builtin.shared import truncated
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
from pipetrain.toolkit import weights_from_checkpoint

_WRAPPERS = ("state_dict", "model_state_dict", "model")


def comes_from_checkpoint(data: DataInfo) -> bool:
    """Whether a checkpoint will replace the weights, so that none need be fetched."""
    is_restored = isinstance(data.preprocess, ImagePreprocess) and data.preprocess.restored
    return is_restored or weights_from_checkpoint()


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
    if not (
        isinstance(state, Mapping) and all(isinstance(value, Tensor) for value in state.values())
    ):
        raise InputError(
            f"{file} holds no state dict; for a pipetrain checkpoint, set [run] weights",
            option="weights",
        )
    return {str(key).removeprefix("module."): value for key, value in state.items()}


def torchvision_state(published: Any, file: Path | None) -> dict[str, Tensor]:
    """Reads `file`, or without one downloads `published`, a member of a `Weights` enum."""
    if file is not None:
        return read(file)
    with downloading(published.url):
        return dict(published.get_state_dict(check_hash=True, weights_only=True))


def load(
    model: nn.Module, state: Mapping[str, Tensor], heads: Sequence[str], source: object
) -> None:
    """Every weight must be present and fit, except that a head of another shape stays new."""
    merged, in_head = model.state_dict(), tuple(f"{head}." for head in heads)
    stem = next((key for key, value in merged.items() if value.ndim == 4), None)
    faults = [f"{key} is not in the model" for key in state if key not in merged]
    for key, initial in merged.items():
        found = state.get(key)
        if key == stem and found is not None and found.ndim == 4:
            found = _for_channels(found, initial.shape[1])
        if found is not None and found.shape == initial.shape:
            merged[key] = found
        elif not (key.startswith(in_head) or key.endswith("num_batches_tracked")):
            if found is None:
                faults.append(f"{key} is missing")
            else:
                faults.append(f"{key} has shape {list(found.shape)}, not {list(initial.shape)}")
    if faults:
        listed = "; ".join(truncated(faults, 3))
        raise InputError(f"{source} does not fit this model: {listed}", option="weights")
    model.load_state_dict(merged)


def _for_channels(kernel: Tensor, channels: int) -> Tensor:
    """Adapts the first convolution to other channels, with the same output for a grey image."""
    if kernel.shape[1] == channels:
        return kernel
    return kernel.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
