"""The built-ins for images, under the namespace `vision`."""

from collections.abc import Callable
from typing import Any

import pipetrain
from pipetrain.builtin.vision import transforms
from pipetrain.builtin.vision.data import dataset, folder
from pipetrain.builtin.vision.models import model, timm
from pipetrain.builtin.vision.reporters import grid

Factories = dict[str, Callable[..., Any]]


@pipetrain.hookimpl
def pipetrain_data() -> Factories:
    return {"dataset": dataset, "folder": folder}


@pipetrain.hookimpl
def pipetrain_transforms() -> Factories:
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
def pipetrain_models() -> Factories:
    return {"model": model, "timm": timm}


@pipetrain.hookimpl
def pipetrain_reporters() -> Factories:
    return {"grid": grid}
