"""Keeps a folder's decoded images in a memory-mapped file.

The file `pixels` is an array of equal slots, and the file `index` says which source each image came
from. A uint8 image takes one slot, a float32 image four, and a mask as many as it needs. Both files
only grow, so a run that has the pixels mapped is never disturbed by another run. Pixels are synced
before the index lists them, so a kill loses only the images that were being decoded. The index has
checksums of its entries and of the pixels, and a cache that fails them is rebuilt.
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
from pipetrain.builtin.shared.image_decoding import DEPTHS, DecodedImage
from pipetrain.builtin.shared.image_files import DamagedImage, read_image_bytes
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.toolkit import file_stamp, hash_rows, is_intact, locked_cache, usable_cores

# Raise the version whenever this format or the result of decoding changes.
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
_IMAGE_FIELDS = ["slot", "slots", *DecodedImage._fields[1:], "pixels_checksum"]
_FLOAT32_SLOTS = 4
_MAX_CHUNK_BYTES = 2**25
_MAX_CHUNK_IMAGES = 512
_MAX_THREADS = 16


@dataclass(frozen=True)
class DecodedImages:
    """The cached pixels, and where each requested file lies in them."""

    pixels: MappedArray
    """Of shape (slots, height, width, channels)."""
    entries: np.ndarray
    """For each file: its first `slot`, its number of `slots`, the digest of its `content`, the
    index of its `depth` in DEPTHS, and the other fields of `DecodedImage`."""
    damaged: dict[int, str]
    """Why a file could not be decoded, by the file's position."""


def image_at(pixels: np.ndarray, slot: int, depth: int) -> np.ndarray:
    if not depth:
        return np.asarray(pixels[slot])
    return pixels[slot : slot + _FLOAT32_SLOTS].ravel().view(np.float32).reshape(pixels.shape[1:])


def decode_cached(
    root: Path,
    files: Sequence[str | bytes],
    shape: tuple[int, ...],
    cache: Path | None,
    decode: Callable[[bytes], DecodedImage],
    variant: object,
) -> DecodedImages:
    """Looks up `files`, which lie under `root`, and decodes those that are new or have changed.

    Each `variant` of `decode` gets a separate cache. An item of `files` may also be the content
    itself, as bytes.
    """
    channels, height, width = shape
    with locked_cache(cache, root, shape, variant, _VERSION) as folder:
        store = _Store(folder, shape, decode, len(files))
        entries = np.zeros(len(files), _ENTRY)
        for position, file in enumerate(files):
            with suppress(OSError):  # The error is reported when the file is read.
                stamp = _digest(file) if isinstance(file, bytes) else file_stamp(root / file)
                entries["stamp"][position] = stamp
        damaged = store.fill(root, files, entries, store.look_up(entries))
        pixels_shape = (store.slots, height, width, channels)
        pixels = MappedArray(store.pixels, np.dtype(np.uint8), pixels_shape)
    return DecodedImages(pixels, entries, damaged)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_KEY_BYTES]


def _checksums(entries: np.ndarray) -> np.ndarray:
    """Hashes each entry without its last field, which stores the result."""
    return hash_rows(entries.view(np.uint8).reshape(len(entries), _ENTRY.itemsize)[:, :-8])


class _Store:
    """The cache's two files, `pixels` and `index`, while this process holds their lock."""

    def __init__(
        self,
        folder: Path,
        shape: tuple[int, ...],
        decode: Callable[[bytes], DecodedImage],
        file_count: int,
    ) -> None:
        self.pixels, self._index = folder / "pixels", folder / "index"
        self._slot_bytes, self._decode = math.prod(shape), decode
        self._known = np.empty(0, _ENTRY)
        if self._index.exists() and self.pixels.exists():
            entry_count = self._index.stat().st_size // _ENTRY.itemsize
            self._known = np.fromfile(self._index, _ENTRY, entry_count)
            # The image of a damaged entry is decoded again, like a new one.
            self._known = self._known[self._known["entry_checksum"] == _checksums(self._known)]
            if len(self._known) < entry_count:
                self._known.tofile(self._index)
        ends = self._known["slot"] + self._known["slots"]
        self.slots, image_count = int(ends.max(initial=0)), len(np.unique(ends))
        mostly_stale = image_count > 2 * file_count or len(self._known) > 8 * file_count
        is_valid = self.slots and self.pixels.stat().st_size >= self._end
        is_valid = is_valid and is_intact(self.pixels, self._checksums_match)
        if mostly_stale or not is_valid:
            # Unlinked and not truncated, since another run may have the pixels mapped. Windows
            # refuses in that case, and a later run removes the file.
            with suppress(PermissionError):
                self.pixels.unlink(missing_ok=True)
            if not (is_valid and self.pixels.exists()):
                self._index.write_bytes(b"")
                self.pixels.touch()
                self._known, image_count = self._known[:0], 0
                self.slots = math.ceil(self.pixels.stat().st_size / self._slot_bytes)
        self._require_disk_space(file_count - image_count)

    @property
    def _end(self) -> int:
        return self.slots * self._slot_bytes

    def _checksums_match(self) -> bool:
        images = self._known[np.unique(self._known["slot"], return_index=True)[1]]
        pixels = np.memmap(self.pixels, np.uint8, "r", shape=(self._end,)).data
        size = self._slot_bytes
        return all(
            xxh3_64_intdigest(pixels[slot * size : (slot + slots) * size]) == expected
            for slot, slots, expected in images[["slot", "slots", "pixels_checksum"]].tolist()
        )

    def _require_disk_space(self, images: int) -> None:
        needed, free = images * self._slot_bytes, shutil.disk_usage(self.pixels.parent).free
        if needed > free:
            sizes = f"the images need {decimal(needed)}, and the disk has {decimal(free)} free"
            raise OSError(errno.ENOSPC, sizes)

    def look_up(self, entries: np.ndarray) -> np.ndarray:
        """Fills in the entries of unchanged files, and returns the positions of the others."""
        if not len(self._known):
            return np.arange(len(entries))
        known = self._known[self._known["stamp"].argsort()]
        nearest = known[known["stamp"].searchsorted(entries["stamp"]).clip(max=len(known) - 1)]
        # The stamp of a file that could not be read is all zeros.
        blank = np.void(_KEY_BYTES)
        found = (nearest["stamp"] == entries["stamp"]) & (entries["stamp"] != blank)
        entries[found] = nearest[found]
        return np.flatnonzero(~found)

    def fill(
        self, root: Path, files: Sequence[str | bytes], entries: np.ndarray, positions: np.ndarray
    ) -> dict[int, str]:
        """Decodes and stores the files at `positions`. Returns why any could not be decoded."""
        damaged: dict[int, str] = {}
        if not len(positions):
            return damaged
        # A file that was only touched or renamed is read again, but keeps its slot.
        row_of = {key: row for row, key in enumerate(self._known["content"].tolist())}
        images, known_images = entries[_IMAGE_FIELDS], self._known[_IMAGE_FIELDS]

        def read(position: int) -> DecodedImage | None:
            try:
                file = files[position]
                content = file if isinstance(file, bytes) else read_image_bytes(root / file)
                entries["content"][position] = key = _digest(content)
                if key not in row_of:
                    return self._decode(content)
                images[position] = known_images[row_of[key]]
            except DamagedImage as error:
                damaged[position] = str(error)
            return None

        threads = min(usable_cores(), _MAX_THREADS)
        chunk_size = min(max(_MAX_CHUNK_BYTES // self._slot_bytes, threads), _MAX_CHUNK_IMAGES)
        # Threads are enough, since Pillow releases the GIL while it decodes and resizes.
        with (
            ThreadPoolExecutor(threads) as pool,
            progress_bar("Decoding images", len(positions)) as advance,
        ):
            for start in range(0, len(positions), chunk_size):
                chunk = positions[start : start + chunk_size].tolist()
                with self.pixels.open("r+b") as pixels:
                    pixels.seek(self._end)
                    for position, image in zip(chunk, pool.map(read, chunk), strict=True):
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
                stored = [position for position in chunk if position not in damaged]
                self._append_to_index(entries[stored])
        return dict(sorted(damaged.items()))

    def _append_to_index(self, entries: np.ndarray) -> None:
        entries["entry_checksum"] = _checksums(entries)
        with self._index.open("r+b") as index:
            # A kill may have left part of an entry at the end.
            size = index.seek(0, os.SEEK_END)
            index.seek(size - size % _ENTRY.itemsize)
            index.write(entries.tobytes())
