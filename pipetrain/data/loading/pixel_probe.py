"""Finds out whether a user's augmentation moves pixels, by marking some and following them."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain.api import columns
from pipetrain.torch_utils import rng
from pipetrain.torch_utils.own_generators import OwnGenerators

_DRAWS = 48
_MARK_SIDE = 2


def moves_pixels(transform: Callable[[Tensor], Tensor], image: Any) -> bool | None:
    """None if it cannot be tried on images like `image`, or its draws cannot be repeated."""
    if not isinstance(image, Tensor) or image.ndim < 2:
        return None
    noise = torch.rand(image.shape, generator=rng.generator("pixel probe"))
    # An earlier transform may have made floats of bytes, or the reverse.
    forms = [noise, (255 * noise).byte()]
    for form in forms if image.is_floating_point() else reversed(forms):
        with suppress(Exception), columns.collecting(None):
            return _moves_the_mark(copy.deepcopy(transform), form)
    return None


def _moves_the_mark(transform: Callable[[Tensor], Tensor], image: Tensor) -> bool | None:
    generators = OwnGenerators([transform])

    def apply(marked: Tensor, seed: int) -> Tensor:
        with rng.fork_rng(seed=seed), generators.forked(seed):
            return transform(marked.clone()).float()

    # Off every axis of symmetry, so that any flip or turn takes it elsewhere.
    height, width = image.shape[-2:]
    top, left = height // 8, width // 4
    mark = torch.zeros(1, 1, height, width)
    mark[..., top : top + _MARK_SIDE, left : left + _MARK_SIDE] = 1
    dark, light = (image.masked_fill(mark[0, 0] > 0, level) for level in image.aminmax())
    for seed in range(_DRAWS):
        plain = apply(dark, seed)
        if not torch.equal(plain, apply(dark, seed)):
            return None
        change = (apply(light, seed) - plain).abs()
        # A mark that was erased, as by cutout, shows nowhere.
        shows = change.max() > 0.1 * (plain.max() - plain.min())
        # A target follows a resize of the whole image, so the mark is looked for in proportion.
        in_place = functional.adaptive_max_pool2d(mark, plain.shape[-2:])[0, 0] * change
        if shows and in_place.max() < 0.25 * change.max():
            return True
    return False
