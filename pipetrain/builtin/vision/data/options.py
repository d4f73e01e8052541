"""The options that all of this plugin's data factories share. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pipetrain import InputError

if TYPE_CHECKING:
    from pipetrain.builtin.shared.image_preprocess import ImagePreprocess

_Preprocess = TypeVar("_Preprocess", bound="ImagePreprocess")


@dataclass(frozen=True)
class ImageOptions:
    """`shape` is (channels, height, width). The docstring of `folder` explains the rest."""

    shape: tuple[int, ...]
    normalize: bool
    mean: float | list[float] | None
    std: float | list[float] | None
    cache: Path | None = None
    levels: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not self.normalize and (self.mean is not None or self.std is not None):
            raise InputError("`mean` and `std` need normalize = true", option="normalize")

    def build(self, preprocess: type[_Preprocess]) -> _Preprocess:
        mean, std = (self.mean, self.std) if self.normalize else (0.0, 1.0)
        means, stds = self._per_channel(mean, "mean"), self._per_channel(std, "std")
        return preprocess(self.shape, means, stds)

    def _per_channel(self, value: float | list[float] | None, option: str) -> Sequence[float]:
        channels = self.shape[0]
        if not isinstance(value, list):
            return () if value is None else [value] * channels
        if len(value) != channels:
            message = f"{len(value)} values for images of {channels} channel(s)"
            raise InputError(message, option=option)
        return value
