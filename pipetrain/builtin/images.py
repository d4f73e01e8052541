"""Reads images into uint8 tensors, and normalises batches of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from pipetrain import Batch, InputError

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_READ_AT_ONCE = 64
# More than CIFAR holds, and plenty to estimate two numbers for each channel of a larger set.
_MOST_VALUES_FITTED = 2**28


class ImagePreprocess:
    """Scales images of `shape` to 0..1, then normalises each channel.

    A `mean` or `std` that is not stated is fitted on the training split.
    """

    _moments: torch.Tensor

    def __init__(
        self,
        shape: Sequence[int] = (),
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
    ) -> None:
        self.load_state_dict({"shape": shape, "mean": mean, "std": std})

    def fit(self, batches: Iterable[Batch]) -> None:
        if self.mean and self.std:
            return
        mean, std = _channel_statistics(batches, channels=self.shape[0])
        self.load_state_dict(
            {"shape": self.shape, "mean": self.mean or mean, "std": self.std or std}
        )

    def __call__(self, batch: Batch) -> Batch:
        images = batch.input
        if self._moments.device != images.device:
            self._moments = self._moments.to(images.device)
        mean, std = self._moments
        scaled = images.to(torch.float32, copy=True)
        if images.dtype == torch.uint8:
            scaled.div_(255)
        return Batch(scaled.sub_(mean).div_(std), batch.target, batch.size)

    def read(self, path: Path) -> Iterator[tuple[list[str], torch.Tensor]]:
        """One image, or all those under a folder, named by their paths from it."""
        files = _image_files(path)
        folder = path if path.is_dir() else path.parent
        for start in range(0, len(files), _READ_AT_ONCE):
            some = files[start : start + _READ_AT_ONCE]
            names = [file.relative_to(folder).as_posix() for file in some]
            yield names, torch.stack([read_image(file, self.shape) for file in some])

    def state_dict(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "mean": self.mean, "std": self.std}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.shape = tuple(state["shape"])
        self.mean, self.std = list(state["mean"]), list(state["std"])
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
    files = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise InputError(f"{path} holds no images ({', '.join(sorted(_SUFFIXES))})")
    return files


def read_image(path: Path, shape: Sequence[int]) -> torch.Tensor:
    try:
        with Image.open(path) as image:
            return fit_image(image, shape)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error


def fit_image(image: Image.Image, shape: Sequence[int]) -> torch.Tensor:
    """Upright, scaled to cover `shape` (channels, height, width) and cropped about its centre."""
    channels, height, width = shape
    image = _opaque_8_bit(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
    image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).view(height, width, channels).permute(2, 0, 1)


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit levels at 255 instead of scaling them.
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
