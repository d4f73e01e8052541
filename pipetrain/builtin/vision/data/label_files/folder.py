"""A folder of photos and their labels, with limits on the files that are read."""

import json
import posixpath
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pipetrain import InputError
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex, folded, stem_of

_MAX_BYTES, _HEAD_BYTES = 2**31, 4096


class LabelFolder:
    """The images and label files under `root`, named by their relative POSIX paths."""

    def __init__(self, root: Path, faults: Faults) -> None:
        self.root, self.faults, self.images = root, faults, ImageIndex(root)
        self._images = set(self.images.files)
        self._stems = {folded(stem_of(file)) for file in self._images}
        self._paths = sorted((folded(file), file) for file in (*self._images, *self.images.others))

    def has_image(self, file: str) -> bool:
        """Whether an image in any folder has this file's stem."""
        return folded(stem_of(file)) in self._stems

    def files(self, *suffixes: str) -> list[str]:
        return [file for file in self.images.others if file.lower().endswith(suffixes)]

    def at(self, place: str) -> list[str]:
        """The file at the path `place`, or all files under that folder. Ignores letter case."""
        if Path(place).is_absolute():
            with suppress(ValueError, OSError):
                place = Path(place).resolve().relative_to(self.root.resolve()).as_posix()
        path = folded(posixpath.normpath(place.replace("\\", "/")))
        if path == ".":
            return [file for _, file in self._paths]
        files = []
        # The paths are sorted, and "0" is the character after "/".
        for first, beyond in (path, f"{path}\0"), (f"{path}/", f"{path}0"):
            start, end = bisect_left(self._paths, (first,)), bisect_left(self._paths, (beyond,))
            files += [file for _, file in self._paths[start:end]]
        return files

    def image(
        self, name: str, near: Iterable[str] = (), prefer: Callable[[str], bool] = bool
    ) -> str:
        """Like `ImageIndex.find`, but looks in the folders `near` first."""
        name = name.strip().replace("\\", "/")
        nearby = (posixpath.normpath(posixpath.join(folder, name)) for folder in near)
        # For a path from another machine, the longest tail that exists is the best match.
        found = next(filter(self._images.__contains__, (*nearby, *path_tails(name)[:-1])), None)
        return found or self.images.find(name, prefer)

    def read(self, file: str, most: int = _MAX_BYTES) -> bytes:
        self._check_size(file, most)
        return self._read(file, -1)

    def head(self, file: str) -> bytes:
        """The file's first bytes, to tell its format by. Drops the zeros of UTF-16."""
        return self._read(file, _HEAD_BYTES).replace(b"\0", b"")

    def _check_size(self, file: str, max_bytes: int) -> None:
        if (path := self.root / file).is_file() and path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes >> 20:,} MB for such a file")

    def _read(self, file: str, count: int) -> bytes:
        try:
            with (self.root / file).open("rb") as stream:
                return stream.read(count)
        except OSError as error:
            raise InputError(f"{self.root / file} cannot be read: {error.strerror}") from error

    def text(self, file: str, most: int = _MAX_BYTES) -> str:
        content = self.read(file, most)
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := content.decode(json.detect_encoding(content))):
                return text
        raise InputError(f"{self.root / file} is not UTF-8 text; save it in that encoding")

    def lines(self, file: str, most: int = _MAX_BYTES) -> list[tuple[str, str]]:
        """The location ("FILE, line N") and the text of each line that is not blank."""
        numbered = enumerate(map(str.strip, self.text(file, most).splitlines()), 1)
        return [(f"{file}, line {number}", line) for number, line in numbered if line]


def path_tails(path: str) -> list[str]:
    """For "a/b/c": "a/b/c", "b/c" and "c". Drops "." and "..", and takes backslashes too."""
    parts = path.replace("\\", "/").split("/")
    parts = [part for part in parts if part not in ("", ".", "..")][-64:]
    return ["/".join(parts[start:]) for start in range(len(parts))]
