"""Normalises batches of images, and reads new ones for `predict`."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pipetrain import Batch, InputError
from pipetrain.builtin import memory
from pipetrain.builtin.image_files import (
    SUFFIXES,
    about_other_formats,
    images_under,
    printable,
    read_image,
)

_READ_AT_ONCE = 64
# More than CIFAR holds, and plenty to estimate two numbers for each channel of a larger set.
_MOST_VALUES_FITTED = 2**28


class ImagePreprocess:
    """Scales images of `shape` to 0..1, then normalises each channel.

    A `mean` or `std` that is not stated is a pretrained model's, or else fitted on the training
    split.
    """

    _moments: torch.Tensor

    def __init__(
        self,
        shape: Sequence[int] = (),
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
    ) -> None:
        self.shape = tuple(shape)
        self.restored = False
        """Whether it comes from a checkpoint, as the models' weights then do too."""
        self._stated = list(mean), list(std)
        self._adopted: tuple[list[float], list[float]] | None = None
        self._use(mean, std)

    def fit(self, batches: Iterable[Batch]) -> None:
        self.restored = False
        if self.mean and self.std:
            return
        mean, std = _channel_statistics(batches, channels=self.shape[0])
        self._use(self.mean or mean, self.std or std)

    def adopt(self, mean: list[float], std: list[float]) -> None:
        """Normalise as a pretrained model expects, unless the pipeline states otherwise."""
        if self.restored or all(self._stated):
            return
        if self._adopted not in (None, (mean, std)):
            raise InputError(
                "the pretrained models expect different normalisations; "
                "choose one with `mean` and `std` under [data]"
            )
        self._adopted = mean, std
        self._use(self._stated[0] or mean, self._stated[1] or std)

    def __call__(self, batch: Batch) -> Batch:
        images = batch.input
        if self._moments.device != images.device:
            self._moments = self._moments.to(images.device)
        mean, std = self._moments
        result = memory.empty(images.shape, torch.float32, images.device)
        for scaled, stored in memory.pieces(result, images):
            scaled.copy_(stored.contiguous())
            if images.dtype == torch.uint8:
                scaled.div_(255)
            scaled.sub_(mean).div_(std)
        return Batch(result, batch.target, batch.size)

    def read(self, path: Path) -> Iterator[tuple[list[str], torch.Tensor]]:
        """One image, or all those under a folder, named by their paths from it."""
        files = _image_files(path)
        folder = path if path.is_dir() else path.parent
        for start in range(0, len(files), _READ_AT_ONCE):
            some = files[start : start + _READ_AT_ONCE]
            names = [printable(file.relative_to(folder).as_posix()) for file in some]
            yield names, torch.stack([read_image(file, self.shape) for file in some])

    def state_dict(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "mean": self.mean, "std": self.std}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.shape, self.restored = tuple(state["shape"]), True
        self._use(state["mean"], state["std"])

    def _use(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = list(mean), list(std)
        moments = [self.mean, self.std] if self.mean and self.std else [[0.0], [1.0]]
        self._moments = torch.tensor(moments, dtype=torch.float32)[:, :, None, None]


def _channel_statistics(batches: Iterable[Batch], channels: int) -> tuple[list[float], list[float]]:
    # Counting each level is exact, so the result does not depend on batch size or thread count.
    counts = torch.zeros(channels, 256, dtype=torch.int64)
    for batch in batches:
        for channel in range(channels):
            counts[channel] += batch.input[:, channel].flatten().bincount(minlength=256)
        if counts.sum() >= _MOST_VALUES_FITTED:
            break
    shares = counts.double() / counts.sum(1, keepdim=True)
    levels = torch.arange(256, dtype=torch.float64) / 255
    mean = (shares * levels).sum(1)
    std = (shares * (levels - mean[:, None]).square()).sum(1).sqrt()
    return mean.tolist(), std.where(std > 0, 1.0).tolist()


def _image_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    skipped: list[Path] = []
    files = list(images_under(path, skipped))
    for note in about_other_formats(skipped):
        print(note, file=sys.stderr)
    if not files:
        raise InputError(f"{path} holds no images ({', '.join(SUFFIXES)})")
    return files
