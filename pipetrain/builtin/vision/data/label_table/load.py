"""Photos that a table names, with their labels in its other columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import pipetrain
from pipetrain import Data, InputError
from pipetrain.builtin.shared.table_targets import Task, looks_like_classes
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex
from pipetrain.builtin.vision.data.label_table.columns import LabelColumns
from pipetrain.builtin.vision.data.options import ImageOptions
from pipetrain.builtin.vision.data.photos import PhotoPreprocess, Photos
from pipetrain.builtin.vision.data.regression_preprocess import RegressionPhotoPreprocess
from pipetrain.toolkit import LazyFields, Rule, expected_task, labels_as_written, loose_name


@dataclass(frozen=True)
class LabelTables:
    """The options of `vision.labelled` that concern its tables, one for each split."""

    paths: Mapping[str, Path]
    file: str
    columns: Sequence[str]
    separator: str | None
    task: Task
    standardize: bool | None
    read_options: Mapping[str, Any]

    def read(self, split: str, kinds: Mapping[str, Any], like: Any = None) -> pd.DataFrame:
        kinds = {self.file: "text", **kinds}
        return pipetrain.read_table(self.paths[split], kinds, like=like, **self._options(split))

    def fields(self, split: str, table: pd.DataFrame) -> Mapping[str, Any]:
        used = [self.file, *self.columns]
        return pipetrain.table_fields(table, self.paths[split], used, **self._options(split))

    def _options(self, split: str) -> Mapping[str, Any]:
        return self.read_options if split == "train" else {**self.read_options, "sheet": None}

    def read_all(self) -> tuple[dict[str, pd.DataFrame], LabelColumns]:
        kind = {"classification": "category", "regression": "number", None: "auto"}[self.task]
        kinds = dict.fromkeys(self.columns, "text" if self.separator is not None else kind)
        train = self.read("train", kinds)
        form, first = train.attrs["form"], self.columns[0]
        has_codes = kind == "auto" and form["columns"].get(first, {}).get("codes")
        is_one_label = self.separator is None and len(self.columns) == 1
        if has_codes and is_one_label and _are_classes(train[first].dropna()):
            # Read again as labels, so that 007 and 7 are different classes.
            return replace(self, task="classification").read_all()
        labels = LabelColumns.of(
            train, self.columns, self.separator, self.task, self.standardize, self.paths["train"]
        )
        if kind == "auto" and self.separator is None:
            kinds = {
                name: "number" if train[name].dtype.kind == "f" else "category" for name in kinds
            }
        others = (split for split in self.paths if split != "train")
        return {"train": train} | {split: self.read(split, kinds, form) for split in others}, labels


class _Sample(NamedTuple):
    split: str
    row: Any
    target: torch.Tensor


def load(root: Path, tables: LabelTables, options: ImageOptions, faults: Faults) -> Data:
    index = ImageIndex(root)
    frames, labels = tables.read_all()
    samples = _match_rows(root, index, tables, frames, labels, faults)
    if not samples:
        raise InputError(" ".join(["no row is left to train on.", *faults.notes()]))

    notes = [labels.describe()]
    notes += [note for table in frames.values() for note in table.attrs["notes"]]
    if unused := [file for file in index.files if file not in samples]:
        notes.append(
            f"{len(unused):,} image(s) have no row and are not used, such as {unused[0]!r}."
        )
    splits, row_numbers, sample_targets = zip(*samples.values(), strict=True)
    rows, targets = np.array(row_numbers), torch.stack(sample_targets)

    def fields(positions: np.ndarray) -> Mapping[str, Any]:
        split = splits[positions[0]]
        # A stored run's groups are hashes of the cells as labels.
        if not Rule.TYPED_SAMPLE_FIELDS.applies():
            return LazyFields(partial(_read_field, tables, split, rows[positions]))
        return tables.fields(split, frames[split].loc[rows[positions]])

    classes = labels.classes
    preprocess = options.build(RegressionPhotoPreprocess if classes is None else PhotoPreprocess)
    if isinstance(preprocess, RegressionPhotoPreprocess):
        preprocess.standardizes = labels.is_standardized
    elif classes is not None and not labels.is_multilabel:
        written = frames["train"].attrs["form"]["columns"].get(tables.columns[0], {})
        classes = labels_as_written(classes, written)
    return Photos(root, list(samples), options.shape, options.cache, faults).data(
        {split: np.flatnonzero(np.array(splits) == split).tolist() for split in frames},
        lambda positions: targets[positions],
        preprocess,
        classes=classes,
        levels=options.levels,
        fields=fields,
        notes=[*notes, *index.notes],
    )


def _match_rows(
    root: Path,
    index: ImageIndex,
    tables: LabelTables,
    frames: Mapping[str, pd.DataFrame],
    labels: LabelColumns,
    faults: Faults,
) -> dict[str, _Sample]:
    """The row of each photo, by the photo's path. Faulty and repeated rows are left out."""
    samples: dict[str, _Sample] = {}
    for split, table in frames.items():
        targets, problems = labels.encode(table)
        for target, (row, name) in zip(targets, table[tables.file].fillna("").items(), strict=True):
            location = f"{tables.paths[split].name}, row {row}"
            try:
                file = index.find(name)
            except LookupError as error:
                faults.add(location, f"{error} in {root}" if name else "it names no image")
                continue
            if row in problems:
                faults.add(location, problems[row])
            elif (earlier := samples.get(file)) is None:
                samples[file] = _Sample(split, row, target)
            elif earlier.split == split and torch.equal(earlier.target, target):
                faults.remark(location, "Rows that repeat an earlier one are left out")
            else:
                other = f"{tables.paths[earlier.split].name}, row {earlier.row}"
                faults.add(location, f"{file} is also in {other}; give each image one row")
    return samples


def _are_classes(codes: "pd.Series[float]") -> bool:
    expected = expected_task()
    return looks_like_classes(codes) if expected is None else expected == "classification"


def _read_field(tables: LabelTables, split: str, rows: np.ndarray, name: str) -> "pd.Series[Any]":
    if loose_name(name) == loose_name(tables.file):
        return tables.read(split, {})[tables.file].reindex(rows)
    try:
        return tables.read(split, {name: "category"})[name].reindex(rows)
    except InputError as error:
        raise InputError(str(error), option="split.group") from None
