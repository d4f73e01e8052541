"""Helpers for losses: an ensemble's outcome, and the denominator of cross-entropy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipetrain.api import columns
from pipetrain.api.protocols import Loss, Outcome

if TYPE_CHECKING:
    from torch import Tensor


def ensemble_outcome(
    output: Tensor, members: Tensor, target: Any, losses: Mapping[str, Loss]
) -> Outcome:
    """Each loss has the value that `output` scores, and the gradient of the members' mean loss.

    That mean is published as `members_loss`. `members` stacks tensors that are like `output`.
    """
    # The task learns what a loss does from this view's gradient, so it must not cancel below.
    view, values = output.view_as(output), {}
    for name, loss in losses.items():
        value = loss(view, target)
        with columns.collecting(None):  # What the loss publishes is about the ensemble alone.
            # One call per member, since a loss may be a sum or compare a batch's samples.
            mean = sum(loss(member, target) for member in members) / len(members)
            correction = mean - loss(output, target)
        values[name] = value + (correction - correction.detach())
        columns.publish("members_loss" if len(losses) == 1 else f"members_loss_{name}", mean)
    return Outcome(values, view)


def cross_entropy_denominator(
    target: Tensor, weight: Tensor | None = None, ignore_index: int = -100
) -> Tensor | int:
    """What cross-entropy's mean divides by: the total weight of the targets that it counts."""
    if target.is_floating_point():
        return len(target)
    counted = target != ignore_index
    return (counted if weight is None else weight[target.long() * counted] * counted).sum()
