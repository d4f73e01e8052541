"""The built-ins for images, under the namespace `vision`."""

from collections.abc import Callable
from typing import Any

import pipetrain
from pipetrain.builtin.vision import transforms
from pipetrain.builtin.vision.data import dataset
from pipetrain.builtin.vision.models import model

Factories = dict[str, Callable[..., Any]]


@pipetrain.hookimpl
def pipetrain_data() -> Factories:
    return {"dataset": dataset}


@pipetrain.hookimpl
def pipetrain_transforms() -> Factories:
    return {
        "random_crop": transforms.random_crop,
        "flip": transforms.flip,
        "cutout": transforms.cutout,
    }


@pipetrain.hookimpl
def pipetrain_models() -> Factories:
    return {"model": model}
