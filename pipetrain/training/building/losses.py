"""Adapts the losses to the way in which the default step calls them."""

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.build.builder import Builder
from pipetrain.build.loss_info import loss_info_of
from pipetrain.data.prepare import PreparedData
from pipetrain.pipeline.signature import is_from_torch, unwrapped
from pipetrain.training.building.argument_order import ordered_loss


def adapt_losses(builder: Builder, data: PreparedData) -> None:
    """Does nothing for a custom step, which gets the losses as they were built."""
    info = loss_info_of(builder.plan)
    if not info.applied:
        return
    for name, component in builder.plan.sections["losses"].items():
        loss = ordered_loss(builder, component, builder.losses[name])
        needs_floats = info.kinds[name] in ("binary", "error") and data.to_device.class_targets
        builder.losses[name] = _with_float_targets(loss) if needs_floats else loss


def _with_float_targets(loss: Any) -> Any:
    """torch's binary losses and errors need integer targets as floats, in the output's shape."""
    if not is_from_torch(loss):
        return loss
    if isinstance(loss, nn.Module):
        loss.register_forward_pre_hook(_convert_target)
        return loss
    function = unwrapped(loss)

    @wraps(function)
    def converting(output: Any, target: Any, **options: Any) -> Any:
        return function(output, _as_floats(output, target), **options)

    return partial(converting, **(loss.keywords if isinstance(loss, partial) else {}))


def _convert_target(loss: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (arguments[0], _as_floats(*arguments)) if len(arguments) == 2 else arguments


def _as_floats(output: Any, target: Any) -> Any:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return target
    if output.squeeze().shape != target.squeeze().shape:
        return target
    return target.reshape(output.shape).to(output.dtype if output.itemsize > 4 else torch.float32)
