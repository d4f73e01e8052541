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
from pipetrain.builtin.core.data import table_inputs, table_storage
from pipetrain.builtin.core.data.table_inputs import LEAST_STD, Fitted, Input
from pipetrain.builtin.core.data.table_recipe import table_recipe
from pipetrain.builtin.core.data.table_storage import digest, in_two_parts, joined
from pipetrain.toolkit import check_target_scale, escape_controls, loose_name

_READ_AT_ONCE = 1024
_MOST_INPUTS = 200_000


class _Encoding(NamedTuple):
    """Field positions and what was fitted for them, as tensors on one device."""

    numbers: Tensor
    means: Tensor
    scales: Tensor
    flagged: Tensor
    categories: Tensor
    digests: Tensor
    order: Tensor
    """After a warm start, where each input is among those of the fields and a last one of 0."""


class TablePreprocess:
    """Encodes a row as standardised numbers, flags of missing ones, and one-hot categories."""

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        reading: Mapping[str, Any] | None = None,
        name_column: str | None = None,
    ) -> None:
        """`reading` has the options of `read_table` for new rows."""
        self._columns, self._reading = dict(columns or {}), dict(reading or {})
        self._name_column = name_column
        self._fields: list[Fitted] = []
        self._target: Fitted | None = None
        self._standardizes = True
        # Only a warm start has these.
        self._inputs: list[Input] = []
        self._absent: list[Fitted] = []
        self._encodings: dict[torch.device, _Encoding] = {}

    def expect(
        self, table: pd.DataFrame, max_categories: int, amount: str | None, standardize: bool
    ) -> None:
        """Notes each column's labels, which `fit` cannot recover from the digests that it sees.

        `amount` names the target of a regression.
        """
        self._max_categories, self._amount = max_categories, amount
        self._standardizes = standardize
        self._candidates = [
            (str(values.name), None)
            if table_storage.kind_of(values) == "number"
            else (str(values.name), ["", *values.cat.categories])
            for values in table_storage.fields(table, self._columns)
        ]

    def fit(self, batches: Iterable[Batch]) -> None:
        inputs, targets, _ = zip(*batches, strict=True)
        stored = torch.cat(inputs)
        self._fields, self._inputs, self._absent, self._encodings = [], [], [], {}
        for position, (name, labels) in enumerate(self._candidates):
            values = joined(stored[:, position])
            fitted = _moments(values) if labels is None else self._commonest(values, labels)
            self._fields.append({"name": name, **fitted})
        if self._amount is not None and targets[0] is not None:
            self._target = _moments(joined(torch.cat(targets))) | {"name": self._amount}
            self._target["std"] = self._target["std"] or 1.0
            if not self._standardizes:
                self._target |= {"mean": 0.0, "std": 1.0}
        width = sum(len(field.get("labels", [None])) for field in self._fields)
        if not width:
            raise InputError("no column varies over the training rows, so nothing can be learnt")
        if width > _MOST_INPUTS:
            raise InputError(
                f"the columns encode to {width:,} inputs, and the limit is {_MOST_INPUTS:,}",
                option="max_categories",
            )

    def inherit(self, state: Mapping[str, Any]) -> list[str]:
        """Keeps a parent's inputs in their places and on their scales, and puts new ones last."""
        inherited = table_inputs.inherit(self._fields, state)
        notes = ["No column is one that the weights were trained on, so all are fitted anew."]
        if inherited is not None:
            self._fields, self._absent, self._inputs, notes = inherited
            self._encodings = {}
        if self._target is not None and (target := state["target"]) is not None:
            if _is_standardized(target) != _is_standardized(self._target):
                notes.append("This loss takes the target on another scale than the weights give.")
            elif loose_name(name := target.get("name", self._amount)) == loose_name(
                self._target["name"]
            ):
                self._target = target | {"name": self._amount}
            else:
                notes.append(f'The weights predicted "{name}", so the target is scaled anew.')
        return notes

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
        inputs = torch.cat(parts, dim=1)
        if self._inputs:
            inputs = torch.nn.functional.pad(inputs, (0, 1))[:, encoding.order]
        return Batch(inputs, target, batch.size)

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
                torch.where(stds > LEAST_STD, 1 / stds, 0).float(),
                _positions(at for at, field in numbers.items() if field["flag_missing"]),
                _positions(at for at, _ in labels),
                in_two_parts(_doubles([digest(label) for _, label in labels])),
                _positions(table_inputs.positions(self._inputs, self._fields)),
            )
            self._encodings[device] = _Encoding(*(tensor.to(device) for tensor in tensors))
        return self._encodings[device]

    @property
    def number_inputs(self) -> list[int]:
        """Which inputs are numbers, or were in a parent. The others are 0 or 1."""
        inputs = self._inputs or table_inputs.inputs_of(self._fields)
        return [at for at, it in enumerate(inputs) if it[1] == "value" or it == table_inputs.UNUSED]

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
        time_format: str | None = None,
        sheet: str | None = None,
    ) -> Iterator[tuple[Any, ...]]:
        """The names and stored inputs of new rows, and their problems if any row has one."""
        named = {} if self._name_column is None else {self._name_column: "text"}
        kinds: dict[str, Any] = self._columns | named
        stated = {"encoding": encoding, "decimal": decimal, "date_format": date_format}
        stated["time_format"] = time_format
        reading: dict[str, Any] = self._reading | {"sheet": sheet or None}
        reading.update((name, value) for name, value in stated.items() if value)
        table = pipetrain.read_table(path, kinds, by_row=True, **reading)
        notes, problems = table.attrs["notes"], table.attrs["problems"]
        table.attrs = {}
        for name, kind in self._columns.items():
            if kind == "number":
                for row, problem in table_storage.too_large(table[name]):
                    problems.setdefault(row, problem)
        if self._name_column is None:
            names = [str(number + 1) for number in range(len(table))]
        else:
            names = table[self._name_column].fillna("").tolist()
        sound = ~table.index.isin(list(problems))
        kept = table[sound] if problems else table
        for line in [*notes, *self._surprises(kept, path)]:
            logging.getLogger(__name__).warning(escape_controls(line))
        blanked = kept.reindex(table.index) if problems else table
        parts: list[Any] = [names, table_storage.stored_inputs(blanked, self._columns, path)]
        if problems:
            parts.append([problems.get(row) for row in table.index])
        for start in range(0, len(table), _READ_AT_ONCE):
            yield tuple(part[start : start + _READ_AT_ONCE] for part in parts)

    def _surprises(self, table: pd.DataFrame, path: Path) -> Iterator[str]:
        for field in self._fields:
            name = field["name"]
            if name not in self._columns:
                continue
            values, place = table[name], f'{path.name}, column "{name}"'
            if gaps := pd.isna(values.array).sum():
                yield f"{place}: missing values: {gaps:,}."
            if field.get("labels") and not set(values.cat.categories) <= set(field["labels"]):
                unknown = values[values.notna() & ~values.isin(field["labels"])]
                if len(unknown):
                    yield (
                        f"{place}: values that the model has no input for: {len(unknown):,}, such "
                        f"as {unknown.iloc[0]!r:.60} in row {unknown.index[0]}."
                    )

    def recipe(self) -> dict[str, Any]:
        return table_recipe(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        inherited = {"inputs": self._inputs, "absent": self._absent} if self._inputs else {}
        return inherited | {
            "columns": self._columns,
            "reading": self._reading,
            "name_column": self._name_column,
            "fields": self._fields,
            "target": self._target,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_target_scale(_is_standardized(state["target"]), self._standardizes)
        if not self._columns:
            self._columns, self._reading = dict(state["columns"]), dict(state["reading"])
            self._name_column = state["name_column"]
        self._fields, self._target, self._encodings = list(state["fields"]), state["target"], {}
        self._inputs, self._absent = list(state.get("inputs", ())), list(state.get("absent", ()))
        own, trained = _spelt_loosely(self._columns), _spelt_loosely(state["columns"])
        if not set(trained) <= set(own):
            raise InputError(
                "the table's input columns are not those that the model was trained on: "
                + ", ".join(f"{name} ({kind})" for name, kind in state["columns"].items())
            )
        if own != trained:
            # A column that the table has gained since then gives no input.
            known = {loose_name(field["name"]): field for field in self._fields}
            self._fields = [
                known.get(loose_name(name), {"name": name, "labels": []})
                for name, _ in self._candidates
            ]


def _moments(values: Tensor) -> Fitted:
    known = values[~values.isnan()]
    std, mean = torch.std_mean(known, correction=0) if len(known) else (0.0, 0.0)
    return {"mean": float(mean), "std": float(std), "flag_missing": len(known) < len(values)}


def _is_standardized(target: Fitted | None) -> bool:
    return target is not None and (target["mean"], target["std"]) != (0, 1)


def _doubles(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _positions(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.long)


def _spelt_loosely(columns: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(loose_name(name), kind) for name, kind in columns.items()]
