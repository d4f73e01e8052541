"""torch's optimizers with their own option names and defaults, typed for `check`, and Muon."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from pipetrain import Factories, InputError, RunView, hookimpl
from pipetrain.builtin.shared import by_name
from pipetrain.toolkit import BelowOne, NonNegative, Probability

if TYPE_CHECKING:
    from torch.optim.optimizer import Optimizer, ParamsT

Betas = tuple[BelowOne, BelowOne]


@hookimpl
def pipetrain_optimizers() -> Factories[Optimizer]:
    return by_name(
        sgd, adam, adamw, adagrad, rmsprop, nadam, radam, adadelta, adamax, adafactor, muon
    )


def sgd(
    params: ParamsT,
    *,
    lr: NonNegative = 1e-3,
    momentum: BelowOne = 0.0,
    dampening: Probability = 0.0,
    weight_decay: NonNegative = 0.0,
    nesterov: bool = False,
    fused: bool = False,
) -> Optimizer:
    """Stochastic gradient descent, with optional momentum.

    It is not fused by default: fused, it fails on sparse gradients, and when layers thaw.
    """
    if nesterov and (not momentum or dampening):
        raise InputError("nesterov needs a momentum above 0 and no dampening", option="nesterov")
    return _torch_optimizer("SGD", **locals())


def adam(
    params: ParamsT,
    *,
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    amsgrad: bool = False,
    fused: bool = True,
) -> Optimizer:
    """Adam."""
    return _torch_optimizer("Adam", **locals())


def adamw(
    params: ParamsT,
    *,
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    amsgrad: bool = False,
    fused: bool = True,
) -> Optimizer:
    """Adam with decoupled weight decay."""
    return _torch_optimizer("AdamW", **locals())


def adagrad(
    params: ParamsT,
    *,
    lr: NonNegative = 0.01,
    lr_decay: NonNegative = 0.0,
    weight_decay: NonNegative = 0.0,
    initial_accumulator_value: NonNegative = 0.0,
    eps: NonNegative = 1e-10,
    fused: bool = False,
) -> Optimizer:
    """Adagrad. It is not fused by default, so that it takes sparse gradients."""
    return _torch_optimizer("Adagrad", **locals())


def rmsprop(
    params: ParamsT,
    *,
    lr: NonNegative = 0.01,
    alpha: BelowOne = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum: BelowOne = 0.0,
    centered: bool = False,
) -> Optimizer:
    """RMSprop."""
    return _torch_optimizer("RMSprop", **locals())


def nadam(
    params: ParamsT,
    *,
    lr: NonNegative = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    momentum_decay: NonNegative = 4e-3,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """Adam with Nesterov momentum."""
    return _torch_optimizer("NAdam", **locals())


def radam(
    params: ParamsT,
    *,
    lr: NonNegative = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """Rectified Adam."""
    return _torch_optimizer("RAdam", **locals())


def adadelta(
    params: ParamsT,
    *,
    lr: NonNegative = 1.0,
    rho: Probability = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
) -> Optimizer:
    """Adadelta."""
    return _torch_optimizer("Adadelta", **locals())


def adamax(
    params: ParamsT,
    *,
    lr: NonNegative = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> Optimizer:
    """Adam with the infinity norm."""
    return _torch_optimizer("Adamax", **locals())


def adafactor(
    params: ParamsT,
    *,
    lr: NonNegative = 0.01,
    beta2_decay: Annotated[float, Field(le=0)] = -0.8,
    d: Annotated[float, Field(ge=1)] = 1.0,
    weight_decay: NonNegative = 0.0,
) -> Optimizer:
    """Adafactor, which keeps little state."""
    return _torch_optimizer("Adafactor", **locals())


def muon(
    params: ParamsT,
    run: RunView,
    *,
    lr: NonNegative = 1e-3,
    momentum: BelowOne = 0.95,
    nesterov: bool = True,
    ns_steps: Annotated[int, Field(ge=1, le=100)] = 5,
    weight_decay: NonNegative = 0.0,
    beta2: BelowOne = 0.95,
    eps: NonNegative = 1e-8,
    orthogonalize: bool | None = None,
) -> Optimizer:
    """Muon for the hidden layers' matrices and filters, and AdamW for the other parameters.

    Args:
        lr: The rate of both. Muon's steps are scaled to the size of AdamW's.
        momentum: Muon's momentum, which is also AdamW's first beta.
        ns_steps: The Newton-Schulz steps that orthogonalise each update.
        beta2: AdamW's second beta.
        orthogonalize: In a group, whether its matrices go to Muon.
    """
    options = {name: value for name, value in locals().items() if name not in ("params", "run")}

    from pipetrain.builtin.core.optimizers.orthogonal import Muon, hidden_weights

    in_bf16 = run.pipeline["run"]["precision"] == "bf16"
    optimizer = Muon(params, hidden_weights(run.models.values()), in_bf16, **options)
    run.log(optimizer.describe(run.models))
    return optimizer


def _torch_optimizer(name: str, /, **arguments: Any) -> Optimizer:
    """Each factory passes on `locals()`, which are its arguments under torch's own names."""
    import torch

    if "fused" in arguments:
        # To torch, False would also turn off its next fastest implementation, `foreach`.
        arguments["fused"] = arguments["fused"] or None
    optimizer: Optimizer = getattr(torch.optim, name)(**arguments)
    params = (param for group in optimizer.param_groups for param in group["params"])
    unfusable = (param.is_complex() or param.layout != torch.strided for param in params)
    if arguments.get("fused") and any(unfusable):
        # The fused kernels take only dense tensors of real numbers.
        groups = [group | {"fused": None} for group in optimizer.param_groups]
        return _torch_optimizer(name, **arguments | {"params": groups, "fused": False})
    return optimizer
