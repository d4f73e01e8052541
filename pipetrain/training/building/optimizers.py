"""Builds the optimizers, and checks that the run can train with them."""

from torch import nn
from torch.optim import LBFGS, Optimizer

from pipetrain.api.errors import InputError
from pipetrain.build.builder import Builder
from pipetrain.torch_utils.modes import flags_of, keep_frozen_layers
from pipetrain.training.step.optimizer_set import needs_closure, parameters_of


def build_optimizers(builder: Builder) -> None:
    """A layer that no optimizer trains is frozen, and stays in evaluation mode if built so."""
    builder.optimizers.update(builder.build_section("optimizers"))
    for name, optimizer in builder.optimizers.items():
        _check(builder, f"optimizers.{name}", optimizer)
    trained = {
        parameter
        for optimizer in builder.optimizers.values()
        for parameter in parameters_of(optimizer)
        if parameter.requires_grad
    }
    for name, layers in builder.built_in_eval_mode.items():
        keep_frozen_layers(builder.models[name], layers, trained)
        builder.initial_flags[name] = flags_of(builder.models[name])


def _check(builder: Builder, key: str, optimizer: Optimizer) -> None:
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
