"""What the built-in tasks keep of each sample. `loss` serves where the pipeline's gives none."""

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain.builtin.core.tasks.outputs import precise

MOST_CLASS_COLUMNS = 100


def of_classes(logits: Tensor, chosen: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """One class for each sample, where -1 is ignored."""
    probabilities = logits.softmax(1).float()
    found = {
        "target": labels.int(),
        "prediction": chosen.int(),
        "confidence": probabilities.gather(1, chosen[:, None])[:, 0],
        "loss": _cross_entropy(logits, labels),
    }
    is_narrow = logits.shape[1] <= MOST_CLASS_COLUMNS
    return found | {"probabilities": probabilities} if is_narrow else found


def of_positions(logits: Tensor, chosen: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """A class for each pixel or token, of which only the counts are kept."""
    losses, counted = _cross_entropy(logits, labels).flatten(1), (labels >= 0).flatten(1)
    found = {"loss": losses.sum(1) / counted.sum(1).clamp(min=1)}
    return found | of_counts(class_counts(chosen, labels, logits.shape[1]))


def class_counts(chosen: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(samples, 3, classes + 1): each class's targets, its predictions, and those that are right.

    The last place is for labels that the model has no output for. Many classes share the first.
    """
    chosen, labels = chosen.flatten(1), labels.flatten(1)
    counted, right = labels >= 0, chosen == labels
    if classes > MOST_CLASS_COLUMNS:
        return torch.stack([counted.sum(1), counted.sum(1), right.sum(1)], dim=1)[..., None].int()

    def by_class(places: Tensor, included: Tensor) -> Tensor:
        counts = places.new_zeros(len(places), classes + 1, dtype=torch.int32)
        return counts.scatter_add_(1, places.clamp(0, classes), included.int())

    parts = [by_class(labels, counted), by_class(chosen, counted), by_class(labels, right)]
    return torch.stack(parts, dim=1)


def of_counts(counts: Tensor) -> dict[str, Tensor]:
    """The columns for what `class_counts` gave."""
    support, predicted, right = counts.unbind(1)
    found = {"accuracy": right.sum(1) / support.sum(1)}
    by_class = {"support": support[:, :-1], "predicted": predicted[:, :-1], "right": right[:, :-1]}
    return found if counts.shape[2] == 1 else found | by_class


def of_labels(log_odds: Tensor, chosen: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Several labels. Each argument has the shape (samples, labels, pixels or 1)."""
    # In float32 the last bit would depend on a value's place in the batch.
    log_odds, counted, is_on = precise(log_odds), labels >= 0, labels == 1
    losses = -functional.logsigmoid(log_odds.where(is_on, -log_odds)).where(counted, 0)
    found = {"loss": (losses.sum((1, 2)) / counted.sum((1, 2)).clamp(min=1)).float()}
    if labels.shape[2] > 1:
        counts = {"support": is_on, "predicted": chosen & counted, "right": chosen & is_on}
        return found | {name: each.sum(2).int() for name, each in counts.items()}
    return found | {
        "target": labels[..., 0].to(torch.int8),
        "prediction": chosen[..., 0].to(torch.int8),
        "probabilities": log_odds[..., 0].sigmoid().float(),
    }


def of_numbers(predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Both have the shape (samples, values), and the target's own units."""
    found = {"loss": (predictions - targets).abs().square().mean(1).float()}
    if targets.shape[1] > MOST_CLASS_COLUMNS or targets.is_complex():
        return found
    return {"target": precise(targets).squeeze(1), "prediction": predictions.squeeze(1)} | found


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """A label that the model has no output for has an infinite loss."""
    logs = logits.log_softmax(1).gather(1, labels.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
    return (-logs).where(labels >= 0, 0).where(labels < logits.shape[1], torch.inf).float()
