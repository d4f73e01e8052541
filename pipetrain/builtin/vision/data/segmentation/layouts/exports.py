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
    NamedImages,
)

_PHOTO_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(PHOTO_FOLDERS)})(?![a-z])")
_MASK_WORDS = (*MASK_FOLDERS, "ann", "gt")
# CamVid has train/ beside trainannot/, and others have train_masks/.
_MASK_SUFFIXES = ("annot", *(f"{mark}{name}" for name in MASK_FOLDERS for mark in "_-"))
_MASK_NAME = re.compile(r"(.+)[_.-]mask\.[^./]+", re.IGNORECASE)
_CITYSCAPES_PHOTO = re.compile(r"_leftImg8bit(?=\.[^./]+$)", re.IGNORECASE)


class MaskSource(NamedTuple):
    """A folder of photos, the folder of their masks, and the kind of layout they are in."""

    photos: NamedImages
    masks: NamedImages
    kind: Literal["folders", "beside", "voc", "camvid", "cityscapes"] = "folders"

    @property
    def has_unlabelled(self) -> bool:
        """Whether the tool also exports photos that nobody has labelled."""
        return self.kind in ("voc", "camvid", "cityscapes")


class LayoutFinder:
    """Tries each known layout. `masks_dir` is the masks' folder in an Ultralytics data.yaml."""

    def __init__(self, folder: LabelFolder, masks_dir: str | None = None) -> None:
        self._folder, self._images = folder, set(folder.images.files)
        self._by_folder: dict[str, list[str]] = {}
        for file in folder.images.files:
            self._by_folder.setdefault(dirname(file), []).append(file)
        self._mask_names = (masks_dir.strip("/").lower(),) if masks_dir else _MASK_WORDS

    @cached_property
    def _folders(self) -> dict[str, str]:
        """The folders with images in or under them, by their paths in lower case."""
        found: dict[str, str] = {}
        for path in self._by_folder:
            while path and path.lower() not in found:
                found[path.lower()], path = path, dirname(path)
        return dict(sorted(found.items()))

    def sources(self, by_color: bool = False) -> list[MaskSource]:
        """The folders of the first layout that fits. `by_color` picks Cityscapes' RGB masks."""
        by_tool = list(self._voc()) or list(self._cityscapes(by_color))
        return by_tool or list(self._in_sibling_folders()) or list(self._in_one_folder())

    def _files(self, folder: str) -> NamedImages:
        prefix = f"{folder}/"
        images = filter(self._images.__contains__, self._folder.at(folder))
        paths = {path.removeprefix(prefix): path for path in images if path.startswith(prefix)}
        return NamedImages(folder, paths)

    def _named(self, name: str) -> list[str]:
        return [path for lower, path in self._folders.items() if basename(lower) == name]

    def _sibling(self, path: str, *names: str) -> str | None:
        """The first folder beside `path` that has one of these names."""
        for name in names:
            sibling = normpath(join(dirname(path), name)).lower()
            if sibling in self._folders and sibling != path.lower():
                return self._folders[sibling]
        return None

    def _no_photos(self, masks: str, name: str) -> InputError:
        return InputError(
            f"{self._folder.root / masks} has masks, but no photos are beside it; export them with "
            f"the images, or copy those into {name}/",
            option="root",
        )

    def _voc(self) -> Iterator[MaskSource]:
        """Pascal VOC, which has a folder for each year, and CVAT's "Segmentation mask"."""
        for masks in self._named("segmentationclass"):
            if not (photos := self._sibling(masks, "jpegimages", *PHOTO_FOLDERS)):
                raise self._no_photos(masks, "JPEGImages")
            yield MaskSource(self._files(photos), self._files(masks), "voc")

    def _cityscapes(self, by_color: bool) -> Iterator[MaskSource]:
        for folder in self._named("gtfine"):
            # Cityscapes' two archives are often unpacked into a folder each.
            photos = self._sibling(folder, "leftimg8bit", "imgsfine/leftimg8bit")
            if not (photos := photos or next(iter(self._named("leftimg8bit")), None)):
                raise self._no_photos(folder, "leftImg8bit")
            ending = f"_gtfine_{'color' if by_color else 'labelids'}.png"
            paths = self._files(folder).paths.items()
            masks = {
                f"{name[: -len(ending)]}.png": path
                for name, path in paths
                if name.lower().endswith(ending)
            }
            names = {
                _CITYSCAPES_PHOTO.sub("", name): path
                for name, path in self._files(photos).paths.items()
            }
            yield MaskSource(NamedImages(photos, names), NamedImages(folder, masks), "cityscapes")

    def _in_sibling_folders(self) -> Iterator[MaskSource]:
        taken: set[str] = set()
        for lower, photos in self._folders.items():
            name = basename(lower)
            if dirname(photos) in taken or photos in taken:
                taken.add(photos)
                continue
            swapped = (word.join(_PHOTO_WORD.split(name)) for word in self._mask_names)
            # Only a split's name takes a suffix like _mask: face/ and face_mask/ are classes.
            suffixes = _MASK_SUFFIXES if splits_in(name) else _MASK_SUFFIXES[:1]
            if masks := self._sibling(photos, *swapped, *(name + suffix for suffix in suffixes)):
                taken |= {photos, masks}
                photo_files = self._files(photos)
                mask_files = _with_same_split_names(photo_files, self._files(masks))
                is_camvid = masks.lower() == f"{lower}annot"
                yield MaskSource(photo_files, mask_files, "camvid" if is_camvid else "folders")

    def _in_one_folder(self) -> Iterator[MaskSource]:
        """Roboflow's NAME_mask.png. Enough must pair up, as face_mask.jpg may just be a photo."""
        found, pair_count = [], 0
        for folder, files in self._by_folder.items():
            names = {basename(file): file for file in files}
            masks = {name: file for name, file in names.items() if _MASK_NAME.fullmatch(name)}
            photos = {name: file for name, file in names.items() if name not in masks}
            stems = {name.rpartition(".")[0] for name in photos} | photos.keys()
            mask_stems = (MASK_ENDING.sub("", name.rpartition(".")[0]) for name in masks)
            pair_count += sum(stem in stems for stem in mask_stems)
            if masks:
                images = NamedImages(folder, photos), NamedImages(folder, masks)
                found.append(MaskSource(*images, "beside"))
        if 10 * pair_count > len(self._images):
            yield from found


def _with_same_split_names(photos: NamedImages, masks: NamedImages) -> NamedImages:
    """The masks, with their splits' folders named as the photos': valid/ as val/, for example."""
    photo_folders, mask_folders = (
        {name.partition("/")[0] for name in images.paths if "/" in name}
        for images in (photos, masks)
    )
    unmatched = sorted(photo_folders - mask_folders)
    by_split = {SPLIT_OF[name.lower()]: name for name in unmatched if name.lower() in SPLIT_OF}
    paths = {}
    for name, path in masks.paths.items():
        folder, slash, rest = name.partition("/")
        if folder in mask_folders and folder not in photo_folders:
            folder = by_split.get(SPLIT_OF.get(folder.lower(), ""), folder)
        paths[folder + slash + rest] = path
    return masks._replace(paths=paths)
