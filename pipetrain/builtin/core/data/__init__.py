"""Data from array files and tables, and generated data for trying things out offline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from pipetrain import Data, Factories, InputError, hookimpl
from pipetrain.builtin.shared import ImageSize, by_name, height_and_width
from pipetrain.toolkit import Count, NonNegative, Seed, Whole, target_form

Classes = Annotated[int, Field(ge=2, le=10_000)]
_MOST_VALUES = 2**30


@hookimpl
def pipetrain_data() -> Factories[Data]:
    return by_name(arrays, random_images, random_table, table)


@hookimpl
def pipetrain_preprocessors() -> dict[str, str]:
    # Runs store these names, so they never change.
    return {
        "arrays": "pipetrain.builtin.core.data.array_preprocess:ArrayPreprocess",
        "array_images": "pipetrain.builtin.core.data.array_preprocess:ArrayImagePreprocess",
        "images": "pipetrain.builtin.shared.image_preprocess:ImagePreprocess",
        "numeric_columns": "pipetrain.builtin.core.data.synthetic:NumericColumns",
        "table": "pipetrain.builtin.core.data.table_preprocess:TablePreprocess",
    }


def random_images(
    *,
    train: Count = 4000,
    valid: Whole = 500,
    test: Whole = 500,
    classes: Classes = 10,
    channels: Literal[1, 3] = 1,
    size: ImageSize = 16,
    noise: NonNegative = 1.5,
    seed: Seed = 0,
) -> Data:
    """Generated images: a pattern for each class, shifted and covered in noise.

    `train`, `valid` and `test` are the numbers of samples in the splits.
    """
    height, width = height_and_width(size)
    sizes = {"train": train, "valid": valid, "test": test}
    _refuse_if_huge((sum(sizes.values()) + classes) * channels * height * width)

    from pipetrain.builtin.core.data import synthetic
    from pipetrain.builtin.shared.image_preprocess import ImagePreprocess

    shape = (channels, height, width)
    return Data(
        **synthetic.images(sizes, shape, classes, noise, seed),
        task="classification",
        classes=[str(label) for label in range(classes)],
        preprocess=ImagePreprocess(shape),
    )


def random_table(
    *,
    task: Literal["classification", "regression"] | None = None,
    train: Count = 4000,
    valid: Whole = 500,
    test: Whole = 500,
    features: Annotated[int, Field(gt=0, le=100_000)] = 10,
    classes: Classes = 3,
    noise: NonNegative = 0.1,
    seed: Seed = 0,
) -> Data:
    """Generated rows x1, x2, ... whose class or value is a noisy, curved function of them.

    `train`, `valid` and `test` are the numbers of samples in the splits. Without a `task`, the loss
    decides.
    """
    import numpy as np

    place, labels = "the generated target", np.arange(classes)
    form = target_form(labels, place, usual="classification", task=task)
    task = "classification" if form == "classes" else "regression"
    sizes = {"train": train, "valid": valid, "test": test}
    outputs = classes if task == "classification" else 1
    _refuse_if_huge(sum(sizes.values()) * (features + outputs))

    from pipetrain.builtin.core.data import synthetic

    return Data(
        **synthetic.table(sizes, features, outputs, noise, seed),
        task=task,
        classes=[str(label) for label in range(classes)] if task == "classification" else None,
        preprocess=synthetic.NumericColumns([f"x{number + 1}" for number in range(features)]),
    )


def arrays(
    *,
    path: Path,
    input: str | None = None,
    target: str | Literal[False] | None = None,
    task: Literal["classification", "regression"] | None = None,
    images: bool | None = None,
    in_memory: bool | None = None,
    cache: Path | None = None,
) -> Data:
    """Arrays with a sample in each row, from a .npz or HDF5 file, or a folder of .npy files.

    Args:
        path: A .npz or HDF5 file, a folder of .npy files, or the inputs' .npy file with the others
            beside it.
        input: The name of the inputs, without any split: "x" covers x_train and valid/x. The
            default is x, input, inputs, image, images, features or data, or else the only array.
        target: The name of the targets, or false for none. The default is y, target, targets, label
            or labels.
        task: By default the loss decides whether the targets are classes or numbers.
        images: Whether the inputs are images. By default, uint8 inputs with 3 or 4 dimensions are.
        in_memory: Whether to load the arrays whole. By default they are loaded up to 2 GiB in all.
        cache: The folder for arrays that are not in memory. The default is the user's cache folder.
    """
    from pipetrain.builtin.core.data.array_datasets import load

    return load(path, input, target, task, images, in_memory, cache)


def table(
    *,
    path: Path,
    target: str,
    task: Literal["classification", "regression"] | None = None,
    standardize: bool | None = None,
    valid: Path | None = None,
    test: Path | None = None,
    columns: Annotated[Sequence[str], Field(min_length=1)] | None = None,
    exclude: Sequence[str] = (),
    categories: Sequence[str] = (),
    max_categories: Annotated[int, Field(gt=0, le=100_000)] = 100,
    name_column: str | None = None,
    missing: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str = "utf-8",
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
    time_format: Literal["h:mm", "m:ss"] | None = None,
) -> Data:
    """Rows of a CSV, TSV, Parquet or xlsx file, from which to predict the column `target`.

    Args:
        path: The file to train on.
        target: The column to predict.
        task: By default the loss decides whether the target holds classes or numbers.
        standardize: Whether the loss gets a number's standardised value. By default it does under
            `mse`, `l1` and `huber`. Metrics and predictions are always in the target's units.
        valid: A file of validation rows, with the same columns in any order.
        test: A file of test rows, likewise.
        columns: The input columns. The default is all but the target.
        exclude: Columns to leave out.
        categories: Columns to read as categories whatever they hold, such as postcodes.
        max_categories: How many of a column's commonest categories get an input.
        name_column: The column that names the rows in predictions and records. It is not an input.
        missing: Further cell texts that mean no value in any column, such as ["-999"].
        sheet: The workbook's sheet to read. The default is the one that has the columns.
        encoding: The encoding of a text file, such as "cp1252" or "utf-16". A UTF-8 BOM overrides
            it.
        decimal: The decimal mark. By default it is worked out from the cells.
        date_format: How dates are written, in strptime's notation, such as "%d/%m/%Y". By default
            the order of day and month is worked out from the cells.
        time_format: What a duration or time such as 1:30 means. Times are read as seconds.
    """
    from pipetrain.builtin.core.data.table_datasets import Roles, load

    files = {"train": path, "valid": valid, "test": test}
    given = {split: file for split, file in files.items() if file is not None}
    roles = Roles(target, task, columns, exclude, categories, name_column, standardize)
    formats = {"encoding": encoding, "decimal": decimal, "date_format": date_format}
    if time_format is not None:  # Checkpoints hold these, and a stored run's have no such key.
        formats["time_format"] = time_format
    return load(given, roles, sheet, {**formats, "missing": list(missing)}, max_categories)


def _refuse_if_huge(values: int) -> None:
    if values > _MOST_VALUES:
        raise InputError(
            f"these sizes come to {values:,} numbers, and at most {_MOST_VALUES:,} are generated; "
            "ask for fewer or smaller samples",
            option="train",
        )
