"""A quick network for small images, torchvision's and timm's classifiers, and segmenters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from pipetrain import DataInfo, Factories, InputError, RunView, hookimpl
from pipetrain.builtin.shared import by_name, image_shape, output_shape
from pipetrain.toolkit import Count, check_widths, weights_from_checkpoint

if TYPE_CHECKING:
    from torch import nn

_Block = Annotated[Sequence[Count], Field(min_length=1)]
_Architecture = Literal[
    "unet", "unetplusplus", "fpn", "linknet", "deeplabv3", "deeplabv3plus", "manet", "pan",
    "pspnet", "segformer", "upernet",
]  # fmt: skip
_WHITENING_SAMPLE_VALUES = 2_000_000


@hookimpl
def pipetrain_models() -> Factories[nn.Module]:
    return by_name(fast_cnn, model, segmenter, timm)


def fast_cnn(
    run: RunView, *, blocks: Sequence[_Block] = ((32,), (64, 96, 96)), outputs: Count | None = None
) -> nn.Module:
    """A network that learns small images in a few epochs, above all with `muon`.

    Its first layer is fixed, and whitens the training images' patches. Each block then halves the
    image, and lists the channels of its convolutions.
    """
    shape = image_shape(run.data)
    if min(shape[1:]) < 2:
        raise InputError(f"this model takes images of 2 by 2 pixels or more, not {shape[1:]}")
    widths = [width for block in blocks for width in block]
    check_widths([shape[0], *widths], times=9, option="blocks")

    from pipetrain.builtin.vision.models.whitened_cnn import FastCNN

    network = FastCNN(shape, output_shape(run.data, outputs), blocks)
    count = max(_WHITENING_SAMPLE_VALUES // math.prod(shape), 16)
    if not weights_from_checkpoint() and (batch := run.training_samples(count)):
        network.whitening.fit(batch.input)
    return network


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

    Args:
        name: The architecture, as torchvision names it.
        pretrained: True for torchvision's best weights, or a version such as "IMAGENET1K_V1". They
            bring their own normalisation.
        weights: A local file to take those weights from instead.
        small_images: Keeps the first layers from shrinking the image, as is usual for CIFAR.
        outputs: The number of outputs. The default is what the data and the task need.
    """
    if small_images and (pretrained or weights):
        raise InputError(
            "it replaces the first layer, which pretrained weights need; raise the data's `size`",
            option="small_images",
        )

    from pipetrain.builtin.vision.models import torchvision_models

    network = torchvision_models.build(
        name, image_shape(data), output_shape(data, outputs), small_images
    )
    if pretrained or weights:
        torchvision_models.pretrain(network, name, data, pretrained, weights)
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

    Args:
        name: Such as "resnet18.a1_in1k" or "hf-hub:timm/resnet18.a1_in1k".
        weights: A local file to take the weights from instead.
    """
    if find_spec("timm") is None:
        raise InputError("vision.timm needs another package: pip install timm", option="use")

    from pipetrain.builtin.vision.models.timm_models import build

    return build(name, data, output_shape(data, outputs), pretrained, weights)


def segmenter(
    data: DataInfo,
    *,
    architecture: _Architecture = "unet",
    encoder: str = "resnet18.a1_in1k",
    pretrained: bool = True,
    weights: Path | None = None,
    outputs: Count | None = None,
    options: dict[str, Any] | None = None,
) -> nn.Module:
    """Scores for each pixel, from segmentation_models.pytorch on one of timm's encoders.

    Args:
        encoder: The name of one of timm's models.
        pretrained: Whether the encoder starts from its weights on the Hugging Face hub.
        weights: A local file to take the encoder's weights from instead.
        options: Further arguments for the architecture's class, such as { decoder_channels = [128,
            64, 32, 16, 16] }.
    """
    if not all(map(find_spec, ("timm", "segmentation_models_pytorch"))):
        raise InputError(
            "vision.segmenter needs more packages: pip install timm segmentation-models-pytorch",
            option="use",
        )
    if outputs is None and data.task == "classification":
        outputs = data.output_size
    elif outputs is None:
        target = data.target_shape or ()
        outputs = target[0] if len(target) > 2 else 1

    from pipetrain.builtin.vision.models.segmenters import build

    return build(data, architecture, encoder, pretrained, weights, outputs, options or {})
