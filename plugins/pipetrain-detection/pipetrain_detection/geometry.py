"""Arithmetic on boxes, whose last axis is x1, y1, x2 and y2. The other axes broadcast."""

import torch
from torch import Tensor

SUBPIXEL_STEPS = 8
"""Labels are rounded to this many steps a pixel, which undoes the rounding in YOLO's text files."""

_EPSILON = 1e-12


def area(boxes: Tensor) -> Tensor:
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    return width.clamp(min=0) * height.clamp(min=0)


def overlap(first: Tensor, second: Tensor) -> Tensor:
    starts, ends = first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])
    return area(torch.cat([starts, ends], dim=-1))


def iou(first: Tensor, second: Tensor) -> Tensor:
    intersection = overlap(first, second)
    return intersection / (area(first) + area(second) - intersection).clamp(min=_EPSILON)


def in_pixels(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Scales normalised boxes (photos, boxes, 4) by each photo's height and width."""
    return boxes * sizes.flip(1).repeat(1, 2)[:, None]


def generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    """torchvision's loss of this name indexes with a mask, which waits for the GPU."""
    intersection = overlap(first, second)
    union = (area(first) + area(second) - intersection).clamp(min=_EPSILON)
    starts, ends = first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])
    hull = area(torch.cat([starts, ends], dim=-1)).clamp(min=_EPSILON)
    return intersection / union - (hull - union) / hull
