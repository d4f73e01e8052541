"""One batch of adversarial training."""

from typing import Any

import torch
from torch import Tensor

import pipetrain
from pipetrain import Batch, InputError, ModelMethods, Outcome, RunView, Update, members_of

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
        self._generator = run.models[GENERATOR]
        if (draw_noise := members_of(self._generator, ModelMethods).example_input) is None:
            raise InputError(f"[models.{GENERATOR}] needs an example_input(size) that draws noise")
        self._draw_noise = draw_noise
        self._discriminator = run.models[DISCRIMINATOR]

    def __call__(self, batch: Batch, update: Update) -> Any:
        update(self._discriminator_objective, optimizers=[DISCRIMINATOR])
        return update(self._generator_objective, optimizers=[GENERATOR])

    def _discriminator_objective(self, batch: Batch) -> Outcome:
        with torch.no_grad():
            images = self._generate(batch.size)
        real, fake = self._discriminator(batch.input), self._discriminator(images)
        pipetrain.publish("real_score", real.detach().sigmoid().mean())
        pipetrain.publish("fake_score", fake.detach().sigmoid().mean())
        return Outcome({DISCRIMINATOR: self._run.losses[DISCRIMINATOR]((real, fake), None)})

    def _generator_objective(self, batch: Batch) -> Outcome:
        images = self._generate(batch.size)
        loss = self._run.losses[GENERATOR](self._discriminator(images), None)
        return Outcome({GENERATOR: loss}, images)

    def _generate(self, count: int) -> Tensor:
        # The host seeds, saves and restores torch's global generators.
        noise = self._draw_noise(count).to(self._run.device)
        images: Tensor = self._generator(noise)
        return images
