"""Normalises batches of images, and reads new ones for `predict`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pipetrain import Batch, InputError, NewSamples, PreprocessMethods
from pipetrain.builtin.shared import batch_memory
from pipetrain.builtin.shared.image_arrays import images_from_array
from pipetrain.builtin.shared.image_decoding import DecodedImage, decode, upright_size
from pipetrain.builtin.shared.image_files import (
    DamagedImage,
    find_images,
    printable,
    read_image_bytes,
)
from pipetrain.builtin.shared.image_levels import Levels
from pipetrain.builtin.shared.image_recipe import image_recipe
from pipetrain.toolkit import Rule

_READ_BATCH, _FULL_SIZE_READ_BATCH = 64, 8
# The mean and std of a larger set are estimated from this many values. CIFAR has fewer.
_MAX_FITTED_VALUES = 2**28


class ImagePreprocess(PreprocessMethods):
    """Normalises each channel of images of `shape`, which come as uint8 or as floats from 0 to 1.

    A `mean` or `std` that is not stated is a pretrained model's, or else fitted on the training
    split.
    """

    stretch = False
    """Whether the whole image is resized to `shape`, instead of being cropped about its centre."""
    _moments: torch.Tensor

    def __init__(
        self,
        shape: Sequence[int] = (),
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
    ) -> None:
        self.shape, self.levels = tuple(shape), Levels()
        self.restored = False
        """Whether the state comes from a checkpoint, in which case the models' weights do too."""
        self._stated = list(mean), list(std)
        self._adopted: tuple[list[float], list[float]] | None = None
        self._inherited = False
        self._set_statistics(mean, std)

    def fit(self, batches: Iterable[Batch]) -> None:
        self.restored = False
        if self.mean and self.std:
            return
        mean, std = _channel_statistics(batches, channels=self.shape[0])
        self._set_statistics(self.mean or mean, self.std or std)

    def inherit(self, state: Mapping[str, Any]) -> list[str]:
        """Normalises as a parent run's weights expect, unless the pipeline states otherwise."""
        if len(state["mean"]) != self.shape[0]:
            return ["The weights had other channels, so the images are normalised anew."]
        if self.levels.is_high_depth and not self.levels.clip and (levels := state.get("levels")):
            vars(self.levels).update(levels | {"depths": self.levels.depths})
        self._inherited = True
        self._set_statistics(self._stated[0] or state["mean"], self._stated[1] or state["std"])
        if (self.mean, self.std) == (state["mean"], state["std"]):
            return ["The images keep the normalisation that the weights were trained with."]
        return ["The pipeline states another normalisation than the weights were trained with."]

    def adopt(self, mean: list[float], std: list[float]) -> None:
        """Normalises as a pretrained model expects, unless the pipeline states otherwise."""
        if self.restored or self._inherited or all(self._stated):
            return
        if self._adopted not in (None, (mean, std)):
            raise InputError(
                "the pretrained models expect different normalisations; "
                "choose one with `mean` and `std` under [data]"
            )
        self._adopted = mean, std
        self._set_statistics(self._stated[0] or mean, self._stated[1] or std)

    def __call__(self, batch: Batch) -> Batch:
        images = batch.input
        if self._moments.device != images.device:
            self._moments = self._moments.to(images.device)
        mean, std = self._moments
        result = batch_memory.empty(images.shape, torch.float32, images.device)
        for scaled, stored in batch_memory.chunks(result, images):
            scaled.copy_(stored)
            if images.dtype == torch.uint8:
                scaled.div_(255)
            scaled.sub_(mean).div_(std)
        return Batch(result, batch.target, batch.size)

    def read(self, path: Path) -> Iterator[NewSamples]:
        """Reads one image, or all images under a folder, named by their relative paths."""
        if self.shape[0] not in (1, 3):
            raise InputError(
                f"{path}: the model takes {self.shape[0]} channels, which image files do not have; "
                "give a .npy array"
            )
        files = find_images(path)
        folder = path if path.is_dir() else path.parent
        batch_size = _FULL_SIZE_READ_BATCH if self.stretch else _READ_BATCH
        for start in range(0, len(files), batch_size):
            chunk = files[start : start + batch_size]
            names = [printable(file.relative_to(folder).as_posix()) for file in chunk]
            images, problems = zip(*map(self._read_file, chunk), strict=True)
            if len(files) == 1 and problems[0]:
                raise InputError(f"{files[0]} cannot be read for this model: {problems[0]}")
            stored = [self.levels.stored(image.pixels, image.depth) for image in images]
            inputs = torch.from_numpy(np.stack(stored)).permute(0, 3, 1, 2)
            sizes = [(image.height, image.width) for image in images] if self.stretch else None
            yield NewSamples(names, inputs, list(problems), sizes)

    def default_sizes(self, images: torch.Tensor) -> list[tuple[int, int]] | None:
        """Arrays come at the model's size."""
        return [(images.shape[-2], images.shape[-1])] * len(images) if self.stretch else None

    def placement(self, file: Path) -> tuple[tuple[int, int], tuple[int, int, int, int]] | None:
        """A cropped image's upright size, and the box in it that the model sees."""
        if self.stretch:
            return None
        try:
            with Image.open(file) as image:
                height, width, _ = upright_size(image).values()
        except OSError:
            return None
        scale = min(width / self.shape[2], height / self.shape[1])
        left = round((width - scale * self.shape[2]) / 2)
        top = round((height - scale * self.shape[1]) / 2)
        return (width, height), (left, top, width - left, height - top)

    def _read_file(self, file: Path) -> tuple[DecodedImage, str | None]:
        keep_depth = Rule.IMAGE_BIT_DEPTH.applies()
        try:
            image = decode(read_image_bytes(file), self.shape, keep_depth, self.stretch)
        except DamagedImage as error:
            channels, height, width = self.shape
            blank = DecodedImage(np.zeros((height, width, channels), np.uint8), height=1, width=1)
            return blank, f"it is not a readable image: {error}"
        return image, self.levels.problem(image.depth, image.lowest, image.highest)

    def from_array(self, rows: np.ndarray) -> tuple[torch.Tensor, list[str | None]]:
        return images_from_array(rows, self.shape, self.levels)

    def recipe(self) -> dict[str, Any]:
        keep_depth = Rule.IMAGE_BIT_DEPTH.applies()
        return image_recipe(self.shape, self.mean, self.std, self.levels, keep_depth, self.stretch)

    def state_dict(self) -> dict[str, Any]:
        state = {"shape": list(self.shape), "mean": self.mean, "std": self.std}
        return state | {"levels": asdict(self.levels)} if self.levels.is_high_depth else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.shape, self.restored = tuple(state["shape"]), True
        self._set_statistics(state["mean"], state["std"])
        # Updated in place, since the datasets share the object.
        vars(self.levels).update(state.get("levels", {}))

    def _set_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = list(mean), list(std)
        moments = [self.mean, self.std] if self.mean and self.std else [[0.0], [1.0]]
        self._moments = torch.tensor(moments, dtype=torch.float32)[:, :, None, None]


def _channel_statistics(batches: Iterable[Batch], channels: int) -> tuple[list[float], list[float]]:
    batches = iter(batches)
    first = next(batches)
    measure = _float_statistics if first.input.is_floating_point() else _uint8_statistics
    mean, std = measure(itertools.chain([first], batches), channels)
    return mean.tolist(), std.where(std > 0, 1.0).tolist()


def _uint8_statistics(batches: Iterable[Batch], channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    # Counting each level is exact, so the result does not depend on batch size or thread count.
    counts = torch.zeros(channels, 256, dtype=torch.int64)
    for batch in batches:
        for channel in range(channels):
            counts[channel] += batch.input[:, channel].flatten().bincount(minlength=256)
        if counts.sum() >= _MAX_FITTED_VALUES:
            break
    frequencies = counts.double() / counts.sum(1, keepdim=True)
    levels = torch.arange(256, dtype=torch.float64) / 255
    mean = (frequencies * levels).sum(1)
    return mean, (frequencies * (levels - mean[:, None]).square()).sum(1).sqrt()


def _float_statistics(batches: Iterable[Batch], channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    # Image by image in NumPy, so that here too batch size and thread count change nothing.
    means, variances, values = [], [], 0
    for batch in batches:
        for image in batch.input.numpy():
            planes = image.reshape(channels, -1).astype(np.float64)
            means.append(planes.mean(1))
            variances.append(planes.var(1))
        values += batch.input.numel()
        if values >= _MAX_FITTED_VALUES:
            break
    std = np.sqrt(np.mean(variances, 0) + np.var(means, 0))
    return torch.from_numpy(np.mean(means, 0)), torch.from_numpy(std)
