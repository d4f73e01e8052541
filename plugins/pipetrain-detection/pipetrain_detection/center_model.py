"""A detector that marks each object's centre on a coarse map, and measures its box from there.

It follows CenterNet (Zhou, Wang and Krähenbühl, 2019) and TTFNet (Liu and others, 2020).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipetrain import InputError
from pipetrain_detection.geometry import iou

# The prior of a centre in any cell. It keeps the many empty cells from swamping the first losses.
_INITIAL_SCORE = 0.02
_MAX_LOG_DISTANCE = 8
_DUPLICATE_IOU = 0.6


class CenterDetector(nn.Module):
    """Returns "maps": for each cell a logit per class, then four log distances to the sides.

    In evaluation it also returns the decoded "boxes", "scores" and "labels".
    """

    def __init__(self, encoder: Any, classes: int, stride: int, width: int, max_boxes: int) -> None:
        super().__init__()
        reductions, channels = encoder.feature_info.reduction(), encoder.feature_info.channels()
        if stride not in reductions:
            raise InputError(f"the encoder has maps at the strides {reductions}", option="stride")
        self.encoder, self._max_boxes = encoder, max_boxes
        self._first_stage = first = reductions.index(stride)
        self._is_channels_last = getattr(encoder, "output_fmt", None) == "NHWC"
        self.laterals = nn.ModuleList(_layer(depth, width, 1) for depth in channels[first:])
        self.merges = nn.ModuleList(_layer(width, width, 3) for _ in self.laterals[1:])
        self.trunk = _layer(width, width, 3)
        self.centers, self.sides = nn.Conv2d(width, classes, 1), nn.Conv2d(width, 4, 1)
        for head, bias in ((self.centers, math.log(_INITIAL_SCORE)), (self.sides, 1.0)):
            nn.init.normal_(head.weight, std=0.01)
            nn.init.constant_(head.bias, bias)  # type: ignore[arg-type]
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages = self.encoder(images)[self._first_stage :]
        if self._is_channels_last:
            stages = [stage.permute(0, 3, 1, 2) for stage in stages]
        *finer, merged = (layer(stage) for layer, stage in zip(self.laterals, stages, strict=True))
        for merge, features in zip(self.merges, reversed(finer), strict=True):
            merged = merge(features + functional.interpolate(merged, features.shape[2:]))
        features = self.trunk(merged)
        # Half precision is too coarse for a box's sides.
        with torch.autocast(images.device.type, enabled=False):
            features = features.float()
            maps = torch.cat([self.centers(features), self.sides(features)], dim=1)
        return {"maps": maps} | ({} if self.training else decode(maps.detach(), self._max_boxes))


def _layer(inputs: int, outputs: int, kernel_size: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def cell_boxes(maps: Tensor) -> Tensor:
    """The box that each cell proposes, as (photos, cells, 4) in coordinates from 0 to 1."""
    height, width = maps.shape[2:]
    left, up, right, down = maps[:, -4:].clamp(max=_MAX_LOG_DISTANCE).exp().unbind(1)
    x = torch.arange(width, device=maps.device) + 0.5
    y = torch.arange(height, device=maps.device)[:, None] + 0.5
    corners = [(x - left) / width, (y - up) / height, (x + right) / width, (y + down) / height]
    return torch.stack(corners, dim=3).flatten(1, 2)


def decode(maps: Tensor, max_boxes: int) -> dict[str, Tensor]:
    """The highest peaks, best first. A duplicate of a better peak's box gets the score 0."""
    logits, cells = maps[:, :-4], maps.shape[2] * maps.shape[3]
    is_peak = logits == functional.max_pool2d(logits, 3, stride=1, padding=1)
    peaks = (logits.sigmoid() * is_peak).flatten(1)
    scores, indices = peaks.topk(min(max_boxes, peaks.shape[1]), dim=1)
    labels = indices // cells
    boxes = cell_boxes(maps).gather(1, (indices % cells)[..., None].expand(-1, -1, 4)).clamp(0, 1)
    is_outranked = (labels[:, :, None] == labels[:, None]) & (scores[:, :, None] > scores[:, None])
    is_duplicate = (is_outranked & (iou(boxes[:, :, None], boxes[:, None]) > _DUPLICATE_IOU)).any(1)
    scores = scores * ~is_duplicate
    # Unused rows hold zeros, so that the result does not depend on how topk breaks ties.
    return {
        "boxes": boxes * (scores > 0)[..., None],
        "scores": scores,
        "labels": labels * (scores > 0),
    }
