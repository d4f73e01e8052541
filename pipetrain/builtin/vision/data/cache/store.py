"""Keeps a folder's images decoded, in a file that is mapped into memory.

`pixels` is a row of equal slots, and `index` says which file each was made from. An image of bytes
takes one slot, a deep one four for its float32 levels, and a mask as many as it needs. Both files
only grow, so a run that has the pixels mapped is never disturbed by another. Pixels are synced
before the index names them, so a kill loses only the images that were being decoded. The
index has checksums of itself and of the pixels, and a cache that fails them is made again.
"""

import errno
import hashlib
import math
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.filesize import decimal
from xxhash import xxh3_64_intdigest

from pipetrain.builtin.shared import progress_bar
from pipetrain.builtin.shared.image_decoding import DEPTHS, Decoded
from pipetrain.builtin.shared.image_files import DamagedImage, contents
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.toolkit import file_stamp, hash_rows, is_intact, locked_cache, usable_cores

# Raise it whenever this format or the result of decoding changes.
_VERSION = 4
_KEY_BYTES = 16
_ENTRY = np.dtype(
    [
        ("stamp", f"V{_KEY_BYTES}"),
        ("content", f"V{_KEY_BYTES}"),
        ("slot", "<i8"),
        ("slots", "<i4"),
        ("depth", "u1"),
        ("lowest", "<f4"),
        ("highest", "<f4"),
        ("has_gaps", "?"),
        ("height", "<i4"),
        ("width", "<i4"),
        ("orientation", "u1"),
        ("pixels_checksum", "<u8"),
        ("entry_checksum", "<u8"),
    ]
)
_OF_IMAGE = ["slot", "slots", *Decoded._fields[1:], "pixels_checksum"]
_DEEP_SLOTS = 4
_MOST_BYTES_AT_ONCE = 2**25
_MOST_IMAGES_AT_ONCE = 512
_MOST_THREADS = 16


@dataclass(frozen=True)
class DecodedImages:
    """The cached pixels, and where to find each file that was asked for among them."""

    pixels: MappedArray
    """Of shape (slots, height, width, channels)."""
    entries: np.ndarray
    """For each file: its first `slot` and its count of `slots`, a digest of its bytes as `content`,
    the place of its `depth` in DEPTHS, and the other fields of `Decoded`."""
    damaged: dict[int, str]
    """The position of each file that has no slot, and why."""


def image_at(pixels: np.ndarray, slot: int, depth: int) -> np.ndarray:
    if not depth:
        return np.asarray(pixels[slot])
    return pixels[slot : slot + _DEEP_SLOTS].ravel().view(np.float32).reshape(pixels.shape[1:])


def cached(
    root: Path,
    files: Sequence[str | bytes],
    shape: tuple[int, ...],
    cache: Path | None,
    decode: Callable[[bytes], Decoded],
    variant: object,
) -> DecodedImages:
    """Decodes those of the files under `root` that are new or have changed.

    `variant` tells apart the ways to `decode` at one shape, since each has its own cache. Bytes
    in place of a file's name are its content.
    """
    channels, height, width = shape
    with locked_cache(cache, root, shape, variant, _VERSION) as folder:
        store = _Store(folder, shape, decode, len(files))
        entries = np.zeros(len(files), _ENTRY)
        for position, file in enumerate(files):
            with suppress(OSError):  # Reading it will say what is wrong.
                stamp = _digest(file) if isinstance(file, bytes) else file_stamp(root / file)
                entries["stamp"][position] = stamp
        damaged = store.fill(root, files, entries, store.look_up(entries))
        pixels_shape = (store.slots, height, width, channels)
        pixels = MappedArray(store.pixels, np.dtype(np.uint8), pixels_shape)
    return DecodedImages(pixels, entries, damaged)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_KEY_BYTES]


def _checksums(entries: np.ndarray) -> np.ndarray:
    """Of each entry's bytes, but for the last field, which holds the result."""
    return hash_rows(entries.view(np.uint8).reshape(len(entries), _ENTRY.itemsize)[:, :-8])


class _Store:
    """The cache's two files, `pixels` and `index`, while this process holds their lock."""

    def __init__(
        self, folder: Path, shape: tuple[int, ...], decode: Callable[[bytes], Decoded], wanted: int
    ) -> None:
        self.pixels, self._index = folder / "pixels", folder / "index"
        self._slot_bytes, self._decode = math.prod(shape), decode
        self._known = np.empty(0, _ENTRY)
        if self._index.exists() and self.pixels.exists():
            whole = self._index.stat().st_size // _ENTRY.itemsize
            self._known = np.fromfile(self._index, _ENTRY, whole)
            # The image of a damaged entry is decoded again, like a new one.
            self._known = self._known[self._known["entry_checksum"] == _checksums(self._known)]
            if len(self._known) < whole:
                self._known.tofile(self._index)
        ends = self._known["slot"] + self._known["slots"]
        self.slots, images = int(ends.max(initial=0)), len(np.unique(ends))
        mostly_stale = images > 2 * wanted or len(self._known) > 8 * wanted
        is_sound = self.slots and self.pixels.stat().st_size >= self._end
        is_sound = is_sound and is_intact(self.pixels, self._match_checksums)
        if mostly_stale or not is_sound:
            # Removed and not emptied, since another run may have the pixels mapped. Windows then
            # refuses, and they are cleared another time.
            with suppress(PermissionError):
                self.pixels.unlink(missing_ok=True)
            if not (is_sound and self.pixels.exists()):
                self._index.write_bytes(b"")
                self.pixels.touch()
                self._known, images = self._known[:0], 0
                self.slots = math.ceil(self.pixels.stat().st_size / self._slot_bytes)
        self._require_room(wanted - images)

    @property
    def _end(self) -> int:
        return self.slots * self._slot_bytes

    def _match_checksums(self) -> bool:
        images = self._known[np.unique(self._known["slot"], return_index=True)[1]]
        pixels = np.memmap(self.pixels, np.uint8, "r", shape=(self._end,)).data
        size = self._slot_bytes
        return all(
            xxh3_64_intdigest(pixels[slot * size : (slot + slots) * size]) == expected
            for slot, slots, expected in images[["slot", "slots", "pixels_checksum"]].tolist()
        )

    def _require_room(self, images: int) -> None:
        needed, free = images * self._slot_bytes, shutil.disk_usage(self.pixels.parent).free
        if needed > free:
            sizes = f"the images need {decimal(needed)}, and the disk has {decimal(free)} free"
            raise OSError(errno.ENOSPC, sizes)

    def look_up(self, entries: np.ndarray) -> np.ndarray:
        """Completes the entries whose stamps are known, and gives the positions of the others."""
        if not len(self._known):
            return np.arange(len(entries))
        known = self._known[self._known["stamp"].argsort()]
        nearest = known[known["stamp"].searchsorted(entries["stamp"]).clip(max=len(known) - 1)]
        # A file that could not be stamped has zeros.
        blank = np.void(_KEY_BYTES)
        found = (nearest["stamp"] == entries["stamp"]) & (entries["stamp"] != blank)
        entries[found] = nearest[found]
        return np.flatnonzero(~found)

    def fill(
        self, root: Path, files: Sequence[str | bytes], entries: np.ndarray, positions: np.ndarray
    ) -> dict[int, str]:
        damaged: dict[int, str] = {}
        if not len(positions):
            return damaged
        # A file that was only touched or renamed is read again, but keeps its slot.
        place_of = {key: place for place, key in enumerate(self._known["content"].tolist())}
        images, known_images = entries[_OF_IMAGE], self._known[_OF_IMAGE]

        def read(position: int) -> Decoded | None:
            try:
                file = files[position]
                content = file if isinstance(file, bytes) else contents(root / file)
                entries["content"][position] = key = _digest(content)
                if key not in place_of:
                    return self._decode(content)
                images[position] = known_images[place_of[key]]
            except DamagedImage as error:
                damaged[position] = str(error)
            return None

        threads = min(usable_cores(), _MOST_THREADS)
        at_once = min(max(_MOST_BYTES_AT_ONCE // self._slot_bytes, threads), _MOST_IMAGES_AT_ONCE)
        # Threads will do, since Pillow decodes and resizes without the interpreter's lock.
        with (
            ThreadPoolExecutor(threads) as pool,
            progress_bar("Decoding images", len(positions)) as advance,
        ):
            for start in range(0, len(positions), at_once):
                some = positions[start : start + at_once].tolist()
                with self.pixels.open("r+b") as pixels:
                    pixels.seek(self._end)
                    for position, image in zip(some, pool.map(read, some), strict=True):
                        if image is not None:
                            slots = math.ceil(image.pixels.nbytes / self._slot_bytes)
                            content = image.pixels.tobytes().ljust(slots * self._slot_bytes)
                            pixels.write(content)
                            depth, checksum = DEPTHS.index(image.depth), xxh3_64_intdigest(content)
                            images[position] = self.slots, slots, depth, *image[2:], checksum
                            self.slots += slots
                        advance(1)
                    pixels.flush()
                    os.fsync(pixels.fileno())
                self._record(entries[[each for each in some if each not in damaged]])
        return dict(sorted(damaged.items()))

    def _record(self, entries: np.ndarray) -> None:
        entries["entry_checksum"] = _checksums(entries)
        with self._index.open("r+b") as index:
            # A kill may have left part of an entry at the end.
            size = index.seek(0, os.SEEK_END)
            index.seek(size - size % _ENTRY.itemsize)
            index.write(entries.tobytes())
