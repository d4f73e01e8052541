"""What a user's own loss does with each target, read from its gradient on the first batch.

Both tensors have the classes first, as (samples, classes, ...) and (samples, ...).
"""

from torch import Tensor

_ENOUGH_TARGETS = 8
_NEARLY_ALL = 0.95


def ignored_label(gradient: Tensor, labels: Tensor) -> int | None:
    """The one label whose targets, and no others, get no gradient, as padding masked by hand."""
    unused = (gradient == 0).all(1)[labels >= 0]
    labels = labels[labels >= 0]
    found = labels[unused].unique()
    is_clear = len(found) == 1 and unused.sum() > 1 and (~unused).sum() > 1
    return int(found) if is_clear and unused.equal(labels == found) else None


def misreading(gradient: Tensor, labels: Tensor) -> str | None:
    """Why the highest output is not the predicted label, if the loss shows that it is not."""
    lowest, raised = gradient.min(1)
    highest, lowered = gradient.max(1)
    counted = (labels >= 0) & (lowest < highest)
    labels, raised, lowered = labels[counted], raised[counted], lowered[counted]
    if len(labels) < _ENOUGH_TARGETS or len(labels.unique()) < 2:
        return None
    offset = int((labels - raised).mode().values)
    if offset and _mostly(labels - raised == offset):
        return (
            f"the loss takes output 0 for the label {offset}, and the scores take it for 0; "
            "number the labels from 0 in the data"
        )
    if _mostly(lowered == labels):
        return (
            "the loss lowers the output of the true class, as for distances, and the scores take "
            "the highest; have the model negate its outputs"
        )
    return None


def _mostly(truths: Tensor) -> bool:
    return bool(truths.float().mean() >= _NEARLY_ALL)
