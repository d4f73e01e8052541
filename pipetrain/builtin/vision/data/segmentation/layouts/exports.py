"""Finds a folder's photos and their masks, as people and labelling tools lay them out."""

import re
from collections.abc import Iterator
from functools import cached_property
from posixpath import basename, dirname, join, normpath
from typing import Literal, NamedTuple

from pipetrain import InputError
from pipetrain.builtin.shared import SPLIT_OF
from pipetrain.builtin.vision.data.label_files.folder import LabelFolder
from pipetrain.builtin.vision.data.label_files.splits import splits_in
from pipetrain.builtin.vision.data.segmentation.layouts.pairs import (
    MASK_ENDING,
    MASK_FOLDERS,
    PHOTO_FOLDERS,
    Files,
)

_PHOTO_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(PHOTO_FOLDERS)})(?![a-z])")
_MASK_WORDS = (*MASK_FOLDERS, "ann", "gt")
# CamVid has train/ beside trainannot/, and others have train_masks/.
_MASK_SUFFIXES = ("annot", *(f"{mark}{name}" for name in MASK_FOLDERS for mark in "_-"))
_BESIDE = re.compile(r"(.+)[_.-]mask\.[^./]+", re.IGNORECASE)
_CITYSCAPES_PHOTO = re.compile(r"_leftImg8bit(?=\.[^./]+$)", re.IGNORECASE)


class Twins(NamedTuple):
    """Photos, and the masks that may be theirs."""

    photos: Files
    masks: Files
    kind: Literal["folders", "beside", "voc", "camvid", "cityscapes"] = "folders"

    @property
    def has_unlabelled(self) -> bool:
        """Whether the tool exports the photos that nobody has labelled too."""
        return self.kind in ("voc", "camvid", "cityscapes")


class Finder:
    """`masks_dir` is the name that an Ultralytics data.yaml gives the folder of masks."""

    def __init__(self, folder: LabelFolder, masks_dir: str | None = None) -> None:
        self._folder, self._images = folder, set(folder.images.files)
        self._by_folder: dict[str, list[str]] = {}
        for file in folder.images.files:
            self._by_folder.setdefault(dirname(file), []).append(file)
        self._mask_names = (masks_dir.strip("/").lower(),) if masks_dir else _MASK_WORDS

    @cached_property
    def _folders(self) -> dict[str, str]:
        """Those that have images in or under them, by their paths in lower case."""
        found: dict[str, str] = {}
        for path in self._by_folder:
            while path and path.lower() not in found:
                found[path.lower()], path = path, dirname(path)
        return dict(sorted(found.items()))

    def twins(self, by_colour: bool = False) -> list[Twins]:
        """Of the first layout that is there. Cityscapes has masks of numbers, and in colour."""
        for layout in self._voc(), self._cityscapes(by_colour), self._apart(), self._beside():
            if found := list(layout):
                return found
        return []

    def _files(self, folder: str) -> Files:
        paths = (it for it in self._folder.at(folder) if it in self._images)
        return Files(
            folder, {it[len(folder) + 1 :]: it for it in paths if it.startswith(folder + "/")}
        )

    def _named(self, name: str) -> list[str]:
        return [path for lower, path in self._folders.items() if basename(lower) == name]

    def _sibling(self, path: str, *names: str) -> str | None:
        paths = (normpath(join(dirname(path), it)).lower() for it in names)
        return next(
            (self._folders[it] for it in paths if it in self._folders and it != path.lower()), None
        )

    def _no_photos(self, masks: str, name: str) -> InputError:
        return InputError(
            f"{self._folder.root / masks} has masks, but no photos are beside it; export them with "
            f"the images, or copy those into {name}/",
            option="root",
        )

    def _voc(self) -> Iterator[Twins]:
        """Also CVAT's "Segmentation mask". VOCdevkit has such a folder for each year."""
        for masks in self._named("segmentationclass"):
            if not (photos := self._sibling(masks, "jpegimages", *PHOTO_FOLDERS)):
                raise self._no_photos(masks, "JPEGImages")
            yield Twins(self._files(photos), self._files(masks), "voc")

    def _cityscapes(self, by_colour: bool) -> Iterator[Twins]:
        for folder in self._named("gtfine"):
            # Cityscapes' two archives are often unpacked into a folder each.
            photos = self._sibling(folder, "leftimg8bit", "imgsfine/leftimg8bit")
            if not (photos := photos or next(iter(self._named("leftimg8bit")), None)):
                raise self._no_photos(folder, "leftImg8bit")
            ending = f"_gtfine_{'color' if by_colour else 'labelids'}.png"
            paths = self._files(folder).paths.items()
            masks = {
                f"{name[: -len(ending)]}.png": it
                for name, it in paths
                if name.lower().endswith(ending)
            }
            names = {
                _CITYSCAPES_PHOTO.sub("", name): it
                for name, it in self._files(photos).paths.items()
            }
            yield Twins(Files(photos, names), Files(folder, masks), "cityscapes")

    def _apart(self) -> Iterator[Twins]:
        taken: set[str] = set()
        for lower, photos in self._folders.items():
            name = basename(lower)
            if dirname(photos) in taken or photos in taken:
                taken.add(photos)
                continue
            swapped = (it.join(_PHOTO_WORD.split(name)) for it in self._mask_names)
            # face/ and face_mask/ are classes.
            suffixes = _MASK_SUFFIXES if splits_in(name) else _MASK_SUFFIXES[:1]
            if masks := self._sibling(photos, *swapped, *(name + it for it in suffixes)):
                taken |= {photos, masks}
                kind: Literal["camvid", "folders"] = (
                    "camvid" if masks.lower() == f"{lower}annot" else "folders"
                )
                yield Twins(*_spelt_alike(self._files(photos), self._files(masks)), kind)

    def _beside(self) -> Iterator[Twins]:
        """As Roboflow's NAME_mask.png. A photo of a face mask has no twin without that ending."""
        found, count = [], 0
        for folder, files in self._by_folder.items():
            names = {basename(file): file for file in files}
            masks = {name: it for name, it in names.items() if _BESIDE.fullmatch(name)}
            photos = {name: it for name, it in names.items() if name not in masks}
            stems = {name.rpartition(".")[0] for name in photos} | photos.keys()
            count += sum(MASK_ENDING.sub("", name.rpartition(".")[0]) in stems for name in masks)
            if masks:
                found.append(Twins(Files(folder, photos), Files(folder, masks), "beside"))
        if 10 * count > len(self._images):
            yield from found


def _spelt_alike(photos: Files, masks: Files) -> tuple[Files, Files]:
    """So that masks/valid/ goes with images/val/."""
    own, theirs = (
        {name.partition("/")[0] for name in it.paths if "/" in name} for it in (photos, masks)
    )
    spelt = {SPLIT_OF[it.lower()]: it for it in sorted(own - theirs) if it.lower() in SPLIT_OF}
    renamed = {it: spelt.get(SPLIT_OF.get(it.lower(), ""), it) for it in theirs - own}
    parts = ((name.partition("/"), path) for name, path in masks.paths.items())
    paths = {renamed.get(first, first) + slash + rest: path for (first, slash, rest), path in parts}
    return photos, masks._replace(paths=paths)
