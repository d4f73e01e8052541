"""From the user's files to data sets that deliver padded batches."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pipetrain
from pipetrain import Batch, Data, DatasetMethods, InputError
from pipetrain.toolkit import (
    encode_labels,
    expected_task,
    ignored_label,
    labels_as_written,
    list_classes,
    target_form,
)
from pipetrain_huggingface.texts import Texts


class TextRows(DatasetMethods):
    """Tokenises a batch when it is asked for, which costs little beside the model."""

    def __init__(
        self, texts: Texts, table: pd.DataFrame, targets: Tensor, fields: Mapping[str, Any]
    ) -> None:
        self._texts, self._cells = texts, texts.cells(table)
        self.targets: Tensor = targets
        self.sample_fields = fields
        self.sample_keys = {f"text {position}": cells for position, cells in enumerate(self._cells)}
        self.fingerprint = hashlib.sha256(
            repr([self._cells, targets.tolist()]).encode()
        ).hexdigest()

    def __len__(self) -> int:
        return len(self.targets)

    def get_batch(self, indices: Tensor) -> Batch:
        rows = indices.tolist()
        inputs = self._texts.encode([[cells[row] for row in rows] for cells in self._cells])
        return Batch(inputs, self.targets[indices], len(rows))


def choose_target_form(
    path: Path,
    others: Mapping[str, Any],
    target: str,
    task: Literal["classification", "regression"] | None,
    standardize: bool | None,
    **reading: Any,
) -> str:
    """Asks the loss whether the target holds classes or numbers.

    `others` has the kinds of the other columns, by which the header is found.
    """

    def distinct(kind: str) -> np.ndarray:
        kinds: dict[str, Any] = dict.fromkeys(others, "skip") | {target: kind}
        return np.asarray(pipetrain.read_table(path, kinds, **reading)[target].dropna().unique())

    values = distinct("number" if task == "regression" else "category")
    if (task or expected_task()) != "classification":
        ignored = ignored_label(list_classes(map(str, values), by_number=False))
        values = values[values != ignored]
        with suppress(InputError):  # The target is text.
            numbers = distinct("number")
            values = numbers if ignored is None else numbers[numbers != int(ignored)]
    if not len(values):
        raise InputError(f'{path}: no row has both a text and a "{target}"')
    place = f'{path}: the target, column "{target}",'
    return target_form(values, place, usual="classification", task=task, standardize=standardize)


def load(
    files: Mapping[str, Path],
    texts: Texts,
    target: str,
    task: Literal["classification", "regression"],
    sheet: str | None,
    decimal: Literal[".", ","] | None,
    date_format: str | None = None,
) -> Data:
    kinds = texts.kinds
    kinds[target] = "category" if task == "classification" else "number"
    tables, notes = {}, []
    shared = {
        "encoding": texts.encoding,
        "multiline": texts.multiline,
        "decimal": decimal,
        "date_format": date_format,
    }
    reading: dict[str, Any] = dict.fromkeys(files, shared) | {"train": shared | {"sheet": sheet}}
    for split, path in files.items():
        table = pipetrain.read_table(path, kinds, **reading[split])
        notes += table.attrs.pop("notes")
        unusable = table[target].isna() | table[texts.columns].isna().all(axis=1)
        if unusable.all():
            raise InputError(f'{path}: no row has both a text and a "{target}"')
        if unusable.any():
            notes.append(
                f'{path.name}: rows with no text or no "{target}" are left out: '
                f"{unusable.sum():,} of {len(table):,}, from row {table.index[unusable][0]}."
            )
        tables[split] = table[~unusable]

    classes = None
    if task == "classification":
        # As text, so "10" comes before "2": the order that stored runs have.
        classes = list_classes(tables["train"][target].unique(), by_number=False)
        if len(classes) < 2:
            raise InputError(f'{files["train"]}: "{target}" has one class only', option="target")
        if (ignored := ignored_label(classes)) is not None:
            classes.remove(ignored)
            tables = {split: table[table[target] != ignored] for split, table in tables.items()}
            notes.append(f"Rows with the ignored label {ignored} are left out.")
    notes.append(f"Texts are cut at {texts.tokenizer.model_max_length:,} tokens.")
    splits: dict[str, Any] = {}
    for split, table in tables.items():
        used = [*texts.columns, target]
        fields = pipetrain.table_fields(table, files[split], used, **reading[split])
        targets = _targets(table[target], classes, files[split])
        splits[split] = TextRows(texts, table, targets, fields)
    names = {
        split: table[texts.name_column].fillna("").tolist()
        if texts.name_column
        else [f"{files[split].name}:{row}" for row in table.index]
        for split, table in tables.items()
    }
    written = tables["train"].attrs["form"]["columns"].get(target, {})
    classes = classes and labels_as_written(classes, written)
    return Data(
        **splits, task=task, classes=classes, sample_names=names, preprocess=texts, notes=notes
    )


def _targets(values: "pd.Series[Any]", classes: Sequence[str] | None, path: Path) -> Tensor:
    if classes is None:
        return torch.tensor(values.to_numpy())
    return encode_labels(values, classes, path)
