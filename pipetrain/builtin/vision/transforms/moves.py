"""Geometric transforms whose random parameters are drawn, to apply to inputs and targets alike.

A target may have another resolution than its input. Positions are then scaled in proportion.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import InputError
from pipetrain.builtin.vision.transforms import batch_ops

_GRID_PADDING = {"constant": "zeros", "reflect": "reflection", "replicate": "border"}


@dataclass(frozen=True)
class Mirror:
    """Flips the `chosen` images along `dimension`."""

    chosen: Tensor
    dimension: int

    def images(self, images: Tensor) -> Tensor:
        if batch_ops.is_loop_faster(images):
            result = batch_ops.empty_like(images)
            for out, image, flip in zip(
                result.split(1), images.split(1), self.chosen.tolist(), strict=True
            ):
                out.copy_(image.flip(self.dimension) if flip else image)
            return result
        if batch_ops.suits_numpy(images):
            result, flags = images.clone(memory_format=torch.contiguous_format), self.chosen.numpy()
            flipped = torch.from_numpy(images.numpy()[flags]).flip(self.dimension)
            result.numpy()[flags] = flipped.numpy()
            return result
        chosen = batch_ops.to_device_of(images, self.chosen.nonzero())[:, 0]
        return images.index_copy(0, chosen, images.index_select(0, chosen).flip(self.dimension))

    def masks(self, masks: Tensor, fill: int) -> Tensor:
        return self.images(masks)

    def boxes(self, boxes: Tensor) -> Tensor:
        axis = 3 - self.dimension
        mirrored = boxes.clone()
        mirrored[..., axis::2] = 1 - boxes[..., axis::2].flip(-1)
        return mirrored.where(batch_ops.to_device_of(boxes, self.chosen)[:, None, None], boxes)


@dataclass(frozen=True)
class Shift:
    """Pads images of `size`, and crops each back to `size` from its top and left in `corners`."""

    corners: Tensor
    padding: int
    mode: str
    size: tuple[int, int]

    def images(self, images: Tensor, fill: int = 0) -> Tensor:
        if images.shape[2:] != self.size:
            return _bilinear(images, *self._points(images), _GRID_PADDING[self.mode])
        if self.mode == "constant" and not fill and batch_ops.suits_numpy(images):
            return self._in_numpy(images)
        top, left = batch_ops.to_device_of(images, self.corners)
        padded = functional.pad(images, [self.padding] * 4, self.mode, fill or None)
        windows = padded.unfold(2, self.size[0], 1).unfold(3, self.size[1], 1)
        return windows[torch.arange(len(images), device=images.device), :, top, left]

    def masks(self, masks: Tensor, fill: int) -> Tensor:
        fill = fill if self.mode == "constant" else 0
        if masks.shape[2:] == self.size and masks.dtype != torch.bool:
            return self.images(masks, fill)
        points = _grid(masks, *self._points(masks))
        # grid_sample pads with zeros, so the labels are offset to make `fill` zero.
        moved = functional.grid_sample(
            masks.float() - fill, points, "nearest", _GRID_PADDING[self.mode], align_corners=False
        )
        return (moved + fill).to(masks.dtype)

    def boxes(self, boxes: Tensor) -> Tensor:
        if self.mode == "reflect":
            raise InputError('reflected objects would have no boxes; use padding_mode = "constant"')
        top, left = (self.corners - self.padding) / torch.tensor(self.size)[:, None]
        return boxes - _per_corner(boxes, left, top)

    def _in_numpy(self, images: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        edge, (top, left) = self.padding, self.corners.numpy()
        shape = (count, channels, height + 2 * edge, width + 2 * edge)
        padded = np.zeros_like(images.numpy(), shape=shape)
        padded[:, :, edge : edge + height, edge : edge + width] = images.numpy()
        windows = torch.from_numpy(padded).unfold(2, height, 1).unfold(3, width, 1).numpy()
        return torch.from_numpy(windows[np.arange(count), :, top, left])

    def _points(self, images: Tensor) -> tuple[Tensor, Tensor]:
        y, x = (
            ((torch.arange(count) + 0.5) / count + (corner[:, None] - self.padding) / side) * 2 - 1
            for corner, side, count in zip(self.corners, self.size, images.shape[2:], strict=True)
        )
        return y, x


@dataclass(frozen=True)
class Zoom:
    """Enlarges a part of each image of `size`. `rows` and `columns` hold its start and length."""

    rows: Tensor
    columns: Tensor
    size: tuple[int, int]

    def images(self, images: Tensor) -> Tensor:
        can_interpolate = images.is_floating_point() or images.dtype == torch.uint8
        if images.shape[2:] == self.size and can_interpolate and batch_ops.is_loop_faster(images):
            return self._in_a_loop(images)
        y, x = (
            # Where `interpolate` would sample, from -1 to 1 across the whole image.
            (start + centers.clamp(min=0.5).minimum(length - 0.5)) * 2 / side - 1
            for start, length, centers, side in self._sides(images)
        )
        return _bilinear(images, y, x, "zeros")

    def masks(self, masks: Tensor, fill: int) -> Tensor:
        y, x = (
            batch_ops.to_device_of(masks, (start + centers).long().clamp(max=side - 1))
            for start, _, centers, side in self._sides(masks)
        )
        if batch_ops.is_loop_faster(masks) and not masks.is_floating_point():
            result = batch_ops.empty_like(masks)
            for out, mask, row_indices, column_indices in zip(result, masks, y, x, strict=True):
                picked = mask.numpy()[:, row_indices.numpy()]
                picked.take(column_indices.numpy(), 2, out.numpy(), mode="clip")
            return result
        count, channels, height, width = masks.shape
        rows = masks.gather(2, y[:, None, :, None].expand(count, channels, height, width))
        return rows.gather(3, x[:, None, None, :].expand(count, channels, height, width))

    def boxes(self, boxes: Tensor) -> Tensor:
        (top, height), (left, width) = self.rows.T / self.size[0], self.columns.T / self.size[1]
        return (boxes - _per_corner(boxes, left, top)) / _per_corner(boxes, width, height)

    def _sides(self, images: Tensor) -> list[tuple[Tensor, Tensor, Tensor, int]]:
        """For each side: the parts' starts and lengths, and the new pixels' centres within them."""
        sides = []
        for crops, input_side, side in zip(
            (self.rows, self.columns), self.size, images.shape[2:], strict=True
        ):
            scaled = crops if side == input_side else crops * side / input_side
            start, length = scaled.split(1, dim=1)
            sides.append((start, length, (torch.arange(side) + 0.5) * length / side, side))
        return sides

    def _in_a_loop(self, images: Tensor) -> Tensor:
        result = batch_ops.empty_like(images)
        for out, image, (top, height), (left, width) in zip(
            result.split(1), images.split(1), self.rows.tolist(), self.columns.tolist(), strict=True
        ):
            part = image[:, :, top : top + height, left : left + width]
            out.copy_(functional.interpolate(part, self.size, mode="bilinear"))
        return result


@dataclass(frozen=True)
class Paste:
    """Pastes into each image of `size` a patch of its partner, within `rows` and `columns`."""

    partners: Tensor
    rows: Tensor
    columns: Tensor
    size: tuple[int, int]

    def images(self, images: Tensor) -> Tensor:
        rows, columns = (
            bounds if count == side else (bounds * count / side).round().long()
            for bounds, side, count in zip(
                (self.rows, self.columns), self.size, images.shape[2:], strict=True
            )
        )
        if not batch_ops.is_loop_faster(images):
            others = images[batch_ops.to_device_of(images, self.partners)]
            return torch.where(batch_ops.patch_mask(images, rows, columns), others, images)
        result = batch_ops.empty_like(images).copy_(images)
        for out, partner, (top, bottom), (left, right) in zip(
            result, self.partners.tolist(), rows.tolist(), columns.tolist(), strict=True
        ):
            out[:, top:bottom, left:right] = images[partner, :, top:bottom, left:right]
        return result

    def masks(self, masks: Tensor, fill: int) -> Tensor:
        return self.images(masks)

    def boxes(self, boxes: Tensor) -> Tensor:
        raise InputError("cutmix would hide some objects and add others, so it takes no boxes")


def _per_corner(boxes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A value along each axis for each image, laid out like the corners of its boxes."""
    return batch_ops.to_device_of(boxes, torch.stack([x, y, x, y], dim=1))[:, None]


def _grid(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    y, x = batch_ops.to_device_of(images, y)[:, :, None], batch_ops.to_device_of(images, x)[:, None]
    return torch.stack([x.expand(-1, y.shape[1], -1), y.expand(-1, -1, x.shape[2])], dim=3)


def _bilinear(images: Tensor, y: Tensor, x: Tensor, padding: str) -> Tensor:
    grid = _grid(images, y, x)
    sampled = functional.grid_sample(images.float(), grid, "bilinear", padding, align_corners=False)
    return batch_ops.to_dtype_of(images, sampled)
