"""Decodes an image file at the model's size: to uint8, or to float32 if it has more than 8 bits."""

import io
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from pipetrain.builtin.shared.image_depth import high_depth_levels
from pipetrain.builtin.shared.image_files import DamagedImage

DEPTHS = ("8-bit", "integer", "float")
"""The types of a file's pixels. The last two are high-depth: they have more than 256 levels."""
LUMA = (0.299, 0.587, 0.114)
NO_DATA = 1e30
"""Rasters mark a missing pixel with NaN, or with a number near the end of float32's range."""
QUARTER_TURNS = (5, 6, 7, 8)
"""The EXIF orientations that swap the width and the height."""

# Pillow goes by content and not by suffix, and some of its other formats run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_UNREADABLE = (
    OSError, EOFError, SyntaxError, ValueError, TypeError, IndexError, RuntimeError, struct.error,
    Image.DecompressionBombError,
)  # fmt: skip
_Fit = Callable[[Image.Image, Sequence[int]], np.ndarray]


class DecodedImage(NamedTuple):
    """An image at the model's size, and what its file held."""

    pixels: np.ndarray
    """Shape (height, width, channels). uint8, or for a high-depth image its levels as float32."""
    depth: str = "8-bit"
    lowest: float = 0
    highest: float = 255
    has_gaps: bool = False
    height: int = 0
    """With `width`, the upright image's original size."""
    width: int = 0
    orientation: int = 1
    """The EXIF orientation that was applied to the stored pixels. 1 means none."""


def decode(
    content: bytes, shape: Sequence[int], keep_depth: bool, stretch: bool = False
) -> DecodedImage:
    """With `stretch`, resizes the whole image to `shape`. Otherwise crops it about its centre.

    Without `keep_depth`, every image becomes uint8, as in reading version 1.
    """
    fit = _stretch if stretch else _center_crop
    with open_image(content) as image:
        # Loading a TIFF removes its EXIF tag, while looking for a PNG's loads it at 8 bits.
        header = upright_size(image) if image.format == "TIFF" else None
        levels = high_depth_levels(image, partial(_opened, content)) if keep_depth else None
        header = header or upright_size(image)
        if levels is not None:
            return _fit_levels(levels, shape, fit)._replace(**header)
        # A large JPEG decodes at a half to an eighth of its size in a fraction of the time.
        image.draft(None, (2 * max(shape[1:]),) * 2)
        return DecodedImage(fit_image(image, shape, fit))._replace(**header)


@contextmanager
def open_image(content: bytes) -> Iterator[ImageFile.ImageFile]:
    """Opens an image. Pillow's errors about the file inside this block become DamagedImage."""
    try:
        with _opened(content) as image:
            yield image
    except UnidentifiedImageError as error:
        raise DamagedImage(_why_unidentified(content)) from error
    except _UNREADABLE as error:
        raise DamagedImage(str(error)) from error


def _opened(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=_FORMATS)


def upright_size(image: Image.Image) -> dict[str, Any]:
    """The `height`, `width` and `orientation` of an image that has not been resized."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    # Pillow gives a TIFF's size upright already.
    is_turned = orientation in QUARTER_TURNS and image.format != "TIFF"
    width, height = image.size[::-1] if is_turned else image.size
    known = orientation if orientation in range(1, 9) else 1
    return {"height": height, "width": width, "orientation": known}


def read_header(path: Path) -> dict[str, Any]:
    """The file's `upright_size`, without decoding it. The sides are 0 if they cannot be read."""
    with suppress(*_UNREADABLE):
        if path.is_file():
            with Image.open(path, formats=_FORMATS) as image:
                # A PNG's tag may follow its pixels.
                if image.format != "PNG" or "exif" in image.info:
                    return upright_size(image)
    return {"height": 0, "width": 0, "orientation": 1}


def _why_unidentified(content: bytes) -> str:
    if content.startswith((b"II*\0", b"MM\0*")):
        return (
            "it is a damaged TIFF, or of a kind that is not read, such as float64, floats in "
            "colour or many bands; save those as arrays"
        )
    return "it is in no known format" if content else "it is empty"


def _center_crop(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    return np.array(ImageOps.fit(image, (shape[2], shape[1]), Image.Resampling.BILINEAR))


def _stretch(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    return np.array(image.resize((shape[2], shape[1]), Image.Resampling.BILINEAR))


def fit_image(image: Image.Image, shape: Sequence[int], fit: _Fit = _center_crop) -> np.ndarray:
    """The image upright, as uint8, and resized to `shape` (channels, height, width) by `fit`."""
    channels, height, width = shape
    image = _opaque_8_bit(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
    return fit(image, shape).reshape(height, width, channels)


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips levels at 255 instead of scaling them.
        levels = np.asarray(image)
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        return Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _fit_levels(levels: np.ndarray, shape: Sequence[int], fit: _Fit) -> DecodedImage:
    depth = "float" if levels.dtype.kind == "f" else "integer"
    levels = levels.astype(np.float32)
    known = np.abs(levels) < NO_DATA
    if not known.any():
        raise DamagedImage("none of its pixels has a value")
    lowest, highest = float(levels[known].min()), float(levels[known].max())
    levels[~known] = lowest
    if levels.shape[2] > shape[0]:
        levels = levels @ np.array(LUMA, np.float32)[:, None]
    planes = [fit(Image.fromarray(plane), shape) for plane in levels.transpose(2, 0, 1)]
    pixels = np.stack(planes * (shape[0] // len(planes)), axis=-1)
    return DecodedImage(pixels, depth, lowest, highest, not known.all())
