"""Photos that a table names, with their labels in its other columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import pipetrain
from pipetrain import Data, InputError
from pipetrain.builtin.shared.sample_fields import LazyFields
from pipetrain.builtin.shared.table_targets import Task, looks_like_classes
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex
from pipetrain.builtin.vision.data.label_table.columns import LabelColumns
from pipetrain.builtin.vision.data.photos import PhotoPreprocess, Photos
from pipetrain.builtin.vision.data.regression_preprocess import MeasuredPhotoPreprocess
from pipetrain.toolkit import Rule, expected_task, labels_as_written, loose_name


@dataclass(frozen=True)
class Tables:
    """What the pipeline says about the tables, of which there is one for each split."""

    paths: Mapping[str, Path]
    file: str
    columns: Sequence[str]
    separator: str | None
    task: Task
    standardize: bool | None
    reading: Mapping[str, Any]

    def read(self, split: str, kinds: Mapping[str, Any], **more: Any) -> pd.DataFrame:
        reading = {**self.reading, **more}
        if split != "train":
            reading["sheet"] = None
        return pipetrain.read_table(self.paths[split], {self.file: "text", **kinds}, **reading)

    def fields(self, split: str, table: pd.DataFrame) -> Mapping[str, Any]:
        reading = {**self.reading} | ({} if split == "train" else {"sheet": None})
        own = [self.file, *self.columns]
        return pipetrain.table_fields(table, self.paths[split], own, **reading)

    def read_all(self) -> tuple[dict[str, pd.DataFrame], LabelColumns]:
        kind = {"classification": "category", "regression": "number", None: "auto"}[self.task]
        kinds = dict.fromkeys(self.columns, "text" if self.separator is not None else kind)
        train = self.read("train", kinds)
        form, first = train.attrs["form"], self.columns[0]
        has_codes = kind == "auto" and form["columns"].get(first, {}).get("codes")
        is_one_label = self.separator is None and len(self.columns) == 1
        if has_codes and is_one_label and _are_classes(train[first].dropna()):
            # As labels, 007 is not 7.
            return replace(self, task="classification").read_all()
        labels = LabelColumns.of(
            train, self.columns, self.separator, self.task, self.standardize, self.paths["train"]
        )
        if kind == "auto" and self.separator is None:
            kinds = {it: "number" if train[it].dtype.kind == "f" else "category" for it in kinds}
        others = {it: self.read(it, kinds, like=form) for it in self.paths if it != "train"}
        return {"train": train} | others, labels


def load(
    root: Path,
    tables: Tables,
    make_preprocess: Callable[[type[PhotoPreprocess]], PhotoPreprocess],
    cache: Path | None,
    levels: tuple[float, float] | None,
    faults: Faults,
) -> Data:
    index = ImageIndex(root)
    read, labels = tables.read_all()
    files: list[str] = []
    places: list[tuple[str, Any]] = []
    first_seen: dict[str, int] = {}
    targets: list[torch.Tensor] = []
    for split, table in read.items():
        encoded, problems = labels.encode(table)
        for target, (row, name) in zip(encoded, table[tables.file].fillna("").items(), strict=True):
            place = f"{tables.paths[split].name}, row {row}"
            try:
                file = index.find(name)
            except LookupError as error:
                faults.add(place, f"{error} in {root}" if name else "it names no image")
                continue
            if row in problems:
                faults.add(place, problems[row])
            elif (earlier := first_seen.setdefault(file, len(files))) == len(files):
                files.append(file)
                places.append((split, row))
                targets.append(target)
            elif places[earlier][0] == split and torch.equal(targets[earlier], target):
                faults.remark(place, "Rows that repeat an earlier one are left out")
            else:
                other = f"{tables.paths[places[earlier][0]].name}, row {places[earlier][1]}"
                faults.add(place, f"{file} is also in {other}; give each image one row")
    if not files:
        raise InputError(" ".join(["no row is left to train on.", *faults.notes()]))

    notes = [labels.in_words(), *(it for table in read.values() for it in table.attrs["notes"])]
    if unused := [file for file in index.files if file not in first_seen]:
        notes.append(
            f"{len(unused):,} image(s) have no row and are not used, such as {unused[0]!r}."
        )
    every, rows = torch.stack(targets), np.array([row for _, row in places])

    def fields(positions: np.ndarray) -> Mapping[str, Any]:
        split = places[positions[0]][0]
        # A stored run's groups are hashes of the cells as labels.
        if not Rule.TYPED_SAMPLE_FIELDS.applies():
            return LazyFields(partial(_column, tables, split, rows[positions]))
        return tables.fields(split, read[split].loc[rows[positions]])

    preprocess = make_preprocess(
        MeasuredPhotoPreprocess if labels.classes is None else PhotoPreprocess
    )
    classes = labels.classes
    if isinstance(preprocess, MeasuredPhotoPreprocess):
        preprocess.standardizes = labels.is_standardized
    elif classes is not None and not labels.is_multilabel:
        written = read["train"].attrs["form"]["columns"].get(tables.columns[0], {})
        classes = labels_as_written(classes, written)
    return Photos(root, files, preprocess.shape, cache, faults).data(
        {split: [at for at, place in enumerate(places) if place[0] == split] for split in read},
        lambda positions: every[positions],
        preprocess,
        classes=classes,
        levels=levels,
        fields=fields,
        notes=[*notes, *index.notes],
    )


def _are_classes(codes: "pd.Series[float]") -> bool:
    expected = expected_task()
    return looks_like_classes(codes) if expected is None else expected == "classification"


def _column(tables: Tables, split: str, rows: np.ndarray, name: str) -> "pd.Series[Any]":
    if loose_name(name) == loose_name(tables.file):
        return tables.read(split, {})[tables.file].reindex(rows)
    try:
        return tables.read(split, {name: "category"})[name].reindex(rows)
    except InputError as error:
        raise InputError(str(error), option="split.group") from None
