"""Finds the image that a table or a label file names, however it spells the name."""

import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from pipetrain import InputError
from pipetrain.builtin.shared import first_few
from pipetrain.builtin.shared.image_files import SUFFIXES, about_other_formats, images_under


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
        self._by_stem: dict[str, list[str]] = {}
        for file in self.files:
            self._by_stem.setdefault(_folded(PurePosixPath(file).stem), []).append(file)
        self._paths = set(self.files)

    def find(self, name: str, prefer: Callable[[str], bool] = bool) -> str:
        """The file that is meant. Raises LookupError with the cause if there is not just one.

        Among several that fit, it takes the one that `prefer` is true of.
        """
        name = name.strip().replace("\\", "/").removeprefix("./")
        if name in self._paths:
            return name
        for found in self._matches(name):
            found = list(filter(prefer, found)) or found
            if len(found) == 1:
                return found[0]
            if found:
                raise LookupError(f"{name!r:.200} could be any of {first_few(found, 3)}")
        raise LookupError(f"there is no image {name!r:.200}")

    def _matches(self, name: str) -> Iterator[list[str]]:
        """From the strictest reading to the loosest."""
        bare = _without_suffix(name)
        namesakes = self._by_stem.get(_folded(bare.rpartition("/")[2]), [])
        for spelt in (str, _folded):
            yield [it for it in namesakes if _ends_alike(spelt(it), spelt(name))]
            # Photos are often converted after they were labelled.
            stems = {it: spelt(_without_suffix(it)) for it in namesakes}
            yield [it for it, stem in stems.items() if stem == spelt(bare)]
            yield [it for it, stem in stems.items() if _ends_alike(stem, spelt(bare))]


def _ends_alike(one: str, other: str) -> bool:
    """A name may lack some of its folders, or have more, from the machine it was labelled on."""
    return f"/{one}".endswith(f"/{other}") or other.endswith(f"/{one}")


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(SUFFIXES) else name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
