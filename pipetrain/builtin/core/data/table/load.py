"""Reads a table's files, decides its task and its input columns, and notes what it decided."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

import pipetrain
from pipetrain import Data, InputError
from pipetrain.builtin.core.data.table.dataset import TableRows
from pipetrain.builtin.core.data.table.encoders import kind_of
from pipetrain.builtin.core.data.table.preprocess import TablePreprocess
from pipetrain.builtin.core.data.table.storage import store_numbers
from pipetrain.builtin.shared import similar_names
from pipetrain.builtin.shared.table_targets import (
    TargetColumn,
    Task,
    as_labels,
    describe_scale,
    mostly_distinct,
)
from pipetrain.toolkit import (
    Rule,
    encode_labels,
    expected_task,
    first_few,
    is_group_name,
    is_id_name,
    labels_as_written,
    loose_name,
)

_MAX_LISTED = 12
_FEW_ROWS = 20
# What pandas, R's readr, Spark and Arrow call a column that had no heading.
_SAVED_INDEX = re.compile(r"Unnamed: ?\d+(\.\d+)*|\.\.\.1|_c0|level_0|__index_level_\d+__")
_COUNTER = re.compile(
    r"(row|line|record|sample|obs|serial|s\.?|sr\.?|sl\.?)?(index|idx|number|num|no\.?|nr|#)"
    r"|row|rowid|rownames?|line|record|obs|serial"
)


@dataclass(frozen=True)
class ColumnRoles:
    """What the pipeline says about the columns."""

    target: str
    task: Task
    columns: Sequence[str] | None
    exclude: Sequence[str]
    categories: Sequence[str]
    name_column: str | None
    standardize: bool | None

    def kinds(self) -> dict[str, Any]:
        """The `kinds` argument of `read_table`."""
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
    roles: ColumnRoles,
    sheet: str | None,
    reading: dict[str, Any],
    max_categories: int,
) -> Data:
    path, target = files["train"], roles.target
    others: Literal["auto", "skip"] = "auto" if roles.columns is None else "skip"
    train = pipetrain.read_table(path, roles.kinds(), others=others, sheet=sheet, **reading)
    notes, form = train.attrs.pop("notes"), dict(train.attrs.pop("form"))
    codes = []
    if Rule.TRAINING_FILE_FORMAT.applies():
        reading = reading | {"like": form}
        codes = [name for name, written in form["columns"].items() if written.get("codes")]
    # A target such as 007 or 2024-03 names classes, and is read again as text.
    as_text = target in codes and roles.task is None and not mostly_distinct(train[target].dropna())
    as_text = as_text and expected_task() != "regression"
    is_timed = "time" in form["columns"].get(target, {})
    if (is_timed or kind_of(train[target]) == "date") and _are_labels(train, roles):
        as_text, is_timed = True, False
    if as_text:
        target_kind = kind_of(train[target])
        train[target], written = _read_as_labels(train, target, path, sheet=sheet, **reading)
        if "labels" in written:  # So that the other files' classes are spelt as these.
            form["columns"][target] = form["columns"].get(target, {}) | written
    if is_timed:
        _require_time_format(form["columns"][target], target, path)
        roles = replace(roles, task="regression")
    train = _drop_unlabelled(train, target, path, notes)
    column = TargetColumn.of(
        train[target], path, roles.task, roles.standardize, are_labels=target in roles.categories
    )
    labels = column.classes
    classes = labels and labels_as_written(labels, form["columns"].get(target, {}))
    notes.insert(0, _task_note(target, classes, column.is_standardized, roles.task))
    inputs = _input_columns(train, roles, path, notes)
    timed = [
        name for name in [target] * is_timed + [*inputs] if "time" in form["columns"].get(name, {})
    ]
    if timed:
        notes.append(f"Durations and times of day, in seconds: {_listed(timed)}.")
    notes += _category_notes(train, inputs, roles, max_categories)
    if padded := [name for name in codes if name in inputs]:
        notes.append(
            f"Read as numbers, though written like codes: {_listed(padded)}. Name codes in "
            "data.categories."
        )

    tables = {"train": train}
    kinds: dict[str, Any] = dict(inputs)
    kinds[target] = target_kind if as_text else kind_of(train[target])
    if roles.name_column is not None:
        kinds[roles.name_column] = "text"
    for split, file in files.items():
        if split != "train":
            other = pipetrain.read_table(file, kinds, **reading)
            notes += other.attrs.pop("notes")
            if as_text:
                other[target], _ = _read_as_labels(other, target, file, **reading)
            tables[split] = _drop_unlabelled(other, target, file, notes)
    for split, rows in tables.items():
        if (ignored := column.is_ignored(rows[target])).any():
            tables[split] = rows = rows[~ignored]
            notes.append(
                f"{files[split].name}: rows with the ignored label {column.ignored} are left out: "
                f"{ignored.sum():,}."
            )
        gaps = {name: int(rows[name].isna().sum()) for name in inputs}
        if counted := [f"{name} {count:,}" for name, count in gaps.items() if count]:
            notes.append(f"Missing values in {files[split].name}: {_listed(counted)}.")

    preprocess = TablePreprocess(inputs, reading, roles.name_column)
    numeric_target = target if classes is None else None
    preprocess.prepare_fit(train, max_categories, numeric_target, column.is_standardized)
    splits: dict[str, Any] = {
        split: TableRows(
            rows,
            inputs,
            _stored_targets(rows[target], labels, files[split]),
            files[split],
            reading | {"sheet": sheet if split == "train" else None},
            [target],
        )
        for split, rows in tables.items()
    }
    return Data(
        **splits,
        task="regression" if classes is None else "classification",
        classes=classes,
        sample_names={
            split: _row_names(rows, roles.name_column, files[split])
            for split, rows in tables.items()
        },
        preprocess=preprocess,
        notes=notes,
    )


def _are_labels(table: pd.DataFrame, roles: ColumnRoles) -> bool:
    """Whether a target of times or dates names classes, such as a few months."""
    values, task = table[roles.target].dropna(), roles.task or expected_task()
    if task is None and values.dtype.kind == "M" and 1 < values.nunique() <= len(values) // 2:
        task = "classification"
    return task == "classification" and not mostly_distinct(values) and Rule.TIME_LABELS.applies()


def _require_time_format(form: Mapping[str, Any], target: str, path: Path) -> None:
    """Standardising hides an input's unit, but every prediction is in the target's unit."""
    if form.get("assumed"):
        raise InputError(
            f'{path}: the target, column "{target}", has times such as 1:30, which may be hours '
            'and minutes, or minutes and seconds; set time_format = "h:mm" or "m:ss"',
            option="time_format",
        )


def _read_as_labels(
    table: pd.DataFrame, name: str, path: Path, **reading: Any
) -> tuple["pd.Series[Any]", dict[str, Any]]:
    """Reads a column of numbers or dates again as labels, so that 007 is not 7, with its format."""
    kinds: dict[str, Any] = dict.fromkeys(table.columns, "skip") | {name: "category"}
    again = pipetrain.read_table(path, kinds, **reading)
    return again[name].where(table[name].notna()), again.attrs["form"]["columns"].get(name, {})


def _drop_unlabelled(
    table: pd.DataFrame, target: str, path: Path, notes: list[str]
) -> pd.DataFrame:
    absent = table[target].isna()
    if absent.all():
        raise InputError(f'{path}: the target, column "{target}", has no values')
    if absent.any():
        notes.append(
            f'{path.name}: rows with no "{target}" are left out: {absent.sum():,} of '
            f"{len(table):,}, from row {table.index[absent][0]}."
        )
    return table[~absent]


def _task_note(
    target: str, classes: Sequence[str] | None, is_standardized: bool, task: Task
) -> str:
    if classes is None:
        return f'Regression of "{target}". {describe_scale(is_standardized)}'
    note = f'Classification of "{target}" into {len(classes):,} classes: {_listed(classes)}.'
    is_guessed = classes[0] in ("0", "0.0") and len(classes) > 2 and not (task or expected_task())
    return f'{note} If they are amounts, set data.task = "regression".' if is_guessed else note


def _input_columns(
    table: pd.DataFrame, roles: ColumnRoles, path: Path, notes: list[str]
) -> dict[str, str]:
    """The kind of each input column. They are sorted, so that the file's order does not matter."""
    asked = {*(roles.columns or ()), *roles.categories}
    names = [name for name in table.columns if name not in (roles.target, roles.name_column)]
    first = next(iter(table.attrs["headings"])) if len(names) > 1 else None
    inputs, left_out = {}, []
    for name in sorted(names, key=lambda name: (loose_name(name), name)):
        if name not in asked and (reason := _why_unused(name, table[name], name == first)):
            left_out.append(f"{name} ({reason})")
        else:
            inputs[name] = kind_of(table[name])
    if not inputs:
        dropped = f"; name in `columns` any of these to use: {_listed(left_out)}" * bool(left_out)
        if any(reason.endswith("texts)") for reason in left_out):
            dropped += ". Free text needs the plugin pipetrain-huggingface"
        raise InputError(f"{path}: no column is left to predict from{dropped}", option="columns")
    for kind, title in (("number", "Numbers"), ("category", "Categories"), ("date", "Dates")):
        if of_kind := [name for name in inputs if inputs[name] == kind]:
            notes.append(f"{title}: {_listed(of_kind)}.")
    if left_out:
        notes.append(f"Columns left out, unless named in data.columns: {', '.join(left_out)}.")
    return inputs


def _category_notes(
    table: pd.DataFrame, inputs: Mapping[str, str], roles: ColumnRoles, limit: int
) -> Iterator[str]:
    stated = set(roles.categories)
    for name in [roles.target, *inputs]:
        if kind_of(table[name]) != "category":
            continue
        labels = pd.Series(table[name].dropna().unique()).astype("str")
        if name in inputs and len(labels) > limit:
            yield f'"{name}" has {len(labels):,} categories; the {limit:,} commonest are encoded.'
        if alike := similar_names(labels):
            yield f'"{name}" has values that are spelt alike but kept apart: {_listed(alike)}.'
        numbers = list(labels[labels.str.fullmatch(r"[+-]?[0-9][0-9.,]*")])
        if numbers and name in inputs and name not in stated:
            yield f'"{name}" is read as categories, though some are numbers: {_listed(numbers)}.'


def _stored_targets(
    values: "pd.Series[Any]", classes: Sequence[str] | None, path: Path
) -> torch.Tensor:
    if classes is None:
        return store_numbers(values, path)
    return encode_labels(as_labels(values), classes, path)


def _row_names(table: pd.DataFrame, name_column: str | None, path: Path) -> list[str]:
    if name_column is not None:
        return table[name_column].fillna("").tolist()
    return [f"{path.name}:{row}" for row in table.index]


def _listed(items: Iterable[str]) -> str:
    return first_few([item[:60] for item in items], _MAX_LISTED)


def _why_unused(name: str, values: "pd.Series[Any]", is_first: bool) -> str | None:
    kind, filled = kind_of(values), values.dropna()
    if filled.empty:
        return "empty"
    if kind == "category" and mostly_distinct(filled):
        return f"{filled.nunique():,} different texts"
    is_whole = kind == "number" and bool((filled == filled.round()).all())
    if kind != "date" and is_id_name(name):
        return _why_identifier(filled, is_whole and Rule.DROP_REPEATED_IDS.applies())
    if not is_whole or not Rule.DROP_GROUPS_AND_COUNTERS.applies():
        return None
    if is_group_name(name) and filled.nunique() > 2:  # With two values, "patient" is a flag.
        return _why_identifier(filled, is_whole)
    return "a row counter" if _is_row_counter(name, filled, is_first) else None


def _why_identifier(values: "pd.Series[Any]", is_whole: bool) -> str | None:
    if values.is_unique:
        return "an identifier"
    repeats = "an identifier that repeats; data.categories would make it an input"
    return repeats if is_whole else None


def _is_row_counter(name: str, values: "pd.Series[float]", is_first: bool) -> bool:
    """In a file that is sorted by its target, a row's number gives the answer away."""
    if _SAVED_INDEX.fullmatch(name):
        return True
    if _COUNTER.fullmatch(loose_name(name)) and mostly_distinct(values):
        return True
    # Under any other name, it must come first and go up by one with each row.
    may_count = is_first and len(values) > _FEW_ROWS and values.iloc[0] in (0, 1)
    return may_count and (values - values.index).nunique() == 1
