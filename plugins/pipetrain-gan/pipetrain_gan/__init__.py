"""A DCGAN for pipetrain: two models, their losses and the step."""

from collections.abc import Callable
from typing import Any

import pipetrain
from pipetrain_gan import losses, networks
from pipetrain_gan.step import Adversarial

Factories = dict[str, Callable[..., Any]]


@pipetrain.hookimpl
def pipetrain_models() -> Factories:
    return {"generator": networks.Generator, "discriminator": networks.Discriminator}


@pipetrain.hookimpl
def pipetrain_losses() -> Factories:
    return {
        "generator_loss": losses.generator_loss,
        "discriminator_loss": losses.discriminator_loss,
    }


@pipetrain.hookimpl
def pipetrain_steps() -> Factories:
    return {"adversarial": Adversarial}
