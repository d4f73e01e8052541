"""Turns a folder of images into datasets that are read a whole batch at a time."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain import Data, InputError
from pipetrain.builtin.image_files import about_other_formats, printable
from pipetrain.builtin.vision.image_cache import Array, cached
from pipetrain.builtin.vision.layout import survey

_MOST_NAMED = 8
_MOST_DAMAGED_NAMED = 20


class CachedImages:
    def __init__(self, pixels: Array, slots: Array, targets: Tensor, fingerprint: str) -> None:
        self._pixels, self._slots = pixels, slots
        self.targets, self.fingerprint = targets, fingerprint

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        images, targets = self.get_batch(torch.tensor([index]))
        return images[0], targets[0]

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        # Channels stay last in memory, where torch resizes bytes three times as fast.
        images = torch.from_numpy(self._pixels[self._slots[indices.numpy()]]).permute(0, 3, 1, 2)
        return images, self.targets[indices]


def load(root: Path, shape: tuple[int, ...], cache: Path | None, skip_damaged: bool) -> Data:
    root = root.resolve()
    layout = survey(root)
    label_of = {name: label for label, name in enumerate(layout.splits["train"])}
    files: list[str] = []
    labels: list[int] = []
    spans = {}
    for split, classes in layout.splits.items():
        start = len(files)
        for name, members in classes.items():
            files += members
            labels += [label_of[name]] * len(members)
        spans[split] = start, len(files)

    store = cached(root, files, shape, cache)
    damaged = {printable(files[position]): why for position, why in store.damaged.items()}
    if damaged and not skip_damaged:
        raise InputError(_about_damage(root, damaged), option="root")

    datasets: dict[str, Any] = {}
    names = {}
    for split, span in spans.items():
        kept = np.setdiff1d(np.arange(*span), list(store.damaged), assume_unique=True)
        targets = np.array(labels, np.int64)[kept]
        digest = hashlib.sha256(repr((shape, list(label_of))).encode())
        digest.update(store.contents[kept].tobytes() + targets.tobytes())
        datasets[split] = CachedImages(
            store.pixels, store.slots[kept], torch.from_numpy(targets), digest.hexdigest()
        )
        names[split] = [files[at] if files[at].isascii() else printable(files[at]) for at in kept]
    notes = [*layout.notes, *_about_strays(root, layout.skipped)]
    notes += about_other_formats(layout.skipped)
    if damaged:
        notes.append(f"Skipped {len(damaged)} damaged image(s): {_some(list(damaged))}.")
    return Data(
        **datasets, task="classification", classes=list(label_of), sample_names=names, notes=notes
    )


def _about_damage(root: Path, damaged: Mapping[str, str]) -> str:
    lines = [f"  {name}: {why}" for name, why in damaged.items()]
    if len(lines) > _MOST_DAMAGED_NAMED:
        lines[_MOST_DAMAGED_NAMED:] = [f"  and {len(lines) - _MOST_DAMAGED_NAMED} more"]
    head = (
        f"{len(damaged)} image(s) in {root} cannot be read; remove them, or set skip_damaged = true"
    )
    return "\n".join([head, *lines])


def _about_strays(root: Path, skipped: Sequence[Path]) -> list[str]:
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
    summary = f"Skipped {len(skipped)} file(s) or folder(s) that are no class's images"
    return [f"{summary}: {_some(kinds)}."] if skipped else []


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
