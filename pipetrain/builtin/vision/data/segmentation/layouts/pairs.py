"""Pairs a folder of photos with a folder of masks, by name."""

import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.builtin.vision.data.label_files.image_index import ImageIndex

PHOTO_FOLDERS = ("images", "image", "imgs", "img")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
MASK_ENDING = re.compile(r"[_. -](masks?|labels?|gt|seg|segmentation|l)$", re.IGNORECASE)


class Pair(NamedTuple):
    """The paths are from the root. A mask that has to be drawn has its `source`."""

    split: str
    photo: str
    mask: str
    source: bytes | None = None


class Files(NamedTuple):
    """Images in a folder: for the name that each is paired by, its path from the root."""

    folder: str
    paths: Mapping[str, str]

    @property
    def shown(self) -> str:
        return f"{self.folder or '.'}/"


def files_of(folder: str, names: list[str]) -> Files:
    return Files(folder, {name: posixpath.join(folder, name) for name in names})


def paired(photos: Files, masks: Files, faults: Faults) -> dict[str, str]:
    """The mask of each photo that has one."""
    index, mask_of = ImageIndex.of(list(photos.paths)), dict[str, str]()
    for mask, path in masks.paths.items():
        stem = mask.rpartition(".")[0]
        causes = []
        for name in dict.fromkeys([stem, MASK_ENDING.sub("", stem)]):
            try:
                photo = index.find(name)
            except LookupError as error:
                causes.append(str(error))
                continue
            if mask_of.setdefault(photo, mask) != mask:
                faults.add(path, f"{photo} has a mask already, {mask_of[photo]}")
            break
        else:
            is_missing = causes[0].startswith("there is no")
            faults.add(
                path, f"{photos.shown} has no image of that name" if is_missing else causes[0]
            )
    return {photos.paths[photo]: masks.paths[mask] for photo, mask in mask_of.items()}
