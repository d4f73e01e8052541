"""Puts photos with masks in their splits, by the subsets and lists of their layout."""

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
from pipetrain.builtin.vision.data.segmentation.layouts.exports import Twins
from pipetrain.builtin.vision.data.segmentation.layouts.pairs import Pair

Splits = Mapping[Any, str | Sequence[str]] | None

_SPLITS = ("train", "valid", "test")
_BEFORE_NUMBERS = re.compile(r"(\S+)( [0-9]+)+$")
_FIRST_COLUMN = re.compile(rf'(.+?(?:{"|".join(map(re.escape, SUFFIXES))}))["\s,;]', re.IGNORECASE)


class MaskFolder(LabelFolder):
    """A split's list names photos here, and never the masks, which have the same names."""

    def __init__(self, root: Path, faults: Faults) -> None:
        super().__init__(root, faults)
        self.set_photos(self.images.files)

    def set_photos(self, photos: Sequence[str], years: Iterable[Twins] = ()) -> None:
        self._photos = ImageIndex.of(photos)
        self._years = {
            f"{dirname(it.photos.folder)}/imagesets/".lstrip("/").lower(): it.photos for it in years
        }
        self._indexes = {lists: ImageIndex.of(list(it.paths)) for lists, it in self._years.items()}

    def image(
        self, name: str, near: Iterable[str] = (), prefer: Callable[[str], bool] = bool
    ) -> str:
        name, near = self._first_column(name), list(near)
        for lists, photos in self._years.items():
            if any(f"{it}/".lower().startswith(lists) for it in near):
                return photos.paths[self._indexes[lists].find(name)]
        for folder in near:
            with suppress(LookupError):
                if (path := self._photos.find(f"{folder}/{name}")).startswith(f"{folder}/"):
                    return path
        return self._photos.find(name, prefer)

    def has_image(self, file: str) -> bool:
        return super().has_image(self._first_column(file))

    def _first_column(self, line: str) -> str:
        """CamVid's lists have the mask after the photo, and Oxford's pets their class numbers."""
        found = _FIRST_COLUMN.match(line[:4096])
        if not found and not super().has_image(line):
            found = _BEFORE_NUMBERS.match(line[:4096])
        return found[1] if found else line

    def files(self, *suffixes: str) -> list[str]:
        """Pascal VOC has lists for its other tasks too."""
        return [
            it for it in super().files(*suffixes) if not it.lower().startswith(tuple(self._years))
        ]


def own_subsets(folder: MaskFolder, twins: Sequence[Twins], are_placed: bool) -> list[Subset]:
    """Those that the layout has, whatever their names. Folders that name a split need none."""
    groups: dict[str, list[str]] = {}
    for each in twins:
        if each.kind == "voc":
            continue
        for name, photo in each.photos.paths.items():
            group = (
                name.partition("/")[0]
                if each.kind == "cityscapes" and "/" in name
                else each.photos.folder
            )
            groups.setdefault("." if each.kind == "beside" else group, []).append(photo)
    if groups:
        return (
            []
            if any(map(splits_in, groups)) and not are_placed
            else [Subset(*it) for it in groups.items()]
        )
    subsets = []
    for each in twins:
        lists = join(dirname(each.photos.folder), "ImageSets")
        # Main also has a list for each class, such as cat_train.txt.
        main = [
            it
            for it in folder.at(f"{lists}/Main")
            if not re.search(r"\s-?[01]\s*$", folder.head(it).decode("latin-1").partition("\n")[0])
        ]
        loose = [it for it in folder.at(lists) if it.count("/") == lists.count("/") + 1]
        for file in next(
            filter(None, map(_texts, (folder.at(f"{lists}/Segmentation"), loose, main))), []
        ):
            subsets.append(Subset(basename(file)[:-4], listed_images(folder, file), file))
    return subsets


def _texts(files: Sequence[str]) -> list[str]:
    return [file for file in files if file.lower().endswith(".txt")]


def in_splits(
    folder: MaskFolder, pairs: Sequence[Pair], subsets: Sequence[Subset], splits: Splits
) -> list[Pair]:
    if not pairs:
        raise InputError(" ".join(["no photo has a mask.", *folder.faults.notes()]), option="root")
    places = splits and {key: [it] if isinstance(it, str) else it for key, it in splits.items()}
    split_of = assign_splits(folder, [(it.photo, it.mask) for it in pairs], subsets, places)
    placed = [
        it._replace(split=split_of[it.photo, it.mask])
        for it in pairs
        if (it.photo, it.mask) in split_of
    ]
    order = {file: at for at, file in enumerate(folder.images.files)}
    return sorted(placed, key=lambda pair: (_SPLITS.index(pair.split), order[pair.photo]))
