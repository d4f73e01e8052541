"""The data factories: torchvision's classification sets, and folders of images."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pipetrain import Data, InputError
from pipetrain.builtin.options import Finite, ImageSize, Positive, height_and_width
from pipetrain.builtin.vision.catalogue import Name

_Moment = float | list[float] | None


def dataset(
    *,
    name: Name,
    root: Path = Path("data"),
    download: bool = False,
    variant: Literal["balanced", "byclass", "bymerge", "digits", "letters", "mnist"] | None = None,
    size: ImageSize | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """One of torchvision's classification sets, normalised by its training split's statistics.

    `size` is by default the set's own, or 224 for sets of image files. `variant` is for EMNIST.
    `mean` and `std` are on the scale 0..1, which is what `normalize = false` leaves.
    """
    if variant is not None and name != "EMNIST":
        raise InputError(f"{name} has no variants; EMNIST alone does", option="variant")
    mean, std = _stated(normalize, mean, std)

    from pipetrain.builtin.images import ImagePreprocess
    from pipetrain.builtin.vision.sets import load

    arguments = {"split": variant or "balanced"} if name == "EMNIST" else {}
    sides = None if size is None else height_and_width(size)
    splits, classes, shape = load(name, root, download, sides, arguments)
    preprocess = ImagePreprocess(
        shape, _for_each_channel(mean, shape[0], "mean"), _for_each_channel(std, shape[0], "std")
    )
    return Data(**splits, task="classification", classes=classes, preprocess=preprocess)


def folder(
    *,
    root: Path,
    size: ImageSize = 224,
    grayscale: bool = False,
    skip_damaged: bool = False,
    cache: Path | None = None,
    normalize: bool = True,
    mean: Finite | list[Finite] | None = None,
    std: Positive | list[Positive] | None = None,
) -> Data:
    """A folder of images for each class, with or without train, valid and test folders above them.

    Each image is decoded once, at `size`, into `cache` (by default the user's cache folder).
    `mean` and `std` are by default a pretrained model's own, or else the training split's.
    """
    mean, std = _stated(normalize, mean, std)

    from pipetrain.builtin.images import ImagePreprocess
    from pipetrain.builtin.vision.folders import load

    shape = (1 if grayscale else 3, *height_and_width(size))
    preprocess = ImagePreprocess(
        shape, _for_each_channel(mean, shape[0], "mean"), _for_each_channel(std, shape[0], "std")
    )
    return replace(load(root, shape, cache, skip_damaged), preprocess=preprocess)


def _stated(normalize: bool, mean: _Moment, std: _Moment) -> tuple[_Moment, _Moment]:
    if normalize:
        return mean, std
    if mean is not None or std is not None:
        raise InputError("`mean` and `std` need normalize = true", option="normalize")
    return 0.0, 1.0


def _for_each_channel(value: _Moment, channels: int, option: str) -> Sequence[float]:
    if value is None:
        return ()
    if not isinstance(value, list):
        return [value] * channels
    if len(value) != channels:
        raise InputError(f"{len(value)} values for images of {channels} channel(s)", option=option)
    return value
