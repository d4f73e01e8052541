"""A run's images and texts, for its page. This is the only module here that handles pixels."""

import base64
import io
import re
from collections import defaultdict
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

from PIL import Image

from pipetrain.records.record import SPLITS, Record
from pipetrain.records.samples import THUMBNAILS

_IMAGE_SUFFIXES = (".png", ".gif")
_MAX_IMAGES, _MAX_TEXTS, _MAX_TEXT_LENGTH = 12, 6, 8000
_MAX_PNG_BYTES = 200_000


def latest_images(folder: Path) -> tuple[list[str], int]:
    """The latest PNG and GIF files of each series, by their paths, and how many more there are."""
    names = _newest_first(folder, _IMAGE_SUFFIXES)
    return names[:_MAX_IMAGES], len(names[_MAX_IMAGES:])


def latest_texts(folder: Path) -> list[dict[str, str]]:
    """The `name` and the start of the `text` of the latest .txt files of each series."""
    texts = []
    for name in _newest_first(folder, (".txt",))[:_MAX_TEXTS]:
        # A resume deletes the files of later steps, so this one may be gone.
        with suppress(OSError), (folder / name).open(encoding="utf-8", errors="replace") as file:
            texts.append({"name": name, "text": file.read(_MAX_TEXT_LENGTH)})
    return texts


def _newest_first(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """A series is the files whose names differ only in digits. The series take turns."""
    if folder.is_symlink():
        return []
    series: dict[str, list[str]] = defaultdict(list)
    for path in folder.rglob("*"):
        if is_saved_image(folder, name := path.relative_to(folder).as_posix(), suffixes):
            series[re.sub(r"\d+", "", name)].append(name)
    newest_first = (sorted(series[key], key=_numbers, reverse=True) for key in sorted(series))
    return list(filter(None, chain(*zip_longest(*newest_first))))


def is_saved_image(folder: Path, name: str, suffixes: tuple[str, ...] = _IMAGE_SUFFIXES) -> bool:
    """Refuses a symlink, which could pull a file from elsewhere into a shared page."""
    if "\0" in name or Path(name).suffix not in suffixes:
        return False
    inside = folder.parent.resolve() / folder.name
    path = inside / name
    return path.is_relative_to(inside) and path.resolve() == path and path.is_file()


def thumbnail_url(record: Record, split: str | None, index: int) -> str | None:
    """The record's thumbnail of one sample as a data URL, if it has one."""
    if THUMBNAILS not in record.samples or split not in SPLITS:
        return None
    _, rows = record.samples[THUMBNAILS]
    rows = rows[(rows["split"] == SPLITS.index(split)) & (rows["index"] == index)]
    return _webp_url(Image.fromarray(rows["pixels"][0]), quality=90) if len(rows) else None


def file_url(path: Path) -> str:
    """An image file as a data URL. A large PNG becomes a WebP with the same size in pixels."""
    content, kind = path.read_bytes(), path.suffix[1:]
    if len(content) <= _MAX_PNG_BYTES or kind != "png":
        return _data_url(content, kind)
    with Image.open(path) as image:
        return _webp_url(image, quality=80)


def _webp_url(image: Image.Image, quality: int) -> str:
    image.save(file := io.BytesIO(), "WEBP", quality=quality)
    return _data_url(file.getvalue(), "webp")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]
