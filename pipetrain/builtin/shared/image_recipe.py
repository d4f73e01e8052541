"""Describes how an image file becomes the model's input, so that another program can do it too."""

from collections.abc import Sequence
from typing import Any

from pipetrain.builtin.shared.image_decoding import LUMA, NO_DATA
from pipetrain.builtin.shared.image_levels import FULL_RANGE, Levels

_CROP = (
    "Scale the largest centred part of the model's aspect ratio to its size, in one operation: "
    "ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)."
)
_STRETCH = (
    "Stretch all of it to the size: image.resize((width, height), Image.Resampling.BILINEAR)."
)


def image_recipe(
    shape: Sequence[int],
    mean: Sequence[float],
    std: Sequence[float],
    levels: Levels,
    keep_depth: bool,
    stretch: bool = False,
) -> dict[str, Any]:
    channels, height, width = shape
    steps: list[dict[str, Any]] = [
        {
            "step": "decode",
            "jpeg_draft": [2 * max(height, width)] * 2,
            "how": "Open the file's first frame with Pillow, ignoring any colour profile. Call "
            "image.draft(None, jpeg_draft), which decodes a large JPEG at a reduced size.",
        },
        {"step": "exif_transpose", "how": "Turn it upright: ImageOps.exif_transpose(image)."},
        {
            "step": "flatten_alpha",
            "background": [255, 255, 255],
            "how": "If it has transparency, lay it over the background: Image.alpha_composite.",
        },
        {
            "step": "convert",
            "mode": {1: "L", 3: "RGB"}.get(channels),
            "luma": list(LUMA),
            "how": "image.convert(mode). Grey is the sum of red, green and blue weighted by luma. "
            "With no mode, the model takes arrays alone: start at the step scale.",
        },
        {
            "step": "resize",
            "height": height,
            "width": width,
            "method": "bilinear",
            "antialias": True,
            "crop": None if stretch else "center",
            "how": _STRETCH if stretch else _CROP,
        },
        {
            "step": "scale",
            "divide_by": 255,
            "deep": _high_depth_recipe(levels, keep_depth),
            "how": "Divide 8-bit values by divide_by, as float32. For an image of more bits, "
            "see deep.",
        },
        {
            "step": "normalize",
            "mean": list(mean) or [0.0] * channels,
            "std": list(std) or [1.0] * channels,
            "how": "(value - mean) / std, for each channel.",
        },
        {"step": "layout", "axes": "NCHW", "how": "Stack as (images, channels, height, width)."},
    ]
    return {"kind": "image", "steps": steps}


def _high_depth_recipe(levels: Levels, keep_depth: bool) -> dict[str, Any]:
    if not keep_depth:
        return {
            "how": "Before the step convert, round grey levels times 255 / white to bytes, "
            "clipping. White is 65535 for integers; for floats it is 1 if no pixel is above 1, and "
            "otherwise 255. Of 16-bit colour, take the high byte."
        }
    fitted = dict.fromkeys(FULL_RANGE, (levels.black, levels.white))
    ranges = fitted if levels.is_high_depth else FULL_RANGE
    return {
        **{depth: {"black": black, "white": white} for depth, (black, white) in ranges.items()},
        "clip": levels.clip or not levels.is_high_depth,
        "round": not levels.is_high_depth,
        "how": "Keep the file's own levels as float32 through the steps above, resizing each "
        f"channel in Pillow's mode F. A pixel that is NaN or beyond {NO_DATA:g} either way first "
        "takes the image's lowest level. Then take (level - black) / (white - black), with those "
        "for the file's type. If clip is true, limit it to 0..1. If round is true, round it to the "
        "nearest 255th.",
    }
