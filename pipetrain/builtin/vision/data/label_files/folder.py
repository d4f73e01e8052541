"""A folder of photos and their labels, with limits on the files that are read."""

import json
import posixpath
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pipetrain import InputError
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex, folded

_MOST_BYTES, _HEAD_BYTES = 2**31, 4096


class LabelFolder:
    """The images and the other files under `root`, by their paths from it, with / in them."""

    def __init__(self, root: Path, faults: Faults) -> None:
        self.root, self.faults, self.images = root, faults, ImageIndex(root)
        self._images = set(self.images.files)
        self._stems = {folded(_stem(file)) for file in self._images}
        self._paths = sorted((folded(it), it) for it in (*self._images, *self.images.others))

    def has_image(self, file: str) -> bool:
        """Whether an image in any folder has this file's stem."""
        return folded(_stem(file)) in self._stems

    def files(self, *suffixes: str) -> list[str]:
        return [file for file in self.images.others if file.lower().endswith(suffixes)]

    def at(self, place: str) -> list[str]:
        """The file with this path from the root, or those under the folder, in any letter case."""
        if Path(place).is_absolute():
            with suppress(ValueError, OSError):
                place = Path(place).resolve().relative_to(self.root.resolve()).as_posix()
        path = folded(posixpath.normpath(place.replace("\\", "/")))
        if path == ".":
            return [file for _, file in self._paths]
        # "0" is the character after "/".
        spans = ((path, f"{path}\0"), (f"{path}/", f"{path}0"))
        ends = ([bisect_left(self._paths, (it,)) for it in span] for span in spans)
        return [file for start, end in ends for _, file in self._paths[start:end]]

    def image(
        self, name: str, near: Iterable[str] = (), prefer: Callable[[str], bool] = bool
    ) -> str:
        """As `ImageIndex.find`, but it first looks in the folders `near`."""
        name = name.strip().replace("\\", "/")
        nearby = (posixpath.normpath(posixpath.join(it, name)) for it in near)
        # The longest end of a path from another machine says the most.
        found = next((it for it in (*nearby, *endings(name)[:-1]) if it in self._images), None)
        return found or self.images.find(name, prefer)

    def read(self, file: str, most: int = _MOST_BYTES) -> bytes:
        self._check_size(file, most)
        return self._read(file, -1)

    def head(self, file: str) -> bytes:
        """Its start, to tell its format by. Without zeros, ASCII is the same in UTF-16."""
        return self._read(file, _HEAD_BYTES).replace(b"\0", b"")

    def _check_size(self, file: str, most: int) -> None:
        if (path := self.root / file).is_file() and path.stat().st_size > most:
            raise InputError(f"{path} is over the limit of {most >> 20:,} MB for such a file")

    def _read(self, file: str, count: int) -> bytes:
        try:
            with (self.root / file).open("rb") as stream:
                return stream.read(count)
        except OSError as error:
            raise InputError(f"{self.root / file} cannot be read: {error.strerror}") from error

    def text(self, file: str, most: int = _MOST_BYTES) -> str:
        content = self.read(file, most)
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := content.decode(json.detect_encoding(content))):
                return text
        raise InputError(f"{self.root / file} is not UTF-8 text; save it in that encoding")

    def lines(self, file: str, most: int = _MOST_BYTES) -> list[tuple[str, str]]:
        """The place and text of each line that is not blank."""
        numbered = enumerate(map(str.strip, self.text(file, most).splitlines()), 1)
        return [(f"{file}, line {number}", line) for number, line in numbered if line]


def endings(path: str) -> list[str]:
    """The path, and what is left of it as each of its first folders is dropped."""
    parts = [it for it in path.replace("\\", "/").split("/") if it not in ("", ".", "..")][-64:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _stem(file: str) -> str:
    return posixpath.splitext(posixpath.basename(file))[0]
