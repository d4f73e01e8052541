"""The loss of the centre detector, and the dense targets that it paints from a batch's boxes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import InputError, LossMethods
from pipetrain_detection.center_model import cell_boxes
from pipetrain_detection.geometry import generalized_iou

# The standard deviation of the Gaussian at a centre, as a fraction of the box's side.
_SIGMA = 0.09
_MIN_SIGMA_IN_CELLS = 0.25
# Cells where the Gaussian is higher than this learn the box.
_MIN_GAUSSIAN = 0.01
_MAX_CHUNK_VALUES = 2**22


class CenterLoss(LossMethods):
    """A mean over the batch's objects. A photo without objects counts as having one."""

    def __init__(self, box_weight: float) -> None:
        self._box_weight = box_weight

    def __call__(self, output: Any, target: Mapping[str, Tensor]) -> Tensor:
        return self._sums(output, target).sum() / self.denominator(target)

    def per_sample(self, output: Any, target: Mapping[str, Tensor]) -> Tensor:
        return self._sums(output, target) / _is_object(target).sum(1).clamp(min=1)

    def denominator(self, target: Mapping[str, Tensor]) -> Tensor:
        return _is_object(target).sum(1).clamp(min=1).sum()

    def _sums(self, output: Any, target: Mapping[str, Tensor]) -> Tensor:
        if not (isinstance(output, Mapping) and "maps" in output):
            raise InputError('this loss is for the model "detection.centers"')
        maps = output["maps"].float()
        logits = maps[:, :-4].flatten(2)
        heat, in_crowd, owners, weights = paint(target, logits.shape[1], *maps.shape[2:])
        scores = logits.sigmoid()
        at_centers = (1 - scores).square() * functional.logsigmoid(logits)
        elsewhere = (1 - heat) ** 4 * scores.square() * functional.logsigmoid(-logits) * ~in_crowd
        focal: Tensor = -at_centers.where(heat == 1, elsewhere).sum((1, 2))
        true_boxes = target["boxes"].gather(1, owners[..., None].expand(-1, -1, 4))
        box_losses = 1 - generalized_iou(cell_boxes(maps), true_boxes)
        return focal + self._box_weight * (box_losses * weights).sum(1)


def _is_object(target: Mapping[str, Tensor]) -> Tensor:
    return (target["labels"] >= 0) & ~target["is_crowd"]


def paint(
    target: Mapping[str, Tensor], classes: int, height: int, width: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The dense targets, with the cells along the last axis.

    Returns each class's heatmap, which is 1 at a centre; for each class, whether a crowd covers the
    cell; the index of the box that the cell regresses; and its weight. A box's weights add up to 1.
    """
    boxes, labels, is_object = target["boxes"], target["labels"].clamp(min=0), _is_object(target)
    count, max_boxes = labels.shape
    across, in_columns = _along_axis(boxes[..., 0], boxes[..., 2], width)
    down, in_rows = _along_axis(boxes[..., 1], boxes[..., 3], height)
    down = down * is_object[..., None]
    in_rows = in_rows * (target["is_crowd"] & (target["labels"] >= 0))[..., None]
    heat, crowds = boxes.new_zeros(2, count, classes, height * width)
    highest = boxes.new_zeros(count, height * width)
    owners = labels.new_zeros(count, height * width)
    chunk_size = max(_MAX_CHUNK_VALUES // (count * height * width), 1)
    for start in range(0, max_boxes, chunk_size):
        chunk = slice(start, start + chunk_size)
        gaussians = (down[:, chunk, :, None] * across[:, chunk, None]).flatten(2)
        covers = (in_rows[:, chunk, :, None] * in_columns[:, chunk, None]).flatten(2)
        class_indices = labels[:, chunk, None].expand_as(gaussians)
        heat.scatter_reduce_(1, class_indices, gaussians, "amax")
        crowds.scatter_reduce_(1, class_indices, covers, "amax")
        top, best = gaussians.max(1)
        owners, highest = owners.where(highest >= top, best + start), highest.maximum(top)
    weights = highest * (highest > _MIN_GAUSSIAN)
    totals = boxes.new_zeros(count, max_boxes).scatter_add_(1, owners, weights)
    return heat, crowds > 0, owners, weights / totals.gather(1, owners).clamp(min=_MIN_GAUSSIAN)


def _along_axis(starts: Tensor, ends: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """For each box, along one axis: its Gaussian, and 1 for each cell that it covers."""
    starts, ends = starts[..., None] * cells, ends[..., None] * cells
    positions = torch.arange(cells, device=starts.device)
    centers = ((starts + ends) / 2).floor().clamp(0, cells - 1)
    sigmas = ((ends - starts) * _SIGMA).clamp(min=_MIN_SIGMA_IN_CELLS)
    # Far from the centre the values would be denormal, which a CPU is slow at.
    gaussians = (-0.5 * ((positions - centers) / sigmas).square()).clamp(min=-20).exp()
    return gaussians, ((positions + 1 > starts) & (positions < ends)).to(starts.dtype)
