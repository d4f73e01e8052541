"""One batch of adversarial training."""

from typing import Any

import torch
from torch import Tensor, nn

import pipetrain
from pipetrain import Batch, InputError, Outcome, RunView, Update

GENERATOR, DISCRIMINATOR = "generator", "discriminator"


class Adversarial:
    """Updates the discriminator, then the generator: each a model, a loss and an optimizer."""

    def __init__(self, run: RunView) -> None:
        tables = {"models": run.models, "losses": run.losses, "optimizers": run.optimizers}
        for section, present in tables.items():
            for name in (GENERATOR, DISCRIMINATOR):
                if name not in present:
                    raise InputError(f"this step needs a table [{section}.{name}]")
        self._run = run
        self._generator, self._latent_size = generator_of(run)
        self._discriminator = run.models[DISCRIMINATOR]

    def __call__(self, batch: Batch, update: Update) -> Any:
        update(self._tell_apart, optimizers=[DISCRIMINATOR])
        return update(self._deceive, optimizers=[GENERATOR])

    def _tell_apart(self, batch: Batch) -> Outcome:
        with torch.no_grad():
            images = self._draw(batch.size)
        real, fake = self._discriminator(batch.input), self._discriminator(images)
        pipetrain.publish("real_score", real.detach().sigmoid().mean())
        pipetrain.publish("fake_score", fake.detach().sigmoid().mean())
        return Outcome({DISCRIMINATOR: self._run.losses[DISCRIMINATOR]((real, fake), None)})

    def _deceive(self, batch: Batch) -> Outcome:
        images = self._draw(batch.size)
        loss = self._run.losses[GENERATOR](self._discriminator(images), None)
        return Outcome({GENERATOR: loss}, images)

    def _draw(self, count: int) -> Tensor:
        # The host seeds, saves and restores torch's global generators.
        noise = torch.randn(count, self._latent_size, device=self._run.device)
        images: Tensor = self._generator(noise)
        return images


def generator_of(run: RunView) -> tuple[nn.Module, int]:
    """The generator, and how many random numbers it takes for an image."""
    latent_size = getattr(run.models.get(GENERATOR), "latent_size", None)
    if not isinstance(latent_size, int):
        raise InputError(f"[models.{GENERATOR}] must be a model with an integer `latent_size`")
    return run.models[GENERATOR], latent_size
