"""Makes datasets of cached images, which are read a whole batch at a time."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain import DatasetMethods, members_of
from pipetrain.builtin.shared import batch_memory
from pipetrain.builtin.shared.image_decoding import DEPTHS
from pipetrain.builtin.shared.image_files import printable
from pipetrain.builtin.shared.image_levels import Levels
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.builtin.vision.data.cache.levels import fit_levels
from pipetrain.builtin.vision.data.cache.store import DecodedImages, image_at
from pipetrain.toolkit import LazyFields

# Roboflow names the augmented copies of a photo NAME_jpg.rf.HASH.jpg.
_ROBOFLOW_NAME = re.compile(r"([^/]+?)\.rf\.[0-9A-Za-z]+[^/]*$")


class CachedImages(DatasetMethods):
    """One split. `targets` is a tensor, or has `get_batch(indices)` as in `Photos.data`."""

    def __init__(
        self,
        pixels: MappedArray,
        entries: np.ndarray,
        levels: Levels,
        targets: Any,
        fingerprint: str,
        fields: Mapping[str, Any],
    ) -> None:
        self._pixels, self._levels, self._targets = pixels, levels, targets
        self._slots, self._depths = entries["slot"].copy(), entries["depth"].copy()
        self.fingerprint, self.sample_fields = fingerprint, fields
        self.sample_keys = {"file contents": entries["content"].copy().view("<u8").reshape(-1, 2)}
        if isinstance(targets, Tensor):
            self.targets = targets
        else:
            self.sample_keys["target"] = targets.keys
        if (full_size := members_of(targets, DatasetMethods).full_size_targets) is not None:
            self.full_size_targets = full_size

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        images, targets = self.get_batch(torch.tensor([index]))
        if isinstance(targets, Mapping):
            return images[0], {key: values[0] for key, values in targets.items()}
        return images[0], targets[0]

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Any]:
        rows, targets = indices.numpy(), self._targets
        if self._levels.is_high_depth or self._depths[rows].any():
            images = torch.from_numpy(np.stack([self._stored(row) for row in rows]))
        else:
            stored = self._pixels.array
            images = batch_memory.empty((len(rows), *stored.shape[1:]), torch.uint8, indices.device)
            stored.take(self._slots[rows], axis=0, out=images.numpy(), mode="clip")
        target = targets[indices] if isinstance(targets, Tensor) else targets.get_batch(indices)
        # Channels stay last in memory, where torch resizes bytes three times as fast.
        return images.permute(0, 3, 1, 2), target

    def _stored(self, row: int) -> np.ndarray:
        depth = self._depths[row]
        image = image_at(self._pixels.array, self._slots[row], depth)
        return self._levels.stored(image, DEPTHS[depth])


class CachedSplits:
    """The splits of the decoded `files`, given the `positions` of each split's files.

    It fits the `levels` that the splits share. `level_notes` and `after_split` are for `Data`.
    """

    def __init__(
        self,
        store: DecodedImages,
        files: Sequence[str],
        positions: Mapping[str, np.ndarray],
        stated_levels: tuple[float, float] | None,
    ) -> None:
        self._pixels = store.pixels
        self._entries = {split: store.entries[chosen] for split, chosen in positions.items()}
        self.levels, self.level_notes, self.after_split = fit_levels(
            store.pixels.array, self._entries, stated_levels
        )
        self.names = {
            split: [printable(files[position]) for position in chosen.tolist()]
            for split, chosen in positions.items()
        }
        entries = np.concatenate(list(self._entries.values()))
        pairs = entries[["pixels_checksum", "content"]].tolist()
        files_with = Counter(pixels for pixels, _ in set(pairs))
        self._repeated = {pixels for pixels, count in files_with.items() if count > 1}
        """The checksums of pixels that different files have, as after a change of tags."""

    def dataset(
        self,
        split: str,
        targets: Any,
        classes: Sequence[str],
        fields: Mapping[str, Any],
        name_scopes: Sequence[object] | None = None,
    ) -> CachedImages:
        """With `name_scopes`, equal file names mean the same photo only within one scope."""
        entries, (height, width, channels) = self._entries[split], self._pixels.array.shape[1:]
        keys = targets.numpy() if isinstance(targets, Tensor) else targets.keys
        digest = hashlib.sha256(repr(((channels, height, width), list(classes))).encode())
        digest.update(entries["content"].tobytes() + keys.tobytes())
        if originals := self._originals(split, name_scopes):
            fields = LazyFields(fields.__getitem__, fields, {"copy_of": originals})
        return CachedImages(self._pixels, entries, self.levels, targets, digest.hexdigest(), fields)

    def _originals(self, split: str, scopes: Sequence[object] | None) -> list[str | None]:
        """A key for each photo that its copies share. Empty if the data shows no copies."""
        names = self.names[split]
        matches = [_ROBOFLOW_NAME.search(name) if ".rf." in name else None for name in names]
        if not (self._repeated or any(matches)):
            return []
        checksums = self._entries[split]["pixels_checksum"].tolist()
        scopes = scopes or [""] * len(names)
        return [
            f"{scope}/{match[1]}" if match else str(pixels) if pixels in self._repeated else None
            for match, scope, pixels in zip(matches, scopes, checksums, strict=True)
        ]
