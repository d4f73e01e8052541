"""Masks in the cache, at two sizes, as the targets of a dataset of photos."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipetrain.builtin.shared import batch_memory
from pipetrain.builtin.shared.image_decoding import Decoded
from pipetrain.builtin.shared.image_files import DamagedImage
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.builtin.vision.data.cache.store import decode_cached
from pipetrain.builtin.vision.data.segmentation.records import (
    FORMAT,
    GREY,
    MOST_VALUES,
    Mask,
    MaskRecord,
    encode,
)


@dataclass(frozen=True)
class Masks:
    """One split's masks. `labels` has, for each, the class number of each of its values."""

    pixels: MappedArray
    entries: np.ndarray
    orientations: np.ndarray
    labels: Sequence[np.ndarray]

    @property
    def keys(self) -> np.ndarray:
        """They change with a mask's file, and with what its values stand for."""
        files = self.entries["content"].copy().view("<u8").reshape(-1, 2)
        meanings = [zlib.crc32(each.tobytes()) for each in self.labels]
        return np.column_stack([files, np.array(meanings, np.uint64)])

    def get_batch(self, indices: Tensor) -> Tensor:
        # Short integers are quicker to augment, and the loader widens them afterwards.
        shape = (len(indices), *self.pixels.array.shape[1:3])
        masks = batch_memory.empty(shape, torch.int16, indices.device)
        for mask, row in zip(masks.numpy(), indices.tolist(), strict=True):
            places = self._record(row).small(self.orientations[row])
            self.labels[row].take(places, out=mask, mode="clip")
        return masks

    def full_size_targets(self, indices: Tensor) -> list[Tensor]:
        return [
            torch.from_numpy(
                self.labels[row].take(self._record(row).full_size(self.orientations[row]))
            )
            for row in indices.tolist()
        ]

    def _record(self, row: int) -> MaskRecord:
        return MaskRecord(self.pixels.array, self.entries[row])


class DrawnMasks:
    """Masks that are drawn from other labels, and kept in the cache for the data under `root`.

    `sources` has a few bytes for each photo's position, from which alone `draw` makes the upright
    photo's class numbers. `draw` runs in threads, and raises ValueError if the labels are damaged.
    `variant` must change whenever the same bytes would be drawn differently.
    """

    def __init__(
        self,
        root: Path,
        sources: Mapping[int, bytes],
        draw: Callable[[bytes], np.ndarray],
        size: Sequence[int],
        cache: Path | None,
        variant: str,
    ) -> None:
        def decode(source: bytes) -> Decoded:
            try:
                pixels = draw(source)
            except ValueError as error:
                raise DamagedImage(str(error)) from error
            if pixels.dtype != np.uint8 and len(np.unique(pixels)) > MOST_VALUES:
                raise DamagedImage(f"one mask may have up to {MOST_VALUES} classes")
            return encode(Mask(GREY, pixels), size)

        contents = list(sources.values())
        self._store = decode_cached(
            root.resolve(), contents, (1, *size), cache, decode, (FORMAT, variant)
        )
        self._rows = {position: row for row, position in enumerate(sources)}
        self.damaged: dict[int, str] = {
            position: self._store.damaged[row]
            for position, row in self._rows.items()
            if row in self._store.damaged
        }
        """The position of each mask that cannot be drawn, and why."""

    def pixel_counts(self, positions: Sequence[int]) -> Counter[int]:
        """Of each class number, in these masks."""
        counts: Counter[int] = Counter()
        for position in positions:
            counts.update(dict(self._values(position)[["number", "pixels"]].tolist()))
        return counts

    def targets(self, positions: np.ndarray) -> Masks:
        """For `Photos.data`."""
        entries = self._store.entries[[self._rows[position] for position in positions]]
        labels = [self._values(position)["number"].astype(np.int16) for position in positions]
        return Masks(self._store.pixels, entries, np.ones(len(entries), int), labels)

    def _values(self, position: int) -> np.ndarray:
        entry = self._store.entries[self._rows[position]]
        return MaskRecord(self._store.pixels.array, entry).values
