"""Augmentations of whole batches of images, with a separate draw for each image."""

from typing import Annotated, Literal

from pydantic import Field

from pipetrain import DataInfo, InputError, Transform
from pipetrain.builtin.options import ImageSize, Positive, Probability, height_and_width

_Share = Annotated[float, Field(gt=0, le=1)]
_Alpha = Annotated[float, Field(ge=0.01, le=1000)]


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


def resized_crop(
    *, scale: tuple[_Share, _Share] = (0.35, 1.0), ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
) -> Transform:
    """Enlarges a random part of each image to the image's size.

    `scale` bounds the part's share of the area, and `ratio` how much it is stretched.
    """
    for option, (low, high) in (("scale", scale), ("ratio", ratio)):
        if low > high:
            raise InputError(f"the smaller bound comes first: [{high}, {low}]", option=option)

    from pipetrain.builtin.vision.resized_crop import ResizedCrop

    return ResizedCrop(scale, ratio)


def color_jitter(
    *,
    brightness: Probability = 0.2,
    contrast: Probability = 0.2,
    saturation: Probability = 0.2,
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0,
    p: Probability = 1.0,
) -> Transform:
    """Changes the colours of each image with probability `p`.

    Brightness, contrast and saturation are scaled by 1 plus or minus up to their amounts, and the
    hue moves by up to `hue` of a full turn.
    """
    from pipetrain.builtin.vision.color import ColorJitter

    return ColorJitter(brightness, contrast, saturation, hue, p)


def mixup(data: DataInfo, *, alpha: _Alpha = 0.2, p: Probability = 1.0) -> Transform:
    """Blends each sample, with probability `p`, with another of its batch, and their targets too.

    The shares are drawn from Beta(`alpha`, `alpha`).
    """
    from pipetrain.builtin.vision.mixing import MixUp

    return MixUp(data.num_classes, alpha, p)


def cutmix(data: DataInfo, *, alpha: _Alpha = 1.0, p: Probability = 1.0) -> Transform:
    """Pastes into each image, with probability `p`, a patch of another, and mixes their targets.

    The patch's share of the area is drawn from Beta(`alpha`, `alpha`).
    """
    from pipetrain.builtin.vision.mixing import CutMix

    return CutMix(data.num_classes, alpha, p)
