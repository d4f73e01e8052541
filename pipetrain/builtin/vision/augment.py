"""The work of the augmentations. Draws are made on the CPU, so every device gets the same ones."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn import functional

from pipetrain import Batch, InputError
from pipetrain.builtin import memory

_PIXELS_WORTH_A_CALL = 48 * 48


@dataclass(frozen=True)
class RandomCrop:
    padding: int
    mode: str

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = images_of(batch)
        count, _, height, width = images.shape
        if self.mode == "reflect" and self.padding >= min(height, width):
            raise InputError(f"a {height}x{width} image is too small to reflect {self.padding}")
        corners = torch.randint(2 * self.padding + 1, (2, count), generator=generator)
        top, left = beside(images, corners)
        padded = functional.pad(images, [self.padding] * 4, mode=self.mode)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        each = torch.arange(count, device=images.device)
        return batch._replace(input=windows[each, :, top, left])


@dataclass(frozen=True)
class Flip:
    p: float
    dimension: int

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = images_of(batch)
        draws = torch.rand(len(images), generator=generator) < self.p
        if one_by_one(images):
            result = room_for(images)
            for into, image, flip in zip(
                result.split(1), images.split(1), draws.tolist(), strict=True
            ):
                into.copy_(image.flip(self.dimension) if flip else image)
            return batch._replace(input=result)
        chosen = beside(images, draws.nonzero())
        flipped = images.index_select(0, chosen[:, 0]).flip(self.dimension)
        return batch._replace(input=images.index_copy(0, chosen[:, 0], flipped))


@dataclass(frozen=True)
class Cutout:
    height: int
    width: int
    p: float

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = images_of(batch)
        count, _, height, width = images.shape
        chosen = torch.rand(count, 1, generator=generator) < self.p
        rows = beside(images, _band(count, height, self.height, generator) & chosen)
        columns = beside(images, _band(count, width, self.width, generator))
        patches = rows[:, None, :, None] & columns[:, None, None, :]
        return batch._replace(input=images * ~patches)


def _band(count: int, length: int, thickness: int, generator: Generator) -> Tensor:
    """For each image, a mask of `thickness` positions about a random centre."""
    start = torch.randint(length, (count, 1), generator=generator) - thickness // 2
    offsets = torch.arange(length) - start
    return (offsets >= 0) & (offsets < thickness)


def one_by_one(images: Tensor) -> bool:
    """Whether a call for each image beats one for all: the CPU has quicker kernels for those."""
    return images.is_cpu and images.shape[2] * images.shape[3] >= _PIXELS_WORTH_A_CALL


def room_for(images: Tensor) -> Tensor:
    """Like `torch.empty_like`, but quicker to fill."""
    if images.is_contiguous():
        return memory.empty(images.shape, images.dtype, images.device)
    count, channels, height, width = images.shape
    room = memory.empty((count, height, width, channels), images.dtype, images.device)
    return room.permute(0, 3, 1, 2)


def like(images: Tensor, floats: Tensor) -> Tensor:
    """`floats`, which it may overwrite, in the type of `images`."""
    return (floats if images.is_floating_point() else floats.round_()).to(images.dtype)


def uniform(count: int, low: float, high: float, generator: Generator) -> Tensor:
    return low + (high - low) * torch.rand(count, generator=generator)


def beside(images: Tensor, draws: Tensor) -> Tensor:
    return draws.to(images.device, non_blocking=images.is_cuda)


def images_of(batch: Batch) -> Tensor:
    images = batch.input
    if not isinstance(images, Tensor) or images.ndim != 4:
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(
            f"image augmentations take batches of shape (N, channels, height, width), not {found}"
        )
    return images
