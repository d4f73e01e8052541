"""Enlarges a random part of each image of a batch."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn import functional

from pipetrain import Batch
from pipetrain.builtin.vision.augment import beside, images_of, like, one_by_one, room_for, uniform


@dataclass(frozen=True)
class ResizedCrop:
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = images_of(batch)
        count, _, height, width = images.shape
        area = uniform(count, *self.scale, generator)
        # The stretch is drawn among those at which a part of that area still fits.
        most = -area.log()
        low, high = (torch.tensor(math.log(bound)).clamp(-most, most) for bound in self.ratio)
        stretch = low.lerp(high, torch.rand(count, generator=generator)).exp()
        rows = _place((area / stretch).sqrt(), height, generator)
        columns = _place((area * stretch).sqrt(), width, generator)
        enlarge = _each_image if one_by_one(images) else _all_images
        return batch._replace(input=enlarge(images, rows, columns))


def _place(share: Tensor, side: int, generator: Generator) -> Tensor:
    """For each image, the start and the length of a stretch of `side` pixels."""
    length = (share * side).round().clamp(1, side)
    start = (torch.rand(len(share), generator=generator) * (side - length + 1)).floor()
    return torch.stack([start, length], dim=1).long()


def _each_image(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    result, size = room_for(images), images.shape[2:]
    for into, image, (top, height), (left, width) in zip(
        result.split(1), images.split(1), rows.tolist(), columns.tolist(), strict=True
    ):
        part = image[:, :, top : top + height, left : left + width]
        into.copy_(functional.interpolate(part, size, mode="bilinear"))
    return result


def _all_images(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    y = beside(images, _sample_points(rows, images.shape[2]))[:, :, None]
    x = beside(images, _sample_points(columns, images.shape[3]))[:, None, :]
    grid = torch.stack([x.expand(-1, y.shape[1], -1), y.expand(-1, -1, x.shape[2])], dim=3)
    return like(images, functional.grid_sample(images.float(), grid, align_corners=False))


def _sample_points(stretches: Tensor, side: int) -> Tensor:
    """Where `interpolate` would sample, from -1 to 1 across the whole image."""
    start, length = stretches[:, :1], stretches[:, 1:]
    centres = ((torch.arange(side) + 0.5) * length / side).clamp(min=0.5).minimum(length - 0.5)
    return (start + centres) * 2 / side - 1
