"""Crops, flips and cutouts of a whole batch, with a separate draw for each image."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from pipetrain import Batch, InputError, Move, Task, TransformMethods
from pipetrain.builtin.vision.transforms import batch_ops
from pipetrain.builtin.vision.transforms.moves import Mirror, Shift, Zoom


@dataclass(frozen=True)
class RandomCrop(TransformMethods):
    """Pads each image, and crops it back to its size at a random place."""

    task: Task
    padding: int
    mode: str

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        count, _, height, width = batch_ops.images_of(batch).shape
        if self.mode == "reflect" and self.padding >= min(height, width):
            raise InputError(f"a {height}x{width} image is too small to reflect {self.padding}")
        corners = torch.randint(2 * self.padding + 1, (2, count), generator=generator)
        return _moved(batch, Shift(corners, self.padding, self.mode, (height, width)), self.task)


@dataclass(frozen=True)
class Flip(TransformMethods):
    """Mirrors each image along `dimension` with probability `p`."""

    task: Task
    p: float
    dimension: int

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        chosen = torch.rand(len(batch_ops.images_of(batch)), generator=generator) < self.p
        return _moved(batch, Mirror(chosen, self.dimension), self.task)


@dataclass(frozen=True)
class AlternatingFlip(TransformMethods):
    """Mirrors each sample in every other epoch, so that two epochs show it both ways."""

    task: Task
    dimension: int
    mirrored_first: Tensor
    """Whether a sample is mirrored in odd epochs, by its index modulo this tensor's length."""
    chosen: Tensor | None = None

    def for_samples(self, indices: Tensor, epoch: int) -> "AlternatingFlip":
        first = self.mirrored_first[indices % len(self.mirrored_first)]
        return replace(self, chosen=first if epoch % 2 else ~first)

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        count = len(batch_ops.images_of(batch))
        if self.chosen is None or len(self.chosen) != count:
            raise InputError(
                "alternating flips must know each image's index in the data, so they take "
                "neither a stream nor a batch whose images are not its samples"
            )
        return _moved(batch, Mirror(self.chosen, self.dimension), self.task)


@dataclass(frozen=True)
class Cutout(TransformMethods):
    """Blacks out a patch of each image with probability `p`."""

    height: int
    width: int
    p: float

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = batch_ops.images_of(batch)
        count, _, height, width = images.shape
        chosen = torch.rand(count, 1, generator=generator) < self.p
        rows = batch_ops.patch_bounds(torch.full([count], self.height), height, generator) * chosen
        columns = batch_ops.patch_bounds(torch.full([count], self.width), width, generator)
        return batch._replace(input=images * ~batch_ops.patch_mask(images, rows, columns))


@dataclass(frozen=True)
class ResizedCrop(TransformMethods):
    """Enlarges a random part of each image to the image's size."""

    task: Task
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        count, _, height, width = batch_ops.images_of(batch).shape
        area = batch_ops.uniform(count, *self.scale, generator)
        # Only aspect ratios at which a crop of that area fits are drawn.
        limit = -area.log()
        low, high = (torch.tensor(math.log(bound)).clamp(-limit, limit) for bound in self.ratio)
        stretch = low.lerp(high, torch.rand(count, generator=generator)).exp()
        rows = _crop_span((area / stretch).sqrt(), height, generator)
        columns = _crop_span((area * stretch).sqrt(), width, generator)
        return _moved(batch, Zoom(rows, columns, (height, width)), self.task)


def _moved(batch: Batch, move: Move, task: Task) -> Batch:
    return Batch(move.images(batch.input), task.move_target(batch.target, move), batch.size)


def _crop_span(fraction: Tensor, side: int, generator: Generator) -> Tensor:
    """For each image, the start and the length of its crop along a side of `side` pixels."""
    length = (fraction * side).round().clamp(1, side)
    start = (torch.rand(len(fraction), generator=generator) * (side - length + 1)).floor()
    return torch.stack([start, length], dim=1).long()
