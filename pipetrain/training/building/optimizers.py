"""Builds the optimizers and the schedules, which only training needs."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer

from pipetrain.api.errors import InputError, choices
from pipetrain.build.builder import Builder, has_any, is_a
from pipetrain.build.error_context import error_context
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Component, Plan, Ref
from pipetrain.records.log import Log
from pipetrain.torch_utils.modes import flags_of, keep_frozen_layers
from pipetrain.training.building.parameter_groups import parameter_groups
from pipetrain.training.step.optimizer_set import needs_closure, parameters_of
from pipetrain.training.step.schedules import METHODS, TorchSchedule


def training_builder(plan: Plan, folder: Path, log: Log, strategy: Strategy) -> Builder:
    builder = Builder(plan, folder, log, strategy)
    add_training_makers(builder)
    return builder


def add_training_makers(builder: Builder) -> None:
    """Call it before the data is built, since any component's options may refer to these."""
    builder.makers |= {"optimizers": _optimizer, "schedules": _schedule}


def build_optimizers(builder: Builder) -> None:
    """What they leave out is frozen, and keeps the evaluation mode that it came in."""
    builder.optimizers.update(builder.section("optimizers"))
    held = (each for one in builder.optimizers.values() for each in parameters_of(one))
    trained = {each for each in held if each.requires_grad}
    for name, in_eval in builder.came_in_eval.items():
        keep_frozen_layers(builder.models[name], in_eval, trained)
        builder.initial_flags[name] = flags_of(builder.models[name])


def driven_by(builder: Builder, schedule: Component) -> list[str]:
    """The optimizer that a schedule names or shares its name with, or else all of them."""
    name, every = schedule.name, list(builder.plan.sections["optimizers"])
    stated = schedule.settings.get("optimizer", name if name in every and name != "main" else None)
    return [stated] if stated else every


def _optimizer(builder: Builder, component: Component) -> Any:
    # A loss may have parameters of its own, such as a learnt temperature.
    losses = {f"losses.{name}": loss for name, loss in builder.section("losses").items()}
    modules = builder.section("models") | {
        name: loss for name, loss in losses.items() if isinstance(loss, nn.Module)
    }
    with error_context(builder.plan, component):
        first = [parameter_groups(modules, component.settings)] if component.bound else []
    built = builder.build(component, *first, fits=is_a(Optimizer), wanted="an optimizer")
    own = {parameter for module in modules.values() for parameter in module.parameters()}
    if own.isdisjoint(parameters_of(built)):
        place = builder.plan.locate(component.key)
        raise InputError(f"{place}: it holds no parameter of the pipeline's models")
    if needs_closure(built):
        _refuse_altered_gradients(builder, type(built).__name__)
    if isinstance(built, LBFGS) and built.defaults["line_search_fn"] is None:
        builder.log.say(
            'Without a line search L-BFGS often diverges; add line_search_fn = "strong_wolfe".'
        )
    return built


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


def _schedule(builder: Builder, component: Component) -> Any:
    driven = driven_by(builder, component)
    if component.bound and len(driven) > 1:
        place = builder.plan.locate(component.key)
        raise InputError(f'{place}: say which it drives, with optimizer = "..."; {choices(driven)}')
    first = [builder.table(Ref("optimizers", driven[0]))] if component.bound else []
    wanted = f"a torch scheduler or an object with one of {', '.join(METHODS)}"
    built = builder.build(component, *first, fits=has_any("step", *METHODS), wanted=wanted)
    if has_any(*METHODS)(built):
        heeded = {"every": False, "optimizer": component.bound or hasattr(built, "rate")}
        for key in component.settings:
            if not heeded[key]:
                place = builder.plan.locate(f"{component.key}.{key}")
                raise InputError(f'{place}: "{component.use}" makes no use of it; remove it')
        return built
    with error_context(builder.plan, component):
        wrapped = TorchSchedule(built, component.settings.get("every"), builder.view)
    builder.components[component] = wrapped
    return wrapped
