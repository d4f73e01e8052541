"""A mask as the cache holds it: the values that occur in it, and which of them each pixel has.

So the cache does not depend on which value is which class. A record has these parts in turn: a
header, the table of values, the pixels at the model's size, the same for a mask that has yet to be
turned by a quarter, and the pixels at the mask's own size, compressed.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from pipetrain.builtin.shared.image_decoding import QUARTER_TURNS, Decoded, reading, upright_size
from pipetrain.builtin.shared.image_files import DamagedImage

GREY, PALETTE, COLOUR = range(3)
ONE_GREY = 0x010101
"""A colour is 0xRRGGBB, so that of a grey level is the level times this."""

_HEADER = np.dtype([("kind", "u1"), ("is_lossy", "?"), ("values", "<u2"), ("compressed", "<u4")])
_VALUE = np.dtype([("number", "<i4"), ("colour", "<i4"), ("pixels", "<i8")])
_MOST_VALUES = 256
_BLENDED = "it was probably saved as JPEG or resized with blending, which masks must not be"


def encode(content: bytes, size: Sequence[int]) -> Decoded:
    with reading(content) as file:
        own, is_lossy = upright_size(file), file.format == "JPEG"
        kind, places, values = _places_and_values(ImageOps.exif_transpose(file))
    compressed = zlib.compress(places.tobytes(), level=1)
    header = np.array((kind, is_lossy, len(values), len(compressed)), _HEADER)
    image = Image.fromarray(places)
    small = [
        image.resize((across, down), Image.Resampling.NEAREST)
        for down, across in (size, size[::-1])
    ]
    parts = [header.tobytes(), values.tobytes(), *(each.tobytes() for each in small), compressed]
    return Decoded(np.frombuffer(b"".join(parts), np.uint8))._replace(**own)


def _places_and_values(image: Image.Image) -> tuple[int, np.ndarray, np.ndarray]:
    if image.mode in ("P", "PA"):
        kind, numbers = PALETTE, np.asarray(image.getchannel(0))
    elif image.mode in ("1", "L"):
        kind, numbers = GREY, np.asarray(image.convert("L"))
    elif image.mode.startswith(("I", "F")):
        kind, numbers = GREY, np.asarray(image)
        if not ((np.abs(numbers) < 2**31) & (numbers == numbers.round())).all():
            raise DamagedImage(f"its values are not all whole numbers; {_BLENDED}")
    else:
        pixels = np.asarray(image.convert("RGBA"))
        # What is transparent has not been painted, and counts as black.
        kind, numbers = COLOUR, _packed(pixels) * (pixels[..., 3] > 0)
    if numbers.dtype == np.uint8:
        counts = np.array(Image.fromarray(numbers).histogram())
        found, places = (
            np.flatnonzero(counts),
            (np.cumsum(counts > 0) - 1).astype(np.uint8)[numbers],
        )
        counts = counts[found]
    else:
        found, counts = np.unique(numbers, return_counts=True)
        if len(found) > _MOST_VALUES:
            raise DamagedImage(f"it has {len(found):,} different values; {_BLENDED}")
        places = found.searchsorted(numbers).astype(np.uint8)
    values = np.zeros(len(found), _VALUE)
    values["number"], values["pixels"] = found, counts
    if kind == PALETTE:
        palette = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        values["colour"] = np.pad(_packed(palette), (0, _MOST_VALUES))[found]
    elif kind == GREY:
        values["colour"] = values["number"].clip(0, 255) * ONE_GREY
    else:
        values["colour"], values["number"] = found, found & 255
        kind = GREY if (values["number"] * ONE_GREY == found).all() else COLOUR
    return kind, places, values


def _packed(pixels: np.ndarray) -> np.ndarray:
    red, green, blue = (pixels[..., at].astype(np.int32) for at in range(3))
    return np.asarray(red << 16 | green << 8 | blue)


class MaskRecord:
    """Reads one record. `entry` is the cache's, and `pixels` all its slots."""

    def __init__(self, pixels: np.ndarray, entry: np.void) -> None:
        self._size, self._own_size = pixels.shape[1:3], (int(entry["height"]), int(entry["width"]))
        record = pixels[entry["slot"] : entry["slot"] + entry["slots"]].ravel()
        header = record[: _HEADER.itemsize].view(_HEADER)[0]
        self.kind, self.is_lossy, count, self._compressed = map(int, header.tolist())
        end = _HEADER.itemsize + count * _VALUE.itemsize
        self.values: np.ndarray = record[_HEADER.itemsize : end].view(_VALUE)
        """Each one's `number`, `colour` and count of `pixels`."""
        self._rest = record[end:]

    def small(self, orientation: int) -> np.ndarray:
        """Each pixel's place in `values`, at the model's size."""
        (height, width), is_turned = self._size, orientation in QUARTER_TURNS
        places = self._rest[is_turned * height * width :][: height * width]
        return _turned(places.reshape((width, height) if is_turned else self._size), orientation)

    def full_size(self, orientation: int) -> np.ndarray:
        compressed = self._rest[2 * self._size[0] * self._size[1] :][: self._compressed]
        places = np.frombuffer(zlib.decompress(compressed.data), np.uint8)
        return _turned(places.reshape(self._own_size), orientation)


def _turned(places: np.ndarray, orientation: int) -> np.ndarray:
    """As EXIF's orientation of that number says."""
    places = places.T if orientation in QUARTER_TURNS else places
    down, across = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return places[::down, ::across]
