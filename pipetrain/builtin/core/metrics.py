"""Metrics, each exact over a whole pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pipetrain import DataInfo, InputError, Metric
from pipetrain.builtin.options import Count

if TYPE_CHECKING:
    import torchmetrics

Average = Literal["macro", "micro", "weighted"]


def accuracy(*, top_k: Count = 1, ignore_index: int | None = None) -> Metric:
    """The share of targets that the model gets right. Negative targets are ignored."""
    from pipetrain.builtin.core.tallies import Accuracy

    return Accuracy(top_k, ignore_index)


def top_k(*, k: Count = 5, ignore_index: int | None = None) -> Metric:
    """The share of targets that are among the model's `k` highest scores."""
    return accuracy(top_k=k, ignore_index=ignore_index)


def mae(data: DataInfo) -> Metric:
    """Mean absolute error, in the target's own units."""
    from pipetrain.builtin.core.tallies import MeanError

    return MeanError(1, getattr(data.preprocess, "restore", None))


def mse(data: DataInfo) -> Metric:
    """Mean squared error, in the target's own units."""
    from pipetrain.builtin.core.tallies import MeanError

    return MeanError(2, getattr(data.preprocess, "restore", None))


def f1(
    data: DataInfo, *, average: Average = "macro", ignore_index: int = -100
) -> torchmetrics.Metric:
    """The F1 score, averaged over the classes."""
    from pipetrain.builtin.core.scores import F1

    return F1(average=average, **_fitted_to(data, ignore_index))


def precision(
    data: DataInfo, *, average: Average = "macro", ignore_index: int = -100
) -> torchmetrics.Metric:
    """The share of a class's predictions that are right, averaged over the classes."""
    from pipetrain.builtin.core.scores import Precision

    return Precision(average=average, **_fitted_to(data, ignore_index))


def recall(
    data: DataInfo, *, average: Average = "macro", ignore_index: int = -100
) -> torchmetrics.Metric:
    """The share of a class's samples that are found, averaged over the classes."""
    from pipetrain.builtin.core.scores import Recall

    return Recall(average=average, **_fitted_to(data, ignore_index))


def auroc(
    data: DataInfo, *, average: Literal["macro", "weighted"] = "macro", ignore_index: int = -100
) -> torchmetrics.Metric:
    """The area under the ROC curve of each class against the rest, averaged."""
    from pipetrain.builtin.core.scores import AUROC

    return AUROC(average=average, **_fitted_to(data, ignore_index))


def confusion_matrix(data: DataInfo, *, ignore_index: int = -100) -> torchmetrics.Metric:
    """Counts of samples, with a row for each true class and a column for each predicted one."""
    from pipetrain.builtin.core.scores import ConfusionMatrix

    return ConfusionMatrix(**_fitted_to(data, ignore_index))


def _fitted_to(data: DataInfo, ignore_index: int) -> dict[str, Any]:
    if data.num_classes < 2:
        raise InputError("this metric needs data with two or more classes")
    # torchmetrics' own checks of each batch would make the host wait for the device.
    return {"num_classes": data.num_classes, "ignore_index": ignore_index, "validate_args": False}
