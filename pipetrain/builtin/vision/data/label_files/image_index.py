"""Finds the image that a table or a label file names, however it spells the name."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pipetrain import InputError
from pipetrain.builtin.shared import first_few
from pipetrain.builtin.shared.image_files import SUFFIXES, about_other_formats, images_under

_MOST_NAMED = 4


class ImageIndex:
    """The images under a folder. `files` has their paths from it, in order, with / in them."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            fault = "is not a folder" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {fault}", option="root")
        skipped: list[Path] = []
        self.files = [it.relative_to(folder).as_posix() for it in images_under(folder, skipped)]
        visible = (it for it in skipped if not it.name.startswith(".") and it.is_file())
        self.others = [it.relative_to(folder).as_posix() for it in visible]
        """The files that are no images, but for hidden ones."""
        self.notes = about_other_formats(skipped)
        self._index()

    @classmethod
    def of(cls, files: Sequence[str]) -> "ImageIndex":
        """Of these names, with no look at the disk."""
        index = cls.__new__(cls)
        index.files, index.others, index.notes = list(files), [], []
        index._index()
        return index

    def _index(self) -> None:
        self._by_stem: dict[str, list[str]] = {}
        for file in self.files:
            self._by_stem.setdefault(folded(PurePosixPath(file).stem), []).append(file)
        self._paths = set(self.files)
        self._namesakes: dict[str, _Namesakes] = {}

    def find(self, name: str, prefer: Callable[[str], bool] = bool) -> str:
        """The file that is meant. Raises LookupError with the cause if there is not just one.

        Among several that fit, it takes the one that `prefer` is true of. Its answers are kept, so
        pass the same function each time.
        """
        name = name.strip().replace("\\", "/").removeprefix("./")
        if name in self._paths:
            return name
        stem = folded(_without_suffix(name).rpartition("/")[2])
        namesakes = self._namesakes.get(stem) or _Namesakes(self._by_stem.get(stem, []))
        if len(namesakes.files) > 1:
            self._namesakes[stem] = namesakes
        found = namesakes.matches(name, prefer)
        if len(found) > 1:
            raise LookupError(f"{name!r:.200} could be any of {first_few(found, 3)}")
        if not found:
            raise LookupError(f"there is no image {name!r:.200}")
        return found[0]

    def find_url(self, url: str) -> str:
        """As `find`, for the address that a web tool such as Label Studio has for a photo."""
        name = unquote(url.partition("?d=")[2] or url.partition("?")[0])
        # Label Studio puts eight hex digits before an upload's name, and makes its spaces _.
        last = name.replace("\\", "/").rpartition("/")[2]
        original = re.sub(r"^[0-9a-f]{8}-", "", last)
        for spelling in name, last, original:
            with suppress(LookupError):
                return self.find(spelling)
        return self.find(self._with_spaces.get(original, original))

    @cached_property
    def _with_spaces(self) -> dict[str, str]:
        names = (file.rpartition("/")[2] for file in self.files)
        return {name.replace(" ", "_"): name for name in names if " " in name}


class _Namesakes:
    """Files with one stem, indexed by the ends of their paths so that none is searched for."""

    def __init__(self, files: Sequence[str]) -> None:
        self.files = files
        self._indexes: dict[object, tuple[dict[str, list[str]], dict[str, list[str]]]] = {}
        self._preferred: dict[object, list[str]] = {}
        self._depth = max((file.count("/") for file in files), default=0) + 1

    def matches(self, name: str, prefer: Callable[[str], bool]) -> list[str]:
        """The first few that fit, by the strictest reading under which any does."""
        for groups in self._readings(name):
            if groups := [group for group in groups if group]:
                preferred = [it for group in groups for it in self._first_preferred(group, prefer)]
                found = preferred or [it for group in groups for it in group[:_MOST_NAMED]]
                return sorted(set(found))
        return []

    def _readings(self, name: str) -> Iterator[list[list[str]]]:
        for spelt in (str, folded):
            # Photos are often converted after they were labelled.
            for cut in (str, _without_suffix):
                wanted, (by_path, by_end) = spelt(cut(name)), self._index(spelt, cut)
                if cut is _without_suffix:
                    yield [by_path.get(wanted, [])]
                # A name may lack some folders, or have more, from the machine it was labelled on.
                shorter = (by_path.get(end, []) for end in _ends(wanted, self._depth))
                yield [by_end.get(wanted, []), *shorter]

    def _index(
        self, spelt: Callable[[str], str], cut: Callable[[str], str]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        if (spelt, cut) not in self._indexes:
            by_path, by_end = self._indexes[spelt, cut] = {}, {}
            for file in self.files:
                path = spelt(cut(file))
                by_path.setdefault(path, []).append(file)
                for end in _ends(path, self._depth):
                    by_end.setdefault(end, []).append(file)
        return self._indexes[spelt, cut]

    def _first_preferred(self, group: list[str], prefer: Callable[[str], bool]) -> list[str]:
        key = id(group), prefer  # The indexes keep every group alive.
        if key not in self._preferred:
            self._preferred[key] = list(islice(filter(prefer, group), _MOST_NAMED))
        return self._preferred[key]


def _ends(path: str, most: int) -> list[str]:
    """Such as "c", "b/c" and "a/b/c", up to `most` parts."""
    parts = path.rsplit("/", most)[-most:]
    return ["/".join(parts[at:]) for at in range(len(parts))]


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
