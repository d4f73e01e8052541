"""What the augmentations share. They draw on the CPU, so every device gets the same draws."""

import torch
from torch import Generator, Tensor

from pipetrain import Batch, InputError
from pipetrain.builtin.shared import batch_memory

_MIN_LOOP_PIXELS = 48 * 48


def is_loop_faster(images: Tensor) -> bool:
    """Whether a loop over the images beats one batched call: for large images on the CPU."""
    return images.is_cpu and images.shape[2] * images.shape[3] >= _MIN_LOOP_PIXELS


def suits_numpy(images: Tensor) -> bool:
    """NumPy's indexing copies whole rows of bytes, where torch's goes byte by byte."""
    return images.is_cpu and images.dtype == torch.uint8


def empty_like(images: Tensor) -> Tensor:
    """Like `torch.empty_like`, but quicker to fill."""
    if images.is_contiguous():
        return batch_memory.empty(images.shape, images.dtype, images.device)
    count, channels, height, width = images.shape
    buffer = batch_memory.empty((count, height, width, channels), images.dtype, images.device)
    return buffer.permute(0, 3, 1, 2)


def to_dtype_of(images: Tensor, floats: Tensor) -> Tensor:
    """Casts `floats` to the type of `images`. May round `floats` in place."""
    return (floats if images.is_floating_point() else floats.round_()).to(images.dtype)


def uniform(count: int, low: float, high: float, generator: Generator) -> Tensor:
    return low + (high - low) * torch.rand(count, generator=generator)


def to_device_of(images: Tensor, draws: Tensor) -> Tensor:
    return draws.to(images.device, non_blocking=images.is_cuda)


def images_of(batch: Batch) -> Tensor:
    images = batch.input
    if not isinstance(images, Tensor) or images.ndim != 4:
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(
            f"image augmentations take batches of shape (N, channels, height, width), not {found}"
        )
    return images


def patch_bounds(lengths: Tensor, side: int, generator: Generator) -> Tensor:
    """For each image, where a patch about a random centre starts and stops along one side."""
    start = torch.randint(side, lengths.shape, generator=generator) - lengths // 2
    return torch.stack([start, start + lengths], dim=1).clamp(0, side)


def patch_mask(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """True inside each image's patch, given its `patch_bounds` along both sides."""

    def inside(ends: Tensor, side: int) -> Tensor:
        positions = torch.arange(side)
        return to_device_of(images, (positions >= ends[:, :1]) & (positions < ends[:, 1:]))

    in_rows, in_columns = inside(rows, images.shape[2]), inside(columns, images.shape[3])
    return in_rows[:, None, :, None] & in_columns[:, None, None, :]
