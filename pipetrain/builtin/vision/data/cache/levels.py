"""Chooses the scale of a folder's deep images, and says what the user should know about it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.shared.image_decoding import DEPTHS
from pipetrain.builtin.shared.image_levels import Levels
from pipetrain.builtin.vision.data.cache.store import image_at
from pipetrain.toolkit import Rule

_IMAGES_LOOKED_AT = 32
_LEAST_CONTRAST = 1 / 256


def fit_levels(
    pixels: np.ndarray, splits: Mapping[str, np.ndarray], stated: tuple[float, float] | None
) -> tuple[Levels, list[str], Callable[[Any], list[str]] | None]:
    """The levels, notes, and `Data.after_split`. `splits` has each split's entries of the cache."""
    levels, notes = _fitted(pixels, splits, splits["train"], stated)
    if stated is not None or not levels.is_deep or not Rule.LEVELS_AFTER_SPLIT.applies():
        return levels, notes, None

    def after_split(indices: Any) -> list[str]:
        refitted, notes = _fitted(pixels, splits, splits["train"][np.asarray(indices)], None)
        vars(levels).update(vars(refitted))  # In place, since the datasets hold it too.
        return notes

    return levels, [], after_split


def _fitted(
    pixels: np.ndarray,
    splits: Mapping[str, np.ndarray],
    train: np.ndarray,
    stated: tuple[float, float] | None,
) -> tuple[Levels, list[str]]:
    if stated is not None and stated[0] >= stated[1]:
        raise InputError("give [black, white], with the lower level first", option="levels")
    every = np.concatenate(list(splits.values()))
    deep = every[every["depth"] > 0]
    if not len(deep):
        if stated is not None:
            raise InputError("no image has more than 8 bits; remove this option", option="levels")
        return Levels(), []
    if stated is None and 2 * len(deep) < len(every) and all(map(_is_ordinary_photo, deep)):
        # A few such files must not slow down the rest, which stay bytes.
        return Levels(), []
    depths = [DEPTHS[each] for each in np.unique(every["depth"])]
    train = train[train["depth"] > 0]
    fitted = train if len(train) else deep
    if stated is None:
        lowest, highest = float(fitted["lowest"].min()), float(fitted["highest"].max())
        levels = Levels.spanning(lowest, highest, depths)
    else:
        levels = Levels(*stated, clip=True, depths=depths)

    notes = [
        f"{len(deep):,} of {len(every):,} images have more than 8 bits. In all of them, level "
        f"{levels.black:g} is black and {levels.white:g} is white."
    ]
    if {"integer", "float"} <= set(depths):
        notes.append("Some hold integers and some floats, which are taken to be in the same units.")
    if gaps := deep["has_gaps"].sum():
        notes.append(
            f"{gaps:,} image(s) have pixels with no value, such as NaN. Those take their image's "
            "lowest level."
        )
    return levels, notes + _about_contrast(pixels, fitted, levels)


def _is_ordinary_photo(entry: np.void) -> bool:
    """Whether a deep image uses its type's whole range, and so looks right as bytes."""
    problem = Levels().problem(DEPTHS[entry["depth"]], entry["lowest"], entry["highest"])
    return problem is None and not entry["has_gaps"]


def _about_contrast(pixels: np.ndarray, deep: np.ndarray, levels: Levels) -> list[str]:
    """A hot pixel or a mark such as -9999 stretches the scale, and a stated one may miss."""
    some = deep[:: max(len(deep) // _IMAGES_LOOKED_AT, 1)]
    values = np.stack([image_at(pixels, each["slot"], each["depth"])[:, :, 0] for each in some])
    low, high = np.quantile(values, [0.25, 0.75]).tolist()
    shown = min(high, levels.white) - max(low, levels.black)
    if low == high or shown >= _LEAST_CONTRAST * (levels.white - levels.black):
        return []
    return [
        f"Half of their pixels lie between {low:g} and {high:g}, and have little contrast on that "
        "scale. To choose another, set levels = [black, white] under [data]."
    ]
