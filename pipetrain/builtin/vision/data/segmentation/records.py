"""A mask as the cache holds it: the values that occur in it, and which of them each pixel has.

So the cache does not depend on which value is which class. A record has these parts in turn: a
header, the table of values, the pixels at the model's size, the same for a mask that has yet to be
turned by a quarter, and the pixels at the mask's own size, compressed.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from pipetrain.builtin.shared.image_decoding import QUARTER_TURNS, Decoded, reading, upright_size
from pipetrain.builtin.shared.image_files import DamagedImage
from pipetrain.builtin.vision.data.segmentation.edges import measure

GREY, PALETTE, COLOUR = range(3)
ONE_GREY = 0x010101
"""A colour is 0xRRGGBB, so that of a grey level is the level times this."""

FORMAT = "masks", 2
"""Names the cache. Raise the number whenever a record changes."""
BLENDED = "it was probably saved as JPEG or resized with blending, which masks must not be"

_HEADER = np.dtype(
    [("kind", "u1"), ("is_lossy", "?"), ("is_whole", "?"), ("values", "<u2"), ("compressed", "<u4")]
)
_COUNTS = ("pixels", "solid", "joined", "between")
_VALUE = np.dtype([("number", "<i4"), ("colour", "<i4"), *((name, "<i8") for name in _COUNTS)])
MOST_VALUES = 256


class Mask(NamedTuple):
    """`pixels` are grey levels, places in the `palette`, or colours, as `kind` says."""

    kind: int
    pixels: np.ndarray
    palette: np.ndarray | None = None
    is_lossy: bool = False
    orientation: int = 1

    def colours_of(self, values: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            return np.asarray(self.palette[values])
        return values if self.kind == COLOUR else values.clip(0, 255).astype(np.int32) * ONE_GREY


def read_mask(content: bytes, takes_blends: bool) -> Mask:
    """Upright, if the file has an EXIF tag of its own."""
    with reading(content) as file:
        about = file.format == "JPEG", upright_size(file)["orientation"]
        image = ImageOps.exif_transpose(file)
        if image.mode in ("P", "PA"):
            palette = _packed(np.array(image.getpalette() or [], np.uint8).reshape(-1, 3))
            return Mask(PALETTE, np.asarray(image.getchannel(0)), np.pad(palette, (0, 256)), *about)
        if image.mode in ("1", "L"):
            return Mask(GREY, np.asarray(image.convert("L")), None, *about)
        if image.mode.startswith(("I", "F")):
            numbers = np.asarray(image)
            if not ((np.abs(numbers) < 2**31) & (numbers == numbers.round())).all():
                raise DamagedImage(f"its values are not all whole numbers; {BLENDED}")
            return Mask(GREY, numbers.astype(np.int32), None, *about)
        pixels = np.asarray(image.convert("RGBA"))
    # What is transparent has not been painted, and counts as black. A soft edge is cut halfway.
    alpha = pixels[..., 3]
    colours = _packed(pixels) * (alpha > (alpha.max() // 2 if takes_blends else 0))
    if not takes_blends and (count := len(np.unique(colours))) > MOST_VALUES:
        raise DamagedImage(f"it has {count:,} different values; {BLENDED}")
    return Mask(COLOUR, colours, None, *about)


def encode(mask: Mask, size: Sequence[int]) -> Decoded:
    """Of too many values it keeps the commonest, and the record says that it is not whole."""
    found, counts, places = _distinct(mask.pixels)
    values, colours = np.zeros(len(found), _VALUE), mask.colours_of(found)
    values["number"] = found & 255 if mask.kind == COLOUR else found
    values["colour"], values["pixels"] = colours, counts
    measured = measure(places, found if mask.kind == GREY else colours, counts, mask.kind != GREY)
    values["solid"], values["joined"], values["between"] = measured
    is_grey = mask.kind == COLOUR and (values["number"] * ONE_GREY == found).all()
    if len(values) > MOST_VALUES:
        values = values[np.sort(np.argsort(-counts, kind="stable")[:MOST_VALUES])]
        if 2 * values["pixels"].sum() < counts.sum():
            raise DamagedImage(f"it has {len(found):,} different values, as a photo would")
    places = places.astype(np.uint8, copy=False)
    compressed = zlib.compress(places.tobytes(), level=1)
    about = mask.is_lossy, len(values) == len(found), len(values), len(compressed)
    header = np.array((GREY if is_grey else mask.kind, *about), _HEADER)
    image = Image.fromarray(places)
    small = [
        image.resize((across, down), Image.Resampling.NEAREST)
        for down, across in (size, size[::-1])
    ]
    parts = [header.tobytes(), values.tobytes(), *(each.tobytes() for each in small), compressed]
    record = np.frombuffer(b"".join(parts), np.uint8)
    return Decoded(record, height=image.height, width=image.width, orientation=mask.orientation)


def _distinct(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values in order, the count of each, and each pixel's place among them."""
    if pixels.dtype == np.uint8:
        counts = np.array(Image.fromarray(pixels).histogram())
        found = np.flatnonzero(counts)
        return found, counts[found], (np.cumsum(counts > 0) - 1).astype(np.uint8)[pixels]
    found, counts = np.unique(pixels, return_counts=True)
    return found, counts, found.searchsorted(pixels).astype(np.min_scalar_type(len(found)))


def _packed(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = (pixels[..., at].astype(np.int32) for at in range(3))
    return np.asarray(red << 16 | green << 8 | blue)


class MaskRecord:
    """Reads one record. `entry` is the cache's, and `pixels` all its slots."""

    def __init__(self, pixels: np.ndarray, entry: np.void) -> None:
        self._size, self._own_size = pixels.shape[1:3], (int(entry["height"]), int(entry["width"]))
        record = pixels[entry["slot"] : entry["slot"] + entry["slots"]].ravel()
        header = record[: _HEADER.itemsize].view(_HEADER)[0]
        self.kind, self.is_lossy, self.is_whole, count, self._compressed = map(int, header.tolist())
        end = _HEADER.itemsize + count * _VALUE.itemsize
        self.values: np.ndarray = record[_HEADER.itemsize : end].view(_VALUE)
        """Each one's `number`, `colour` and count of `pixels`, and what `measure` counts."""
        self._rest = record[end:]

    def small(self, orientation: int) -> np.ndarray:
        """Each pixel's place in `values`, at the model's size."""
        (height, width), is_turned = self._size, orientation in QUARTER_TURNS
        places = self._rest[is_turned * height * width :][: height * width]
        return turn_upright(
            places.reshape((width, height) if is_turned else self._size), orientation
        )

    def full_size(self, orientation: int) -> np.ndarray:
        compressed = self._rest[2 * self._size[0] * self._size[1] :][: self._compressed]
        places = np.frombuffer(zlib.decompress(compressed.data), np.uint8)
        return turn_upright(places.reshape(self._own_size), orientation)


def turn_upright(places: np.ndarray, orientation: int) -> np.ndarray:
    """Turns a picture of shape (height, width) as EXIF's orientation of that number says."""
    places = places.T if orientation in QUARTER_TURNS else places
    down, across = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return places[::down, ::across]
