"""torchvision's classifiers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipetrain import DataInfo
from pipetrain.builtin.options import Count
from pipetrain.builtin.shapes import image_shape, output_shape

if TYPE_CHECKING:
    from torch import nn


def model(
    data: DataInfo,
    *,
    name: str = "resnet18",
    small_images: bool = False,
    outputs: Count | None = None,
) -> nn.Module:
    """One of torchvision's classifiers, fitted to the data's channels and classes.

    `small_images` keeps the first layers from shrinking the image, as is usual for CIFAR.
    """
    from pipetrain.builtin.vision.classifiers import build

    return build(name, image_shape(data), output_shape(data, outputs), small_images)
