"""What a table's columns mean. It goes by their names and shapes, so any task's will do."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipetrain.api.protocols import Rows
from pipetrain.records.record import columns_of
from pipetrain.records.samples import texts, worst_first

Kind = Literal["classes", "labels", "counts", "matches", "numbers", "other"]

_MOST_UNNAMED_CLASSES = 1000


class SampleTable:
    """`about` is the record's attribute `sample_records`."""

    def __init__(self, rows: Rows, about: Mapping[str, Any]) -> None:
        self.rows, self.about, self.columns = rows, about, columns_of(rows)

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
        is_few = self._is_numbered or len(np.union1d(target, prediction)) <= _MOST_UNNAMED_CLASSES
        return "classes" if is_few else "other"

    @cached_property
    def _is_numbered(self) -> bool:
        return bool(self.about.get("classes")) and self.rows["prediction"].dtype.kind in "iub"

    @cached_property
    def classes(self) -> tuple[list[str], NDArray[Any], NDArray[Any]]:
        """The names, and the numbers of the targets that count and of their predictions."""
        target, prediction = self.rows["target"], self.rows["prediction"]
        if self._is_numbered:
            counted, count = target >= 0, int(max(target.max(), prediction.max())) + 1
            return self.names(count), target[counted].astype(int), prediction[counted].astype(int)
        values, numbers = np.unique(np.stack([target, prediction]), return_inverse=True)
        target, prediction = numbers.reshape(2, -1)
        return list(map(str, texts(values))), target, prediction

    def names(self, least: int) -> list[str]:
        named = list(self.about.get("classes", ()))
        return [*named, *map(str, range(len(named), least))]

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
        found: dict[str, list[Any]] = {
            "index": indices,
            "name": texts(rows["name"])
            if "name" in self.columns
            else [f"sample {index}" for index in indices],
            "target": self._describe(rows, "target"),
            "prediction": self._describe(rows, "prediction"),
            "loss": rows["loss"].tolist() if "loss" in self.columns else [None] * len(rows),
        }
        found |= {it: rows[it].tolist() for it in ("confidence", "accuracy") if it in self.columns}
        if self.kind == "matches":
            found["missed"] = (rows["support"] - rows["matched"]).sum(1).tolist()
            found["spurious"] = (rows["predicted"] - rows["matched"]).sum(1).tolist()
        return [dict(zip(found, each, strict=True)) for each in zip(*found.values(), strict=True)]

    def _describe(self, rows: Rows, column: str) -> list[Any]:
        if column not in self.columns:
            return [None] * len(rows)
        values = rows[column]
        if self.kind == "labels":
            names = np.array(self.names(values.shape[1])[: values.shape[1]], object)
            return [";".join(names[row == 1]) for row in values]
        if self.kind == "classes" and self._is_numbered:
            known = self.classes[0]
            return [None if number < 0 else known[number] for number in values.tolist()]
        return texts(values)
