"""Standardises a table's numbers and encodes its categories, as fitted on the training rows."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

import pipetrain
from pipetrain import Batch, InputError
from pipetrain.builtin.core import table_store
from pipetrain.builtin.core.table_store import digest, in_two_parts, joined

_READ_AT_ONCE = 1024
_MOST_INPUTS = 200_000

Fitted = dict[str, Any]
"""Of a number: `mean`, `std` and `flag_missing`. Of a category: `labels`."""


class _Encoding(NamedTuple):
    """Field positions and what was fitted for them, as tensors on one device."""

    numbers: Tensor
    means: Tensor
    scales: Tensor
    flagged: Tensor
    categories: Tensor
    digests: Tensor


class TablePreprocess:
    """The model gets the numbers, then the flags of missing numbers, then one-hot categories."""

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        reading: Mapping[str, Any] | None = None,
        name_column: str | None = None,
    ) -> None:
        self._columns, self._reading = dict(columns or {}), dict(reading or {})
        self._name_column = name_column
        self._fields: list[Fitted] = []
        self._target: Fitted | None = None
        self._encodings: dict[torch.device, _Encoding] = {}

    def expect(self, table: pd.DataFrame, max_categories: int, regression: bool) -> None:
        """Before `fit`, which sees only digests: learn which label each stands for."""
        self._max_categories, self._regression = max_categories, regression
        self._candidates = [
            (str(values.name), None)
            if table_store.kind_of(values) == "number"
            else (str(values.name), ["", *values.cat.categories])
            for values in table_store.fields(table, self._columns)
        ]

    def fit(self, batches: Iterable[Batch]) -> None:
        inputs, targets, _ = zip(*batches, strict=True)
        stored = torch.cat(inputs)
        self._fields, self._encodings = [], {}
        for position, (name, labels) in enumerate(self._candidates):
            values = joined(stored[:, position])
            fitted = _moments(values) if labels is None else self._commonest(values, labels)
            self._fields.append({"name": name, **fitted})
        if self._regression and targets[0] is not None:
            self._target = _moments(joined(torch.cat(targets)))
            self._target["std"] = self._target["std"] or 1.0
        width = sum(len(field.get("labels", [None])) for field in self._fields)
        if not width:
            raise InputError("no column varies over the training rows, so nothing can be learnt")
        if width > _MOST_INPUTS:
            raise InputError(
                f"the columns encode to {width:,} inputs, and the limit is {_MOST_INPUTS:,}",
                option="max_categories",
            )

    def _commonest(self, digests: Tensor, labels: Sequence[str]) -> Fitted:
        by_digest = {digest(label): label for label in labels}
        seen, counts = digests.long().unique(return_counts=True)
        kept = seen[counts.argsort(descending=True, stable=True)[: self._max_categories]]
        return {
            "labels": sorted(by_digest[each] for each in kept.tolist()) if len(seen) > 1 else []
        }

    def __call__(self, batch: Batch) -> Batch:
        stored, target = batch.input, batch.target
        if stored.shape[1:] != (len(self._fields), 2):
            raise InputError("this run was trained on a table; give a table with the same columns")
        encoding = self._encoding(stored.device)
        centred = (stored[:, encoding.numbers] - encoding.means).sum(-1)
        parts = [
            (centred * encoding.scales).nan_to_num(0.0),
            stored[:, encoding.flagged, 0].isnan(),
            (stored[:, encoding.categories] == encoding.digests).all(-1),
        ]
        if target is not None and self._target is not None:
            high, low = in_two_parts(_doubles(self._target["mean"])).tolist()
            target = ((target[:, 0] - high) + (target[:, 1] - low)) / self._target["std"]
        return Batch(torch.cat(parts, dim=1), target, batch.size)

    def _encoding(self, device: torch.device) -> _Encoding:
        if device not in self._encodings:
            numbers = {at: field for at, field in enumerate(self._fields) if "mean" in field}
            labels = [
                (at, label)
                for at, field in enumerate(self._fields)
                for label in field.get("labels", ())
            ]
            stds = _doubles([field["std"] for field in numbers.values()])
            tensors = (
                _positions(numbers),
                in_two_parts(_doubles([field["mean"] for field in numbers.values()])),
                # The model has learnt nothing about a column that was constant in training.
                torch.where(stds > 1e-37, 1 / stds, 0).float(),
                _positions(at for at, field in numbers.items() if field["flag_missing"]),
                _positions(at for at, _ in labels),
                in_two_parts(_doubles([digest(label) for _, label in labels])),
            )
            self._encodings[device] = _Encoding(*(tensor.to(device) for tensor in tensors))
        return self._encodings[device]

    def restore(self, output: Tensor) -> Tensor:
        if self._target is None:
            return output
        # Apple's GPUs have no float64.
        precise = output.float() if output.is_mps else output.double()
        return precise * float(self._target["std"]) + float(self._target["mean"])

    def read(
        self,
        path: Path,
        encoding: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        sheet: str | None = None,
    ) -> Iterator[tuple[list[str], Tensor]]:
        """New rows, named by the name column or else by their numbers from 1."""
        named = {} if self._name_column is None else {self._name_column: "text"}
        kinds: dict[str, Any] = self._columns | named
        stated = {
            "encoding": encoding,
            "decimal": decimal,
            "date_format": date_format,
            "sheet": sheet,
        }
        reading: dict[str, Any] = self._reading.copy()
        reading.update((name, value) for name, value in stated.items() if value)
        table = pipetrain.read_table(path, kinds, **reading)
        for line in [*table.attrs.pop("notes"), *self._surprises(table, path)]:
            logging.getLogger(__name__).warning(line)
        if self._name_column is None:
            names = [str(number + 1) for number in range(len(table))]
        else:
            names = table[self._name_column].fillna("").tolist()
        stored = table_store.stored_inputs(table, self._columns, path)
        for start in range(0, len(table), _READ_AT_ONCE):
            yield names[start : start + _READ_AT_ONCE], stored[start : start + _READ_AT_ONCE]

    def _surprises(self, table: pd.DataFrame, path: Path) -> Iterator[str]:
        for field in self._fields:
            name = field["name"]
            if name not in self._columns:
                continue
            values, place = table[name], f'{path.name}, column "{name}"'
            if gaps := values.isna().sum():
                yield f"{place}: missing values: {gaps:,}."
            if field.get("labels"):
                unknown = values[values.notna() & ~values.isin(field["labels"])]
                if len(unknown):
                    yield (
                        f"{place}: values that the model has no input for: {len(unknown):,}, such "
                        f"as {unknown.iloc[0]!r:.60} in row {unknown.index[0]}."
                    )

    def state_dict(self) -> dict[str, Any]:
        return {
            "columns": self._columns,
            "reading": self._reading,
            "name_column": self._name_column,
            "fields": self._fields,
            "target": self._target,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._columns:
            self._columns, self._reading = dict(state["columns"]), dict(state["reading"])
            self._name_column = state["name_column"]
        elif _spelt_loosely(self._columns) != _spelt_loosely(state["columns"]):
            raise InputError(
                "the table's input columns are not those that the model was trained on: "
                + ", ".join(f"{name} ({kind})" for name, kind in state["columns"].items())
            )
        self._fields, self._target, self._encodings = list(state["fields"]), state["target"], {}


def _moments(values: Tensor) -> Fitted:
    known = values[~values.isnan()]
    std, mean = torch.std_mean(known, correction=0) if len(known) else (0.0, 0.0)
    return {"mean": float(mean), "std": float(std), "flag_missing": len(known) < len(values)}


def _doubles(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _positions(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.long)


def _spelt_loosely(columns: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(table_store.loosely(name), kind) for name, kind in columns.items()]
