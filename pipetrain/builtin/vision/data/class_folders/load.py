"""Turns a folder of images into datasets that are read a whole batch at a time."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipetrain import Data, InputError
from pipetrain.builtin.shared import similar_class_notes, truncated
from pipetrain.builtin.shared.image_decoding import decode
from pipetrain.builtin.shared.image_files import other_format_notes, printable
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
from pipetrain.builtin.vision.data.cache.dataset import CachedSplits
from pipetrain.builtin.vision.data.cache.store import decode_cached
from pipetrain.builtin.vision.data.class_folders.layout import find_layout
from pipetrain.builtin.vision.data.options import ImageOptions
from pipetrain.builtin.vision.data.regression_preprocess import RegressionImagePreprocess
from pipetrain.toolkit import LazyFields, Rule, expected_task, first_few, target_form

_NUMBER = re.compile(r"[+-]?[0-9]{1,30}(\.[0-9]+)?")
_MAX_IN_A_NOTE, _MAX_IN_AN_ERROR = 8, 20


def load(root: Path, options: ImageOptions, skip_damaged: bool) -> Data:
    root, shape = root.resolve(), options.shape
    layout = find_layout(root)
    label_of, preprocess = _labels(root, layout.splits, options)
    is_regression = isinstance(preprocess, RegressionImagePreprocess)
    files: list[str] = []
    labels: list[float] = []
    positions = {}
    for split, classes in layout.splits.items():
        start = len(files)
        for name, members in classes.items():
            files += members
            labels += [label_of[name]] * len(members)
        positions[split] = np.arange(start, len(files))

    keep_depth = Rule.IMAGE_BIT_DEPTH.applies()
    read = partial(decode, shape=shape, keep_depth=keep_depth)
    store = decode_cached(root, files, shape, options.cache, read, keep_depth)
    damaged = {printable(files[position]): why for position, why in store.damaged.items()}
    if damaged and not skip_damaged:
        lines = truncated([f"{name}: {why}" for name, why in damaged.items()], _MAX_IN_AN_ERROR)
        head = (
            f"{len(damaged)} image(s) in {root} cannot be read; remove them, or set "
            "skip_damaged = true"
        )
        raise InputError("\n  ".join([head, *lines]), option="root")
    for split, chosen in positions.items():
        positions[split] = np.setdiff1d(chosen, list(store.damaged), assume_unique=True)

    cached = CachedSplits(store, files, positions, options.levels)
    preprocess.levels = cached.levels
    datasets: dict[str, Any] = {}
    all_targets = np.array(labels, np.float32 if is_regression else np.int64)
    for split, chosen in positions.items():
        targets = torch.from_numpy(all_targets[chosen])
        fields = LazyFields(partial(_field, cached.names[split]))
        # Different photos may have had the same name in the folders of different classes.
        datasets[split] = cached.dataset(split, targets, list(label_of), fields, targets.tolist())
    notes = [*layout.notes, *_skipped_notes(root, layout.skipped)]
    notes += other_format_notes(layout.skipped) + cached.level_notes + similar_class_notes(label_of)
    if damaged:
        listed = first_few(list(damaged), _MAX_IN_A_NOTE)
        notes.append(f"Skipped {len(damaged)} damaged image(s): {listed}.")
    return Data(
        **datasets,
        task="regression" if is_regression else "classification",
        classes=None if is_regression else list(label_of),
        sample_names=cached.names,
        preprocess=preprocess,
        notes=notes,
        after_split=cached.after_split,
    )


def _labels(
    root: Path, splits: Mapping[str, Mapping[str, Any]], options: ImageOptions
) -> tuple[dict[str, float], ImagePreprocess]:
    """Each folder's target: its class number, or under a regression loss its name as a number."""
    names = list(dict.fromkeys(name for folders in splits.values() for name in folders))
    texts = [name for name in names if not _NUMBER.fullmatch(name)]
    are_numbers = not texts and expected_task() == "regression"
    # Texts come first, since an error about them quotes the first value.
    distinct = np.array(names, float) if are_numbers else np.array([*dict.fromkeys(texts + names)])
    subject = f"{root}, whose folders' names are the targets,"
    form = target_form(distinct, subject, usual="classification")
    if form == "classes":
        return {name: number for number, name in enumerate(names)}, options.build(ImagePreprocess)
    preprocess = options.build(RegressionImagePreprocess)
    preprocess.standardizes = form == "standardized"
    return {name: float(name) for name in names}, preprocess


def _field(files: Sequence[str], name: str) -> list[str]:
    """The only field is "folder", the name of a file's folder, which may be a patient's."""
    if name != "folder":
        raise InputError(f'images have no "{name}"; group them by "folder"', option="split.group")
    return [file.split("/")[-2] for file in files]


def _skipped_notes(root: Path, skipped: Sequence[Path]) -> list[str]:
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
    return [f"{summary}: {first_few(kinds, _MAX_IN_A_NOTE)}."] if skipped else []
