"""Gives torchmetrics' class metrics probabilities, where they would guess batch by batch."""

from typing import Any

from torch import Tensor

from pipetrain.builtin.core.tasks.options import USUAL_IGNORE_INDEX


def library_of(metric: Any) -> str | None:
    """The part of torchmetrics that the metric is from. A user's subclass may expect anything."""
    package, *rest = type(metric).__module__.split(".")
    return rest[0] if package == "torchmetrics" and rest else None


def class_inputs(
    metric: Any, logits: Tensor, target: Tensor, positive: int | None
) -> tuple[Tensor, Tensor]:
    """From the form that built-in metrics take as "logits"."""
    ignored = target < 0
    if logits.ndim == target.ndim:
        probabilities = logits.sigmoid()
    elif type(metric).__name__.startswith("Binary"):
        chosen = 1 if positive is None else positive
        probabilities, target = logits.softmax(1)[:, chosen], (target == chosen).long()
    else:
        probabilities = logits.softmax(1)
    if getattr(metric, "ignore_index", None) is None:
        metric.ignore_index = USUAL_IGNORE_INDEX
    return probabilities.float(), target.masked_fill(ignored, metric.ignore_index)
