"""Lays a batch of images out on one sheet, and sheets out in an animation."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from pipetrain import DataInfo
from pipetrain.builtin.images import ImagePreprocess

_GAP = 2
_LINE = 13
# Pillow's own font has no accented letters, and names of files and classes do.
_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
_LEAST_SIDE, _LEAST_CAPTIONED_SIDE, _LONGEST_SIDE = 56, 112, 256
_NOT_FINITE = (255, 0, 255)
_MOST_FRAMES = 100
_LONGEST_CAPTION = 60
_FRAME_MS, _LAST_FRAME_MS = 200, 2000


def first_images(value: Any) -> Tensor | None:
    """The first batch of grey or colour images in an input or output, channels first."""
    if isinstance(value, Tensor):
        return value if value.ndim == 4 and value.shape[1] in (1, 3) else None
    if isinstance(value, Mapping | tuple | list):
        found = map(first_images, value.values() if isinstance(value, Mapping) else value)
        return next((each for each in found if each is not None), None)
    return None


def as_pixels(images: Tensor, data: DataInfo, like: Tensor | None = None) -> Tensor:
    """RGB bytes, channels last, with magenta for values that are not finite.

    `like` is real input on the same scale. Without it, the images' own range is stretched.
    """
    images = images.detach().float().cpu()
    preprocess = data.preprocess
    if like is None:
        scaled = _stretched(images, images)
    elif isinstance(preprocess, ImagePreprocess) and len(preprocess.mean) == images.shape[1]:
        mean, std = torch.tensor([preprocess.mean, preprocess.std])[:, :, None, None]
        scaled = images * std + mean
    else:
        scaled = _stretched(images, like.detach().float().cpu())
    levels = (scaled.nan_to_num().clamp(0, 1) * 255).round().byte()
    pixels = levels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous()
    pixels[~images.isfinite().all(1)] = torch.tensor(_NOT_FINITE, dtype=torch.uint8)
    return pixels


def _stretched(images: Tensor, like: Tensor) -> Tensor:
    # The range of a typical image, so that one wild sample does not turn the rest grey.
    values = like.flatten(1)
    low, high = values.amin(1).nanmedian(), values.amax(1).nanmedian()
    if low >= 0 and high <= 1:
        return images
    return (images - low) / (high - low).clamp(min=1e-12)


def sheet(pixels: Tensor, captions: Sequence[Sequence[str]] = ()) -> Image.Image:
    """A nearly square grid. Each caption is a few lines under its image."""
    count, height, width, _ = pixels.shape
    longest = max(height, width)
    least = _LEAST_CAPTIONED_SIDE if captions else _LEAST_SIDE
    zoom = min(math.ceil(least / longest), _LONGEST_SIDE / longest)
    size = (max(1, round(width * zoom)), max(1, round(height * zoom)))
    resampling = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    cell_width = max(size[0], least if captions else 0) + _GAP
    cell_height = size[1] + _GAP + max((len(lines) * _LINE + 4 for lines in captions), default=0)
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    page = Image.new("RGB", (columns * cell_width + _GAP, rows * cell_height + _GAP), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.truetype(_FONT, _LINE - 3)
    for position, image in enumerate(pixels):
        row, column = divmod(position, columns)
        left, top = column * cell_width + _GAP, row * cell_height + _GAP
        page.paste(Image.fromarray(image.numpy()).resize(size, resampling), (left, top))
        for number, line in enumerate(captions[position] if captions else ()):
            text = " ".join(line[-_LONGEST_CAPTION:].split())
            while font.getlength(text) > cell_width - _GAP:
                text = f"…{text[2:]}"  # The end of a file's path says the most.
            pen.text((left, top + size[1] + number * _LINE), text, fill="black", font=font)
    return page


def animate(files: Sequence[Path], out: Path) -> None:
    """A GIF of the sheets, or of evenly spaced ones among them, that rests on the last."""
    count = min(len(files), _MOST_FRAMES)
    sheets = []
    for position in torch.linspace(0, len(files) - 1, count).round().long().tolist():
        with Image.open(files[position]) as image:
            sheets.append(image.convert("RGB"))
    # A short batch makes a smaller sheet.
    size = (max(each.width for each in sheets), max(each.height for each in sheets))
    frames = [Image.new("RGB", size, "white") for _ in sheets]
    for frame, each in zip(frames, sheets, strict=True):
        frame.paste(each)
    durations = [_FRAME_MS] * (count - 1) + [_LAST_FRAME_MS]
    frames[0].save(out, save_all=True, append_images=frames[1:], duration=durations, loop=0)
