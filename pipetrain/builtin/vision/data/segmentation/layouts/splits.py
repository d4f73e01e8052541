"""Assigns photos with masks to splits, by the subsets and lists of their layout."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

from pipetrain import InputError
from pipetrain.builtin.shared.image_files import SUFFIXES
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex
from pipetrain.builtin.vision.data.label_files.splits import (
    Subset,
    assign_splits,
    listed_images,
    splits_in,
)
from pipetrain.builtin.vision.data.segmentation.layouts.exports import MaskSource
from pipetrain.builtin.vision.data.segmentation.layouts.pairs import MaskPair

Splits = Mapping[Any, str | Sequence[str]] | None

_SPLITS = ("train", "valid", "test")
_BEFORE_NUMBERS = re.compile(r"(\S+)( [0-9]+)+$")
_FIRST_COLUMN = re.compile(rf'(.+?(?:{"|".join(map(re.escape, SUFFIXES))}))["\s,;]', re.IGNORECASE)


class MaskFolder(LabelFolder):
    """Resolves the names in a split's list to photos, and never to their like-named masks."""

    def __init__(self, root: Path, faults: Faults) -> None:
        super().__init__(root, faults)
        self.set_photos(self.images.files)

    def set_photos(self, photos: Sequence[str], voc_years: Iterable[MaskSource] = ()) -> None:
        """Says which images are photos. In Pascal VOC, each year's lists name that year's alone."""
        self._photos = ImageIndex.of(photos)
        self._years: dict[str, tuple[Mapping[str, str], ImageIndex]] = {}
        for year in voc_years:
            lists = f"{dirname(year.photos.folder)}/imagesets/".lstrip("/").lower()
            self._years[lists] = year.photos.paths, ImageIndex.of(list(year.photos.paths))

    def image(
        self, name: str, near: Iterable[str] = (), prefer: Callable[[str], bool] = bool
    ) -> str:
        name, near = self._first_column(name), list(near)
        for lists, (paths, index) in self._years.items():
            if any(f"{folder}/".lower().startswith(lists) for folder in near):
                return paths[index.find(name)]
        for folder in near:
            with suppress(LookupError):
                if (path := self._photos.find(f"{folder}/{name}")).startswith(f"{folder}/"):
                    return path
        return self._photos.find(name, prefer)

    def has_image(self, file: str) -> bool:
        return super().has_image(self._first_column(file))

    def _first_column(self, line: str) -> str:
        """The photo on a line. CamVid's lists add the mask, and Oxford Pets' add numbers."""
        found = _FIRST_COLUMN.match(line[:4096])
        if not found and not super().has_image(line):
            found = _BEFORE_NUMBERS.match(line[:4096])
        return found[1] if found else line

    def files(self, *suffixes: str) -> list[str]:
        """Leaves out Pascal VOC's lists, most of which are for its other tasks."""
        lists = tuple(self._years)
        return [file for file in super().files(*suffixes) if not file.lower().startswith(lists)]


def layout_subsets(
    folder: MaskFolder, sources: Sequence[MaskSource], has_splits_option: bool
) -> list[Subset]:
    """The layout's folders or lists as subsets. Folders that name their splits need none."""
    groups: dict[str, list[str]] = {}
    for source in sources:
        if source.kind == "voc":
            continue
        for name, photo in source.photos.paths.items():
            group = "." if source.kind == "beside" else source.photos.folder
            if source.kind == "cityscapes" and "/" in name:
                group = name.partition("/")[0]
            groups.setdefault(group, []).append(photo)
    if not groups:
        lists = (file for source in sources for file in _voc_lists(folder, source))
        return [Subset(basename(file)[:-4], listed_images(folder, file), file) for file in lists]
    if any(map(splits_in, groups)) and not has_splits_option:
        return []
    return [Subset(name, photos) for name, photos in groups.items()]


def _voc_lists(folder: MaskFolder, source: MaskSource) -> list[str]:
    """The lists in ImageSets/Segmentation, or else in ImageSets, or else in ImageSets/Main."""
    lists = join(dirname(source.photos.folder), "ImageSets")
    loose = [file for file in folder.at(lists) if file.count("/") == lists.count("/") + 1]
    # Main also has a list for each class, such as cat_train.txt, with a flag on each line.
    main = [
        file
        for file in folder.at(f"{lists}/Main")
        if not re.search(r"\s-?[01]\s*$", folder.head(file).decode("latin-1").partition("\n")[0])
    ]
    for files in folder.at(f"{lists}/Segmentation"), loose, main:
        if texts := [file for file in files if file.lower().endswith(".txt")]:
            return texts
    return []


def assign_pairs(
    folder: MaskFolder, pairs: Sequence[MaskPair], subsets: Sequence[Subset], splits: Splits
) -> list[MaskPair]:
    """The pairs that are in a split, sorted by split and then as their photos are listed."""
    if not pairs:
        raise InputError(" ".join(["no photo has a mask.", *folder.faults.notes()]), option="root")
    stated = splits and {
        split: [paths] if isinstance(paths, str) else paths for split, paths in splits.items()
    }
    split_of = assign_splits(folder, [(pair.photo, pair.mask) for pair in pairs], subsets, stated)
    assigned = [
        pair._replace(split=split_of[pair.photo, pair.mask])
        for pair in pairs
        if (pair.photo, pair.mask) in split_of
    ]
    order = {file: position for position, file in enumerate(folder.images.files)}
    return sorted(assigned, key=lambda pair: (_SPLITS.index(pair.split), order[pair.photo]))
