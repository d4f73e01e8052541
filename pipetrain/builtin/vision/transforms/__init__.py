"""Augmentations of whole batches of images, with a separate draw for each image."""

from typing import Annotated, Literal

from pydantic import Field

from pipetrain import Factories, InputError, RunView, Task, Transform, hookimpl
from pipetrain.builtin.shared import ImageSize, by_name, height_and_width
from pipetrain.toolkit import Positive, Probability

_Fraction = Annotated[float, Field(gt=0, le=1)]
_Alpha = Annotated[float, Field(ge=0.01, le=1000)]
# The alternating flip repeats its pattern after this many samples. A prime, so that no regular
# order of the data lines up with it.
_FLIP_PERIOD = 65_537


@hookimpl
def pipetrain_transforms() -> Factories[Transform]:
    return by_name(random_crop, flip, cutout, resized_crop, color_jitter, mixup, cutmix)


def random_crop(
    run: RunView,
    *,
    padding: Annotated[int, Field(ge=0, le=1024)] = 4,
    padding_mode: Literal["constant", "reflect", "replicate"] = "constant",
) -> Transform:
    """Pads each image, with black by default, and crops it back to its size at a random place."""
    from pipetrain.builtin.vision.transforms.geometric import RandomCrop

    return RandomCrop(run.task, padding, padding_mode)


def flip(
    run: RunView,
    *,
    p: Probability = 0.5,
    direction: Literal["horizontal", "vertical"] = "horizontal",
    alternate: bool = False,
) -> Transform:
    """Mirrors each image with probability `p`.

    Args:
        alternate: Mirrors each image in every other epoch instead, so that a short run sees it both
            ways. A stream cannot do that.
    """
    if alternate and p != 0.5:
        raise InputError(
            "alternating flips always mirror half of the images; remove `p`", option="p"
        )

    import torch

    from pipetrain.builtin.vision.transforms.geometric import AlternatingFlip, Flip

    dimension = 3 if direction == "horizontal" else 2
    if not alternate:
        return Flip(run.task, p, dimension)
    coins = torch.rand(2, _FLIP_PERIOD, generator=torch.Generator().manual_seed(run.seed))
    return AlternatingFlip(run.task, dimension, coins[dimension - 2] < 0.5)


def cutout(*, size: ImageSize = 8, p: Probability = 1.0) -> Transform:
    """Blacks out a patch of each image with probability `p`. The patch may overhang the edge."""
    from pipetrain.builtin.vision.transforms.geometric import Cutout

    return Cutout(*height_and_width(size), p)


def resized_crop(
    run: RunView,
    *,
    scale: tuple[_Fraction, _Fraction] = (0.35, 1.0),
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3),
) -> Transform:
    """Enlarges a random part of each image to the image's size.

    Args:
        scale: The smallest and largest fraction of the image's area that the part may have.
        ratio: The bounds of the part's aspect ratio, relative to the image's own.
    """
    for option, (low, high) in (("scale", scale), ("ratio", ratio)):
        if low > high:
            raise InputError(f"the smaller bound comes first: [{high}, {low}]", option=option)

    from pipetrain.builtin.vision.transforms.geometric import ResizedCrop

    return ResizedCrop(run.task, scale, ratio)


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
    from pipetrain.builtin.vision.transforms.color import ColorJitter

    return ColorJitter(brightness, contrast, saturation, hue, p)


def mixup(run: RunView, *, alpha: _Alpha = 0.2, p: Probability = 1.0) -> Transform:
    """Blends each sample, with probability `p`, with another of its batch, and their targets too.

    The mixing weights are drawn from Beta(`alpha`, `alpha`).
    """
    from pipetrain.builtin.vision.transforms.mixup_and_cutmix import MixUp

    return MixUp(_task_for_mixing(run), alpha, p)


def cutmix(run: RunView, *, alpha: _Alpha = 1.0, p: Probability = 1.0) -> Transform:
    """Pastes into each image, with probability `p`, a patch of another, and mixes their targets.

    The patch's fraction of the area is drawn from Beta(`alpha`, `alpha`).
    """
    from pipetrain.builtin.vision.transforms.mixup_and_cutmix import CutMix

    return CutMix(_task_for_mixing(run), alpha, p)


def _task_for_mixing(run: RunView) -> Task:
    if not run.task.moves_target:
        len(run.data.classes)  # Counts the classes before workers start, so that none has to.
    return run.task
