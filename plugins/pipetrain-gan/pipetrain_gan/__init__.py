"""A DCGAN for pipetrain: two models, their losses and the step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pipetrain
from pipetrain_gan import losses, networks
from pipetrain_gan.step import Adversarial

if TYPE_CHECKING:
    from torch import nn


@pipetrain.hookimpl
def pipetrain_models() -> pipetrain.Factories[nn.Module]:
    return {"generator": networks.Generator, "discriminator": networks.Discriminator}


@pipetrain.hookimpl
def pipetrain_losses() -> pipetrain.Factories[pipetrain.Loss]:
    return {
        "generator_loss": losses.generator_loss,
        "discriminator_loss": losses.discriminator_loss,
    }


@pipetrain.hookimpl
def pipetrain_steps() -> pipetrain.Factories[pipetrain.Step]:
    return {"adversarial": Adversarial}
