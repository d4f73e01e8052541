"""Finds the images in an array, whichever way its axes are laid out."""

from collections.abc import Sequence

import numpy as np
import torch

from pipetrain import InputError
from pipetrain.builtin.shared.image_levels import OVERSHOOT, Levels


def channels_first(images: torch.Tensor) -> torch.Tensor:
    """A batch whose channels are first, last or absent, as (count, channels, height, width)."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4 and images.shape[1] not in (1, 3, 4) and images.shape[3] < images.shape[1]:
        return images.permute(0, 3, 1, 2)
    return images


def images_from_array(
    rows: np.ndarray, shape: Sequence[int], levels: Levels
) -> tuple[torch.Tensor, list[str | None]]:
    """New samples as floats from 0 to 1, and for each the problem with its scale, if any."""
    images = _as_nchw(rows, tuple(shape))
    flat = images.reshape(len(images), -1)
    extremes = zip(flat.min(1).tolist(), flat.max(1).tolist(), strict=True)
    is_float = images.dtype.kind in "fb"
    if levels.is_high_depth:
        depth = "8-bit" if images.dtype == np.uint8 else "float" if is_float else "integer"
        scaled = levels.scaled(images, depth)
        problems = [levels.problem(depth, low, high) for low, high in extremes]
    else:
        scaled = images.astype(np.float32) if is_float else levels.scaled(images, "8-bit")
        minimum, maximum = (-OVERSHOOT, 1 + OVERSHOOT) if is_float else (0, 255)
        problems = [
            None
            if minimum <= low and high <= maximum
            else f"it has {images.dtype} values from {low:g} to {high:g}, but an image is integers "
            "from 0 to 255 or floats from 0 to 1"
            for low, high in extremes
        ]
    return torch.from_numpy(scaled), problems


def _as_nchw(rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    channels, height, width = shape
    if rows.shape[1:] == shape:
        return rows
    if rows.shape[1:] == (height, width, channels):
        return rows.transpose(0, 3, 1, 2)
    if channels == 1 and rows.shape[1:] == (height, width):
        return rows[:, None]
    raise InputError(
        f"the samples have shape {list(rows.shape[1:])}, but the model was trained on "
        f"{list(shape)}; give images of that size and number of channels, or image files, which "
        "are resized"
    )
