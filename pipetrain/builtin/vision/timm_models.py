"""Fits a timm classifier to the data. Its state dict keeps timm's own keys."""

import difflib
import math
from pathlib import Path
from typing import Any

import timm
from torch import nn

from pipetrain import DataInfo, InputError
from pipetrain.builtin.shapes import image_shape
from pipetrain.builtin.vision import pretrained
from pipetrain.builtin.vision.classifiers import blaming_size, fitted


def build(
    name: str, data: DataInfo, output_shape: tuple[int, ...], published: bool, file: Path | None
) -> nn.Module:
    shape = image_shape(data)
    fetch = published and file is None and not pretrained.comes_from_checkpoint(data)
    _require_known(name, fetch)
    arguments: dict[str, Any] = {"in_chans": shape[0], "num_classes": math.prod(output_shape)}
    with pretrained.downloading(name):
        model: Any = timm.create_model(name, **arguments)
    config = model.pretrained_cfg
    if config.get("fixed_input_size"):
        arguments["img_size"] = shape[1:]
        with blaming_size(name, shape):
            model = timm.create_model(name, **arguments)
    if fetch:
        with pretrained.downloading(name):
            model = timm.create_model(name, pretrained=True, **arguments)
    if file is not None and not pretrained.comes_from_checkpoint(data):
        heads = config.get("classifier") or ()
        heads = [heads] if isinstance(heads, str) else heads
        pretrained.load(model, pretrained.read(file), heads, file)
    if published or file is not None:
        pretrained.normalise(model, data, config["mean"], config["std"])
    return fitted(model, name, shape, output_shape)


def _require_known(name: str, with_weights: bool) -> None:
    if ":" in name:  # A repository or a folder, which timm looks up itself.
        return
    known = {*timm.list_models(), *timm.list_models(include_tags=True)}
    if name not in known:
        # The hub's pages name a model as "timm/resnet18.a1_in1k".
        close = [f"hf-hub:{name}"] if "/" in name else difflib.get_close_matches(name, known, 3, 0)
        raise InputError(f'timm has no model "{name}"; try {", ".join(close)}', option="name")
    config = timm.get_pretrained_cfg(name)
    if with_weights and not (config and config.has_weights):
        raise InputError(
            f"timm has no weights for {name}; set `weights`, or pretrained = false", option="name"
        )
