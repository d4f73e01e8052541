"""What `pipetrain init` writes for tables and arrays. A docstring becomes the file's header."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipetrain import Data, Factories, InputError, hookimpl
from pipetrain.builtin.core.data.arrays import arrays as load_arrays
from pipetrain.builtin.core.data.table import table as load_table
from pipetrain.builtin.shared import by_name
from pipetrain.builtin.shared.starter_tables import (
    Score,
    Tables,
    is_table,
    needs_target,
    supervised,
)
from pipetrain.toolkit import escape_controls, starter_split

# Each member of the ensemble embeds each number, so a wider table's batch takes gigabytes.
_WIDEST_FOR_TABM = 500


@hookimpl
def pipetrain_starters() -> Factories[Tables | None]:
    return by_name(arrays, table)


def table(path: Path | None, target: str | None, options: Mapping[str, Any]) -> Tables | None:
    """Predicts one column of a CSV, Parquet or xlsx file from the others.

    Under [data], `exclude` the columns that will not be known when you predict. If several rows
    are of one person or thing, its column must be the `group` under [split].
    """
    data: Tables = {"use": "table", "path": path or Path("rows.csv"), "target": target or "label"}
    if path is None:
        return supervised(data | dict(options), {"use": "tabm"})
    # A .txt file is prose, unless it has a column to predict.
    if not is_table(path) and not (target and path.suffix.lower() == ".txt" and path.is_file()):
        return None
    if target is None:
        raise needs_target(path)
    loaded, needed_options = _read_table(path, target, options)
    data |= needed_options
    labels = None if loaded.classes is None else loaded.train.tensors[1]
    split = _split(loaded, labels)
    # Every held-out row has an id that training never saw, so it is no use as an input.
    if (group := split.get("group")) and loaded.train.tensors[0].shape[1] > 1:
        data["exclude"] = list(dict.fromkeys([*data.get("exclude", ()), group]))
    # A small table needs small batches, or its epochs have too few steps.
    batch_size = min(max(len(loaded.train) // 256 * 8, 8), 256)
    score: Score = "mae" if loaded.task == "regression" else "accuracy"
    model = "tabm" if loaded.train.tensors[0].shape[1] <= _WIDEST_FOR_TABM else "mlp"
    tables = supervised(data, {"use": model}, score, split, batch_size=batch_size)
    return tables | {"priority": 1}  # A .txt file with such a column is no prose.


def _read_table(path: Path, target: str, options: Mapping[str, Any]) -> tuple[Data, Tables]:
    """The table, and the options that it takes to read it."""
    from pipetrain.builtin.core.data.table.mixed_columns import mixed_column_options

    try:
        return load_table(path=path, target=target, **options), dict(options)
    except InputError:
        added, remarks = mixed_column_options(path, target, options)
        if not added:
            raise
    options = {**options, **added}
    loaded = load_table(path=path, target=target, **options)
    for remark in remarks:
        logging.getLogger(__name__).warning(escape_controls(remark))
    return loaded, {"#": "\n".join(remarks), **options}


def arrays(path: Path | None, target: str | None) -> Tables | None:
    """Predicts one array from another, in a .npz or HDF5 file or a folder of .npy files."""
    data: Tables = {"use": "arrays", "path": path or Path("arrays.npz")}
    if target is not None:
        data["target"] = target
    if path is None:
        return supervised(data, {"use": "mlp"})
    is_file_of_arrays = path.suffix.lower() in (".npy", ".npz", ".h5", ".hdf5")
    if not is_file_of_arrays and not any([*path.glob("*.npy"), *path.glob("train*/*.npy")]):
        return None

    from pipetrain.builtin.core.data.arrays.selection import find_arrays
    from pipetrain.builtin.shared.image_preprocess import ImagePreprocess

    loaded = load_arrays(path=path, target=target, in_memory=False)
    model = "cnn" if isinstance(loaded.preprocess, ImagePreprocess) else "mlp"
    stored = find_arrays(path.absolute(), None, target, None)[1].get("train")
    if stored is None:
        raise InputError(f"{path} has no array to predict; name one with --target NAME")
    targets = stored.whole()
    score = _default_score(targets)
    labels = targets if score == "accuracy" and targets.size == len(targets) else None
    if score == "mae" and loaded.task != "regression":
        data["task"] = "regression"
    return supervised(data, {"use": model}, score, _split(loaded, labels))


def _split(data: Data, labels: Any) -> Tables:
    held_out = [rows.sample_fields for rows in (data.valid, data.test) if rows is not None]
    return starter_split(data.train.sample_fields, labels, held_out)


def _default_score(targets: Any) -> Score:
    import pandas as pd

    from pipetrain.builtin.shared.table_targets import mostly_distinct

    kind = targets.dtype.kind
    if targets.size == len(targets):
        is_continuous = kind in "iu" and mostly_distinct(pd.Series(targets.reshape(-1)))
        return "mae" if kind == "f" or is_continuous else "accuracy"
    if not ((targets == 0) | (targets == 1)).all():
        return "mae"
    # cross_entropy takes one-hot rows only as floats.
    is_one_hot = kind == "f" and targets.ndim == 2 and (targets.sum(1) == 1).all()
    return "accuracy" if is_one_hot else "f1"
