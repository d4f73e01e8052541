"""Finds the image that a table or a label file names, however it spells the name."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pipetrain.builtin.shared.image_files import (
    SUFFIXES,
    images_under,
    other_format_notes,
    require_folder,
)
from pipetrain.toolkit import first_few

_MAX_MATCHES = 4
# Label Studio puts eight hex digits before the name of an upload, and again in some exports.
_UPLOAD_PREFIX, _EXPORT_PREFIX = re.compile(r"^[0-9a-f]{8}-"), re.compile(r"^[0-9a-f]{8}__")


class ImageIndex:
    """The images under a folder. `files` lists their relative POSIX paths, in order."""

    def __init__(self, folder: Path) -> None:
        require_folder(folder)
        skipped: list[Path] = []
        self.files = [path.relative_to(folder).as_posix() for path in images_under(folder, skipped)]
        visible = (path for path in skipped if not path.name.startswith(".") and path.is_file())
        self.others = [path.relative_to(folder).as_posix() for path in visible]
        """The files that are neither images nor hidden."""
        self.notes = other_format_notes(skipped)
        self._index()

    @classmethod
    def of(cls, files: Sequence[str]) -> "ImageIndex":
        """An index of these paths, made without reading the disk."""
        index = cls.__new__(cls)
        index.files, index.others, index.notes = list(files), [], []
        index._index()
        return index

    def _index(self) -> None:
        self._by_stem: dict[str, list[str]] = {}
        for file in self.files:
            self._by_stem.setdefault(folded(PurePosixPath(file).stem), []).append(file)
        self._paths = set(self.files)
        self._same_stem: dict[str, _SameStem] = {}

    def find(self, name: str, prefer: Callable[[str], bool] = bool) -> str:
        """The file that `name` refers to. Raises LookupError unless exactly one fits.

        Among several matches, those that `prefer` accepts win. Its results are cached, so pass the
        same function each time.
        """
        name = name.strip().replace("\\", "/").removeprefix("./")
        if name in self._paths:
            return name
        stem = folded(_without_suffix(name).rpartition("/")[2])
        same_stem = self._same_stem.get(stem) or _SameStem(self._by_stem.get(stem, []))
        if len(same_stem.files) > 1:
            self._same_stem[stem] = same_stem
        found = same_stem.matches(name, prefer)
        if len(found) > 1:
            raise LookupError(f"{name!r:.200} could be any of {first_few(found, 3)}")
        if not found:
            raise LookupError(f"there is no image {name!r:.200}")
        return found[0]

    def find_url(self, url: str) -> str:
        """Like `find`, for a photo's URL in a web tool such as Label Studio."""
        path = unquote(url.partition("?d=")[2] or url.partition("?")[0])
        name = posixpath.basename(path.replace("\\", "/"))
        original = _UPLOAD_PREFIX.sub("", name)
        for spelling in path, name, original:
            with suppress(LookupError):
                return self.find(spelling)
        names = map(posixpath.basename, self.find_uploads(stem_of(original)))
        by_upload_name = {name.replace(" ", "_"): name for name in names if " " in name}
        return self.find(by_upload_name.get(original, original))

    def find_uploads(self, stem: str) -> list[str]:
        """The images that Label Studio knows by this stem: with a prefix, and _ for a space."""
        stem, by_stem = folded(stem).replace(" ", "_"), self._by_upload_stem
        original = _UPLOAD_PREFIX.sub("", _EXPORT_PREFIX.sub("", stem))
        return by_stem.get(stem) or by_stem.get(original, [])

    @cached_property
    def _by_upload_stem(self) -> dict[str, list[str]]:
        by_stem: dict[str, list[str]] = {}
        for file in self.files:
            stem = _EXPORT_PREFIX.sub("", folded(stem_of(file)))
            by_stem.setdefault(stem.replace(" ", "_"), []).append(file)
        return by_stem


class _SameStem:
    """Files that share a stem, indexed by the tails of their paths so that a lookup is O(1)."""

    def __init__(self, files: Sequence[str]) -> None:
        self.files = files
        self._indexes: dict[object, tuple[dict[str, list[str]], dict[str, list[str]]]] = {}
        self._preferred: dict[object, list[str]] = {}
        self._depth = max((file.count("/") for file in files), default=0) + 1

    def matches(self, name: str, prefer: Callable[[str], bool]) -> list[str]:
        """The first few files that fit `name`, under the strictest rule that finds any."""
        for groups in self._candidates(name):
            if groups := [group for group in groups if group]:
                found = [file for group in groups for file in self._first_preferred(group, prefer)]
                found = found or [file for group in groups for file in group[:_MAX_MATCHES]]
                return sorted(set(found))
        return []

    def _candidates(self, name: str) -> Iterator[list[list[str]]]:
        """For each rule, from the strictest to the loosest, the groups of files that fit."""
        for normalize in (str, folded):
            # Photos are often converted after they were labelled.
            for trim in (str, _without_suffix):
                key, (by_path, by_tail) = normalize(trim(name)), self._index(normalize, trim)
                if trim is _without_suffix:
                    yield [by_path.get(key, [])]
                # A name may lack some folders, or have more, from the machine it was labelled on.
                shorter = (by_path.get(tail, []) for tail in _path_tails(key, self._depth))
                yield [by_tail.get(key, []), *shorter]

    def _index(
        self, normalize: Callable[[str], str], trim: Callable[[str], str]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        if (normalize, trim) not in self._indexes:
            by_path, by_tail = self._indexes[normalize, trim] = {}, {}
            for file in self.files:
                path = normalize(trim(file))
                by_path.setdefault(path, []).append(file)
                for tail in _path_tails(path, self._depth):
                    by_tail.setdefault(tail, []).append(file)
        return self._indexes[normalize, trim]

    def _first_preferred(self, group: list[str], prefer: Callable[[str], bool]) -> list[str]:
        key = id(group), prefer  # The indexes keep every group alive.
        if key not in self._preferred:
            self._preferred[key] = list(islice(filter(prefer, group), _MAX_MATCHES))
        return self._preferred[key]


def _path_tails(path: str, max_parts: int) -> list[str]:
    """For "a/b/c": "a/b/c", "b/c" and "c", with at most `max_parts` parts each."""
    parts = path.rsplit("/", max_parts)[-max_parts:]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def folded(name: str) -> str:
    """Ignores letter case, and how an accent is encoded."""
    return unicodedata.normalize("NFC", name).casefold()


def stem_of(file: str) -> str:
    return posixpath.splitext(posixpath.basename(file))[0]
