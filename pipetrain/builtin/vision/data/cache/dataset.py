"""The dataset of a split of images, which is read from the cache a whole batch at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain import DatasetMethods
from pipetrain.builtin.shared import batch_memory
from pipetrain.builtin.shared.image_decoding import DEPTHS
from pipetrain.builtin.shared.image_levels import Levels
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.builtin.vision.data.cache.store import image_at


class CachedImages(DatasetMethods):
    """`targets` is a tensor, or an object whose `get_batch(indices)` gives those of a batch."""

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
        if hasattr(targets, "full_size_targets"):
            self.full_size_targets = targets.full_size_targets

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        images, targets = self.get_batch(torch.tensor([index]))
        if isinstance(targets, Mapping):
            return images[0], {key: each[0] for key, each in targets.items()}
        return images[0], targets[0]

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Any]:
        rows, targets = indices.numpy(), self._targets
        if self._levels.is_high_depth or self._depths[rows].any():
            images = torch.from_numpy(np.stack([self._stored(row) for row in rows]))
        else:
            stored = self._pixels.array
            images = batch_memory.empty((len(rows), *stored.shape[1:]), torch.uint8, indices.device)
            stored.take(self._slots[rows], axis=0, out=images.numpy(), mode="clip")
        wanted = targets[indices] if isinstance(targets, Tensor) else targets.get_batch(indices)
        # Channels stay last in memory, where torch resizes bytes three times as fast.
        return images.permute(0, 3, 1, 2), wanted

    def _stored(self, row: int) -> np.ndarray:
        depth = self._depths[row]
        image = image_at(self._pixels.array, self._slots[row], depth)
        return self._levels.stored(image, DEPTHS[depth])
