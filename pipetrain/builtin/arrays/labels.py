"""One label map, from train, for labels that are integers, booleans or text."""

from collections.abc import Mapping

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.arrays.choosing import require_numbers
from pipetrain.builtin.arrays.files import Array, Stored

_MOST_CLASSES = 100_000


def encode(targets: Mapping[str, Stored]) -> tuple[list[str], dict[str, Array]]:
    """The classes, which are train's labels in order, and each split's positions among them."""
    values = {split: _label_values(stored) for split, stored in targets.items()}
    known = np.unique(values["train"])
    if len(known) > _MOST_CLASSES:
        raise InputError(
            f"{targets['train']} has {len(known):,} different labels, and the limit is "
            f'{_MOST_CLASSES:,}; for amounts, set task = "regression"',
            option="task",
        )
    classes = [str(label) for label in known.tolist()]
    encoded = {}
    for split, labels in values.items():
        positions = known.searchsorted(labels).clip(max=len(known) - 1)
        for row in np.flatnonzero(known[positions] != labels)[:1]:
            raise InputError(
                f"{targets[split]} has the label {labels[row].item()!r} in row {row} (counting "
                'from 0), and train has none like it; for amounts, set task = "regression"',
                option="target",
            )
        encoded[split] = positions
    return classes, encoded


def _label_values(stored: Stored) -> Array:
    values = stored.whole().reshape(-1)
    if values.dtype.kind in "SO" and all(isinstance(each, bytes) for each in values):
        return np.array([each.decode(errors="backslashreplace") for each in values])
    if values.dtype.kind != "U":
        require_numbers(stored, "target")
    if values.dtype.kind != "f":
        return values
    for row in np.flatnonzero(~np.isfinite(values) | (values != values.round()))[:1]:
        raise InputError(
            f"{stored} has {values[row]} in row {row} (counting from 0), which is no class",
            option="task",
        )
    return values.astype(np.int64)
