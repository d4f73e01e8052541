"""MixUp and CutMix, with a separate partner and mixing weight for each sample."""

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
        """Each sample's partner, which is another sample, and the partner's weight."""
        order = torch.randperm(count, generator=generator)
        partners = order.roll(1)[order.argsort()]
        # torch's Beta distribution takes no generator.
        numpy = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        weights = numpy.beta(self.alpha, self.alpha, count) * (numpy.random(count) < self.p)
        return partners, torch.from_numpy(weights).float()

    def _mixed(self, target: object, partners: Tensor, weights: Tensor) -> Tensor | None:
        if target is None:
            return None
        floats = self.task.mixable(target)
        others = floats[batch_ops.to_device_of(floats, partners)]
        return floats.lerp(others, _broadcastable(floats, weights))


class MixUp(_Mixing):
    """Blends each sample with another of its batch."""

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        inputs = batch.input
        if not isinstance(inputs, Tensor) or not (
            inputs.is_floating_point() or inputs.dtype == torch.uint8
        ):
            raise InputError("mixup takes inputs that are one tensor of floats or of uint8")
        partners, weights = self._draw(len(inputs), generator)
        result = batch_ops.empty_like(inputs) if inputs.ndim == 4 else torch.empty_like(inputs)
        for out, chunk, others, weight in batch_memory.chunks(
            result,
            inputs,
            batch_ops.to_device_of(inputs, partners),
            _broadcastable(inputs, weights),
        ):
            blend = chunk.float().lerp(inputs[others].float(), weight)
            out.copy_(batch_ops.to_dtype_of(inputs, blend))
        return Batch(result, self._mixed(batch.target, partners, weights), batch.size)


class CutMix(_Mixing):
    """Pastes into each image a patch of another of its batch."""

    def transform_batch(self, batch: Batch, generator: Generator) -> Batch:
        images = batch_ops.images_of(batch)
        count, _, height, width = images.shape
        partners, weights = self._draw(count, generator)
        rows, columns = (
            batch_ops.patch_bounds((weights.sqrt() * side).round().long(), side, generator)
            for side in (height, width)
        )
        paste = Paste(partners, rows, columns, (height, width))
        if self.task.moves_target:
            target = self.task.move_target(batch.target, paste)
        else:
            # The patch may overhang the edge, so the target is mixed by the area that was pasted.
            pasted = (rows.diff() * columns.diff())[:, 0] / (height * width)
            target = self._mixed(batch.target, partners, pasted)
        return Batch(paste.images(images), target, batch.size)


def _broadcastable(samples: Tensor, weights: Tensor) -> Tensor:
    return batch_ops.to_device_of(samples, weights).view(-1, *[1] * (samples.ndim - 1))
