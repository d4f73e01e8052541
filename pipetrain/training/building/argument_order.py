"""Adapts losses and metrics that take the target first, where torch's take the output."""

import inspect
from collections.abc import Callable
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import MetricMethods
from pipetrain.build.builder import Builder
from pipetrain.pipeline.plan import Component
from pipetrain.pipeline.signature import unwrapped
from pipetrain.training.recording.sklearn_metrics import (
    SklearnMetric,
    is_sklearns,
    prediction_kind,
    takes_target_first,
)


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


def ordered_loss(builder: Builder, component: Component, loss: Any) -> Any:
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
