"""The built-ins for images, under the namespace `vision`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pipetrain
from pipetrain.builtin.vision import transforms
from pipetrain.builtin.vision.data import dataset, folder
from pipetrain.builtin.vision.models import model, timm
from pipetrain.builtin.vision.reporters import grid

if TYPE_CHECKING:
    from torch import nn


@pipetrain.hookimpl
def pipetrain_data() -> pipetrain.Factories[pipetrain.Data]:
    return {"dataset": dataset, "folder": folder}


@pipetrain.hookimpl
def pipetrain_transforms() -> pipetrain.Factories[pipetrain.Transform]:
    return {
        "random_crop": transforms.random_crop,
        "flip": transforms.flip,
        "cutout": transforms.cutout,
        "resized_crop": transforms.resized_crop,
        "color_jitter": transforms.color_jitter,
        "mixup": transforms.mixup,
        "cutmix": transforms.cutmix,
    }


@pipetrain.hookimpl
def pipetrain_models() -> pipetrain.Factories[nn.Module]:
    return {"model": model, "timm": timm}


@pipetrain.hookimpl
def pipetrain_reporters() -> pipetrain.Factories[pipetrain.Reporter]:
    return {"grid": grid}
