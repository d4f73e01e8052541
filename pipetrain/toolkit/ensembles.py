"""Trains each member of an ensemble by itself, while the records are those of the whole."""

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
    # The task learns what a loss does from this view's gradient, so that must not cancel below.
    shown, values = output.view_as(output), {}
    for name, loss in losses.items():
        value = loss(shown, target)
        with columns.collecting(None):  # What the loss publishes is about the ensemble alone.
            # One call for each, since a loss may be a sum or compare a batch's samples.
            mean = sum(loss(member, target) for member in members) / len(members)
            swap = mean - loss(output, target)
        values[name] = value + (swap - swap.detach())
        columns.publish("members_loss" if len(losses) == 1 else f"members_loss_{name}", mean)
    return Outcome(values, shown)
