"""MixUp and CutMix, with a partner and a share of its own for each sample."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor

from pipetrain import Batch, InputError, Task, TransformMethods
from pipetrain.builtin.shared import batch_memory
from pipetrain.builtin.vision.transforms import batch_ops
from pipetrain.builtin.vision.transforms.moves import Paste


@dataclass(frozen=True)
class _Mixing(TransformMethods):
    """What MixUp and CutMix share: drawing partners, and mixing the targets."""

    mixes_samples = True

    task: Task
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
        floats = self.task.mixable(target)
        others = floats[batch_ops.to_device_of(floats, partners)]
        return floats.lerp(others, _for_each(floats, shares))


class MixUp(_Mixing):
    """Blends each sample with another of its batch."""

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        inputs = batch.input
        if not isinstance(inputs, Tensor) or not (
            inputs.is_floating_point() or inputs.dtype == torch.uint8
        ):
            raise InputError("mixup takes inputs that are one tensor of floats or of uint8")
        partners, shares = self._draw(len(inputs), generator)
        result = batch_ops.empty_like(inputs) if inputs.ndim == 4 else torch.empty_like(inputs)
        for into, own, others, share in batch_memory.chunks(
            result, inputs, batch_ops.to_device_of(inputs, partners), _for_each(inputs, shares)
        ):
            blend = own.float().lerp(inputs[others].float(), share)
            into.copy_(batch_ops.to_dtype_of(inputs, blend))
        return Batch(result, self._mixed(batch.target, partners, shares), batch.size)


class CutMix(_Mixing):
    """Pastes into each image a patch of another of its batch."""

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = batch_ops.images_of(batch)
        count, _, height, width = images.shape
        partners, shares = self._draw(count, generator)
        rows, columns = (
            batch_ops.patch_bounds((shares.sqrt() * side).round().long(), side, generator)
            for side in (height, width)
        )
        paste = Paste(partners, rows, columns, (height, width))
        if self.task.moves_target:
            target = self.task.move_target(batch.target, paste)
        else:
            # The patch may overhang the edge, so the target goes by what was really pasted.
            pasted = (rows.diff() * columns.diff())[:, 0] / (height * width)
            target = self._mixed(batch.target, partners, pasted)
        return Batch(paste.images(images), target, batch.size)


def _for_each(samples: Tensor, shares: Tensor) -> Tensor:
    return batch_ops.to_device_of(samples, shares).view(-1, *[1] * (samples.ndim - 1))
