"""Augmentations of whole batches of images, with a separate draw for each image."""

from typing import Annotated, Literal

from pydantic import Field

from pipetrain import Transform
from pipetrain.builtin.options import ImageSize, Probability, height_and_width


def random_crop(
    *,
    padding: Annotated[int, Field(ge=0, le=1024)] = 4,
    padding_mode: Literal["constant", "reflect", "replicate"] = "constant",
) -> Transform:
    """Pads each image, with black by default, and crops it back to its size at a random place."""
    from pipetrain.builtin.vision.augment import RandomCrop

    return RandomCrop(padding, padding_mode)


def flip(
    *, p: Probability = 0.5, direction: Literal["horizontal", "vertical"] = "horizontal"
) -> Transform:
    """Mirrors each image with probability `p`."""
    from pipetrain.builtin.vision.augment import Flip

    return Flip(p, dimension=3 if direction == "horizontal" else 2)


def cutout(*, size: ImageSize = 8, p: Probability = 1.0) -> Transform:
    """Blacks out a patch of each image with probability `p`. The patch may overhang the edge."""
    from pipetrain.builtin.vision.augment import Cutout

    return Cutout(*height_and_width(size), p)
