"""Builds a plan's components, in an order that makes the run a function of its seed."""

from pipetrain.api.reading import Rule, reading_as
from pipetrain.build.builder import Builder
from pipetrain.build.data import BuiltData
from pipetrain.build.float_types import cast_to_model_dtype
from pipetrain.torch_utils import compat, cuda
from pipetrain.training.building.losses import adapt_losses
from pipetrain.training.building.metrics import build_metrics
from pipetrain.training.building.optimizers import build_optimizers
from pipetrain.training.building.recorders import build_recorder
from pipetrain.training.state import RunState
from pipetrain.training.step.optimizer_set import needs_closure
from pipetrain.training.step.schedules import Schedules
from pipetrain.training.step.update import Updater


def build_run(builder: Builder, data: BuiltData, training: bool = True) -> RunState:
    """Everything after the data and the task. Without `training` there are no schedules.

    The order decides which random numbers each factory draws, so a change to it changes results.
    """
    plan, version = builder.plan, data.prepared.reading_version
    # Each split has its own metrics, since a validation may fall inside an epoch.
    with reading_as({"reading_version": version}):
        metrics = {split: build_metrics(builder, split, training) for split in data.loaders}

    # The strategy may replace a module's parameters, so it comes before all that could hold them.
    builder.build_models()
    builder.distribute("models")
    builder.losses.update(builder.build_section("losses"))
    if Rule.ADAPT_LOSSES.applies(version):
        adapt_losses(builder, data.prepared)
    prepared, loaders = cast_to_model_dtype(builder, *data)
    builder.distribute("losses")
    build_optimizers(builder)

    step = builder.build(plan.step, is_valid=callable, expected="a callable (batch, update)")
    cuda_graphs = plan.run.compile and _compile_models(builder)
    schedules = _build_schedules(builder, training)
    builder.build_section("reporters")
    builder.build_section("savers")

    recorders = {
        split: build_recorder(builder, split, loader, metrics[split], training)
        for split, loader in loaders.items()
    }
    builder.data = prepared
    updater = Updater(step, builder, cuda_graphs)
    builder.task.notes += [
        f"losses.{name} is a sum over the batch, so its values depend on the batch size."
        for name in sorted(updater.summed_losses)
    ]
    return RunState(builder, builder.view, loaders, recorders, schedules, updater)


def _compile_models(builder: Builder) -> bool:
    """Returns whether they use CUDA graphs."""
    cuda_graphs = cuda.suits_graphs(
        builder.plan, builder.device, builder.models, builder.strategy.world_size
    ) and not any(map(needs_closure, builder.optimizers.values()))
    for model in builder.models.values():
        compat.compile_in_place(model, "reduce-overhead" if cuda_graphs else None)
    return cuda_graphs


def _build_schedules(builder: Builder, training: bool) -> Schedules:
    schedules = builder.build_section("schedules") if training else {}
    tables = builder.plan.sections["schedules"]
    driven = {name: builder.optimizers_driven_by(tables[name]) for name in schedules}
    return Schedules(schedules, driven, builder.optimizers, builder.strategy)
