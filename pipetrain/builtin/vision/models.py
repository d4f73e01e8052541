"""torchvision's and timm's classifiers."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from pipetrain import DataInfo, InputError
from pipetrain.builtin.options import Count
from pipetrain.builtin.shapes import image_shape, output_shape

if TYPE_CHECKING:
    from torch import nn


def model(
    data: DataInfo,
    *,
    name: str = "resnet18",
    pretrained: bool | str = False,
    weights: Path | None = None,
    small_images: bool = False,
    outputs: Count | None = None,
) -> nn.Module:
    """One of torchvision's classifiers, fitted to the data's channels and classes.

    `pretrained` is true for torchvision's best weights, or a name such as "IMAGENET1K_V1".
    `weights` is a local file to take them from instead. Either brings its own normalisation.
    `small_images` keeps the first layers from shrinking the image, as is usual for CIFAR.
    """
    if small_images and (pretrained or weights):
        raise InputError(
            "it replaces the first layer, which pretrained weights need; raise the data's `size`",
            option="small_images",
        )

    from pipetrain.builtin.vision import classifiers

    network = classifiers.build(name, image_shape(data), output_shape(data, outputs), small_images)
    if pretrained or weights:
        classifiers.pretrain(network, name, data, pretrained, weights)
    return network


def timm(
    data: DataInfo,
    *,
    name: str,
    pretrained: bool = True,
    weights: Path | None = None,
    outputs: Count | None = None,
) -> nn.Module:
    """One of timm's classifiers, with its weights from the Hugging Face hub and its normalisation.

    `name` is like "resnet18.a1_in1k" or "hf-hub:timm/resnet18.a1_in1k". `weights` is a local file
    to take the weights from instead.
    """
    if find_spec("timm") is None:
        raise InputError("vision.timm needs another package: pip install timm", option="use")

    from pipetrain.builtin.vision.timm_models import build

    return build(name, data, output_shape(data, outputs), pretrained, weights)
