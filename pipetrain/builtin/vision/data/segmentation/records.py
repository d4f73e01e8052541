"""A mask as the cache stores it: its distinct values, and each pixel's index among them.

The cache thus does not depend on which value is which class. A record has, in order: a header, the
table of values, the indices at the model's size, the same with height and width swapped for a mask
that EXIF may still rotate, and the compressed indices at the mask's full size.
"""

import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pipetrain.builtin.shared.image_decoding import (
    QUARTER_TURNS,
    DecodedImage,
    open_image,
    upright_size,
)
from pipetrain.builtin.shared.image_files import DamagedImage
from pipetrain.builtin.vision.data.segmentation.edges import count_pixel_kinds

GRAY_STEP = 0x010101
"""Colours are packed as 0xRRGGBB, so a grey level times this is its colour."""
WHITE = 255

RECORD_FORMAT = "masks", 2
"""Part of the cache's key. Raise the number whenever the layout of a record changes."""
_PROBABLY_BLENDED = (
    "it was probably saved as JPEG or resized with blending, which masks must not be"
)

_HEADER = np.dtype(
    [("kind", "u1"), ("is_lossy", "?"), ("complete", "?"), ("values", "<u2"), ("compressed", "<u4")]
)
_COUNTS = ("pixels", "solid", "joined", "between")
_VALUE = np.dtype([("number", "<i4"), ("color", "<i4"), *((name, "<i8") for name in _COUNTS)])
MAX_VALUES = 256


class MaskKind(IntEnum):
    """Whether a mask's pixels are grey levels, palette indices or colours."""

    GRAY, PALETTE, COLOR = range(3)


class Mask(NamedTuple):
    """A decoded mask."""

    kind: MaskKind
    pixels: np.ndarray
    palette: np.ndarray | None = None
    is_lossy: bool = False
    orientation: int = 1

    def colors_of(self, values: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            return np.asarray(self.palette[values])
        if self.kind == MaskKind.COLOR:
            return values
        return values.clip(0, 255).astype(np.int32) * GRAY_STEP


def read_mask(content: bytes, allow_blends: bool) -> Mask:
    """Decodes a mask file, and applies the file's EXIF rotation."""
    with open_image(content) as file:
        details = file.format == "JPEG", upright_size(file)["orientation"]
        image = ImageOps.exif_transpose(file)
        if image.mode in ("P", "PA"):
            palette = _pack_rgb(np.array(image.getpalette() or [], np.uint8).reshape(-1, 3))
            indices = np.asarray(image.getchannel(0))
            return Mask(MaskKind.PALETTE, indices, np.pad(palette, (0, 256)), *details)
        if image.mode in ("1", "L"):
            return Mask(MaskKind.GRAY, np.asarray(image.convert("L")), None, *details)
        if image.mode.startswith(("I", "F")):
            numbers = np.asarray(image)
            if not ((np.abs(numbers) < 2**31) & (numbers == numbers.round())).all():
                raise DamagedImage(f"its values are not all whole numbers; {_PROBABLY_BLENDED}")
            return Mask(MaskKind.GRAY, numbers.astype(np.int32), None, *details)
        pixels = np.asarray(image.convert("RGBA"))
    # Transparent pixels are unpainted and count as black. Soft edges are cut at half the alpha.
    alpha = pixels[..., 3]
    colors = _pack_rgb(pixels) * (alpha > (alpha.max() // 2 if allow_blends else 0))
    if not allow_blends and (count := len(np.unique(colors))) > MAX_VALUES:
        raise DamagedImage(f"it has {count:,} different values; {_PROBABLY_BLENDED}")
    return Mask(MaskKind.COLOR, colors, None, *details)


def encode_mask(mask: Mask, size: Sequence[int]) -> DecodedImage:
    """Makes the record. Beyond MAX_VALUES it keeps the commonest, and is not `is_complete`."""
    distinct, counts, indices = _distinct(mask.pixels)
    values, colors = np.zeros(len(distinct), _VALUE), mask.colors_of(distinct)
    kind, by_color = mask.kind, mask.kind != MaskKind.GRAY
    values["number"] = distinct & 255 if kind == MaskKind.COLOR else distinct
    values["color"], values["pixels"] = colors, counts
    values["solid"], values["joined"], values["between"] = count_pixel_kinds(
        indices, colors if by_color else distinct, counts, by_color
    )
    if kind == MaskKind.COLOR and (values["number"] * GRAY_STEP == distinct).all():
        kind = MaskKind.GRAY
    if len(values) > MAX_VALUES:
        values = values[np.sort(np.argsort(-counts, kind="stable")[:MAX_VALUES])]
        if 2 * values["pixels"].sum() < counts.sum():
            raise DamagedImage(f"it has {len(distinct):,} different values, as a photo would")
    indices = indices.astype(np.uint8, copy=False)
    compressed = zlib.compress(indices.tobytes(), level=1)
    is_complete = len(values) == len(distinct)
    header = np.array((kind, mask.is_lossy, is_complete, len(values), len(compressed)), _HEADER)
    image = Image.fromarray(indices)
    resized = [
        image.resize((width, height), Image.Resampling.NEAREST).tobytes()
        for height, width in (size, size[::-1])
    ]
    parts = [header.tobytes(), values.tobytes(), *resized, compressed]
    record = np.frombuffer(b"".join(parts), np.uint8)
    return DecodedImage(
        record, height=image.height, width=image.width, orientation=mask.orientation
    )


def _distinct(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted distinct values, the count of each, and each pixel's index among them."""
    if pixels.dtype == np.uint8:
        counts = np.array(Image.fromarray(pixels).histogram())
        distinct = np.flatnonzero(counts)
        return distinct, counts[distinct], (np.cumsum(counts > 0) - 1).astype(np.uint8)[pixels]
    distinct, counts = np.unique(pixels, return_counts=True)
    return distinct, counts, distinct.searchsorted(pixels).astype(np.min_scalar_type(len(distinct)))


def _pack_rgb(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = (pixels[..., channel].astype(np.int32) for channel in range(3))
    return np.asarray(red << 16 | green << 8 | blue)


class MaskRecord:
    """A view of one record, given all `pixels` of the cache and the record's `entry`."""

    def __init__(self, pixels: np.ndarray, entry: np.void) -> None:
        self._size, self._full_size = pixels.shape[1:3], (int(entry["height"]), int(entry["width"]))
        record = pixels[entry["slot"] : entry["slot"] + entry["slots"]].ravel()
        header = record[: _HEADER.itemsize].view(_HEADER)[0]
        self.kind, self.is_lossy, self.is_complete, count, self._compressed = header.tolist()
        end = _HEADER.itemsize + count * _VALUE.itemsize
        self.values: np.ndarray = record[_HEADER.itemsize : end].view(_VALUE)
        """For each value: `number`, `color`, `pixels`, and the counts of `count_pixel_kinds`."""
        self._rest = record[end:]

    def at_model_size(self, orientation: int) -> np.ndarray:
        """Each pixel's index in `values`, upright."""
        (height, width), is_turned = self._size, orientation in QUARTER_TURNS
        indices = self._rest[is_turned * height * width :][: height * width]
        shape = (width, height) if is_turned else (height, width)
        return turn_upright(indices.reshape(shape), orientation)

    def full_size(self, orientation: int) -> np.ndarray:
        compressed = self._rest[2 * self._size[0] * self._size[1] :][: self._compressed]
        indices = np.frombuffer(zlib.decompress(compressed.data), np.uint8)
        return turn_upright(indices.reshape(self._full_size), orientation)


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotates and flips an array of shape (height, width) as an EXIF orientation says."""
    pixels = pixels.T if orientation in QUARTER_TURNS else pixels
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::row_step, ::column_step]
