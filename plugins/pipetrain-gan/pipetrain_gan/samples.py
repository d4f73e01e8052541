"""A reporter that draws the same noise again and again, to show the generator learning."""

import math
import re
from typing import Annotated

import torch
from pydantic import Field
from torchvision.utils import save_image

from pipetrain import Rows, RunView, Span
from pipetrain_gan.step import generator_of

_GRID_FILE = re.compile(r"samples-(\d+)\.png")


class Samples:
    """Writes a grid of generated images to images/samples-STEP.png, `every` so often and last."""

    def __init__(
        self,
        run: RunView,
        *,
        every: Span = Span("1 epoch"),
        count: Annotated[int, Field(gt=0, le=4096)] = 64,
    ) -> None:
        self.every = every
        self._run, self._folder = run, run.folder / "images"
        self._generator, latent_size = generator_of(run)
        source = torch.Generator().manual_seed(run.seed)
        self._noise = torch.randn(count, latent_size, generator=source).to(run.device)
        self._intervals = 0

    def start(self, step: int) -> None:
        self._intervals = int(self._run.passed(self.every))
        self._folder.mkdir(exist_ok=True)
        for file in self._folder.iterdir():
            if (match := _GRID_FILE.fullmatch(file.name)) and int(match[1]) > step:
                file.unlink()

    def report(self, split: str, rows: Rows) -> None:
        # Rows also come early, before a summary or a checkpoint.
        if (intervals := int(self._run.passed(self.every))) > self._intervals:
            self._intervals = intervals
            self._write()

    def end(self, status: str) -> None:
        if status == "finished":
            self._write()

    def _write(self) -> None:
        # The host calls reporters with the models in evaluation mode, and gradients off.
        save_image(
            (self._generator(self._noise) + 1) / 2,
            self._folder / f"samples-{self._run.step:08d}.png",
            nrow=math.ceil(math.sqrt(len(self._noise))),
        )
