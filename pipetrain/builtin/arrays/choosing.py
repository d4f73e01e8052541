"""Finds each split's arrays, and sees that they fit together."""

from pathlib import Path
from typing import Literal

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.arrays import naming
from pipetrain.builtin.arrays.files import Stored, listed


def find(
    path: Path, input: str | None, target: str | Literal[False] | None, cache: Path | None
) -> tuple[dict[str, Stored], dict[str, Stored], list[str]]:
    """Each split's inputs and targets, and notes on the choice."""
    found = listed(path, cache)
    if input is None and path.suffix.lower() == ".npy":
        input = path.stem
    inputs, targets, notes = {}, {}, []
    for split, (input_name, target_name) in naming.pairs(list(found), path, input, target).items():
        if target_name is None and target is not False:
            notes.append(f'"{input_name}" has no targets, so it is not used.')
            continue
        inputs[split] = found[input_name]()
        require_numbers(inputs[split], "input")
        _require_alike(inputs[split], inputs["train"], "input")
        if target_name is not None:
            targets[split] = found[target_name]()
            _require_alike(targets[split], targets["train"], "target")
            if targets[split].shape[0] != inputs[split].shape[0]:
                raise InputError(
                    f"{inputs[split]} has {inputs[split].shape[0]} rows, but {targets[split]} has "
                    f"{targets[split].shape[0]}; the first dimension must count the samples",
                    option="target",
                )
    return inputs, targets, notes


def require_numbers(stored: Stored, option: str) -> None:
    if stored.dtype.kind not in "biuf":
        raise InputError(f"{stored} holds {stored.dtype}, not real numbers", option=option)


def _require_alike(stored: Stored, train: Stored, option: str) -> None:
    if not stored.shape or 0 in stored.shape:
        raise InputError(f"{stored} has no samples: its shape is {stored.shape}", option=option)
    if stored.shape[1:] != train.shape[1:]:
        fault = f"samples of shape {stored.shape[1:]}, but {train} has {train.shape[1:]}"
    elif option == "input" and model_dtype(stored) != model_dtype(train):
        fault = f"{stored.dtype} values, but {train} has {train.dtype}"
    else:
        return
    raise InputError(f"{stored} has {fault}", option=option)


def model_dtype(stored: Stored) -> str:
    if stored.dtype == np.uint8:
        return "uint8"
    return "int64" if stored.dtype.kind in "iu" else "float32"
