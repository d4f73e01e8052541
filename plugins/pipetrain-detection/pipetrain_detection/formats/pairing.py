"""Finds the photo of each label file, in the formats that have a file for each photo."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import PurePosixPath

from pipetrain import InputError
from pipetrain.vision import splits_in
from pipetrain_detection.formats.folder import (
    MOST_BYTES_FOR_A_PHOTO,
    Folder,
    by_folder,
    few,
    folded,
    parent_of,
    stem_of,
)

_MASKS = re.compile(r"(^|/)(segmentation(class|object)\w*|masks?)/", re.IGNORECASE)
_PHOTOS = re.compile(r"(^|/)(jpeg)?images/", re.IGNORECASE)


def paired(folder: Folder, files: Sequence[str]) -> dict[str, str]:
    """Each photo's label file. A file with no photo is a fault.

    So is one with several. If they differ only in their suffix, each of them gets "".
    """
    index, pairs = _Index(folder), dict[str, str]()
    for together in by_folder(files).values():
        # One rule serves a whole folder, so a file whose photo is gone takes no other's.
        tried = ([rule(file) for file in together] for rule in index.rules)
        found: list[list[str]] = next(filter(any, tried), [[]] * len(together))
        for file, images in zip(together, found, strict=True):
            if not images:
                folder.faults.add(file, "it has no image")
            elif len(images) > 1:
                folder.faults.add(file, f"it could be for any of {few(images)}")
                if _bare(images[0]) == _bare(images[-1]):
                    pairs |= dict.fromkeys(images, "")
            elif (other := pairs.setdefault(images[0], file)) not in (file, ""):
                _check_same(folder, images[0], other, file)
    return pairs


def _check_same(folder: Folder, image: str, *files: str) -> None:
    one, other = (folder.read(file, MOST_BYTES_FOR_A_PHOTO).split() for file in files)
    if one != other:
        # The widest folder that has the first alone, so that the advice keeps its other splits.
        parents = map(str, reversed(PurePosixPath(files[0]).parents[:-1]))
        own = next((it for it in parents if not files[1].startswith(f"{it}/")), None)
        raise InputError(
            f"{image} has two sets of labels, {' and '.join(files)}; name all the folders to read, "
            f'as in labels = ["{own or parent_of(files[1])}"]',
            option="labels",
        )


class _Index:
    """`rules` give a label file's photos, from the strictest to the loosest."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._by_key: dict[object, list[str]] = {}
        for image in folder.images.files:
            path, stem = _bare(image), folded(stem_of(image))
            split = splits_in(parent_of(image))
            # A mask is never taken for the photo of a label file in another folder.
            loose = () if _MASKS.search(image) else (*_twins(path), (stem,), (split, stem))
            for key in (path, *loose):
                self._by_key.setdefault(key, []).append(image)
        self._likeliest = cache(self._likeliest_of)
        self.rules: list[Callable[[str], list[str]]] = [
            lambda file: self._likeliest(re.sub(r"^(.*/)?labels/", r"\1images/", _bare(file))),
            lambda file: self._likeliest(_bare(file)),
            self._in_twin_folder,
            self._by_stem,
            lambda file: [] if folder.has_image(file) else folder.uploads(file),
        ]

    def _likeliest_of(self, key: object) -> list[str]:
        """Previews often have the photos' names."""
        found = self._by_key.get(key, [])
        return list(filter(_PHOTOS.search, found)) or found

    def _in_twin_folder(self, file: str) -> list[str]:
        """As Annotations/a/1.xml is for JPEGImages/a/1.jpg."""
        found = list(filter(None, map(self._likeliest, _twins(_bare(file)))))
        return next((it for it in found if _PHOTOS.search(it[0])), found[0] if found else [])

    def _by_stem(self, file: str) -> list[str]:
        stem, splits = folded(stem_of(file)), splits_in(parent_of(file))
        if not splits:
            return self._likeliest((stem,))
        return self._likeliest((splits, stem)) or self._likeliest((frozenset(), stem))


def _bare(file: str) -> str:
    return folded(posixpath.splitext(file)[0])


def _twins(path: str) -> Iterator[str]:
    """With each folder in turn left open, but for the split that it names."""
    parts = path.split("/")
    for at in reversed(range(len(parts) - 1)):
        yield "/".join(
            [*parts[:at], "\0" + "".join(sorted(splits_in(parts[at]))), *parts[at + 1 :]]
        )
