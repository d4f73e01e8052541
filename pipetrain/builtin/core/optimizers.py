"""torch's optimizers with their own option names and defaults, typed for `check`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from pipetrain import InputError
from pipetrain.builtin.options import BelowOne, NonNegative, Probability

if TYPE_CHECKING:
    from torch.optim.optimizer import Optimizer, ParamsT

Betas = tuple[BelowOne, BelowOne]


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
    from torch.optim import SGD

    if nesterov and (not momentum or dampening):
        raise InputError("nesterov needs a momentum above 0 and no dampening", option="nesterov")
    return SGD(
        params,
        lr=lr,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        fused=fused or None,
    )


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
    from torch.optim import Adam

    return Adam(
        params,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        fused=fused or None,
    )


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
    from torch.optim import AdamW

    return AdamW(
        params,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        amsgrad=amsgrad,
        fused=fused or None,
    )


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
    from torch.optim import Adagrad

    return Adagrad(
        params,
        lr=lr,
        lr_decay=lr_decay,
        weight_decay=weight_decay,
        initial_accumulator_value=initial_accumulator_value,
        eps=eps,
        fused=fused or None,
    )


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
    from torch.optim import RMSprop

    return RMSprop(
        params,
        lr=lr,
        alpha=alpha,
        eps=eps,
        weight_decay=weight_decay,
        momentum=momentum,
        centered=centered,
    )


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
    from torch.optim import NAdam

    return NAdam(
        params,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        momentum_decay=momentum_decay,
        decoupled_weight_decay=decoupled_weight_decay,
    )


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
    from torch.optim import RAdam

    return RAdam(
        params,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
    )


def adadelta(
    params: ParamsT,
    *,
    lr: NonNegative = 1.0,
    rho: Probability = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
) -> Optimizer:
    """Adadelta."""
    from torch.optim import Adadelta

    return Adadelta(params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)


def adamax(
    params: ParamsT,
    *,
    lr: NonNegative = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> Optimizer:
    """Adam with the infinity norm."""
    from torch.optim import Adamax

    return Adamax(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


def adafactor(
    params: ParamsT,
    *,
    lr: NonNegative = 0.01,
    beta2_decay: Annotated[float, Field(le=0)] = -0.8,
    d: Annotated[float, Field(ge=1)] = 1.0,
    weight_decay: NonNegative = 0.0,
) -> Optimizer:
    """Adafactor, which keeps little state."""
    from torch.optim import Adafactor

    return Adafactor(params, lr=lr, beta2_decay=beta2_decay, d=d, weight_decay=weight_decay)
