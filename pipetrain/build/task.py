"""Builds the task, which comes after the data and before everything that depends on it."""

from collections.abc import Iterable
from dataclasses import replace

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.losses import with_loss_info
from pipetrain.api.reading import Rule
from pipetrain.api.task import Task
from pipetrain.build.builder import Builder, is_a
from pipetrain.build.current_task import CurrentTask
from pipetrain.build.error_context import error_context
from pipetrain.build.first_step import Prober
from pipetrain.build.loss_info import loss_info_of
from pipetrain.data.prepare import LazySequence, PreparedData
from pipetrain.data.samples import Split
from pipetrain.data.targets import DataTargets


def build_task(builder: Builder, example: Batch | None) -> Task:
    """The task's factory sees `example` as `run.batch`, and the losses that are live objects."""
    plan = builder.plan
    live = {
        name: plan.live.get(component.key) for name, component in plan.sections["losses"].items()
    }
    builder.batch = example
    builder.losses.update({name: loss for name, loss in live.items() if loss is not None})
    with with_loss_info(losses := loss_info_of(plan)):
        task: Task = builder.build(plan.task, is_valid=is_a(Task), expected="a pipetrain.Task")
    builder.batch = None
    builder.losses.clear()
    prober = Prober(
        builder.models,
        builder.losses,
        builder.device,
        builder.strategy,
        losses.applied,
        plan.run.compile,
    )
    builder.task = CurrentTask(task, plan.task.use, builder.strategy, prober)
    return task


def with_task(builder: Builder, prepared: PreparedData) -> PreparedData:
    """Builds the task, and returns the data as the task describes it to the other components."""
    builder.data_info = info = prepared.info
    task = build_task(builder, prepared.example)
    builder.task.task = task = task.with_targets(DataTargets(prepared))
    # Under the earlier rule, the model has an output for the ignored label too.
    if Rule.TASK_SETS_SHAPES.applies():
        info = _without_label(info, prepared.splits.values(), task.ignore_index)
    with error_context(builder.plan, builder.plan.task):
        # A task may change the description of the data, but not its splits.
        builder.data_info = replace(task.adapt(info), sizes=info.sizes)
    return replace(prepared, info=builder.data_info)


def _without_label(info: DataInfo, splits: Iterable[Split], label: int | None) -> DataInfo:
    """Drops an ignored label such as 255, far past the rest, from a range of numbered classes."""
    if label is None or label < 0 or not isinstance(info.classes, LazySequence):
        return info

    def count() -> int:
        if info.num_classes != label + 1:
            return info.num_classes
        others = max(
            int(split.labels.masked_fill(split.labels == label, 0).max()) for split in splits
        )
        return others + 1 if others + 1 < label else info.num_classes

    classes = LazySequence(lambda: list(info.classes[: count()]))
    counts = LazySequence(lambda: list(info.class_counts[: len(classes)]))
    return replace(info, classes=classes, class_counts=counts)
