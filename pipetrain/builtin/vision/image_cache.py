"""Keeps a folder's images decoded, in a file that is mapped into memory.

`pixels` is a row of equal slots, and `index` says which file each was made from. Both only grow,
so a run that has the pixels mapped is never disturbed by another. Pixels are synced before the
index names them, so a kill loses only the images in hand.
"""

import errno
import hashlib
import math
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.builtin.caching import DIGEST_BYTES, locked_cache, progress_bar, stamp
from pipetrain.builtin.image_files import DamagedImage, contents, decode

Array = np.ndarray[Any, Any]

# Raise it whenever this format or the result of decoding changes.
_VERSION = 1
_ENTRY = np.dtype([("stamp", f"V{DIGEST_BYTES}"), ("content", f"V{DIGEST_BYTES}"), ("slot", "<i8")])
_MOST_BYTES_IN_HAND = 2**25
_MOST_IMAGES_IN_HAND = 512
_MOST_THREADS = 16


@dataclass(frozen=True)
class Cached:
    pixels: Array
    """Of shape (slots, height, width, channels)."""
    slots: Array
    """For each file, its slot."""
    contents: Array
    """For each file, a digest of its bytes."""
    damaged: dict[int, str]
    """The position of each file that has no slot, and why."""


def cached(root: Path, files: Sequence[str], shape: tuple[int, ...], cache: Path | None) -> Cached:
    """Decodes those of the files under `root` that are new or have changed."""
    channels, height, width = shape
    with locked_cache(cache, root, shape, _VERSION) as folder:
        store = _Store(folder, shape, len(files))
        entries = np.zeros(len(files), _ENTRY)
        for position, file in enumerate(files):
            with suppress(OSError):  # Reading it will say what is wrong.
                entries["stamp"][position] = stamp(root / file)
        damaged = store.fill(root, files, entries, store.look_up(entries))
        pixels_shape = (store.slots, height, width, channels)
        pixels = (
            np.memmap(store.pixels, np.uint8, "r", shape=pixels_shape)
            if store.slots
            else np.empty(pixels_shape, np.uint8)
        )
    return Cached(np.asarray(pixels), entries["slot"], entries["content"], damaged)


class _Store:
    def __init__(self, folder: Path, shape: tuple[int, ...], wanted: int) -> None:
        self.pixels, self._index = folder / "pixels", folder / "index"
        self._shape, self._slot_bytes = shape, math.prod(shape)
        self._known = np.empty(0, _ENTRY)
        if self._index.exists() and self.pixels.exists():
            whole = self._index.stat().st_size // _ENTRY.itemsize
            self._known = np.fromfile(self._index, _ENTRY, whole)
        self.slots = int(self._known["slot"].max(initial=-1)) + 1
        mostly_stale = self.slots > 2 * wanted or len(self._known) > 8 * wanted
        if not self.slots or mostly_stale or self.pixels.stat().st_size < self._end:
            # Removed and not emptied, since another run may have the pixels mapped.
            for file in (self._index, self.pixels):
                file.unlink(missing_ok=True)
                file.touch()
            self._known, self.slots = self._known[:0], 0
        self._require_room(wanted - self.slots)

    @property
    def _end(self) -> int:
        return self.slots * self._slot_bytes

    def _require_room(self, images: int) -> None:
        needed, free = images * self._slot_bytes, shutil.disk_usage(self.pixels.parent).free
        if needed > free:
            sizes = f"the images need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
            raise OSError(errno.ENOSPC, sizes)

    def look_up(self, entries: Array) -> Array:
        """Completes the entries whose stamps are known, and gives the positions of the others."""
        if not len(self._known):
            return np.arange(len(entries))
        known = self._known[self._known["stamp"].argsort()]
        nearest = known[known["stamp"].searchsorted(entries["stamp"]).clip(max=len(known) - 1)]
        # A file that could not be stamped has zeros, as may the index after a power cut.
        blank = np.void(DIGEST_BYTES)
        found = (nearest["stamp"] == entries["stamp"]) & (entries["stamp"] != blank)
        entries[found] = nearest[found]
        return np.flatnonzero(~found)

    def fill(
        self, root: Path, files: Sequence[str], entries: Array, positions: Array
    ) -> dict[int, str]:
        damaged: dict[int, str] = {}
        if not len(positions):
            return damaged
        # A file that was only touched or renamed is read again, but keeps its slot.
        slot_of = dict(
            zip(self._known["content"].tolist(), self._known["slot"].tolist(), strict=True)
        )

        def read(position: int) -> Array | None:
            try:
                content = contents(root / files[position])
                entries["content"][position] = key = hashlib.sha256(content).digest()[:DIGEST_BYTES]
                if key not in slot_of:
                    return decode(content, self._shape).permute(1, 2, 0).numpy()
                entries["slot"][position] = slot_of[key]
            except DamagedImage as error:
                damaged[position] = str(error)
            return None

        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        in_hand = min(max(_MOST_BYTES_IN_HAND // self._slot_bytes, threads), _MOST_IMAGES_IN_HAND)
        # Threads will do, since Pillow decodes and resizes without the interpreter's lock.
        with (
            ThreadPoolExecutor(threads) as pool,
            progress_bar("Decoding images", len(positions)) as advance,
        ):
            for start in range(0, len(positions), in_hand):
                some = positions[start : start + in_hand].tolist()
                with self.pixels.open("r+b") as pixels:
                    pixels.seek(self._end)
                    for position, image in zip(some, pool.map(read, some), strict=True):
                        if image is not None:
                            pixels.write(image.tobytes())
                            entries["slot"][position] = self.slots
                            self.slots += 1
                        advance(1)
                    pixels.flush()
                    os.fsync(pixels.fileno())
                self._record(entries[[each for each in some if each not in damaged]])
        return dict(sorted(damaged.items()))

    def _record(self, entries: Array) -> None:
        with self._index.open("r+b") as index:
            # A kill may have left part of an entry at the end.
            size = index.seek(0, os.SEEK_END)
            index.seek(size - size % _ENTRY.itemsize)
            index.write(entries.tobytes())
