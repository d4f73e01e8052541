"""Generated data, for trying things out offline."""

from typing import Annotated, Literal

from pydantic import Field

from pipetrain import Data, InputError
from pipetrain.builtin.options import Count, ImageSize, NonNegative, Seed, Whole, height_and_width

Classes = Annotated[int, Field(ge=2, le=10_000)]
_MOST_VALUES = 2**30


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
    """Generated images: a pattern for each class, shifted and covered in noise."""
    height, width = height_and_width(size)
    sizes = {"train": train, "valid": valid, "test": test}
    _refuse_if_huge((sum(sizes.values()) + classes) * channels * height * width)

    from pipetrain.builtin.core import generate
    from pipetrain.builtin.images import ImagePreprocess

    shape = (channels, height, width)
    return Data(
        **generate.images(sizes, shape, classes, noise, seed),
        task="classification",
        classes=[str(label) for label in range(classes)],
        preprocess=ImagePreprocess(shape),
    )


def random_table(
    *,
    task: Literal["classification", "regression"] = "classification",
    train: Count = 4000,
    valid: Whole = 500,
    test: Whole = 500,
    features: Annotated[int, Field(gt=0, le=100_000)] = 10,
    classes: Classes = 3,
    noise: NonNegative = 0.1,
    seed: Seed = 0,
) -> Data:
    """Generated rows x1, x2, ... whose class or value is a noisy, curved function of them."""
    sizes = {"train": train, "valid": valid, "test": test}
    outputs = classes if task == "classification" else 1
    _refuse_if_huge(sum(sizes.values()) * (features + outputs))

    from pipetrain.builtin.core import generate
    from pipetrain.builtin.core.table_rows import NumericColumns

    return Data(
        **generate.table(sizes, features, outputs, noise, seed),
        task=task,
        classes=[str(label) for label in range(classes)] if task == "classification" else None,
        preprocess=NumericColumns([f"x{number + 1}" for number in range(features)]),
    )


def _refuse_if_huge(values: int) -> None:
    if values > _MOST_VALUES:
        raise InputError(
            f"these sizes come to {values:,} numbers, and at most {_MOST_VALUES:,} are generated; "
            "ask for fewer or smaller samples",
            option="train",
        )
