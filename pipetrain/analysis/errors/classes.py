"""Figures for each class or label, and the classes that are taken for each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.errors.sample_table import SampleTable


def by_class(table: SampleTable) -> list[dict[str, Any]]:
    """For masks and sequences the counts are of pixels or positions, pooled over the samples."""
    if table.kind == "classes":
        names, target, prediction = table.classes
        chosen = (target, prediction, target[target == prediction])
        counts = [np.bincount(each, minlength=len(names)) for each in chosen]
    elif table.kind == "labels":
        is_on = table.rows["target"] == 1
        is_chosen = (table.rows["prediction"] == 1) & (table.rows["target"] >= 0)
        counts = [each.sum(0) for each in (is_on, is_chosen, is_on & is_chosen)]
    elif table.kind in ("counts", "matches"):
        right = "right" if table.kind == "counts" else "matched"
        counts = [table.rows[it].sum(0, np.int64) for it in ("support", "predicted", right)]
    else:
        return []
    names = table.classes[0] if table.kind == "classes" else table.names(len(counts[0]))
    return [
        {"name": name, **precision_recall_f1(support, predicted, right), "support": support}
        | ({"iou": _ratio(right, support + predicted - right)} if table.kind == "counts" else {})
        for name, support, predicted, right in zip(
            names, *(each.tolist() for each in counts), strict=False
        )
    ]


def precision_recall_f1(support: int, predicted: int, right: int) -> dict[str, float | None]:
    return {
        "precision": _ratio(right, predicted),
        "recall": _ratio(right, support),
        "f1": _ratio(2 * right, support + predicted),
    }


def _ratio(part: float, whole: float) -> float | None:
    """None for a share of nothing, where a 0 would pass for a bad score."""
    return part / whole if whole else None


def confused(table: SampleTable, count: int) -> list[dict[str, Any]]:
    """The commonest mistakes. `_ratio` is of the samples with that target."""
    if table.kind != "classes":
        return []
    names, target, prediction = table.classes
    support, is_wrong = np.bincount(target, minlength=len(names)), target != prediction
    pairs, counts = np.unique((target * len(names) + prediction)[is_wrong], return_counts=True)
    return [
        {
            "target": names[true],
            "prediction": names[taken_for],
            "count": int(counts[at]),
            "share": float(counts[at] / support[true]),
        }
        for at in np.argsort(-counts, kind="stable")[:count]
        for true, taken_for in [divmod(int(pairs[at]), len(names))]
    ]


def confusion(table: SampleTable, most: int) -> tuple[list[str], NDArray[np.int64], int]:
    """The names and the matrix of the `most` confused classes, and how many there are in all."""
    names, target, prediction = table.classes
    is_wrong = target != prediction
    mistakes = np.bincount(np.append(target[is_wrong], prediction[is_wrong]), minlength=len(names))
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:most])
    places = np.full(len(names), len(kept))
    places[kept] = np.arange(len(kept))
    matrix = np.zeros((len(kept) + 1, len(kept) + 1), np.int64)
    np.add.at(matrix, (places[target], places[prediction]), 1)
    return [names[each] for each in kept], matrix[:-1, :-1], len(names)
