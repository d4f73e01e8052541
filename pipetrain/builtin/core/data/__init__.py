"""Data from array files and tables, and generated data for trying things out offline."""

from typing import Annotated, Literal

from pydantic import Field

from pipetrain import Data, Factories, InputError, hookimpl
from pipetrain.builtin.core.data import arrays, table
from pipetrain.builtin.shared import ImageSize, by_name, height_and_width
from pipetrain.toolkit import Count, NonNegative, Seed, Whole, target_form

Classes = Annotated[int, Field(ge=2, le=10_000)]
_MAX_VALUES = 2**30


@hookimpl
def pipetrain_data() -> Factories[Data]:
    return by_name(arrays.arrays, random_images, random_table, table.table)


@hookimpl
def pipetrain_preprocessors() -> dict[str, str]:
    # Runs store these names, so they never change.
    return {
        "arrays": "pipetrain.builtin.core.data.arrays.preprocess:ArrayPreprocess",
        "array_images": "pipetrain.builtin.core.data.arrays.preprocess:ArrayImagePreprocess",
        "images": "pipetrain.builtin.shared.image_preprocess:ImagePreprocess",
        "numeric_columns": "pipetrain.builtin.core.data.synthetic:NumericColumns",
        "table": "pipetrain.builtin.core.data.table.preprocess:TablePreprocess",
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


for _factory in (random_images, random_table, table.table):
    vars(_factory).update(has_valid_split=lambda options: bool(options.get("valid")))


def _refuse_if_huge(values: int) -> None:
    if values > _MAX_VALUES:
        raise InputError(
            f"these sizes come to {values:,} numbers, and at most {_MAX_VALUES:,} are generated; "
            "ask for fewer or smaller samples",
            option="train",
        )
