"""Fits timm's classifiers and encoders to the data. Their state dicts keep timm's own keys."""

import difflib
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from pipetrain import DataInfo, InputError
from pipetrain.builtin.shared import image_shape
from pipetrain.builtin.vision.models import pretrained_weights
from pipetrain.builtin.vision.models.torchvision_models import explain_size_errors, finish
from pipetrain.toolkit import adopt_normalization


def build(
    name: str, data: DataInfo, output_shape: tuple[int, ...], pretrained: bool, file: Path | None
) -> nn.Module:
    shape = image_shape(data)
    fetch = pretrained and file is None and not pretrained_weights.comes_from_checkpoint(data)
    _require_known(name, fetch)
    arguments: dict[str, Any] = {"in_chans": shape[0], "num_classes": math.prod(output_shape)}
    with pretrained_weights.downloading(name):
        model: Any = timm.create_model(name, **arguments)
    config = model.pretrained_cfg
    if config.get("fixed_input_size"):
        arguments["img_size"] = shape[1:]
        with explain_size_errors(name, shape):
            model = timm.create_model(name, **arguments)
    if pretrained and file is None:
        # Also without fetching, so that whatever is built next draws the same random numbers.
        with pretrained_weights.downloading(name):
            model = timm.create_model(name, pretrained=fetch, **arguments)
    if file is not None and not pretrained_weights.comes_from_checkpoint(data):
        _load_file(model, file)
    if pretrained or file is not None:
        adopt_normalization(model, data, config["mean"], config["std"])
    return finish(model, name, shape, output_shape)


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


def build_encoder(
    data: DataInfo, name: str, pretrained: bool, weights: Path | None, **options: Any
) -> nn.Module:
    channels = image_shape(data)[0]
    needs_weights = not pretrained_weights.comes_from_checkpoint(data)
    _require_known(name, pretrained and weights is None and needs_weights)
    create = partial(timm.create_model, name, features_only=True, in_chans=channels, **options)
    try:
        encoder: Any = create()
    except (RuntimeError, AssertionError, TypeError, IndexError) as error:
        raise InputError(f"timm cannot make an encoder of {name}: {error}") from error
    # Whatever is built next must draw the same random numbers, with or without these weights.
    with torch.random.fork_rng(devices=[]), _quietly():
        if weights is not None and needs_weights:
            classifier: Any = timm.create_model(name)
            _load_file(classifier, weights)
            state = {"state_dict": classifier.state_dict()}
            encoder = create(pretrained=True, pretrained_cfg_overlay=state)
        elif pretrained and needs_weights:
            with pretrained_weights.downloading(name):
                encoder = create(pretrained=True)
    if pretrained or weights is not None:
        config = encoder.pretrained_cfg
        adopt_normalization(encoder, data, config["mean"], config["std"])
    return encoder  # type: ignore[no-any-return]


@contextmanager
def _quietly() -> Iterator[None]:
    """timm warns of the classifier's weights, which an encoder is meant to leave out."""
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _load_file(model: Any, file: Path) -> None:
    heads = model.pretrained_cfg.get("classifier") or ()
    heads = [heads] if isinstance(heads, str) else heads
    pretrained_weights.load(model, pretrained_weights.read(file), heads, file)
