"""Adapts losses and metrics to how the host calls them: the output first, then the target."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import MetricMethods
from pipetrain.build.builder import Builder
from pipetrain.build.loss_info import loss_info_of
from pipetrain.data.prepare import PreparedData
from pipetrain.pipeline.plan import Component
from pipetrain.pipeline.signature import is_from_torch, unwrapped
from pipetrain.training.recording.sklearn_metrics import (
    SklearnMetric,
    is_sklearns,
    prediction_kind,
    takes_target_first,
)


def adapt_losses(builder: Builder, data: PreparedData) -> None:
    """Does nothing for a custom step, which gets the losses as they were built."""
    info = loss_info_of(builder.plan)
    if not info.applied:
        return
    for name, component in builder.plan.sections["losses"].items():
        loss = _ordered_loss(builder, component, builder.losses[name])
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


def ordered_metric(builder: Builder, component: Component, metric: Any) -> Any:
    place = builder.plan.locate(component.key)
    methods = members_of(metric, MetricMethods)
    if methods.tally or methods.compute:
        return metric
    if (kind := prediction_kind(metric)) is not None:
        return SklearnMetric(metric, kind, builder.task, place, builder.log.say)
    if is_sklearns(metric):
        raise InputError(f"{place}: it is no function of (y_true, y_pred) or (y_true, y_score)")
    return _output_first(metric, place)


def _ordered_loss(builder: Builder, component: Component, loss: Any) -> Any:
    place = builder.plan.locate(component.key)
    if is_sklearns(loss):
        raise InputError(
            f"{place}: scikit-learn's functions give no gradients; name it under [metrics], and "
            "train with a loss of torch's"
        )
    return _output_first(loss, place)


def _output_first(function: Any, place: str) -> Callable[..., Any]:
    if not takes_target_first(function):
        return function  # type: ignore[no-any-return]
    if not inspect.isroutine(unwrapped(function)):
        raise InputError(
            f"{place}: it is called with (output, target), but its parameters' names put the "
            "target first; swap them"
        )

    def swapped(output: Any, target: Any) -> Any:
        return function(target, output)

    # Keep members such as `higher_is_better` and `denominator`.
    vars(swapped).update(getattr(unwrapped(function), "__dict__", {}))
    vars(swapped).pop("__wrapped__", None)
    return swapped
