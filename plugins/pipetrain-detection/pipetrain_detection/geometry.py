"""Sums on boxes, whose last axis is x1, y1, x2 and y2. The other axes broadcast."""

import torch
from torch import Tensor

STEPS_IN_A_PIXEL = 8
"""Labels are rounded to these, since YOLO's shares are pixels only to within their last digit."""

_TINY = 1e-12


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]).clamp(min=0) * (boxes[..., 3] - boxes[..., 1]).clamp(
        min=0
    )


def overlap(one: Tensor, other: Tensor) -> Tensor:
    starts, ends = one[..., :2].maximum(other[..., :2]), one[..., 2:].minimum(other[..., 2:])
    return area(torch.cat([starts, ends], dim=-1))


def iou(one: Tensor, other: Tensor) -> Tensor:
    shared = overlap(one, other)
    return shared / (area(one) + area(other) - shared).clamp(min=_TINY)


def in_pixels(boxes: Tensor, sizes: Tensor) -> Tensor:
    """(photos, boxes, 4) from shares of the sides, given each photo's height and width."""
    return boxes * sizes.flip(1).repeat(1, 2)[:, None]


def generalized_iou(one: Tensor, other: Tensor) -> Tensor:
    """torchvision's loss of this name indexes with a mask, which waits for the GPU."""
    shared = overlap(one, other)
    union = (area(one) + area(other) - shared).clamp(min=_TINY)
    starts, ends = one[..., :2].minimum(other[..., :2]), one[..., 2:].maximum(other[..., 2:])
    hull = area(torch.cat([starts, ends], dim=-1)).clamp(min=_TINY)
    return shared / union - (hull - union) / hull
