"""Which array is the input and which the target of each split, going by their names."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from pipetrain import InputError
from pipetrain.builtin.splits import SPLIT_OF

_USUAL = {
    "input": ("x", "input", "inputs", "image", "images", "features", "data"),
    "target": ("y", "target", "targets", "label", "labels"),
}
_SPLIT_WORD = re.compile(rf"(?:^|[-_./ ])({'|'.join(SPLIT_OF)})(?:$|[-_./ ])", re.IGNORECASE)
_MOST_LISTED = 20


def split_and_base(name: str) -> tuple[str, str]:
    """Both "X_val" and "valid/x" give ("valid", "x"). A name with no split is of train."""
    match = _SPLIT_WORD.search(name)
    if match is None:
        return "train", name.lower()
    rest = filter(None, [name[: match.start()], name[match.end() :]])
    return SPLIT_OF[match[1].lower()], "_".join(rest).lower()


def pairs(
    names: Sequence[str], path: Path, input: str | None, target: str | Literal[False] | None
) -> dict[str, tuple[str, str | None]]:
    """For each split, the names of its input and its target."""
    inputs = _by_split(names, path, input, "input")
    if target is False:
        return {split: (name, None) for split, name in inputs.items()}
    targets = _by_split(names, path, target, "target")
    for split in targets.keys() - inputs.keys():
        raise InputError(f'{path} has "{targets[split]}", but no {split} inputs', option="input")
    return {split: (name, targets.get(split)) for split, name in inputs.items()}


def _by_split(names: Sequence[str], path: Path, stated: str | None, option: str) -> dict[str, str]:
    parsed = {name: split_and_base(name) for name in names}
    bases = {base for split, base in parsed.values() if split == "train"}
    wanted = _USUAL[option] if stated is None else [split_and_base(stated)[1]]
    found = [base for base in wanted if base in bases]
    if stated is None and option == "input" and len(bases) == 1:
        found = list(bases)
    if len(found) != 1:
        fault = f'no training array "{stated}"' if stated else f"no one obvious {option} array"
        none = ", or to false if there is none" if option == "target" else ""
        raise InputError(
            f"{path} has {fault}; set `{option}` to one of its arrays ({_some(names)}){none}",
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


def _some(names: Iterable[str]) -> str:
    listed = sorted(names) or ["there are none"]
    return ", ".join(listed[:_MOST_LISTED]) + (", ..." if len(listed) > _MOST_LISTED else "")
