"""Metrics, each exact over a whole pass. The task gives each the form that it `takes`."""

from collections.abc import Callable
from typing import Any, Literal

from pipetrain import Factories, Metric, RunView, hookimpl
from pipetrain.builtin.shared import by_name
from pipetrain.toolkit import Count

Average = Literal["macro", "micro", "weighted"] | None
RankAverage = Literal["macro", "weighted"] | None


@hookimpl
def pipetrain_metrics() -> Factories[Metric]:
    return by_name(*_CLASS_METRICS, *_REGRESSION_METRICS)


def accuracy(*, top_k: Count = 1, ignore_index: int | None = None) -> Metric:
    """The share of targets that the model gets right. With several labels, each counts."""
    from pipetrain.builtin.core.metrics.sample_means import Accuracy

    return Accuracy(top_k, ignore_index)


def top_k(*, k: Count = 5, ignore_index: int | None = None) -> Metric:
    """The share of targets that are among the model's `k` highest scores."""
    return accuracy(top_k=k, ignore_index=ignore_index)


def f1(run: RunView, *, average: Average = None, ignore_index: int = -100) -> Metric:
    """The positive class's F1 score. With over two classes or an `average`, that of all."""
    return _from_counts(run, "f1", average, ignore_index)


def precision(run: RunView, *, average: Average = None, ignore_index: int = -100) -> Metric:
    """The share of a class's predictions that are right, for the positive class or averaged."""
    return _from_counts(run, "precision", average, ignore_index)


def recall(run: RunView, *, average: Average = None, ignore_index: int = -100) -> Metric:
    """The share of a class's samples that are found, for the positive class or averaged."""
    return _from_counts(run, "recall", average, ignore_index)


def iou(run: RunView, *, average: Average = None, ignore_index: int = -100) -> Metric:
    """Intersection over union of all pixels of a pass, for the positive class or averaged."""
    return _from_counts(run, "iou", average, ignore_index)


def dice(run: RunView, *, average: Average = None, ignore_index: int = -100) -> Metric:
    """The Dice score of all pixels of a pass, for the positive class or averaged."""
    return _from_counts(run, "f1", average, ignore_index)


def auroc(run: RunView, *, average: RankAverage = None, ignore_index: int = -100) -> Metric:
    """The area under the ROC curve of the positive class, or else averaged over the classes."""
    from pipetrain.builtin.core.metrics.ranking import Ranking, area_under_roc

    return Ranking(area_under_roc, average, run, ignore_index)


def average_precision(
    run: RunView, *, average: RankAverage = None, ignore_index: int = -100
) -> Metric:
    """The area under the precision-recall curve of the positive class, or else averaged."""
    from pipetrain.builtin.core.metrics.ranking import Ranking, area_under_precision_recall

    return Ranking(area_under_precision_recall, average, run, ignore_index)


def confusion_matrix(*, ignore_index: int = -100) -> Metric:
    """Counts of targets, with a row for each true class and a column for each predicted one."""
    from pipetrain.builtin.core.metrics.counts import ConfusionMatrix

    return ConfusionMatrix(ignore_index)


def perplexity() -> Metric:
    """The exponential of the mean cross-entropy over all targets that count."""
    from pipetrain.builtin.core.metrics.sample_means import Perplexity

    return Perplexity()


def mae() -> Metric:
    """Mean absolute error, in the target's own units."""
    from pipetrain.builtin.core.metrics.sample_means import MeanError

    return MeanError(1)


def mse() -> Metric:
    """Mean squared error, in the target's own units."""
    from pipetrain.builtin.core.metrics.sample_means import MeanError

    return MeanError(2)


def rmse() -> Metric:
    """The root of the mean squared error, in the target's own units."""
    from pipetrain.builtin.core.metrics.sample_means import RootMeanSquaredError

    return RootMeanSquaredError()


def r2() -> Metric:
    """The share of the target's variance that the model explains, averaged over its columns."""
    from pipetrain.builtin.core.metrics.r2_score import R2

    return R2()


def _from_counts(run: RunView, score: str, average: Average, ignore_index: int) -> Metric:
    from pipetrain.builtin.core.metrics.counts import ClassScore

    return ClassScore(run, score, average, ignore_index)


def _for_task(task: str, *factories: Any) -> tuple[Callable[..., Metric], ...]:
    """Marks factories with their task, which decides how data is read if the loss does not."""
    for factory in factories:
        factory.task = task
    return factories


_CLASS_METRICS = _for_task(
    "classification",
    *(accuracy, top_k, f1, precision, recall, auroc, average_precision, confusion_matrix),
    *(iou, dice, perplexity),
)
_REGRESSION_METRICS = _for_task("regression", mae, mse, rmse, r2)
