"""How well a classifier is calibrated, and its scores at other thresholds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.errors.classes import precision_recall_f1
from pipetrain.analysis.errors.sample_table import SampleTable

_BINS = 10
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)

_Forecasts = tuple[str, NDArray[Any], NDArray[np.bool_]]
"""What the probabilities are of, their values, and whether each came true."""


def calibration(table: SampleTable) -> dict[str, Any] | None:
    """`error` is the mean gap between a bin's probability and how often it came true."""
    if (forecasts := _binary_forecasts(table) or _top_class_forecasts(table)) is None:
        return None
    subject, probabilities, is_true = forecasts
    # A probability on an edge belongs to the bin below, as in scikit-learn.
    bin_indices = np.searchsorted(np.arange(1, _BINS) / _BINS, probabilities)
    counts, sums, hits = (
        np.bincount(bin_indices, weights, _BINS) for weights in (None, probabilities, is_true)
    )
    bins = [
        {"low": index / _BINS, "high": (index + 1) / _BINS, "count": int(counts[index])}
        | {"probability": sums[index] / counts[index], "observed": hits[index] / counts[index]}
        for index in np.flatnonzero(counts).tolist()
    ]
    return {
        "of": subject,
        "error": float(np.abs(sums - hits).sum() / len(probabilities)),
        "bins": bins,
    }


def thresholds(table: SampleTable) -> list[dict[str, Any]]:
    if (forecasts := _binary_forecasts(table)) is None:
        return []
    _, probabilities, is_true = forecasts
    rows = []
    for threshold in _THRESHOLDS:
        chosen = probabilities > threshold
        support, predicted, right = (
            int(mask.sum()) for mask in (is_true, chosen, is_true & chosen)
        )
        scores = precision_recall_f1(support, predicted, right)
        rows.append({"threshold": threshold, **scores, "predicted": predicted})
    return rows


def _binary_forecasts(table: SampleTable) -> _Forecasts | None:
    """The probabilities of the positive one of two classes, or of all labels pooled."""
    if "probabilities" not in table.columns or table.kind not in ("classes", "labels"):
        return None
    target, probabilities = table.rows["target"], table.rows["probabilities"]
    if table.kind == "labels":
        return _finite_forecasts("each label", probabilities, target == 1, target >= 0)
    if probabilities.shape[1:] != (2,) or target.dtype.kind == "S":
        return None
    positive = 1 if table.metadata.get("positive") is None else table.metadata["positive"]
    subject = f'"{table.names(2)[positive]}"'
    return _finite_forecasts(subject, probabilities[:, positive], target == positive, target >= 0)


def _top_class_forecasts(table: SampleTable) -> _Forecasts | None:
    if table.kind != "classes" or "confidence" not in table.columns:
        return None
    target = table.rows["target"]
    counted = np.ones(len(target), bool) if target.dtype.kind == "S" else target >= 0
    is_right = target == table.rows["prediction"]
    return _finite_forecasts("the predicted class", table.rows["confidence"], is_right, counted)


def _finite_forecasts(
    subject: str, probabilities: Any, is_true: Any, counted: Any
) -> _Forecasts | None:
    """A model that gives NaN has no probabilities to judge."""
    probabilities = probabilities[counted].astype(np.float64)
    is_usable = len(probabilities) > 0 and np.isfinite(probabilities).all()
    return (subject, probabilities, is_true[counted]) if is_usable else None
