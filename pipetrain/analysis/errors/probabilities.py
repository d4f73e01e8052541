"""Whether a model's probabilities can be believed, and what other thresholds would give."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.errors.classes import precision_recall_f1
from pipetrain.analysis.errors.sample_table import SampleTable

_BINS = 10
_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)

_Claims = tuple[str, NDArray[Any], NDArray[np.bool_]]
"""What the probabilities are of, their values, and whether each came true."""


def calibration(table: SampleTable) -> dict[str, Any] | None:
    """`error` is the mean gap between a bin's probability and how often it came true."""
    if (claims := _yes_or_no(table) or _of_predictions(table)) is None:
        return None
    subject, claimed, is_true = claims
    # A probability on an edge belongs to the bin below, as in scikit-learn.
    places = np.searchsorted(np.arange(1, _BINS) / _BINS, claimed)
    counts, sums, hits = (np.bincount(places, each, _BINS) for each in (None, claimed, is_true))
    bins = [
        {"low": at / _BINS, "high": (at + 1) / _BINS, "count": int(counts[at])}
        | {"probability": sums[at] / counts[at], "observed": hits[at] / counts[at]}
        for at in np.flatnonzero(counts).tolist()
    ]
    return {"of": subject, "error": float(np.abs(sums - hits).sum() / len(claimed)), "bins": bins}


def thresholds(table: SampleTable) -> list[dict[str, Any]]:
    if (claims := _yes_or_no(table)) is None:
        return []
    _, claimed, is_true = claims
    found = []
    for threshold in _THRESHOLDS:
        chosen = claimed > threshold
        support, predicted, right = (
            int(each.sum()) for each in (is_true, chosen, is_true & chosen)
        )
        scores = precision_recall_f1(support, predicted, right)
        found.append({"threshold": threshold, **scores, "predicted": predicted})
    return found


def _yes_or_no(table: SampleTable) -> _Claims | None:
    """For two classes, about the positive one. Several labels are pooled."""
    if "probabilities" not in table.columns or table.kind not in ("classes", "labels"):
        return None
    target, claimed = table.rows["target"], table.rows["probabilities"]
    if table.kind == "labels":
        return _usable("each label", claimed, target == 1, target >= 0)
    if claimed.shape[1:] != (2,) or target.dtype.kind == "S":
        return None
    positive = 1 if table.about.get("positive") is None else table.about["positive"]
    subject = f'"{table.names(2)[positive]}"'
    return _usable(subject, claimed[:, positive], target == positive, target >= 0)


def _of_predictions(table: SampleTable) -> _Claims | None:
    if table.kind != "classes" or "confidence" not in table.columns:
        return None
    target = table.rows["target"]
    counted = np.ones(len(target), bool) if target.dtype.kind == "S" else target >= 0
    is_right = target == table.rows["prediction"]
    return _usable("the predicted class", table.rows["confidence"], is_right, counted)


def _usable(subject: str, claimed: Any, is_true: Any, counted: Any) -> _Claims | None:
    """A model that gives NaN has no probabilities to judge."""
    claimed = claimed[counted].astype(np.float64)
    is_usable = len(claimed) > 0 and np.isfinite(claimed).all()
    return (subject, claimed, is_true[counted]) if is_usable else None
