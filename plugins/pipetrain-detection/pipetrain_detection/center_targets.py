"""The loss of the centre detector, and the dense targets that it paints from a batch's boxes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import InputError, LossMethods
from pipetrain_detection.center_model import cell_boxes
from pipetrain_detection.geometry import generalized_iou

# A centre's bell has this standard deviation, as a share of its box's side.
_SPREAD = 0.09
_LEAST_SPREAD_IN_CELLS = 0.25
# Cells where the bell is higher than this learn the box.
_LEAST_BELL = 0.01
_MOST_VALUES_AT_ONCE = 2**22


class CenterLoss(LossMethods):
    """A mean over the batch's objects. A photo without any counts as having one."""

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
        wanted = target["boxes"].gather(1, owners[..., None].expand(-1, -1, 4))
        misses = 1 - generalized_iou(cell_boxes(maps), wanted)
        return focal + self._box_weight * (misses * weights).sum(1)


def _is_object(target: Mapping[str, Tensor]) -> Tensor:
    return (target["labels"] >= 0) & ~target["is_crowd"]


def paint(
    target: Mapping[str, Tensor], classes: int, height: int, width: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What each cell is to learn, with the cells along the last axis.

    For each class: the heat, which is 1 at a centre, and whether a crowd covers the cell. Then
    which box the cell measures, and with what weight. Each box's weights add up to 1.
    """
    boxes, labels, is_object = target["boxes"], target["labels"].clamp(min=0), _is_object(target)
    count, most = labels.shape
    across, in_columns = _along(boxes[..., 0], boxes[..., 2], width)
    down, in_rows = _along(boxes[..., 1], boxes[..., 3], height)
    down = down * is_object[..., None]
    in_rows = in_rows * (target["is_crowd"] & (target["labels"] >= 0))[..., None]
    heat, crowds = boxes.new_zeros(2, count, classes, height * width)
    highest, owners = (
        boxes.new_zeros(count, height * width),
        labels.new_zeros(count, height * width),
    )
    step = max(_MOST_VALUES_AT_ONCE // (count * height * width), 1)
    for start in range(0, most, step):
        some = slice(start, start + step)
        bells = (down[:, some, :, None] * across[:, some, None]).flatten(2)
        covers = (in_rows[:, some, :, None] * in_columns[:, some, None]).flatten(2)
        places = labels[:, some, None].expand_as(bells)
        heat.scatter_reduce_(1, places, bells, "amax")
        crowds.scatter_reduce_(1, places, covers, "amax")
        top, at = bells.max(1)
        owners, highest = owners.where(highest >= top, at + start), highest.maximum(top)
    weights = highest * (highest > _LEAST_BELL)
    totals = boxes.new_zeros(count, most).scatter_add_(1, owners, weights)
    return heat, crowds > 0, owners, weights / totals.gather(1, owners).clamp(min=_LEAST_BELL)


def _along(starts: Tensor, ends: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """For each box, along one side: its bell, and 1 for each cell that it covers."""
    starts, ends = starts[..., None] * cells, ends[..., None] * cells
    places = torch.arange(cells, device=starts.device)
    centers = ((starts + ends) / 2).floor().clamp(0, cells - 1)
    spreads = ((ends - starts) * _SPREAD).clamp(min=_LEAST_SPREAD_IN_CELLS)
    # Far from the centre the values would be denormal, which a CPU is slow at.
    bells = (-0.5 * ((places - centers) / spreads).square()).clamp(min=-20).exp()
    return bells, ((places + 1 > starts) & (places < ends)).to(starts.dtype)
