"""Builds a plan's components, in an order that makes the run a function of its seed."""

from functools import partial

from torch import nn
from torch.optim import LBFGS, Optimizer

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule, reading_as
from pipetrain.build.builder import Builder
from pipetrain.build.data import BuiltData
from pipetrain.build.float_types import cast_to_model_dtype
from pipetrain.torch_utils import compat, cuda
from pipetrain.torch_utils.modes import flags_of, keep_frozen_layers
from pipetrain.training.building.adapters import adapt_losses
from pipetrain.training.building.recorders import build_metrics, build_recorder
from pipetrain.training.state import RunState
from pipetrain.training.step.optimizer_set import needs_closure, parameters_of
from pipetrain.training.step.schedules import Schedules
from pipetrain.training.step.update import Updater


def build_run(builder: Builder, data: BuiltData, training: bool = True) -> RunState:
    """Everything after the data and the task. Without `training` there are no schedules.

    The order decides which random numbers each factory draws, so a change to it changes results.
    """
    plan, version = builder.plan, data.prepared.reading_version
    # An evaluation too must get the models and the step that the checkpoint was written by.
    as_trained = partial(reading_as, {"reading_version": version})
    with as_trained():
        # Each split has its own metrics, since a validation may fall inside an epoch.
        metrics = {split: build_metrics(builder, split, training) for split in data.loaders}
        builder.build_models()

    # The strategy may replace a module's parameters, so it comes before all that could hold them.
    builder.distribute("models")
    builder.losses.update(builder.build_section("losses"))
    if Rule.ADAPT_LOSSES.applies(version):
        adapt_losses(builder, data.prepared)
    prepared, loaders = cast_to_model_dtype(builder, *data)
    builder.distribute("losses")
    _build_optimizers(builder)

    with as_trained():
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


def _build_optimizers(builder: Builder) -> None:
    """A layer that no optimizer trains is frozen, and stays in evaluation mode if built so."""
    builder.optimizers.update(builder.build_section("optimizers"))
    for name, optimizer in builder.optimizers.items():
        _check_optimizer(builder, f"optimizers.{name}", optimizer)
    trained = {
        parameter
        for optimizer in builder.optimizers.values()
        for parameter in parameters_of(optimizer)
        if parameter.requires_grad
    }
    for name, layers in builder.built_in_eval_mode.items():
        keep_frozen_layers(builder.models[name], layers, trained)
        builder.initial_flags[name] = flags_of(builder.models[name])


def _check_optimizer(builder: Builder, key: str, optimizer: Optimizer) -> None:
    parameters = set(nn.ModuleList(builder.attached.values()).parameters())
    if parameters.isdisjoint(parameters_of(optimizer)):
        place = builder.plan.locate(key)
        raise InputError(f"{place}: it holds no parameter of the pipeline's models")
    if needs_closure(optimizer):
        _refuse_altered_gradients(builder, type(optimizer).__name__)
    if isinstance(optimizer, LBFGS) and optimizer.defaults["line_search_fn"] is None:
        builder.log.say(
            'Without a line search L-BFGS often diverges; add line_search_fn = "strong_wolfe".'
        )


def _refuse_altered_gradients(builder: Builder, name: str) -> None:
    run, locate = builder.plan.run, builder.plan.locate
    if run.clip_norm is not None:
        raise InputError(
            f"{locate('run.clip_norm')}: {name} chooses its steps from the true gradients, so "
            "they cannot be clipped; remove it"
        )
    if run.precision == "fp16":
        raise InputError(
            f'{locate("run.precision")}: {name} cannot work on the scaled losses of "fp16"; '
            'write "bf16" or "fp32"'
        )
