"""Lets torch's binary losses take two classes: they need floats, in the shape of the output."""

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.pipeline.signature import is_torchs, unwrapped


def taking_classes(loss: Any) -> Any:
    if not is_torchs(loss):
        return loss
    if isinstance(loss, nn.Module):
        loss.register_forward_pre_hook(_before_forward)
        return loss
    function = unwrapped(loss)

    @wraps(function)
    def converting(output: Any, target: Any, **options: Any) -> Any:
        return function(output, _as_floats(output, target), **options)

    return partial(converting, **(loss.keywords if isinstance(loss, partial) else {}))


def _before_forward(loss: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (arguments[0], _as_floats(*arguments)) if len(arguments) == 2 else arguments


def _as_floats(output: Any, target: Any) -> Any:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return target
    if target.is_floating_point() or output.squeeze().shape != target.squeeze().shape:
        return target
    return target.reshape(output.shape).to(output.dtype if output.itemsize > 4 else torch.float32)
