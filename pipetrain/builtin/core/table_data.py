"""Decides a table's task and inputs, and says what it decided."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from torch.utils.data import TensorDataset

import pipetrain
from pipetrain import Data, InputError
from pipetrain.builtin.core import table_store
from pipetrain.builtin.core.table_preprocess import TablePreprocess

_FEW_VALUES = 20
_MOST_LISTED = 12
_ID_NAME = re.compile(r"(?i:(?:^|[\W_])id)$|[a-z](?:Id|ID)$")


@dataclass(frozen=True)
class Roles:
    """What the pipeline says about the columns."""

    target: str
    task: Literal["classification", "regression"] | None
    columns: Sequence[str] | None
    exclude: Sequence[str]
    categories: Sequence[str]
    name_column: str | None

    def kinds(self) -> dict[str, Any]:
        for option in ("columns", "exclude"):
            if self.target in (getattr(self, option) or ()):
                raise InputError(f'"{self.target}" is the target; remove it here', option=option)
        if self.name_column == self.target:
            raise InputError(f'"{self.target}" is the target', option="name_column")
        kinds = dict.fromkeys([self.target, *(self.columns or ())], "auto")
        for name in self.categories:
            kinds[name] = "category" if self.columns is None or name in kinds else "skip"
        kinds |= dict.fromkeys(self.exclude, "skip")
        if self.task is not None:
            kinds[self.target] = "category" if self.task == "classification" else "number"
        if self.name_column is not None:
            kinds[self.name_column] = "text"
        return kinds


def load(
    files: Mapping[str, Path],
    roles: Roles,
    sheet: str | None,
    reading: dict[str, Any],
    max_categories: int,
) -> Data:
    path, target = files["train"], roles.target
    others: Literal["auto", "skip"] = "auto" if roles.columns is None else "skip"
    train = pipetrain.read_table(path, roles.kinds(), others=others, sheet=sheet, **reading)
    notes = train.attrs.pop("notes")
    train = _with_targets(train, target, path, notes)
    classes = _classes(train[target], roles, path)
    notes.insert(0, _task_note(target, classes, roles))
    inputs = _inputs(train, roles, path, notes)
    notes += _category_notes(train, inputs, roles, max_categories)

    tables = {"train": train}
    kinds: dict[str, Any] = inputs | {target: table_store.kind_of(train[target])}
    if roles.name_column is not None:
        kinds[roles.name_column] = "text"
    for split, file in files.items():
        if split != "train":
            other = pipetrain.read_table(file, kinds, **reading)
            notes += other.attrs.pop("notes")
            tables[split] = _with_targets(other, target, file, notes)
    for split, each in tables.items():
        gaps = {name: int(each[name].isna().sum()) for name in inputs}
        if counted := [f"{name} {count:,}" for name, count in gaps.items() if count]:
            notes.append(f"Missing values in {files[split].name}: {_listed(counted)}.")

    preprocess = TablePreprocess(inputs, reading, roles.name_column)
    preprocess.expect(train, max_categories, regression=classes is None)
    splits: dict[str, Any] = {
        split: TensorDataset(
            table_store.stored_inputs(each, inputs, files[split]),
            _stored_targets(each[target], classes, files[split]),
        )
        for split, each in tables.items()
    }
    return Data(
        **splits,
        task="regression" if classes is None else "classification",
        classes=classes,
        sample_names={
            split: _row_names(each, roles.name_column, files[split])
            for split, each in tables.items()
        },
        preprocess=preprocess,
        notes=notes,
    )


def _with_targets(table: pd.DataFrame, target: str, path: Path, notes: list[str]) -> pd.DataFrame:
    absent = table[target].isna()
    if absent.all():
        raise InputError(f'{path}: the target, column "{target}", has no values')
    if absent.any():
        notes.append(
            f'{path.name}: rows with no "{target}" are left out: {absent.sum():,} of '
            f"{len(table):,}, from row {table.index[absent][0]}."
        )
    return table[~absent]


def _classes(values: "pd.Series[Any]", roles: Roles, path: Path) -> list[str] | None:
    """Their names, or None for a regression."""
    kind, distinct = table_store.kind_of(values), values.nunique()
    place = f'{path}: the target, column "{roles.target}",'
    if kind == "date":
        raise InputError(f"{place} holds dates; it must hold numbers or classes", option="target")
    if distinct < 2:
        raise InputError(f"{place} has one value only, so nothing can be learnt", option="target")
    if kind == "number":
        repeated = distinct <= max(2, min(_FEW_VALUES, len(values) // 2))
        if roles.task == "regression" or not (repeated and _whole(values)):
            return None
    elif roles.task is None and roles.target not in roles.categories and _mostly_distinct(values):
        raise InputError(
            f"{place} has {distinct:,} different texts in {len(values):,} rows; if these are "
            'classes, set task = "classification"',
            option="target",
        )
    return sorted(_labels(values).unique(), key=_in_counting_order)


def _labels(values: "pd.Series[Any]") -> "pd.Series[str]":
    if table_store.kind_of(values) == "number":
        return values.map({value: f"{value + 0:.17g}" for value in values.unique()})
    return values.astype("str")


def _in_counting_order(label: str) -> tuple[float, str]:
    return float(label) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", label) else float("inf"), label


def _task_note(target: str, classes: Sequence[str] | None, roles: Roles) -> str:
    if classes is None:
        note = f'Regression of "{target}". The loss is on the standardised target.'
    else:
        note = f'Classification of "{target}" into {len(classes):,} classes: {_listed(classes)}.'
    return note if roles.task else f"{note} Set data.task to choose otherwise."


def _inputs(table: pd.DataFrame, roles: Roles, path: Path, notes: list[str]) -> dict[str, str]:
    """The kind of each input column. They are sorted, so that the file's order does not matter."""
    asked = {*(roles.columns or ()), *roles.categories}
    names = [name for name in table.columns if name not in (roles.target, roles.name_column)]
    inputs, left_out = {}, []
    for name in sorted(names, key=lambda name: (table_store.loosely(name), name)):
        if name not in asked and (reason := _useless(name, table[name])):
            left_out.append(f"{name} ({reason})")
        else:
            inputs[name] = table_store.kind_of(table[name])
    if not inputs:
        dropped = f"; name in `columns` any of these to use: {_listed(left_out)}" * bool(left_out)
        raise InputError(f"{path}: no column is left to predict from{dropped}")
    for kind, title in (("number", "Numbers"), ("category", "Categories"), ("date", "Dates")):
        if of_kind := [name for name in inputs if inputs[name] == kind]:
            notes.append(f"{title}: {_listed(of_kind)}.")
    if left_out:
        notes.append(f"Columns left out, unless named in data.columns: {', '.join(left_out)}.")
    return inputs


def _useless(name: str, values: "pd.Series[Any]") -> str | None:
    kind, filled = table_store.kind_of(values), values.dropna()
    if filled.empty:
        return "empty"
    if kind == "category" and _mostly_distinct(filled):
        return f"{filled.nunique():,} different texts"
    if kind != "date" and _ID_NAME.search(name) and filled.is_unique:
        return "an identifier"
    return None


def _mostly_distinct(values: "pd.Series[Any]") -> bool:
    return values.nunique() > max(_FEW_VALUES, len(values) // 2)


def _whole(values: "pd.Series[float]") -> bool:
    return bool((values == values.round()).all())


def _category_notes(
    table: pd.DataFrame, inputs: Mapping[str, str], roles: Roles, most: int
) -> Iterator[str]:
    for name in [roles.target, *inputs]:
        if table_store.kind_of(table[name]) != "category":
            continue
        labels = pd.Series(table[name].dropna().unique()).astype("str")
        if name in inputs and len(labels) > most:
            yield f'"{name}" has {len(labels):,} categories; the {most:,} commonest are encoded.'
        loose = labels.str.normalize("NFKC").str.casefold().str.rstrip(".")
        if alike := sorted(labels[loose.duplicated(keep=False)], key=str.casefold):
            yield f'"{name}" has values that are spelt alike but kept apart: {_listed(alike)}.'
        numbers = list(labels[labels.str.fullmatch(r"[+-]?[0-9][0-9.,]*")])
        if numbers and name in inputs and name not in roles.categories:
            yield f'"{name}" is read as categories, though some are numbers: {_listed(numbers)}.'


def _stored_targets(
    values: "pd.Series[Any]", classes: Sequence[str] | None, path: Path
) -> torch.Tensor:
    if classes is None:
        return table_store.in_two_parts(table_store.bounded(values, path))
    labels = _labels(values)
    numbers = pd.Index(classes).get_indexer(pd.Index(labels))
    for row, label in labels[numbers < 0].head(1).items():
        raise InputError(
            f'{path}: row {row}, column "{values.name}": {label!r:.60} is not a class of the '
            f"training file, which has {_listed(classes)}"
        )
    return torch.tensor(numbers, dtype=torch.long)


def _row_names(table: pd.DataFrame, name_column: str | None, path: Path) -> list[str]:
    if name_column is not None:
        return table[name_column].fillna("").tolist()
    return [f"{path.name}:{row}" for row in table.index]


def _listed(items: Iterable[str]) -> str:
    names = [item[:60] for item in items]
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
