"""Fits a torchvision classifier to the data. Its state dict keeps torchvision's own keys."""

import difflib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.vision_transformer import interpolate_embeddings

from pipetrain import DataInfo, InputError
from pipetrain.builtin.shared import image_shape
from pipetrain.builtin.vision.models import pretrained_weights
from pipetrain.toolkit import adopt_normalization

Layer = TypeVar("Layer", bound=nn.Module)
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


def build(
    name: str, input_shape: tuple[int, int, int], output_shape: tuple[int, ...], small_images: bool
) -> nn.Module:
    name = _checked_name(name)
    channels, height, width = input_shape
    if small_images and name.startswith(("vit", "maxvit")):
        raise InputError(f"{name} has no stem for small images", option="small_images")
    with explain_size_errors(name, input_shape):
        model: nn.Module = torchvision.models.get_model(
            name, num_classes=math.prod(output_shape), **_arguments(name, height, width)
        )
        _fit_stem(model, channels, small_images)
    return finish(model, name, input_shape, output_shape)


@contextmanager
def explain_size_errors(name: str, input_shape: tuple[int, int, int]) -> Iterator[None]:
    _, height, width = input_shape
    try:
        yield
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{name} cannot take the data's {height}x{width} images: {error}", option="name"
        ) from error


def finish(
    model: nn.Module, name: str, input_shape: tuple[int, int, int], output_shape: tuple[int, ...]
) -> nn.Module:
    """Tries the model on one image, and adds hooks to scale uint8 and to reshape the output."""
    with explain_size_errors(name, input_shape), torch.no_grad():
        model.eval()(torch.zeros(1, *input_shape))
    model.register_forward_pre_hook(_scale_uint8)
    if len(output_shape) != 1:
        model.register_forward_hook(partial(_reshape, output_shape))
    # Convolutions are faster with channels last, and their outputs keep that layout.
    model.to(memory_format=torch.channels_last)
    return model.train()


def pretrain(
    model: nn.Module, name: str, data: DataInfo, version: bool | str, file: Path | None
) -> None:
    name = name.lower()
    published = _published_weights(name, version)
    if name in _WITH_AUXILIARY_HEADS:
        # torchvision's pretrained forms convert their input to this scale themselves.
        adopt_normalization(model, data, [0.5] * 3, [0.5] * 3)
    else:
        adopt_normalization(model, data, published.transforms().mean, published.transforms().std)
    if pretrained_weights.comes_from_checkpoint(data):
        return
    state = pretrained_weights.torchvision_state(published, file)
    state = {
        # DenseNet's published files write "norm.1" for "norm1".
        re.sub(r"(denselayer\d+\.\w+)\.([12])\.", r"\1\2.", key): value
        for key, value in state.items()
        if not key.startswith(("aux1.", "aux2.", "AuxLogits."))
    }
    if name.startswith("vit") and "encoder.pos_embedding" in state:
        state = interpolate_embeddings(image_shape(data)[1], model.patch_size, state)
    head = _layers(model, nn.Conv2d if name.startswith("squeezenet") else nn.Linear)[-1][0]
    pretrained_weights.load(model, state, [head], file or published.url)


def _published_weights(name: str, version: bool | str) -> Any:
    versions = torchvision.models.get_model_weights(name).__members__
    key = version.upper() if isinstance(version, str) else "DEFAULT"
    if key not in versions:
        raise InputError(
            f'{name} has no weights "{version}"; choose from true, {", ".join(versions)}',
            option="pretrained",
        )
    return versions[key]


def _checked_name(name: str) -> str:
    names = torchvision.models.list_models(torchvision.models)
    if name.lower() not in names:
        closest = ", ".join(difflib.get_close_matches(name.lower(), names, cutoff=0))
        raise InputError(
            f'torchvision has no classifier "{name}"; the closest are {closest}', option="name"
        )
    return name.lower()


def _arguments(name: str, height: int, width: int) -> dict[str, Any]:
    if name in _WITH_AUXILIARY_HEADS:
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


def _scale_uint8(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    return inputs[0] / 255 if inputs[0].dtype == torch.uint8 else None


def _reshape(shape: tuple[int, ...], model: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.reshape(-1, *shape)
