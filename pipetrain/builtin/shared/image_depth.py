"""Gets the true levels of an image of more than 8 bits, where Pillow would cut or misread them."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import ImageFile, ImageOps
from PIL.ExifTags import Base as Tag

from pipetrain.builtin.shared.image_files import DamagedImage

_16_BIT_COLOR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
# libtiff hands over samples in this machine's byte order, and Pillow would swap these again.
_NATIVE_ORDER = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}
_FAINT = 15  # The largest high byte of twelve bits.
_WHITE_IS_ZERO, _SIGNED, _SEPARATE_PLANES = 0, 2, 2


def high_depth_levels(
    image: ImageFile.ImageFile, reopen: Callable[[], ImageFile.ImageFile]
) -> np.ndarray | None:
    """The upright pixels, of shape (height, width, 1 or 3). None for 8 bits or fewer."""
    tags = dict(getattr(image, "tag_v2", {}))
    if image.mode.startswith(("I", "F")) or _SIGNED in tags.get(Tag.SampleFormat, ()):
        return _gray_levels(image, tags)[:, :, None]
    bits = tags.get(Tag.BitsPerSample, ())
    if tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES and 16 in bits:
        # Pillow reads these only if they are compressed, and then only their high bytes.
        if image.tile[0].codec_name == "libtiff" and np.asarray(image).max() > _FAINT:
            return None
        raise DamagedImage(
            "it has 16-bit colour in separate planes, which is not read; save it interleaved"
        )
    found = _16_BIT_COLOR.fullmatch(_raw_mode(image))
    if found is None:
        return None

    def unpacked(raw_mode: str) -> np.ndarray:
        with reopen() as again:
            again.tile = [_with_raw_mode(tile, raw_mode) for tile in again.tile]
            return np.asarray(ImageOps.exif_transpose(again)).astype(np.uint16)

    # Pillow has no 16-bit colour, and keeps each sample's high byte. Told that the bytes are in
    # the other order, it keeps the low one.
    bands, order = found.groups()
    if bands == "LA":
        four_bytes = unpacked("RGBA")
        high, low = four_bytes[:, :, ::2], four_bytes[:, :, 1::2]
    else:
        is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
        big, little = unpacked(f"{bands};16B"), unpacked(f"{bands};16L")
        high, low = (big, little) if is_big_endian else (little, big)
    levels: np.ndarray = high << 8 | low
    if not bands.endswith("A"):
        return levels[:, :, :3]
    color, alpha = levels[:, :, :-1], levels[:, :, -1:] / 65535
    # A camera that has 12 bits may write an opaque alpha as 4095.
    if alpha.min() == alpha.max() > 0:
        return color
    return np.asarray((color * alpha + 65535 * (1 - alpha)).round(), np.uint16)


def _gray_levels(image: ImageFile.ImageFile, tags: Mapping[int, Any]) -> np.ndarray:
    if _raw_mode(image) in _NATIVE_ORDER and image.tile[0].codec_name == "libtiff":
        image.tile = [_with_raw_mode(image.tile[0], _NATIVE_ORDER[_raw_mode(image)])]
    levels = np.asarray(ImageOps.exif_transpose(image))
    if not tags or image.mode == "F":
        return levels
    if _SIGNED in tags.get(Tag.SampleFormat, ()):
        return levels.view(np.int8) if image.mode == "L" else levels
    levels = levels.view(np.uint32) if image.mode == "I" else levels
    if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO:
        return np.asarray(2 ** tags[Tag.BitsPerSample][0] - 1 - levels)
    return levels


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Pillow's name for the layout of the samples in the file."""
    if image.format not in ("PNG", "TIFF", "PPM") or not image.tile:
        return ""
    codec, _, _, arguments = image.tile[0]
    if codec == "ppm" and arguments == ("RGB", 65535):
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _with_raw_mode(tile: "ImageFile._Tile", raw_mode: str) -> "ImageFile._Tile":
    if tile.codec_name == "ppm":
        return tile._replace(codec_name="raw", args=raw_mode)
    return tile._replace(
        args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
    )
