"""The usual losses, each a mean over samples."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from pipetrain import DataInfo, Factories, InputError, Loss, RunView, hookimpl
from pipetrain.builtin.core.tasks.options import DEFAULT_IGNORE_INDEX
from pipetrain.builtin.shared import by_name
from pipetrain.toolkit import NonNegative, Positive, Probability, loss_kind

ClassWeights = Sequence[NonNegative] | Literal["balanced"] | None


@hookimpl
def pipetrain_losses() -> Factories[Loss]:
    return by_name(cross_entropy, nll, bce, dice, mse, l1, huber)


@loss_kind("classes")
def cross_entropy(
    run: RunView,
    *,
    label_smoothing: Probability = 0.0,
    weight: ClassWeights = None,
    ignore_index: int = DEFAULT_IGNORE_INDEX,
) -> Loss:
    """Cross-entropy of logits against class numbers or class probabilities.

    Args:
        label_smoothing: The share of each target's probability that is spread over all classes.
        weight: A weight for each class. With "balanced", each class counts as much as any other.
        ignore_index: The label that counts in no loss. One that the task states wins.
    """
    from torch.nn import functional

    function = partial(functional.cross_entropy, label_smoothing=label_smoothing)
    return _class_loss(function, run, weight, ignore_index)


@loss_kind("classes")
def nll(
    run: RunView, *, weight: ClassWeights = None, ignore_index: int = DEFAULT_IGNORE_INDEX
) -> Loss:
    """Negative log-likelihood of log-probabilities against class numbers.

    The options are those of `cross_entropy`.
    """
    from torch.nn import functional

    from pipetrain.builtin.core.losses.functions import stated_options

    takes_logits = stated_options(run).outputs == "logits"
    function = functional.cross_entropy if takes_logits else functional.nll_loss
    return _class_loss(function, run, weight, ignore_index)


cross_entropy.scores_each_class = nll.scores_each_class = True  # type: ignore[attr-defined]


@loss_kind("binary")
def bce(run: RunView, *, pos_weight: Positive | None = None) -> Loss:
    """Binary cross-entropy of logits, one for each target value.

    It reads -1 and 1, or 0 and 255, as two classes, and leaves out the task's ignored labels.

    Args:
        pos_weight: A weight for the task's positive class, or for each label that is on.
    """
    from pipetrain.builtin.core.losses import functions

    if functions.stated_options(run).ignore_index is None and not functions.needs_label_decoding(
        run
    ):
        return functions.BinaryLoss(run, pos_weight)
    return functions.MaskedBinaryLoss(run, pos_weight)


@loss_kind("overlap")
def dice(run: RunView, *, smooth: NonNegative = 1.0) -> Loss:
    """1 minus the soft Dice score of each sample's mask, averaged over the classes in that mask.

    With one score for each pixel, or several labels, every label counts, present or not.
    """
    from pipetrain.builtin.core.losses.dice_loss import DiceLoss

    return DiceLoss(run, smooth)


@loss_kind("error")
def mse(run: RunView) -> Loss:
    """Mean squared error."""
    return _elementwise(run, "mse_loss")


@loss_kind("error")
def l1(run: RunView) -> Loss:
    """Mean absolute error."""
    return _elementwise(run, "l1_loss")


@loss_kind("error")
def huber(run: RunView, *, delta: Positive = 1.0) -> Loss:
    """Squared error up to `delta`, and absolute error beyond it."""
    return _elementwise(run, "huber_loss", delta=delta)


def _elementwise(run: RunView, name: str, **options: object) -> Loss:
    from torch.nn import functional

    from pipetrain.builtin.core.losses import functions

    is_masked = functions.needs_label_decoding(run)
    kind = functions.MaskedElementwiseLoss if is_masked else functions.ElementwiseLoss
    return kind(run, partial(getattr(functional, name), **options))


def _class_loss(function: Loss, run: RunView, weight: ClassWeights, ignore_index: int) -> Loss:
    from pipetrain.builtin.core.losses.functions import ClassLoss, WeightedClassLoss, stated_options

    data, weights = run.data, _class_weights(run.data, weight)
    if (stated_label := stated_options(run).ignore_index) is not None:
        ignore_index = stated_label
    every_sample_counts_once = (
        weights is None
        and ignore_index == DEFAULT_IGNORE_INDEX
        and data.target_shape == ()
        and not data.may_ignore_targets
    )
    if every_sample_counts_once:
        return ClassLoss(run, function)
    return WeightedClassLoss(run, function, weights, ignore_index)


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
