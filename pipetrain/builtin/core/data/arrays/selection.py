"""Finds the input and the target array of each split by name, and checks that they agree."""

import re
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.core.data.arrays.files import Reader, StoredArray, holds_arrays, list_arrays
from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.toolkit import escape_controls, first_few

_DEFAULT_NAMES = {
    "input": ("x", "input", "inputs", "image", "images", "features", "data"),
    "target": ("y", "target", "targets", "label", "labels"),
}
_MAX_BYTES_READ_WHOLE = 2**28
_SPLIT_WORD = re.compile(rf"(?:^|[-_./ ])({'|'.join(SPLIT_OF)})(?:$|[-_./ ])", re.IGNORECASE)


def find_arrays(
    path: Path, input: str | None, target: str | Literal[False] | None, cache: Path | None
) -> tuple[dict[str, StoredArray], dict[str, StoredArray], list[str]]:
    """Each split's inputs and targets, and notes on the choice."""
    found = list_arrays(path, cache)
    if input is None and path.suffix.lower() == ".npy":
        input = path.stem
    input_names = _by_split(list(found), path, input, "input")
    target_names = {} if target is False else _by_split(list(found), path, target, "target")
    for split in target_names.keys() - input_names.keys():
        fault = f'{path} has "{target_names[split]}", but no {split} inputs'
        raise InputError(fault, option="input")
    inputs, targets, notes = {}, {}, []
    for split, input_name in input_names.items():
        target_name = target_names.get(split)
        if target_name is None and target is not False:
            notes.append(f'"{input_name}" has no targets, so it is not used.')
            continue
        inputs[split] = found[input_name]()
        require_numbers(inputs[split], "input")
        _require_like_train(inputs[split], inputs["train"], "input")
        if target_name is not None:
            targets[split] = found[target_name]()
            _require_like_train(targets[split], targets["train"], "target")
            if targets[split].shape[0] != inputs[split].shape[0]:
                raise InputError(
                    f"{inputs[split]} has {inputs[split].shape[0]} rows, but {targets[split]} has "
                    f"{targets[split].shape[0]}; the first dimension must count the samples",
                    option="target",
                )
    return inputs, targets, notes


class NewSamples:
    """An array for `predict`, which reads it a slice at a time."""

    def __init__(self, stored: StoredArray) -> None:
        self.shape, self.dtype, self._stored = stored.shape, stored.dtype, stored

    @cached_property
    def _read(self) -> Reader:
        stored = self._stored
        return (
            stored.whole().__getitem__
            if stored.nbytes <= _MAX_BYTES_READ_WHOLE
            else stored.reader()
        )

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._read(rows)


def find_new_samples(path: Path, input: str | None, cache: Path | None) -> NewSamples | None:
    """The array named `input`, or else the only one that could be meant. None for other files."""
    if not holds_arrays(path):
        return None
    found = list_arrays(path, cache)
    wanted = _DEFAULT_NAMES["input"] if input is None else [split_and_base(input)[1]]
    names = [name for name in found if name == input]
    names = names or [name for name in found if split_and_base(name)[1] in wanted] or list(found)
    if len(names) != 1:
        raise InputError(
            f"{path} does not show which array is the input; choose one with --set "
            f"data.input=NAME ({first_few(sorted(found), 20) or 'there are none'})"
        )
    stored = found[names[0]]()
    if len(found) > 1:
        print(escape_controls(f"Reading {stored}."), file=sys.stderr)
    return NewSamples(stored)


def split_and_base(name: str) -> tuple[str, str]:
    """Both "X_val" and "valid/x" give ("valid", "x"). A name with no split is of train."""
    match = _SPLIT_WORD.search(name)
    if match is None:
        return "train", name.lower()
    rest = filter(None, [name[: match.start()], name[match.end() :]])
    return SPLIT_OF[match[1].lower()], "_".join(rest).lower()


def _by_split(names: Sequence[str], path: Path, stated: str | None, option: str) -> dict[str, str]:
    parsed = {name: split_and_base(name) for name in names}
    bases = {base for split, base in parsed.values() if split == "train"}
    wanted = _DEFAULT_NAMES[option] if stated is None else [split_and_base(stated)[1]]
    found = [base for base in wanted if base in bases]
    if stated is None and option == "input" and len(bases) == 1:
        found = list(bases)
    if len(found) != 1:
        fault = f'no training array "{stated}"' if stated else f"no one obvious {option} array"
        known = first_few(sorted(names), 20) or "there are none"
        none = ", or to false if there is none" if option == "target" else ""
        raise InputError(
            f"{path} has {fault}; set `{option}` to one of its arrays ({known}){none}",
            option=option,
        )
    chosen: dict[str, str] = {}
    for name, (split, base) in parsed.items():
        if base == found[0] and chosen.setdefault(split, name) != name:
            raise InputError(
                f'in {path}, "{chosen[split]}" and "{name}" would both be the {split} {option}',
                option=option,
            )
    return {split: chosen[split] for split in ("train", "valid", "test") if split in chosen}


def require_numbers(stored: StoredArray, option: str) -> None:
    if stored.dtype.kind not in "biuf":
        raise InputError(f"{stored} holds {stored.dtype}, not real numbers", option=option)


def _require_like_train(stored: StoredArray, train: StoredArray, option: str) -> None:
    if not stored.shape or 0 in stored.shape:
        raise InputError(f"{stored} has no samples: its shape is {stored.shape}", option=option)
    if stored.shape[1:] != train.shape[1:]:
        fault = f"samples of shape {stored.shape[1:]}, but {train} has {train.shape[1:]}"
    elif option == "input" and model_dtype(stored) != model_dtype(train):
        fault = f"{stored.dtype} values, but {train} has {train.dtype}"
    else:
        return
    raise InputError(f"{stored} has {fault}", option=option)


def model_dtype(stored: StoredArray) -> str:
    if stored.dtype == np.uint8:
        return "uint8"
    return "int64" if stored.dtype.kind in "iu" else "float32"
