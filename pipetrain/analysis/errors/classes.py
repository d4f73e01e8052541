"""Precision, recall and F1 for each class or label, and the classes that are confused."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.errors.sample_table import SampleTable


def by_class(table: SampleTable) -> list[dict[str, Any]]:
    """For masks and sequences the counts are of pixels or positions, pooled over the samples."""
    if table.kind == "classes":
        names, target, prediction = table.classes
        selections = (target, prediction, target[target == prediction])
        counts = [np.bincount(indices, minlength=len(names)) for indices in selections]
    elif table.kind == "labels":
        is_on = table.rows["target"] == 1
        is_chosen = (table.rows["prediction"] == 1) & (table.rows["target"] >= 0)
        counts = [mask.sum(0) for mask in (is_on, is_chosen, is_on & is_chosen)]
    elif table.kind in ("counts", "matches"):
        right = "right" if table.kind == "counts" else "matched"
        counts = [table.rows[column].sum(0, np.int64) for column in ("support", "predicted", right)]
    else:
        return []
    names = table.classes[0] if table.kind == "classes" else table.names(len(counts[0]))
    return [
        {"name": name, **precision_recall_f1(support, predicted, right), "support": support}
        | ({"iou": _ratio(right, support + predicted - right)} if table.kind == "counts" else {})
        for name, support, predicted, right in zip(
            names, *(count.tolist() for count in counts), strict=False
        )
    ]


def precision_recall_f1(support: int, predicted: int, right: int) -> dict[str, float | None]:
    return {
        "precision": _ratio(right, predicted),
        "recall": _ratio(right, support),
        "f1": _ratio(2 * right, support + predicted),
    }


def _ratio(part: float, whole: float) -> float | None:
    """None if `whole` is 0, where a 0 would look like a bad score."""
    return part / whole if whole else None


def confused(table: SampleTable, count: int) -> list[dict[str, Any]]:
    """The most common mistakes. `share` is the fraction of the samples with that target."""
    if table.kind != "classes":
        return []
    names, target, prediction = table.classes
    support, is_wrong = np.bincount(target, minlength=len(names)), target != prediction
    pairs, counts = np.unique((target * len(names) + prediction)[is_wrong], return_counts=True)
    return [
        {
            "target": names[true],
            "prediction": names[predicted],
            "count": int(counts[pair]),
            "share": float(counts[pair] / support[true]),
        }
        for pair in np.argsort(-counts, kind="stable")[:count]
        for true, predicted in [divmod(int(pairs[pair]), len(names))]
    ]


def confusion(table: SampleTable, max_classes: int) -> tuple[list[str], NDArray[np.int64], int]:
    """The names and the matrix of the most confused classes, and the number of all classes."""
    names, target, prediction = table.classes
    is_wrong = target != prediction
    mistakes = np.bincount(np.append(target[is_wrong], prediction[is_wrong]), minlength=len(names))
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:max_classes])
    positions = np.full(len(names), len(kept))
    positions[kept] = np.arange(len(kept))
    matrix = np.zeros((len(kept) + 1, len(kept) + 1), np.int64)
    np.add.at(matrix, (positions[target], positions[prediction]), 1)
    return [names[index] for index in kept], matrix[:-1, :-1], len(names)
