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


class MaskPair(NamedTuple):
    """A photo and its mask, by their paths. A mask that must be drawn has its `source`."""

    split: str
    photo: str
    mask: str
    source: bytes | None = None


class NamedImages(NamedTuple):
    """The images of a folder. `paths` maps the name that each is paired by to its path."""

    folder: str
    paths: Mapping[str, str]

    @property
    def display_name(self) -> str:
        return f"{self.folder or '.'}/"


def named_images(folder: str, names: list[str]) -> NamedImages:
    return NamedImages(folder, {name: posixpath.join(folder, name) for name in names})


def pair_by_name(photos: NamedImages, masks: NamedImages, faults: Faults) -> dict[str, str]:
    """The mask of each photo that has one. A mask without a photo is a fault."""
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
            missing = f"{photos.display_name} has no image of that name"
            faults.add(path, missing if causes[0].startswith("there is no") else causes[0])
    return {photos.paths[photo]: masks.paths[mask] for photo, mask in mask_of.items()}
