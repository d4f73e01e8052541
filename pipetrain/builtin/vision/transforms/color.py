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
            (uniform(count, -most, most, generator) * chosen)[:, None, None]
            for most in (self.brightness, self.contrast, self.saturation, self.hue)
        )
        tint = _tint(1 + saturation, hue) if channels == 3 else torch.ones(count, 1, 1)
        luma = _TO_YIQ[0] if channels == 3 else torch.ones(1)
        of_pixel = (1 + brightness) * (1 + contrast) * tint
        of_mean = -(1 + brightness) * contrast * luma
        return batch._replace(
            input=_recoloured(images, to_device_of(images, of_pixel), to_device_of(images, of_mean))
        )


def _tint(saturation: Tensor, turns: Tensor) -> Tensor:
    angle = 2 * math.pi * turns
    chroma = _FROM_YIQ[:, 1:] @ _TO_YIQ[1:]
    quarter_turn = _FROM_YIQ[:, 1:] @ torch.stack([_TO_YIQ[2], -_TO_YIQ[1]])
    turned = angle.cos() * chroma + angle.sin() * quarter_turn
    return torch.eye(3) + (saturation * turned - chroma)


def _recoloured(images: Tensor, of_pixel: Tensor, of_mean: Tensor) -> Tensor:
    """Each pixel becomes `of_pixel @ pixel + of_mean @ the image's mean colour`."""
    result = batch_memory.empty(images.shape, images.dtype, images.device)
    for into, some, matrix, weights in batch_memory.chunks(result, images, of_pixel, of_mean):
        pixels = some.contiguous().flatten(2).float()
        pixels = torch.bmm(matrix, pixels).add_(weights @ pixels.mean(2, keepdim=True))
        if images.is_floating_point():
            into.copy_(pixels.clamp_(0, 1).view_as(into))
        else:
            # By way of int16, since torch turns floats into bytes one at a time.
            into.copy_(pixels.clamp_(0, 255).round_().short().view_as(into))
    return result
