"""Normalising images for a pretrained model, and drawing a batch of them as a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from pipetrain.api.data import DataInfo
from pipetrain.api.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFont import FreeTypeFont
    from torch import Tensor, nn

_GAP = 2
_LINE_HEIGHT = 13
_MIN_SIDE, _MIN_CAPTIONED_SIDE, _MAX_SIDE = 56, 112, 256
_ANNOTATED_SIDE = 320
_NOT_FINITE_COLOR = (255, 0, 255)
_MAX_CAPTION = 60


@runtime_checkable
class _Normalizer(Protocol):
    """A preprocess that normalises each channel, as that of the built-in image data does."""

    mean: list[float]
    std: list[float]

    def adopt(self, mean: list[float], std: list[float]) -> None: ...


def adopt_normalization(
    model: nn.Module, data: DataInfo, mean: Sequence[float], std: Sequence[float]
) -> None:
    """Has the images normalised as a pretrained model expects, on the scale 0..1.

    The data's preprocessor normalises them if it can. If not, the model normalises uint8 inputs.
    """
    if data.input_shape is None or len(data.input_shape) != 3:
        raise InputError(f"this model takes images, but the inputs' shape is {data.input_shape}")
    channels = data.input_shape[0]
    mean, std = (
        list(values) if len(values) == channels else [fmean(values)] * channels
        for values in (mean, std)
    )
    if isinstance(data.preprocess, _Normalizer):
        data.preprocess.adopt(mean, std)
    else:
        model.register_forward_pre_hook(partial(_normalize_bytes, mean, std), prepend=True)


def _normalize_bytes(
    mean: list[float], std: list[float], model: nn.Module, inputs: tuple[Tensor, ...]
) -> Tensor | None:
    import torch

    if inputs[0].dtype != torch.uint8:
        return None
    mean_std = torch.tensor([mean, std], device=inputs[0].device)[:, :, None, None]
    return (inputs[0] / 255 - mean_std[0]) / mean_std[1]


def first_images(value: Any) -> Tensor | None:
    """The first batch of grey or colour images in an input or output, channels first."""
    from torch import Tensor

    if isinstance(value, Tensor):
        return value if value.ndim == 4 and value.shape[1] in (1, 3) else None
    if isinstance(value, Mapping | tuple | list):
        candidates = map(first_images, value.values() if isinstance(value, Mapping) else value)
        return next((images for images in candidates if images is not None), None)
    return None


def image_grid(
    images: Tensor,
    data: DataInfo,
    *,
    like: Tensor | None = None,
    captions: Sequence[Sequence[str]] = (),
    annotate: Callable[[Tensor], Tensor | None] | None = None,
) -> Image:
    """A nearly square picture of the images, each with the lines of its caption under it.

    `like` is real input on the same scale. Without it, the images' own range is stretched.
    `annotate` may draw on the images, as a task's method of that name does.
    """
    from PIL import Image, ImageDraw

    pixels = as_pixels(images, data, like)
    annotated = None if annotate is None else annotate(_resized_for_annotation(pixels))
    pixels = pixels if annotated is None else annotated.permute(0, 2, 3, 1).contiguous()
    count, height, width, _ = pixels.shape
    longest = max(height, width)
    min_side = _MIN_CAPTIONED_SIDE if captions else _MIN_SIDE
    zoom = min(math.ceil(min_side / longest), _MAX_SIDE / longest) if annotated is None else 1
    size = (max(1, round(width * zoom)), max(1, round(height * zoom)))
    resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    cell_width = max(size[0], min_side if captions else 0) + _GAP
    cell_height = (
        size[1] + _GAP + max((len(lines) * _LINE_HEIGHT + 4 for lines in captions), default=0)
    )
    columns = math.ceil(math.sqrt(count if annotated is None else count * height / width))
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    page = Image.new("RGB", (columns * cell_width + _GAP, rows * cell_height + _GAP), "white")
    draw, font = ImageDraw.Draw(page), label_font()
    for position, image in enumerate(pixels):
        row, column = divmod(position, columns)
        left, top = column * cell_width + _GAP, row * cell_height + _GAP
        page.paste(Image.fromarray(image.numpy()).resize(size, resampling), (left, top))
        for number, line in enumerate(captions[position] if captions else ()):
            text = " ".join(line[-_MAX_CAPTION:].split())
            while font.getlength(text) > cell_width - _GAP:
                text = f"…{text[2:]}"  # The end of a file's path says the most.
            draw.text((left, top + size[1] + number * _LINE_HEIGHT), text, fill="black", font=font)
    return page


def _resized_for_annotation(pixels: Tensor) -> Tensor:
    """The images with channels first, at a size where lines and words are legible."""
    from torch.nn import functional

    zoom = _ANNOTATED_SIDE / max(pixels.shape[1:3])
    size = [max(1, round(side * zoom)) for side in pixels.shape[1:3]]
    return functional.interpolate(pixels.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)


def label_font() -> FreeTypeFont:
    """The font of captions. Pillow's default lacks the accented letters that class names have."""
    import matplotlib
    from PIL import ImageFont

    file = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(file, _LINE_HEIGHT - 3)


def class_color(number: int) -> tuple[int, int, int]:
    """The RGB colour that a class has in every picture. The first sixty all differ."""
    from matplotlib import colormaps

    page, place = divmod(number % 60, 20)
    # Each of these maps has shades of one colour side by side, so the strongest are taken first.
    shades = 4 if page else 2
    shade, hue = divmod(place, 20 // shades)
    color = colormaps[("tab20", "tab20b", "tab20c")[page]](hue * shades + shade, bytes=True)
    return int(color[0]), int(color[1]), int(color[2])


def as_pixels(images: Tensor, data: DataInfo, like: Tensor | None) -> Tensor:
    """RGB bytes, channels last, with magenta for values that are not finite."""
    images = images.detach().float().cpu()
    preprocess = data.preprocess
    if like is None:
        scaled = _stretched(images, images)
    elif isinstance(preprocess, _Normalizer) and len(preprocess.mean) == images.shape[1]:
        mean, std = images.new_tensor([preprocess.mean, preprocess.std])[:, :, None, None]
        scaled = images * std + mean
    else:
        scaled = _stretched(images, like.detach().float().cpu())
    levels = (scaled.nan_to_num().clamp(0, 1) * 255).round().byte()
    pixels = levels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous()
    pixels[~images.isfinite().all(1)] = pixels.new_tensor(_NOT_FINITE_COLOR)
    return pixels


def _stretched(images: Tensor, like: Tensor) -> Tensor:
    # The range of a typical image, so that one wild sample does not turn the rest grey.
    values = like.flatten(1)
    low, high = values.amin(1).nanmedian(), values.amax(1).nanmedian()
    if low >= 0 and high <= 1:
        return images
    return (images - low) / (high - low).clamp(min=1e-12)
