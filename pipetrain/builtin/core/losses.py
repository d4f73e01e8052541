"""The usual losses, each a mean over samples."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from pipetrain import DataInfo, InputError, Loss
from pipetrain.builtin.options import NonNegative, Positive, Probability

ClassWeights = Sequence[NonNegative] | Literal["balanced"] | None
_USUAL_IGNORE_INDEX = -100


def cross_entropy(
    data: DataInfo,
    *,
    label_smoothing: Probability = 0.0,
    weight: ClassWeights = None,
    ignore_index: int = _USUAL_IGNORE_INDEX,
) -> Loss:
    """Cross-entropy of logits against class numbers or class probabilities."""
    from torch.nn import functional

    function = partial(functional.cross_entropy, label_smoothing=label_smoothing)
    return _class_loss(function, data, weight, ignore_index)


def nll(
    data: DataInfo, *, weight: ClassWeights = None, ignore_index: int = _USUAL_IGNORE_INDEX
) -> Loss:
    """Negative log-likelihood of log-probabilities against class numbers."""
    from torch.nn import functional

    return _class_loss(functional.nll_loss, data, weight, ignore_index)


def bce(*, pos_weight: Positive | None = None) -> Loss:
    """Binary cross-entropy of logits, one for each target value."""
    import torch

    from pipetrain.builtin.core.criteria import Elementwise

    # A tensor with no dimensions may stay on the CPU whatever the device.
    weight = None if pos_weight is None else torch.tensor(pos_weight)
    function = partial(torch.nn.functional.binary_cross_entropy_with_logits, pos_weight=weight)
    return Elementwise(function)


def mse() -> Loss:
    """Mean squared error."""
    from torch.nn import functional

    from pipetrain.builtin.core.criteria import Elementwise

    return Elementwise(functional.mse_loss)


def l1() -> Loss:
    """Mean absolute error."""
    from torch.nn import functional

    from pipetrain.builtin.core.criteria import Elementwise

    return Elementwise(functional.l1_loss)


def huber(*, delta: Positive = 1.0) -> Loss:
    """Squared error up to `delta`, and absolute error beyond it."""
    from torch.nn import functional

    from pipetrain.builtin.core.criteria import Elementwise

    return Elementwise(partial(functional.huber_loss, delta=delta))


def _class_loss(function: Loss, data: DataInfo, weight: ClassWeights, ignore_index: int) -> Loss:
    from pipetrain.builtin.core.criteria import ClassLoss, UnevenClassLoss

    weights = _class_weights(data, weight)
    every_sample_counts_once = (
        weights is None
        and ignore_index == _USUAL_IGNORE_INDEX
        and data.target_shape == ()
        and not data.may_ignore_targets
    )
    if every_sample_counts_once:
        return ClassLoss(function)
    return UnevenClassLoss(function, weights, ignore_index)


def _class_weights(data: DataInfo, weight: ClassWeights) -> Sequence[float] | None:
    if weight == "balanced":
        counts = data.class_counts
        if not counts:
            raise InputError(
                '"balanced" needs data whose classes can be counted; list the weights',
                option="weight",
            )
        average = sum(counts) / len(counts)
        return [average / count if count else 1.0 for count in counts]
    if weight is not None and data.classes and len(weight) != data.num_classes:
        raise InputError(f"{len(weight)} weights for {data.num_classes} classes", option="weight")
    return weight
