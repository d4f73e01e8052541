"""Turns a folder of images into datasets that are read a whole batch at a time."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipetrain import Data, InputError
from pipetrain.builtin.shared import similar_class_notes
from pipetrain.builtin.shared.image_decoding import decode
from pipetrain.builtin.shared.image_files import other_format_notes, printable
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
from pipetrain.builtin.shared.sample_fields import saved_again, with_originals
from pipetrain.builtin.vision.data.cache.dataset import CachedImages
from pipetrain.builtin.vision.data.cache.levels import fit_levels
from pipetrain.builtin.vision.data.cache.store import decode_cached
from pipetrain.builtin.vision.data.class_folders.layout import find_layout
from pipetrain.builtin.vision.data.regression_preprocess import MeasuredImagePreprocess
from pipetrain.toolkit import LazyFields, Rule, expected_task, first_few, target_form

_NUMBER = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]+)?")
_MOST_NAMED = 8
_MOST_DAMAGED_NAMED = 20


def load(
    root: Path,
    shape: tuple[int, ...],
    make_preprocess: Callable[[type[ImagePreprocess]], ImagePreprocess],
    cache: Path | None,
    skip_damaged: bool,
    stated_levels: tuple[float, float] | None,
) -> Data:
    root = root.resolve()
    layout = find_layout(root)
    label_of, preprocess = _labels(root, layout.splits, make_preprocess)
    is_measured = isinstance(preprocess, MeasuredImagePreprocess)
    files: list[str] = []
    labels: list[float] = []
    spans = {}
    for split, classes in layout.splits.items():
        start = len(files)
        for name, members in classes.items():
            files += members
            labels += [label_of[name]] * len(members)
        spans[split] = start, len(files)

    keep_depth = Rule.IMAGE_BIT_DEPTH.applies()
    store = decode_cached(
        root, files, shape, cache, lambda it: decode(it, shape, keep_depth), keep_depth
    )
    damaged = {printable(files[position]): why for position, why in store.damaged.items()}
    if damaged and not skip_damaged:
        raise InputError(_about_damage(root, damaged), option="root")

    sound = {
        split: np.setdiff1d(np.arange(*span), list(store.damaged), assume_unique=True)
        for split, span in spans.items()
    }
    entries = {split: store.entries[kept] for split, kept in sound.items()}
    levels, about_levels, after_split = fit_levels(store.pixels.array, entries, stated_levels)
    datasets: dict[str, Any] = {}
    names, repeated = {}, saved_again(entries.values())
    for split, kept in sound.items():
        targets = np.array(labels, np.float32 if is_measured else np.int64)[kept]
        digest = hashlib.sha256(repr((shape, list(label_of))).encode())
        digest.update(entries[split]["content"].tobytes() + targets.tobytes())
        names[split] = [files[at] if files[at].isascii() else printable(files[at]) for at in kept]
        datasets[split] = CachedImages(
            store.pixels,
            entries[split],
            levels,
            torch.from_numpy(targets),
            digest.hexdigest(),
            with_originals(
                LazyFields(partial(_field, names[split])),
                names[split],
                entries[split],
                repeated,
                targets.tolist(),
            ),
        )
    notes = [*layout.notes, *_about_skipped(root, layout.skipped)]
    notes += other_format_notes(layout.skipped) + about_levels + similar_class_notes(label_of)
    if damaged:
        notes.append(
            f"Skipped {len(damaged)} damaged image(s): {first_few(list(damaged), _MOST_NAMED)}."
        )
    preprocess.levels = levels
    return Data(
        **datasets,
        task="regression" if is_measured else "classification",
        classes=None if is_measured else list(label_of),
        sample_names=names,
        preprocess=preprocess,
        notes=notes,
        after_split=after_split,
    )


def _labels(
    root: Path,
    splits: Mapping[str, Mapping[str, Any]],
    make_preprocess: Callable[[type[ImagePreprocess]], ImagePreprocess],
) -> tuple[dict[str, float], ImagePreprocess]:
    """Each folder's target: its class number or, if the loss takes numbers, its own name."""
    names = list(dict.fromkeys(name for folders in splits.values() for name in folders))
    texts = [name for name in names if not _NUMBER.fullmatch(name)]
    are_numbers = not texts and expected_task() == "regression"
    # An error quotes the first.
    distinct = np.array(names, float) if are_numbers else np.array([*dict.fromkeys(texts + names)])
    place = f"{root}, whose folders' names are the targets,"
    form = target_form(distinct, place, usual="classification")
    if form == "classes":
        return {name: at for at, name in enumerate(names)}, make_preprocess(ImagePreprocess)
    preprocess: Any = make_preprocess(MeasuredImagePreprocess)
    preprocess.standardizes = form == "standardized"
    return {name: float(name) for name in names}, preprocess


def _field(files: Sequence[str], name: str) -> list[str]:
    """The one field is "folder": the name of the folder that a file is in, such as a patient's."""
    if name != "folder":
        raise InputError(f'images have no "{name}"; group them by "folder"', option="split.group")
    return [file.split("/")[-2] for file in files]


def _about_damage(root: Path, damaged: Mapping[str, str]) -> str:
    lines = [f"  {name}: {why}" for name, why in damaged.items()]
    if len(lines) > _MOST_DAMAGED_NAMED:
        lines[_MOST_DAMAGED_NAMED:] = [f"  and {len(lines) - _MOST_DAMAGED_NAMED} more"]
    head = (
        f"{len(damaged)} image(s) in {root} cannot be read; remove them, or set skip_damaged = true"
    )
    return "\n".join([head, *lines])


def _about_skipped(root: Path, skipped: Sequence[Path]) -> list[str]:
    """One example of each kind, so that a thousand ._ files cannot hide the one .heic."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for path in skipped:
        name = printable(path.relative_to(root).as_posix()) + "/" * path.is_dir()
        kind = "." if path.name.startswith(".") else name if path.is_dir() else path.suffix.lower()
        counts[kind] += 1
        examples.setdefault(kind, name)
    kinds = [
        examples[kind] + (f" and {count - 1} like it" if count > 1 else "")
        for kind, count in counts.most_common()
    ]
    summary = f"Skipped {len(skipped)} file(s) or folder(s) that are not images of a class"
    return [f"{summary}: {first_few(kinds, _MOST_NAMED)}."] if skipped else []
