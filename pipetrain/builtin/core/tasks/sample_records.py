"""The columns that the built-in tasks record for each sample.

The column `loss` is a fallback, for a pipeline whose loss has no value for a single sample.
"""

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain.builtin.core.outputs import to_float64

MAX_CLASS_COLUMNS = 100


def for_classes(logits: Tensor, predicted: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """One class for each sample, where -1 is ignored."""
    probabilities = logits.softmax(1).float()
    columns = {
        "target": labels.int(),
        "prediction": predicted.int(),
        "confidence": probabilities.gather(1, predicted[:, None])[:, 0],
        "loss": _cross_entropy(logits, labels),
    }
    is_narrow = logits.shape[1] <= MAX_CLASS_COLUMNS
    return columns | {"probabilities": probabilities} if is_narrow else columns


def for_positions(logits: Tensor, predicted: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """A class for each pixel or token, of which only the counts are kept."""
    losses, counted = _cross_entropy(logits, labels).flatten(1), (labels >= 0).flatten(1)
    columns = {"loss": losses.sum(1) / counted.sum(1).clamp(min=1)}
    return columns | for_counts(class_counts(predicted, labels, logits.shape[1]))


def class_counts(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(samples, 3, classes + 1): the support, predictions and true positives of each class.

    The last index counts labels that have no output. With too many classes, all share one index.
    """
    predicted, labels = predicted.flatten(1), labels.flatten(1)
    counted, right = labels >= 0, predicted == labels
    if classes > MAX_CLASS_COLUMNS:
        return torch.stack([counted.sum(1), counted.sum(1), right.sum(1)], dim=1)[..., None].int()

    def by_class(indices: Tensor, included: Tensor) -> Tensor:
        counts = indices.new_zeros(len(indices), classes + 1, dtype=torch.int32)
        return counts.scatter_add_(1, indices.clamp(0, classes), included.int())

    parts = [by_class(labels, counted), by_class(predicted, counted), by_class(labels, right)]
    return torch.stack(parts, dim=1)


def for_counts(counts: Tensor) -> dict[str, Tensor]:
    """The columns for what `class_counts` gave."""
    support, predicted, right = counts.unbind(1)
    columns = {"accuracy": right.sum(1) / support.sum(1)}
    by_class = {"support": support[:, :-1], "predicted": predicted[:, :-1], "right": right[:, :-1]}
    return columns if counts.shape[2] == 1 else columns | by_class


def for_labels(log_odds: Tensor, predicted: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Several labels. Each argument has the shape (samples, labels, pixels or 1)."""
    # In float32 the last bit would depend on a value's place in the batch.
    log_odds, counted, is_on = to_float64(log_odds), labels >= 0, labels == 1
    losses = -functional.logsigmoid(log_odds.where(is_on, -log_odds)).where(counted, 0)
    columns = {"loss": (losses.sum((1, 2)) / counted.sum((1, 2)).clamp(min=1)).float()}
    if labels.shape[2] > 1:
        counts = {"support": is_on, "predicted": predicted & counted, "right": predicted & is_on}
        return columns | {name: mask.sum(2).int() for name, mask in counts.items()}
    return columns | {
        "target": labels[..., 0].to(torch.int8),
        "prediction": predicted[..., 0].to(torch.int8),
        "probabilities": log_odds[..., 0].sigmoid().float(),
    }


def for_values(predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Both have the shape (samples, values), and the target's original units."""
    columns = {"loss": (predictions - targets).abs().square().mean(1).float()}
    if targets.shape[1] > MAX_CLASS_COLUMNS or targets.is_complex():
        return columns
    return {
        "target": to_float64(targets).squeeze(1),
        "prediction": predictions.squeeze(1),
    } | columns


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """A label that the model has no output for has an infinite loss."""
    logs = logits.log_softmax(1).gather(1, labels.clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
    return (-logs).where(labels >= 0, 0).where(labels < logits.shape[1], torch.inf).float()
