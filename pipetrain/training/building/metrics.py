"""Builds one split's metrics, and decides how each is called."""

import inspect
from typing import Any

from pipetrain.api.members import members_of
from pipetrain.api.protocols import MetricMethods
from pipetrain.api.reading import Rule
from pipetrain.build.builder import Builder
from pipetrain.pipeline.merge import DEFAULT_TABLES
from pipetrain.pipeline.signature import unwrapped
from pipetrain.training.building.argument_order import ordered_metric
from pipetrain.training.recording.metrics import Metrics
from pipetrain.training.recording.pooled_metric import PooledMetric


def build_metrics(builder: Builder, split: str, training: bool) -> Metrics:
    section = builder.plan.sections["metrics"]
    configured = {
        name: builder.build_metric(component)
        for name, component in section.items()
        if not component.implicit
    }
    # A run from an earlier release keeps its rules, or new scores would not compare with its best.
    old_units = training and not Rule.METRICS_IN_TARGET_UNITS.applies()
    old_calls = training and not Rule.ADAPT_METRICS.applies()
    pooled = {}
    if not old_calls:
        configured = {
            name: ordered_metric(builder, section[name], metric)
            for name, metric in configured.items()
        }
    # An epoch's outputs come from changing weights, and there may be too many to keep.
    if not (old_calls or (training and split == "train")):
        plain = {name: metric for name, metric in configured.items() if _is_plain_function(metric)}
        pooled = {name: PooledMetric(metric, builder.device) for name, metric in plain.items()}
    # A metric whose factory reads the data converts units itself, unless it declares `takes`.
    raw = [
        name
        for name, metric in configured.items()
        if members_of(metric, MetricMethods).takes is None and (old_units or section[name].injected)
    ]
    dropped = {DEFAULT_TABLES["metrics"]} - section.keys()
    # The default table stands for all the task's metrics.
    if dropped and Rule.DROP_ALL_DEFAULT_METRICS.applies():
        dropped |= builder.task.task.default_metrics().keys()
    log = builder.log.say if split == "train" else builder.log.note
    metrics = Metrics(
        configured, raw, dropped, builder.task, log, builder.strategy, pooled, builder.device
    )
    builder.higher_is_better |= {
        name: members_of(metric, MetricMethods).higher_is_better
        for name, metric in metrics.by_name.items()
    }
    return metrics


def _is_plain_function(metric: Any) -> bool:
    """Not an object, which may count its calls, nor a declared mean with a `denominator`."""
    return (
        inspect.isroutine(unwrapped(metric)) and not members_of(metric, MetricMethods).denominator
    )
