"""Finds the image files in a folder, and reads their bytes."""

import mimetypes
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipetrain import InputError
from pipetrain.toolkit import escape_controls, list_data

SUFFIXES = (
    ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif",
    ".tiff", ".webp",
)  # fmt: skip
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}


class DamagedImage(Exception):
    """A file that cannot be decoded. The message is the cause, and the caller adds the path."""


def require_folder(root: Path) -> None:
    if not root.is_dir():
        fault = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"{root} {fault}", option="root")


def list_folder(folder: Path, skipped: list[Path]) -> tuple[list[Path], list[Path]]:
    """The subfolders and the images in `folder`, sorted. Adds everything else to `skipped`."""
    folders: list[Path] = []
    images: list[Path] = []
    for path in list_data(folder):
        if path.name.startswith(".") or path.name in _SYSTEM_FOLDERS:
            skipped.append(path)
        elif path.is_dir():
            leads_back = path.is_symlink() and _is_above(path, folder)
            (skipped if leads_back else folders).append(path)
        else:
            (images if path.name.lower().endswith(SUFFIXES) else skipped).append(path)
    return folders, images


def _is_above(link: Path, folder: Path) -> bool:
    target = link.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in (folder, *folder.parents))


def images_under(folder: Path, skipped: list[Path]) -> Iterator[Path]:
    folders, images = list_folder(folder, skipped)
    yield from images
    for subfolder in folders:
        yield from images_under(subfolder, skipped)


def find_images(path: Path) -> list[Path]:
    """The image at `path`, or all images under it if it is a folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    skipped: list[Path] = []
    files = list(images_under(path, skipped))
    for note in other_format_notes(skipped):
        print(escape_controls(note), file=sys.stderr)
    if not files:
        raise InputError(f"{path} holds no images ({', '.join(SUFFIXES)})")
    return files


def other_format_notes(skipped: Sequence[Path]) -> list[str]:
    """A note on images that were skipped for their format, such as a phone's .heic files."""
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
    """Escapes the bytes of a file's name that are not UTF-8, for the log and the records."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def read_image_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise DamagedImage("it leads to no file")
        return path.read_bytes()
    except OSError as error:
        raise DamagedImage(error.strerror) from error
