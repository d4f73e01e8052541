"""Builds a plan's components, in an order that makes the run a function of its seed."""

from torch import nn

from pipetrain.api.reading import Rule, reading_as
from pipetrain.build.builder import Builder
from pipetrain.build.data import BuiltData
from pipetrain.build.float_types import cast_to_model_dtype
from pipetrain.data.token_counts import TokenCounts
from pipetrain.torch_utils import compat, cuda
from pipetrain.training.building.build_losses import adapt_losses
from pipetrain.training.building.build_metrics import build_metrics
from pipetrain.training.building.build_samples import sample_recorder
from pipetrain.training.building.optimizers import build_optimizers, driven_by
from pipetrain.training.recording.full_size import FullSizeTargets
from pipetrain.training.recording.recorder import Recorder
from pipetrain.training.state import RunState
from pipetrain.training.step.optimizer_set import needs_closure
from pipetrain.training.step.schedules import Schedules
from pipetrain.training.step.update import Updater


def build_run(builder: Builder, data: BuiltData, training: bool = True) -> RunState:
    """Everything after the data. Without `training` there are no schedules."""
    plan, strategy, device = builder.plan, builder.strategy, builder.device
    version = data.prepared.reading_version
    # Each split has metrics of its own, since a validation may fall inside an epoch.
    with reading_as({"reading_version": version}):
        metrics = {split: build_metrics(builder, split, training) for split in data.loaders}
    builder.build_models()
    builder.losses.update(builder.section("losses"))
    if Rule.ADAPT_LOSSES.applies(version):
        adapt_losses(builder, data.prepared)
    data = BuiltData(*cast_to_model_dtype(builder, *data))
    build_optimizers(builder)
    step = builder.build(plan.step, fits=callable, wanted="a callable (batch, update)")
    graphs = plan.run.compile and cuda.suits_graphs(
        plan, device, builder.models, strategy.world_size
    )
    graphs = graphs and not any(map(needs_closure, builder.optimizers.values()))
    if plan.run.compile:
        for model in builder.models.values():
            compat.compile_in_place(model, "reduce-overhead" if graphs else None)
    modules = {
        f"{section}.{name}": each
        for section in ("models", "losses")
        for name, each in builder.section(section).items()
        if isinstance(each, nn.Module)
    }
    strategy.attach(modules, plan, device)
    schedules = builder.section("schedules") if training else {}
    driven = {name: driven_by(builder, plan.sections["schedules"][name]) for name in schedules}
    builder.section("reporters")
    builder.section("savers")

    watches_total = any(name == "loss_total" for _, name in builder.monitored)
    recorders = {}
    for split, loader in data.loaders.items():
        trains = training and split == "train"
        samples = sample_recorder(builder, loader, trains)
        full_size = None if trains else FullSizeTargets.of(loader)
        # `evaluate` may score only some of a split's samples, through a loader of its own.
        tokens = (
            builder.token_counts[split]
            if training
            else TokenCounts.of(loader, builder.view.task, plan)
        )
        recorders[split] = Recorder(
            split,
            trains,
            plan,
            metrics[split],
            samples,
            strategy,
            device,
            watches_total,
            full_size,
            tokens,
        )
    state = RunState(
        plan=plan,
        folder=builder.folder,
        device=device,
        switches=builder.switches,
        log=builder.log,
        strategy=strategy,
        view=builder.view,
        progress=builder.progress,
        data=data.prepared,
        data_info=builder.view.data,
        task=builder.task,
        epoch_samples=builder.epoch_samples,
        epoch_batches=builder.epoch_batches,
        token_counts=builder.token_counts,
        loaders=data.loaders,
        recorders=recorders,
        models=builder.models,
        losses=builder.losses,
        optimizers=builder.optimizers,
        schedules=Schedules(schedules, driven, builder.optimizers, strategy),
        updater=Updater(
            step,
            builder.task,
            modules.values(),
            builder.losses,
            builder.optimizers,
            plan,
            device,
            strategy,
            graphs,
        ),
        components=builder.components,
        initial_flags=builder.initial_flags,
        frozen_digests=builder.frozen_digests,
        directions=builder.directions,
        monitored=builder.monitored,
    )
    state.task.notes += [
        f"losses.{name} is a sum over the batch, so its values depend on the batch size."
        for name in sorted(state.updater.sums)
    ]
    state.view.follow(state)
    return state
