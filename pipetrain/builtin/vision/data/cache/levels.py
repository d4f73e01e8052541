"""Chooses the black and white levels of images with more than 8 bits, and reports them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipetrain import InputError
from pipetrain.builtin.shared.image_decoding import DEPTHS
from pipetrain.builtin.shared.image_levels import Levels
from pipetrain.builtin.vision.data.cache.store import image_at
from pipetrain.toolkit import Rule

_CONTRAST_SAMPLES = 32
_MIN_CONTRAST = 1 / 256


def fit_levels(
    pixels: np.ndarray, splits: Mapping[str, np.ndarray], stated: tuple[float, float] | None
) -> tuple[Levels, list[str], Callable[[Any], list[str]] | None]:
    """The levels, their notes and `Data.after_split`, from each split's entries in the cache."""
    levels, notes = _fit(pixels, splits, splits["train"], stated)
    if stated is not None or not levels.is_high_depth or not Rule.LEVELS_AFTER_SPLIT.applies():
        return levels, notes, None

    def after_split(indices: Any) -> list[str]:
        refitted, notes = _fit(pixels, splits, splits["train"][np.asarray(indices)], None)
        vars(levels).update(vars(refitted))  # In place, since the datasets hold it too.
        return notes

    return levels, [], after_split


def _fit(
    pixels: np.ndarray,
    splits: Mapping[str, np.ndarray],
    train: np.ndarray,
    stated: tuple[float, float] | None,
) -> tuple[Levels, list[str]]:
    if stated is not None and stated[0] >= stated[1]:
        raise InputError("give [black, white], with the lower level first", option="levels")
    entries = np.concatenate(list(splits.values()))
    high_depth = entries[entries["depth"] > 0]
    if not len(high_depth):
        if stated is not None:
            raise InputError("no image has more than 8 bits; remove this option", option="levels")
        return Levels(), []
    are_few = 2 * len(high_depth) < len(entries)
    if stated is None and are_few and all(map(_uses_full_range, high_depth)):
        # A few 16-bit photos must not turn the whole data set into floats, which are slower.
        return Levels(), []
    depths = [DEPTHS[depth] for depth in np.unique(entries["depth"])]
    train = train[train["depth"] > 0]
    fitted = train if len(train) else high_depth
    if stated is None:
        lowest, highest = float(fitted["lowest"].min()), float(fitted["highest"].max())
        levels = Levels.spanning(lowest, highest, depths)
    else:
        levels = Levels(*stated, clip=True, depths=depths)

    notes = [
        f"{len(high_depth):,} of {len(entries):,} images have more than 8 bits. In all of them, "
        f"level {levels.black:g} is black and {levels.white:g} is white."
    ]
    if {"integer", "float"} <= set(depths):
        notes.append("Some hold integers and some floats, which are taken to be in the same units.")
    if gaps := high_depth["has_gaps"].sum():
        notes.append(
            f"{gaps:,} image(s) have pixels with no value, such as NaN. Those take their image's "
            "lowest level."
        )
    return levels, notes + _contrast_notes(pixels, fitted, levels)


def _uses_full_range(entry: np.void) -> bool:
    """Whether an image spans the range of its type, and so looks right as uint8."""
    problem = Levels().problem(DEPTHS[entry["depth"]], entry["lowest"], entry["highest"])
    return problem is None and not entry["has_gaps"]


def _contrast_notes(pixels: np.ndarray, entries: np.ndarray, levels: Levels) -> list[str]:
    """Warns if the scale is too wide, as after a hot pixel or a no-data value like -9999."""
    sample = entries[:: max(len(entries) // _CONTRAST_SAMPLES, 1)]
    values = [image_at(pixels, entry["slot"], entry["depth"])[:, :, 0] for entry in sample]
    low, high = np.quantile(np.stack(values), [0.25, 0.75]).tolist()
    visible_range = min(high, levels.white) - max(low, levels.black)
    if low == high or visible_range >= _MIN_CONTRAST * (levels.white - levels.black):
        return []
    return [
        f"Half of their pixels lie between {low:g} and {high:g}, and have little contrast on that "
        "scale. To choose another, set levels = [black, white] under [data]."
    ]
