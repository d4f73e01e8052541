"""What `pipetrain init` writes for tables and arrays. A docstring becomes the file's header."""

from pathlib import Path

from pipetrain import Factories, hookimpl
from pipetrain.builtin.core import data as sources
from pipetrain.builtin.shared import by_name
from pipetrain.builtin.shared.starter_tables import Tables, is_table, needs_target, supervised


@hookimpl
def pipetrain_starters() -> Factories[Tables | None]:
    return by_name(arrays, table)


def table(path: Path | None, target: str | None) -> Tables | None:
    """Predicts one column of a CSV, Parquet or xlsx file from the others.

    Under [data], `exclude` the columns that will not be known when you predict. If several rows
    are of one person or thing, name its column as `group` under [split].
    """
    is_regression, batch_size = False, 32
    if path is not None:
        if not is_table(path):
            return None
        if target is None:
            raise needs_target(path)
        found = sources.table(path=path, target=target)
        is_regression = found.task == "regression"
        # A small table needs small batches, or its epochs have too few steps.
        batch_size = min(max(len(found.train) // 256 * 8, 8), 256)
    data = {"use": "table", "path": path or Path("rows.csv"), "target": target or "label"}
    return supervised(data, {"use": "tabm"}, is_regression, batch_size=batch_size)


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

    from pipetrain.builtin.shared.image_preprocess import ImagePreprocess

    found = sources.arrays(path=path, target=target, in_memory=False)
    model = "cnn" if isinstance(found.preprocess, ImagePreprocess) else "mlp"
    return supervised(data, {"use": model}, found.task == "regression")
