"""Interprets a per-sample table by its columns' names and shapes, whatever task wrote it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.protocols import Rows
from pipetrain.records.record import columns_of
from pipetrain.records.samples import texts, worst_first

Kind = Literal["classes", "labels", "counts", "matches", "numbers", "other"]

_MAX_UNNAMED_CLASSES = 1000


class SampleTable:
    """One row for each sample. `metadata` is the record's attribute `sample_records`."""

    def __init__(self, rows: Rows, metadata: Mapping[str, Any]) -> None:
        self.rows, self.metadata, self.columns = rows, metadata, columns_of(rows)

    @cached_property
    def kind(self) -> Kind:
        if {"support", "predicted", "right"} <= set(self.columns):
            return "counts"
        if {"support", "predicted", "matched"} <= set(self.columns):
            return "matches"
        if not {"target", "prediction"} <= set(self.columns):
            return "other"
        target, prediction = self.rows["target"], self.rows["prediction"]
        kinds = {target.dtype.kind, prediction.dtype.kind}
        if target.shape != prediction.shape or ("S" in kinds and len(kinds) > 1):
            return "other"
        if "f" in kinds:
            return "numbers"
        if target.ndim > 1:
            return "labels" if "probabilities" in self.columns else "other"
        is_few = (
            self._has_class_indices or len(np.union1d(target, prediction)) <= _MAX_UNNAMED_CLASSES
        )
        return "classes" if is_few else "other"

    @cached_property
    def _has_class_indices(self) -> bool:
        return bool(self.metadata.get("classes")) and self.rows["prediction"].dtype.kind in "iub"

    @cached_property
    def classes(self) -> tuple[list[str], NDArray[Any], NDArray[Any]]:
        """The class names, and the indices of the targets and predictions that are not ignored."""
        target, prediction = self.rows["target"], self.rows["prediction"]
        if self._has_class_indices:
            counted, count = target >= 0, int(max(target.max(), prediction.max())) + 1
            return self.names(count), target[counted].astype(int), prediction[counted].astype(int)
        values, indices = np.unique(np.stack([target, prediction]), return_inverse=True)
        target, prediction = indices.reshape(2, -1)
        return list(map(str, texts(values))), target, prediction

    def names(self, count: int) -> list[str]:
        """The class names, padded with numbers to at least this many."""
        named = list(self.metadata.get("classes", ()))
        return [*named, *map(str, range(len(named), count))]

    def wrong(self) -> int | None:
        """How many samples have a wrong class, or any wrong label."""
        if self.kind == "classes":
            return int((self.classes[1] != self.classes[2]).sum())
        if self.kind != "labels":
            return None
        target = self.rows["target"]
        return int(((target != self.rows["prediction"]) & (target >= 0)).any(1).sum())

    def worst(self, count: int) -> list[dict[str, Any]]:
        rows = self.rows[worst_first(self.rows, count)]
        indices = rows["index"].tolist()
        columns: dict[str, list[Any]] = {
            "index": indices,
            "name": texts(rows["name"])
            if "name" in self.columns
            else [f"sample {index}" for index in indices],
            "target": self._describe(rows, "target"),
            "prediction": self._describe(rows, "prediction"),
            "loss": rows["loss"].tolist() if "loss" in self.columns else [None] * len(rows),
        }
        columns |= {
            name: rows[name].tolist() for name in ("confidence", "accuracy") if name in self.columns
        }
        if self.kind == "matches":
            columns["missed"] = (rows["support"] - rows["matched"]).sum(1).tolist()
            columns["spurious"] = (rows["predicted"] - rows["matched"]).sum(1).tolist()
        return [
            dict(zip(columns, values, strict=True))
            for values in zip(*columns.values(), strict=True)
        ]

    def _describe(self, rows: Rows, column: str) -> list[Any]:
        if column not in self.columns:
            return [None] * len(rows)
        values = rows[column]
        if self.kind == "labels":
            names = np.array(self.names(values.shape[1])[: values.shape[1]], object)
            return [";".join(names[row == 1]) for row in values]
        if self.kind == "classes" and self._has_class_indices:
            known = self.classes[0]
            return [None if index < 0 else known[index] for index in values.tolist()]
        return texts(values)
