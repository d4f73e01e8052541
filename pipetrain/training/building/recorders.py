"""Builds one split's metrics and recorder, and decides whether it records each sample."""

import inspect
from typing import Any

from pipetrain.api.members import members_of
from pipetrain.api.protocols import MetricMethods, TransformMethods
from pipetrain.api.reading import Rule
from pipetrain.build.builder import Builder
from pipetrain.build.layouts import keeps_order
from pipetrain.data.loading.loader import Loader
from pipetrain.data.token_counts import TokenCounts
from pipetrain.pipeline.merge import DEFAULT_STEP, DEFAULT_TABLES
from pipetrain.pipeline.signature import unwrapped
from pipetrain.training.building.adapters import ordered_metric
from pipetrain.training.recording.full_size import FullSizeTargets
from pipetrain.training.recording.metrics import Metrics
from pipetrain.training.recording.pooled_metric import PooledMetric
from pipetrain.training.recording.recorder import Recorder
from pipetrain.training.recording.samples import HOW_TO_FORCE, MOST_SAMPLES, SampleRecorder


def build_recorder(
    builder: Builder, split: str, loader: Loader, metrics: Metrics, training: bool
) -> Recorder:
    trains = training and split == "train"
    samples = _sample_recorder(builder, loader, trains)
    full_size = None if trains else FullSizeTargets.of(loader)
    if training:
        tokens = builder.token_counts[split]
    else:  # `evaluate` may score only some of a split's samples, through another loader.
        tokens = TokenCounts.of(loader, builder.view.task, builder.plan)
    monitors_total = any(name == "loss_total" for _, name in builder.monitored)
    return Recorder(
        split,
        trains,
        builder.plan,
        metrics,
        samples,
        builder.strategy,
        builder.device,
        monitors_total,
        full_size,
        tokens,
    )


def _sample_recorder(builder: Builder, loader: Loader, training: bool) -> SampleRecorder | str:
    """A string is the reason why there is none. A row of the wrong sample is worse than none."""
    wanted, is_custom_step = builder.plan.run.sample_records, builder.plan.step.use != DEFAULT_STEP
    if wanted is False:
        return "run.sample_records is false"
    if loader.makes_own_batches:
        return "the data's own loaders make the batches"
    if (indexed := loader.by_index) is None:
        return "the samples of a stream have no places"
    if not wanted and len(indexed.samples) > MOST_SAMPLES:
        return f"the split has over {MOST_SAMPLES:,} samples; {HOW_TO_FORCE}"
    if training and is_custom_step and not wanted:
        return (
            "the pipeline's own step may blend or reorder its samples. If it does not, "
            + HOW_TO_FORCE
        )
    if any(members_of(transform, TransformMethods).mixes_samples for transform in indexed.augment):
        return "an augmentation blends the samples, so no loss belongs to a single sample"
    if not keeps_order(indexed.samples):
        return "the collate function or adapter does not give a batch's samples first and in order"
    loss = None
    if not is_custom_step:  # The output is that of the last update.
        update = (builder.plan.step.options.get("updates") or [{}])[-1]
        loss = builder.losses[next(iter(update.get("losses", builder.losses)))]
    return SampleRecorder(indexed, builder.task, loss, training, is_forced=bool(wanted))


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
    """Not an object, which may count its calls, nor a function that declares how it adds up."""
    methods = members_of(metric, MetricMethods)
    adds_up = methods.denominator or methods.tally or methods.from_mean or methods.compute
    return inspect.isroutine(unwrapped(metric)) and not adds_up
