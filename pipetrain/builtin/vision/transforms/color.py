"""Colour jitter as one matrix for each image, so that four changes cost one pass."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from pipetrain import Batch, InputError, TransformMethods
from pipetrain.builtin.shared import batch_memory
from pipetrain.builtin.vision.transforms.batch_ops import images_of, to_device_of, uniform

# Luma, and two axes of chroma: saturation scales those two, and hue turns them.
_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_FROM_YIQ = _TO_YIQ.inverse()


@dataclass(frozen=True)
class ColorJitter(TransformMethods):
    """Changes the brightness, contrast, saturation and hue of each image at random."""

    brightness: float
    contrast: float
    saturation: float
    hue: float
    p: float

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = images_of(batch)
        count, channels = images.shape[:2]
        if channels not in (1, 3):
            raise InputError(f"color_jitter takes grey or RGB images, not {channels} channels")
        chosen = torch.rand(count, generator=generator) < self.p
        brightness, contrast, saturation, hue = (
            (uniform(count, -amount, amount, generator) * chosen)[:, None, None]
            for amount in (self.brightness, self.contrast, self.saturation, self.hue)
        )
        tint = _tint(1 + saturation, hue) if channels == 3 else torch.ones(count, 1, 1)
        luma = _TO_YIQ[0] if channels == 3 else torch.ones(1)
        pixel_matrix = (1 + brightness) * (1 + contrast) * tint
        mean_matrix = -(1 + brightness) * contrast * luma
        matrices = to_device_of(images, pixel_matrix), to_device_of(images, mean_matrix)
        return batch._replace(input=_apply_matrices(images, *matrices))


def _tint(saturation: Tensor, turns: Tensor) -> Tensor:
    angle = 2 * math.pi * turns
    chroma = _FROM_YIQ[:, 1:] @ _TO_YIQ[1:]
    quarter_turn = _FROM_YIQ[:, 1:] @ torch.stack([_TO_YIQ[2], -_TO_YIQ[1]])
    turned = angle.cos() * chroma + angle.sin() * quarter_turn
    return torch.eye(3) + (saturation * turned - chroma)


def _apply_matrices(images: Tensor, pixel_matrix: Tensor, mean_matrix: Tensor) -> Tensor:
    """Each pixel becomes `pixel_matrix @ pixel + mean_matrix @ the image's mean colour`."""
    result = batch_memory.empty(images.shape, images.dtype, images.device)
    for out, chunk, matrix, weights in batch_memory.chunks(
        result, images, pixel_matrix, mean_matrix
    ):
        pixels = chunk.contiguous().flatten(2).float()
        pixels = torch.bmm(matrix, pixels).add_(weights @ pixels.mean(2, keepdim=True))
        if images.is_floating_point():
            out.copy_(pixels.clamp_(0, 1).view_as(out))
        else:
            # Through int16, since torch's cast from float to uint8 is not vectorised.
            out.copy_(pixels.clamp_(0, 255).round_().short().view_as(out))
    return result
