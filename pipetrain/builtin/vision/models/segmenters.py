"""Builds a network of segmentation_models.pytorch for the data, with that library's keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn
from torch.nn import functional

from pipetrain import DataInfo, InputError
from pipetrain.builtin.shared import image_shape
from pipetrain.builtin.vision.models.timm_models import build_encoder
from pipetrain.toolkit import adopt_normalization

_STRIDE = 32


def build(
    data: DataInfo,
    architecture: str,
    encoder: str,
    pretrained: bool,
    weights: Path | None,
    outputs: int,
    options: Mapping[str, Any],
) -> nn.Module:
    pretrained_encoder: Any = build_encoder(data, encoder, pretrained, weights)

    class Segmenter(smp.MODEL_ARCHITECTURES_MAPPING[architecture]):  # type: ignore[misc]
        """Takes images of any size, where the library wants multiples of 32."""

        def forward(self, images: Tensor) -> Tensor:
            height, width = images.shape[2:]
            images = images if images.is_floating_point() else images / 255
            padded = functional.pad(images, [0, -width % _STRIDE, 0, -height % _STRIDE])
            scores: Tensor = super().forward(padded)
            if scores.shape[2:] != padded.shape[2:]:  # As with a shallow encoder.
                scores = functional.interpolate(scores, padded.shape[2:], mode="bilinear")
            # Each loss and metric would otherwise make its own copy with the classes first.
            return scores[:, :, :height, :width].contiguous()

    shape = image_shape(data)
    try:
        model: Any = Segmenter(
            encoder_name=f"tu-{encoder}",
            encoder_weights=None,
            in_channels=shape[0],
            classes=outputs,
            **options,
        )
        with torch.no_grad():
            model.eval()(torch.zeros(1, *shape))
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{architecture} cannot be built on {encoder}: {error}") from error
    # A shallower encoder has only the first of the layers.
    state, backbone = pretrained_encoder.state_dict(), model.encoder.model
    backbone.load_state_dict({key: state[key] for key in backbone.state_dict()})
    if pretrained or weights is not None:
        config = pretrained_encoder.pretrained_cfg
        adopt_normalization(model, data, config["mean"], config["std"])
    return model.to(memory_format=torch.channels_last).train()  # type: ignore[no-any-return]
