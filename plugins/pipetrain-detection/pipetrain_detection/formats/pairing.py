"""Finds the photo of each label file, in the formats that have a file for each photo."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import PurePosixPath
from posixpath import dirname, splitext

from pipetrain import InputError
from pipetrain.vision import splits_in
from pipetrain_detection.formats.folder import (
    MAX_BYTES_PER_PHOTO,
    ExportFolder,
    by_folder,
    folded,
    quoted,
    stem_of,
)

_MASKS = re.compile(r"(^|/)(segmentation(class|object)\w*|masks?)/", re.IGNORECASE)
_PHOTOS = re.compile(r"(^|/)(jpeg)?images/", re.IGNORECASE)


def pair_label_files(folder: ExportFolder, files: Sequence[str]) -> dict[str, str]:
    """Each photo's label file. A label file with no photo, or with several, is a fault.

    If the several photos differ only in their suffix, each of them maps to "".
    """
    index, pairs = _Index(folder), dict[str, str]()
    for siblings in by_folder(files).values():
        # One rule serves a whole folder, so a file whose photo is missing cannot take another.
        tried = ([rule(file) for file in siblings] for rule in index.rules)
        found: list[list[str]] = next(filter(any, tried), [[]] * len(siblings))
        for file, images in zip(siblings, found, strict=True):
            if not images:
                folder.faults.add(file, "it has no image")
            elif len(images) > 1:
                folder.faults.add(file, f"it could be for any of {quoted(images)}")
                if _path_stem(images[0]) == _path_stem(images[-1]):
                    pairs |= dict.fromkeys(images, "")
            elif (other := pairs.setdefault(images[0], file)) not in (file, ""):
                _check_same(folder, images[0], other, file)
    return pairs


def _check_same(folder: ExportFolder, image: str, *files: str) -> None:
    first, second = (folder.read(file, MAX_BYTES_PER_PHOTO).split() for file in files)
    if first != second:
        # Suggest the topmost folder that has only the first file, to keep its other splits.
        parents = map(str, reversed(PurePosixPath(files[0]).parents[:-1]))
        exclusive = (parent for parent in parents if not files[1].startswith(f"{parent}/"))
        raise InputError(
            f"{image} has two sets of labels, {' and '.join(files)}; name all the folders to read, "
            f'as in labels = ["{next(exclusive, dirname(files[1]))}"]',
            option="labels",
        )


class _Index:
    """Each of the `rules` finds a label file's photos. They go from strictest to loosest."""

    def __init__(self, folder: ExportFolder) -> None:
        self._folder = folder
        self._by_key: dict[object, list[str]] = {}
        for image in folder.images.files:
            path, stem = _path_stem(image), folded(stem_of(image))
            split = splits_in(dirname(image))
            # A mask is never taken for the photo of a label file in another folder.
            loose = () if _MASKS.search(image) else (*_wildcard_paths(path), (stem,), (split, stem))
            for key in (path, *loose):
                self._by_key.setdefault(key, []).append(image)
        self._lookup = cache(self._uncached_lookup)
        self.rules: list[Callable[[str], list[str]]] = [
            lambda file: self._lookup(re.sub(r"^(.*/)?labels/", r"\1images/", _path_stem(file))),
            lambda file: self._lookup(_path_stem(file)),
            self._in_parallel_folder,
            self._by_stem,
            lambda file: [] if folder.has_image(file) else folder.uploads(file),
        ]

    def _uncached_lookup(self, key: object) -> list[str]:
        """Prefers images in a folder of photos, since previews often have the same names."""
        found = self._by_key.get(key, [])
        return list(filter(_PHOTOS.search, found)) or found

    def _in_parallel_folder(self, file: str) -> list[str]:
        """Pairs Annotations/a/1.xml with JPEGImages/a/1.jpg, for example."""
        found = list(filter(None, map(self._lookup, _wildcard_paths(_path_stem(file)))))
        photos = [images for images in found if _PHOTOS.search(images[0])]
        return next(iter(photos or found), [])

    def _by_stem(self, file: str) -> list[str]:
        stem, splits = folded(stem_of(file)), splits_in(dirname(file))
        if not splits:
            return self._lookup((stem,))
        return self._lookup((splits, stem)) or self._lookup((frozenset(), stem))


def _path_stem(file: str) -> str:
    return folded(splitext(file)[0])


def _wildcard_paths(path: str) -> Iterator[str]:
    """The path with each folder in turn replaced by a wildcard, which keeps the folder's split."""
    parts = path.split("/")
    for depth in reversed(range(len(parts) - 1)):
        wildcard = "\0" + "".join(sorted(splits_in(parts[depth])))
        yield "/".join([*parts[:depth], wildcard, *parts[depth + 1 :]])
