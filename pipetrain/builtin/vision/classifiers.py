"""Fits a torchvision classifier to the data. Its state dict keeps torchvision's own keys."""

import difflib
import math
from functools import partial
from typing import Any, TypeVar

import torch
import torchvision
from torch import Tensor, nn

from pipetrain import InputError

Layer = TypeVar("Layer", bound=nn.Module)


def build(
    name: str, image_shape: tuple[int, int, int], output_shape: tuple[int, ...], small_images: bool
) -> nn.Module:
    name = _known(name)
    channels, height, width = image_shape
    if small_images and name.startswith(("vit", "maxvit")):
        raise InputError(f"{name} has no stem for small images", option="small_images")
    try:
        model: nn.Module = torchvision.models.get_model(
            name, num_classes=math.prod(output_shape), **_arguments(name, height, width)
        )
        _fit_stem(model, channels, small_images)
        with torch.no_grad():
            model.eval()(torch.zeros(1, *image_shape))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{name} cannot take the data's {height}x{width} images: {error}", option="name"
        ) from error
    model.register_forward_pre_hook(_scale_bytes)
    if len(output_shape) != 1:
        model.register_forward_hook(partial(_reshape, output_shape))
    return model.train()


def _known(name: str) -> str:
    names = torchvision.models.list_models(torchvision.models)
    if name.lower() not in names:
        closest = ", ".join(difflib.get_close_matches(name.lower(), names, cutoff=0))
        raise InputError(
            f'torchvision has no classifier "{name}"; the closest are {closest}', option="name"
        )
    return name.lower()


def _arguments(name: str, height: int, width: int) -> dict[str, Any]:
    if name in ("googlenet", "inception_v3"):
        return {"aux_logits": False, "init_weights": True}
    if name.startswith("vit"):
        return {"image_size": height}
    if name.startswith("maxvit"):
        return {"input_size": (height, width)}
    return {}


def _fit_stem(model: nn.Module, channels: int, small_images: bool) -> None:
    path, old = _layers(model, nn.Conv2d)[0]
    if channels == old.in_channels and not small_images:
        return
    geometry: Any = (3, 1, 1) if small_images else (old.kernel_size, old.stride, old.padding)
    kernel, stride, padding = geometry
    stem = nn.Conv2d(channels, old.out_channels, kernel, stride, padding, bias=old.bias is not None)
    model.set_submodule(path, stem)
    # A stem that strides is followed by pooling, which shrinks the image again.
    if small_images and old.stride != (1, 1):
        for path, _ in _layers(model, nn.MaxPool2d)[:1]:
            model.set_submodule(path, nn.Identity())


def _layers(model: nn.Module, kind: type[Layer]) -> list[tuple[str, Layer]]:
    return [(path, layer) for path, layer in model.named_modules() if isinstance(layer, kind)]


def _scale_bytes(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    return inputs[0] / 255 if inputs[0].dtype == torch.uint8 else None


def _reshape(shape: tuple[int, ...], model: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.reshape(-1, *shape)
