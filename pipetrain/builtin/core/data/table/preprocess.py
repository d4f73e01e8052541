"""Standardises a table's numbers and encodes its categories, as fitted on the training rows."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

import pipetrain
from pipetrain import Batch, InputError, NewSamples, PreprocessMethods
from pipetrain.builtin.core.data.table import warm_start
from pipetrain.builtin.core.data.table.encoders import (
    ENCODERS,
    CategoryEncoder,
    Encoder,
    Input,
    NumberEncoder,
    by_kind,
    fields,
    from_state,
    kind_of,
    model_inputs,
    store_inputs,
)
from pipetrain.builtin.core.data.table.recipe import table_recipe
from pipetrain.builtin.core.data.table.storage import join_float64, split_float64, too_large
from pipetrain.toolkit import check_target_scale, escape_controls, loose_name

_ROWS_PER_READ = 1024
_MAX_INPUTS = 200_000


class _Constants(NamedTuple):
    """What was fitted, as tensors on one device."""

    by_encoder: list[tuple[type[Encoder], list[Tensor]]]
    order: Tensor
    """After a warm start, each input's index among the encoded values. -1 gives a zero."""


class TablePreprocess(PreprocessMethods):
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
        self._encoders: list[Encoder] = []
        self._target: dict[str, Any] | None = None
        """The `name`, `mean` and `std` of a regression's target."""
        self._standardizes = True
        # Only a warm start has these.
        self._inputs: list[Input] = []
        self._absent: list[Encoder] = []
        self._constants: dict[torch.device, _Constants] = {}

    def prepare_fit(
        self,
        table: pd.DataFrame,
        max_categories: int,
        numeric_target: str | None,
        standardize: bool,
    ) -> None:
        """Notes what `fit` cannot learn from stored batches, such as the columns' labels."""
        self._max_categories, self._numeric_target = max_categories, numeric_target
        self._standardizes = standardize
        self._unfitted = [
            ENCODERS[kind_of(values)].for_field(values) for values in fields(table, self._columns)
        ]

    def fit(self, batches: Iterable[Batch]) -> None:
        inputs, targets, _ = zip(*batches, strict=True)
        stored = torch.cat(inputs)
        self._inputs, self._absent, self._constants = [], [], {}
        self._encoders = [
            encoder.fit(join_float64(stored[:, position]), self._max_categories)
            for position, encoder in enumerate(self._unfitted)
        ]
        if self._numeric_target is not None and targets[0] is not None:
            fitted = NumberEncoder(self._numeric_target).fit(join_float64(torch.cat(targets)), 0)
            mean, std = (fitted.mean, fitted.std or 1.0) if self._standardizes else (0.0, 1.0)
            self._target = {"mean": mean, "std": std, "flag_missing": fitted.flag_missing}
            self._target["name"] = fitted.name
        width = sum(encoder.width for encoder in self._encoders)
        if not width:
            raise InputError("no column varies over the training rows, so nothing can be learnt")
        if width > _MAX_INPUTS:
            raise InputError(
                f"the columns encode to {width:,} inputs, and the limit is {_MAX_INPUTS:,}",
                option="max_categories",
            )

    def inherit(self, state: Mapping[str, Any]) -> list[str]:
        """Keeps a parent's inputs in their places and on their scales, and puts new ones last."""
        inherited = warm_start.inherit(self._encoders, state)
        notes = ["No column is one that the weights were trained on, so all are fitted anew."]
        if inherited is not None:
            self._encoders, self._absent, self._inputs, notes = inherited
            self._constants = {}
        if self._target is not None and (target := state["target"]) is not None:
            name = target.get("name", self._numeric_target)
            if _is_standardized(target) != _is_standardized(self._target):
                notes.append("This loss takes the target on another scale than the weights give.")
            elif loose_name(name) == loose_name(self._target["name"]):
                self._target = target | {"name": self._numeric_target}
            else:
                notes.append(f'The weights predicted "{name}", so the target is scaled anew.')
        return notes

    def __call__(self, batch: Batch) -> Batch:
        stored, target = batch.input, batch.target
        if stored.shape[1:] != (len(self._encoders), 2):
            raise InputError("this run was trained on a table; give a table with the same columns")
        by_encoder, order = self._constants_on(stored.device)
        parts = [part for kind, constants in by_encoder for part in kind.encode(stored, *constants)]
        if target is not None and self._target is not None:
            mean = torch.tensor(self._target["mean"], dtype=torch.float64)
            high, low = split_float64(mean).tolist()
            target = ((target[:, 0] - high) + (target[:, 1] - low)) / self._target["std"]
        inputs = torch.cat(parts, dim=1)
        if self._inputs:
            inputs = torch.nn.functional.pad(inputs, (0, 1))[:, order]
        return Batch(inputs, target, batch.size)

    def _constants_on(self, device: torch.device) -> _Constants:
        if device not in self._constants:
            by_encoder = [
                (kind, [tensor.to(device) for tensor in kind.constants(encoders)])
                for kind, encoders in by_kind(self._encoders)
            ]
            order = torch.tensor(
                warm_start.positions(self._inputs, self._encoders), dtype=torch.long
            )
            self._constants[device] = _Constants(by_encoder, order.to(device))
        return self._constants[device]

    @property
    def number_inputs(self) -> list[int]:
        """The indices of the inputs that are numbers, or were in a parent. The rest are 0 or 1."""
        return [
            index
            for index, model_input in enumerate(self._inputs or model_inputs(self._encoders))
            if model_input[1] == "value" or model_input == warm_start.UNUSED
        ]

    def restore(self, output: Tensor) -> Tensor:
        if self._target is None:
            return output
        # Apple's GPUs have no float64.
        output = output.float() if output.is_mps else output.double()
        return output * float(self._target["std"]) + float(self._target["mean"])

    def read(
        self,
        path: Path,
        encoding: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        time_format: str | None = None,
        sheet: str | None = None,
        multiline: bool | None = None,
    ) -> Iterator[NewSamples]:
        """The rows of a new table, read as the training table was."""
        named = {} if self._name_column is None else {self._name_column: "text"}
        kinds: dict[str, Any] = self._columns | named
        stated = {"encoding": encoding, "decimal": decimal, "date_format": date_format}
        stated["time_format"] = time_format
        reading: dict[str, Any] = self._reading | {"sheet": sheet or None}
        reading.update((name, value) for name, value in stated.items() if value)
        if multiline is not None:
            reading["multiline"] = multiline
        table = pipetrain.read_table(path, kinds, by_row=True, **reading)
        notes, problems = table.attrs["notes"], table.attrs["problems"]
        table.attrs = {}
        for name, kind in self._columns.items():
            if kind == "number":
                for row, problem in too_large(table[name]):
                    problems.setdefault(row, problem)
        if self._name_column is None:
            names = [str(number + 1) for number in range(len(table))]
        else:
            names = table[self._name_column].fillna("").tolist()
        kept = table[~table.index.isin(list(problems))] if problems else table
        for line in [*notes, *self._warnings(kept, path)]:
            logging.getLogger(__name__).warning(escape_controls(line))
        blanked = kept.reindex(table.index) if problems else table
        inputs = store_inputs(blanked, self._columns, path)
        row_problems = list(map(problems.get, table.index))
        for start in range(0, len(table), _ROWS_PER_READ):
            rows = slice(start, start + _ROWS_PER_READ)
            yield NewSamples(names[rows], inputs[rows], row_problems[rows])

    def _warnings(self, table: pd.DataFrame, path: Path) -> Iterator[str]:
        for encoder in self._encoders:
            if encoder.name in self._columns:
                values, place = table[encoder.name], f'{path.name}, column "{encoder.name}"'
                if gaps := pd.isna(values.array).sum():
                    yield f"{place}: missing values: {gaps:,}."
                yield from (f"{place}: {warning}" for warning in encoder.warnings(values))

    def recipe(self) -> dict[str, Any]:
        return table_recipe(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        absent = [dict(vars(encoder)) for encoder in self._absent]
        inherited = {"inputs": self._inputs, "absent": absent} if self._inputs else {}
        return inherited | {
            "columns": self._columns,
            "reading": self._reading,
            "name_column": self._name_column,
            "fields": [dict(vars(encoder)) for encoder in self._encoders],
            "target": self._target,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_target_scale(_is_standardized(state["target"]), self._standardizes)
        if not self._columns:
            self._columns, self._reading = dict(state["columns"]), dict(state["reading"])
            self._name_column = state["name_column"]
        self._encoders = [from_state(field) for field in state["fields"]]
        self._absent = [from_state(field) for field in state.get("absent", ())]
        self._inputs, self._target = list(state.get("inputs", ())), state["target"]
        self._constants = {}
        present, trained = _loose_names(self._columns), _loose_names(state["columns"])
        if not set(trained) <= set(present):
            raise InputError(
                "the table's input columns are not those that the model was trained on: "
                + ", ".join(f"{name} ({kind})" for name, kind in state["columns"].items())
            )
        if present != trained:
            # A column that the table has gained since then gives no input.
            known = {loose_name(encoder.name): encoder for encoder in self._encoders}
            names = (encoder.name for encoder in self._unfitted)
            self._encoders = [
                known.get(loose_name(name), CategoryEncoder(name, [])) for name in names
            ]


def _is_standardized(target: Mapping[str, Any] | None) -> bool:
    return target is not None and (target["mean"], target["std"]) != (0, 1)


def _loose_names(columns: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(loose_name(name), kind) for name, kind in columns.items()]
