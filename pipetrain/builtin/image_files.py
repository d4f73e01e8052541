"""Finds image files among the strays that real folders hold, and decodes them."""

import io
import mimetypes
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from pipetrain import InputError

SUFFIXES = (
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
)  # fmt: skip
# By content, whatever the suffix says. Pillow's other formats include some that start programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}
_UNREADABLE = (
    OSError, EOFError, SyntaxError, ValueError, TypeError, IndexError, RuntimeError, struct.error,
    Image.DecompressionBombError,
)  # fmt: skip


class DamagedImage(Exception):
    """Its message is the cause alone."""


def entries(folder: Path, skipped: list[Path]) -> tuple[list[Path], list[Path]]:
    """The folders and the images directly inside, by name. The rest is added to `skipped`."""
    try:
        found = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}") from error
    folders: list[Path] = []
    images: list[Path] = []
    for entry in found:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            skipped.append(path)
        elif path.is_dir():
            leads_back = entry.is_symlink() and _is_above(path, folder)
            (skipped if leads_back else folders).append(path)
        else:
            (images if entry.name.lower().endswith(SUFFIXES) else skipped).append(path)
    return folders, images


def _is_above(link: Path, folder: Path) -> bool:
    target = link.resolve()
    return any(each.resolve().is_relative_to(target) for each in (folder, *folder.parents))


def images_under(folder: Path, skipped: list[Path]) -> Iterator[Path]:
    folders, images = entries(folder, skipped)
    yield from images
    for each in folders:
        yield from images_under(each, skipped)


def about_other_formats(skipped: Sequence[Path]) -> list[str]:
    """A phone's photos look like any others to their owner, so say why they were left out."""
    images = [
        path
        for path in skipped
        if (mimetypes.guess_type(f"x{path.suffix}")[0] or "").startswith("image/")
        and not path.name.startswith(".")
        and path.suffix.lower() not in SUFFIXES
    ]
    formats = printable(", ".join(sorted({path.suffix.lower() for path in images})))
    note = f"Left out {len(images)} image(s) in a format that is not read ({formats})"
    return [f"{note}; convert them to JPEG or PNG."] if images else []


def printable(name: str) -> str:
    """A file's name need not be UTF-8, but the log and the records must be."""
    return os.fsencode(name).decode(errors="backslashreplace")


def read_image(path: Path, shape: Sequence[int]) -> torch.Tensor:
    try:
        return decode(contents(path), shape)
    except DamagedImage as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error


def contents(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise DamagedImage("it leads to no file")
        return path.read_bytes()
    except OSError as error:
        raise DamagedImage(error.strerror) from error


def decode(content: bytes, shape: Sequence[int]) -> torch.Tensor:
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            # A large JPEG decodes at a half to an eighth of its size in a fraction of the time.
            image.draft(None, (2 * max(shape[1:]),) * 2)
            return fit_image(image, shape)
    except UnidentifiedImageError as error:
        raise DamagedImage("it is in no known format" if content else "it is empty") from error
    except _UNREADABLE as error:
        raise DamagedImage(str(error)) from error


def fit_image(image: Image.Image, shape: Sequence[int]) -> torch.Tensor:
    """Upright, scaled to cover `shape` (channels, height, width) and cropped about its centre."""
    channels, height, width = shape
    image = _opaque_8_bit(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
    image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).view(height, width, channels).permute(2, 0, 1)


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips levels at 255 instead of scaling them.
        levels = np.asarray(image)
        white = 65535 if image.mode != "F" else 1 if levels.max() <= 1 else 255
        return Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
