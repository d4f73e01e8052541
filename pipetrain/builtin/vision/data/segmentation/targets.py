"""Cached masks as a dataset's targets, at the model's size and at full size."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipetrain.builtin.shared import batch_memory
from pipetrain.builtin.shared.image_decoding import DecodedImage
from pipetrain.builtin.shared.image_files import DamagedImage
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.builtin.vision.data.cache.store import decode_cached
from pipetrain.builtin.vision.data.segmentation import records
from pipetrain.builtin.vision.data.segmentation.records import Mask, MaskKind, MaskRecord


@dataclass(frozen=True)
class MaskTargets:
    """One split's masks. For each mask, `labels` has the class number of each distinct value."""

    pixels: MappedArray
    entries: np.ndarray
    orientations: np.ndarray
    labels: Sequence[np.ndarray]

    @property
    def keys(self) -> np.ndarray:
        """A row for each mask, which changes with its file and with the classes of its values."""
        files = self.entries["content"].copy().view("<u8").reshape(-1, 2)
        classes = [zlib.crc32(labels.tobytes()) for labels in self.labels]
        return np.column_stack([files, np.array(classes, np.uint64)])

    def get_batch(self, indices: Tensor) -> Tensor:
        # int16 is quicker to augment, and the loader converts it to int64 afterwards.
        shape = (len(indices), *self.pixels.array.shape[1:3])
        masks = batch_memory.empty(shape, torch.int16, indices.device)
        for mask, row in zip(masks.numpy(), indices.tolist(), strict=True):
            value_indices = self._record(row).at_model_size(self.orientations[row])
            self.labels[row].take(value_indices, out=mask, mode="clip")
        return masks

    def full_size_targets(self, indices: Tensor) -> list[Tensor]:
        masks = []
        for row in indices.tolist():
            value_indices = self._record(row).full_size(self.orientations[row])
            masks.append(torch.from_numpy(self.labels[row].take(value_indices)))
        return masks

    def _record(self, row: int) -> MaskRecord:
        return MaskRecord(self.pixels.array, self.entries[row])


class DrawnMasks:
    """Masks that are drawn from other labels, such as polygons, and kept in the image cache.

    `sources` maps a photo's position to bytes, from which alone `draw` makes the class numbers of
    the upright photo. `draw` runs in threads, and raises ValueError for damaged labels. `variant`
    must change whenever the same bytes would be drawn differently.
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
        def decode(source: bytes) -> DecodedImage:
            try:
                pixels = draw(source)
            except ValueError as error:
                raise DamagedImage(str(error)) from error
            if pixels.dtype != np.uint8 and len(np.unique(pixels)) > records.MAX_VALUES:
                raise DamagedImage(f"one mask may have up to {records.MAX_VALUES} classes")
            return records.encode_mask(Mask(MaskKind.GRAY, pixels), size)

        contents = list(sources.values())
        self._store = decode_cached(
            root.resolve(), contents, (1, *size), cache, decode, (records.RECORD_FORMAT, variant)
        )
        self._rows = {position: row for row, position in enumerate(sources)}
        self.damaged: dict[int, str] = {
            position: self._store.damaged[row]
            for position, row in self._rows.items()
            if row in self._store.damaged
        }
        """Why a mask cannot be drawn, by its position."""

    def pixel_counts(self, positions: Sequence[int]) -> Counter[int]:
        """The number of pixels of each class in these masks."""
        counts: Counter[int] = Counter()
        for position in positions:
            counts.update(dict(self._values(position)[["number", "pixels"]].tolist()))
        return counts

    def targets(self, positions: np.ndarray) -> MaskTargets:
        """The targets of these photos. Pass this method to `Photos.data`."""
        entries = self._store.entries[[self._rows[position] for position in positions]]
        labels = [self._values(position)["number"].astype(np.int16) for position in positions]
        return MaskTargets(self._store.pixels, entries, np.ones(len(entries), int), labels)

    def _values(self, position: int) -> np.ndarray:
        entry = self._store.entries[self._rows[position]]
        return MaskRecord(self._store.pixels.array, entry).values
