"""Finds out whether a user's augmentation moves pixels, by marking some and following them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import InputError
from pipetrain.toolkit import Rule

SeededTransform = Callable[[Tensor, int], Tensor]
"""Transforms an image with the random draws of a seed."""

_DRAWS = 48
_MARK_SIDE = 2


def check_input_only(
    transform: Any, image: Tensor | None, seeded: Callable[[Any], SeededTransform]
) -> list[str]:
    """Refuses a transform that moves pixels without the target. Gives a note if that is unclear."""
    name = getattr(transform, "__name__", type(transform).__name__)
    is_checked = Rule.INPUT_ONLY_AUGMENTATION_CHECK.applies()
    moves = _moves_pixels(lambda: seeded(transform), image) if is_checked else None
    if moves:
        raise InputError(
            f"{name} moves pixels, but is given the input alone, so the target would stay behind. "
            "Use one of the vision plugin's or torchvision's transforms, or give it transform_batch"
        )
    if moves is False:
        return []
    return [
        f"The augmentation {name} is given the input alone. If it moves pixels, the target stays "
        "behind: give it transform_batch."
    ]


def _moves_pixels(new_copy: Callable[[], SeededTransform], image: Tensor | None) -> bool | None:
    """None if the transform fails on images like `image`, or its draws cannot be repeated."""
    if image is None or image.ndim < 2:
        return None
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0))
    # An earlier transform may have made floats of bytes, or the reverse.
    forms = [noise, (255 * noise).byte()]
    for form in forms if image.is_floating_point() else reversed(forms):
        with suppress(Exception):
            return _moves_the_mark(new_copy(), form)
    return None


def _moves_the_mark(transform: SeededTransform, image: Tensor) -> bool | None:
    def apply(marked: Tensor, seed: int) -> Tensor:
        return transform(marked.clone(), seed).float()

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
