"""MixUp and CutMix, with a partner and a share of its own for each sample."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor

from pipetrain import Batch, InputError
from pipetrain.builtin import memory
from pipetrain.builtin.vision.augment import beside, images_of, like, one_by_one, room_for


@dataclass(frozen=True)
class _Mixing:
    classes: int
    alpha: float
    p: float

    def _draw(self, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """Each sample's partner, which is never itself, and the share to take from it."""
        order = torch.randperm(count, generator=generator)
        partners = order.roll(1)[order.argsort()]
        # torch's Beta distribution takes no generator.
        numpy = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        shares = numpy.beta(self.alpha, self.alpha, count) * (numpy.random(count) < self.p)
        return partners, torch.from_numpy(shares).float()

    def _mixed(self, target: object, partners: Tensor, shares: Tensor) -> Tensor | None:
        if target is None:
            return None
        if not isinstance(target, Tensor):
            raise InputError(f"a target that is a {type(target).__name__} cannot be mixed")
        if self.classes and not target.is_floating_point():
            if target.numel() != len(target):
                raise InputError(
                    "mixing needs one class for each sample, or float targets; these are integers "
                    f"of shape {tuple(target.shape[1:])}"
                )
            target = target.view(-1, 1) == torch.arange(self.classes, device=target.device)
        target = target.float()
        return target.lerp(target[beside(target, partners)], _for_each(target, shares))


class MixUp(_Mixing):
    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        inputs = batch.input
        if not isinstance(inputs, Tensor) or not (
            inputs.is_floating_point() or inputs.dtype == torch.uint8
        ):
            raise InputError("mixup takes inputs that are one tensor of floats or of uint8")
        partners, shares = self._draw(len(inputs), generator)
        result = room_for(inputs) if inputs.ndim == 4 else torch.empty_like(inputs)
        for into, own, others, share in memory.pieces(
            result, inputs, beside(inputs, partners), _for_each(inputs, shares)
        ):
            into.copy_(like(inputs, own.float().lerp(inputs[others].float(), share)))
        return Batch(result, self._mixed(batch.target, partners, shares), batch.size)


class CutMix(_Mixing):
    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = images_of(batch)
        count, _, height, width = images.shape
        partners, shares = self._draw(count, generator)
        rows, columns = (_stretch(shares.sqrt(), side, generator) for side in (height, width))
        paste = _paste_each if one_by_one(images) else _paste_all
        # The patch may overhang the edge, so the target goes by what was really pasted.
        pasted = (rows.diff() * columns.diff())[:, 0] / (height * width)
        target = self._mixed(batch.target, partners, pasted)
        return Batch(paste(images, partners, rows, columns), target, batch.size)


def _stretch(share: Tensor, side: int, generator: Generator) -> Tensor:
    """For each image, where `share` of a side starts and stops, about a random centre."""
    length = (share * side).round().long()
    start = torch.randint(side, share.shape, generator=generator) - length // 2
    return torch.stack([start, start + length], dim=1).clamp(0, side)


def _paste_each(images: Tensor, partners: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    result = room_for(images).copy_(images)
    for into, partner, (top, bottom), (left, right) in zip(
        result, partners.tolist(), rows.tolist(), columns.tolist(), strict=True
    ):
        into[:, top:bottom, left:right] = images[partner, :, top:bottom, left:right]
    return result


def _paste_all(images: Tensor, partners: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    def inside(ends: Tensor, side: int) -> Tensor:
        positions = torch.arange(side)
        return beside(images, (positions >= ends[:, :1]) & (positions < ends[:, 1:]))

    in_rows, in_columns = inside(rows, images.shape[2]), inside(columns, images.shape[3])
    patches = in_rows[:, None, :, None] & in_columns[:, None, None, :]
    return torch.where(patches, images[beside(images, partners)], images)


def _for_each(samples: Tensor, shares: Tensor) -> Tensor:
    return beside(samples, shares).view(-1, *[1] * (samples.ndim - 1))
