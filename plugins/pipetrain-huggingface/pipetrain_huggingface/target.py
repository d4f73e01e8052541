"""Asks the loss whether the target column holds classes or numbers."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

import pipetrain
from pipetrain import InputError
from pipetrain.toolkit import expected_task, ignored_label, list_classes, target_form


def form_of(
    path: Path,
    others: Mapping[str, Any],
    target: str,
    task: Literal["classification", "regression"] | None,
    standardize: bool | None,
    **reading: Any,
) -> str:
    """`others` has the kinds of the other columns, by which the header is found."""

    def distinct(kind: str) -> np.ndarray:
        kinds: dict[str, Any] = dict.fromkeys(others, "skip") | {target: kind}
        return np.asarray(pipetrain.read_table(path, kinds, **reading)[target].dropna().unique())

    values = distinct("number" if task == "regression" else "category")
    if (task or expected_task()) != "classification":
        ignored = ignored_label(list_classes(map(str, values), by_number=False))
        values = values[values != ignored]
        with suppress(InputError):  # It is text.
            numbers = distinct("number")
            values = numbers if ignored is None else numbers[numbers != int(ignored)]
    if not len(values):
        raise InputError(f'{path}: no row has both a text and a "{target}"')
    place = f'{path}: the target, column "{target}",'
    return target_form(values, place, usual="classification", task=task, standardize=standardize)
