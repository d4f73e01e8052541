"""Computes losses in float32 in a run of 16-bit floats, whose three digits would hide progress."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from pipetrain.torch_utils import nested
from pipetrain.torch_utils.nested import HALF_TYPES

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast_for(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """The context that a model runs in under `run.precision`. It can be entered many times."""
    dtype = _AUTOCAST_TYPES.get(precision)
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


def in_float32(loss: Any, device: torch.device) -> Any:
    """Wrap a loss so that it computes in float32.

    A loss with 16-bit parameters is left alone. A loss that is a network keeps any autocast.
    """
    parameters = list(loss.parameters()) if isinstance(loss, nn.Module) else []
    if any(parameter.dtype in HALF_TYPES for parameter in parameters):
        return loss
    if isinstance(loss, nn.Module):
        for module in loss.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, nested.widened(buffer))
    is_network = any(parameter.ndim > 1 for parameter in parameters)
    return _Float32Loss(loss, None if is_network else device.type)


class _Float32Loss:
    """A proxy for the loss. It forwards attributes, which a schedule may read and set."""

    __slots__ = ("_device_type", "_loss")
    _loss: Any
    _device_type: str | None

    def __init__(self, loss: Any, device_type: str | None) -> None:
        object.__setattr__(self, "_loss", loss)
        object.__setattr__(self, "_device_type", device_type)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if any(tensor.dtype in HALF_TYPES for tensor in nested.tensors_in([arguments, options])):
            arguments, options = nested.widened((arguments, options))
        device_type = self._device_type
        with torch.autocast(device_type, enabled=False) if device_type else nullcontext():
            return self._loss(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loss, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Float32Loss, (self._loss, self._device_type)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loss)
