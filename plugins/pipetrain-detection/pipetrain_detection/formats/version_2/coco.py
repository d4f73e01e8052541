"""COCO: a JSON file for each split, which lists images, categories and annotations."""

import json
import math
from collections.abc import Sequence
from typing import Any

from pipetrain import InputError
from pipetrain_detection.formats.folder import ExportFolder, stem_of
from pipetrain_detection.formats.labels import Box, LabelledPhoto, Labels, parse_size
from pipetrain_detection.formats.version_2.names import folder_split, split_in, stems


def label_files(folder: ExportFolder) -> list[str]:
    """COCO itself has captions and keypoints beside its instances."""
    known = stems(folder)
    others = [file for file in folder.files(".json") if stem_of(file).casefold() not in known]
    chosen = [file for file in others if "instances" in stem_of(file)] or others
    return [file for file in chosen if b'"annotations"' in folder.read(file)]


def read(folder: ExportFolder, files: Sequence[str], classes: Sequence[str] | None) -> Labels:
    photos: list[LabelledPhoto] = []
    declared: set[str] = set()
    for file in files:
        document = _Document(folder, file)
        try:
            categories = document.list_of("categories")
            names = {entry["id"]: str(entry["name"]).strip() for entry in categories}
            photos += document.photos(names)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(f"{folder.root / file} is not in COCO's format: {cause}") from None
        declared |= set(names.values())
    listed = {photo.file for photo in photos}
    for image in folder.images.files:
        if image not in listed:
            folder.faults.remark(image, "Images that no JSON file lists are not used")
    return Labels(folder.root, photos, declared)


class _Document:
    """One JSON file."""

    def __init__(self, folder: ExportFolder, file: str) -> None:
        self._folder, self._file, self._split = folder, file, split_in(file)
        try:
            self._content = json.loads(folder.read(file))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{folder.root / file} is not valid JSON: {error}") from None

    def list_of(self, key: str) -> list[Any]:
        found = self._content.get(key) if isinstance(self._content, dict) else None
        if not isinstance(found, list):
            raise InputError(f'{self._folder.root / self._file} has no list of "{key}"')
        return found

    def photos(self, names: dict[Any, str]) -> list[LabelledPhoto]:
        faults, by_id = self._folder.faults, self._images()
        for entry in self.list_of("annotations"):
            location = f"{self._file}, annotation {entry.get('id')!r:.60}"
            image, category = entry.get("image_id"), entry.get("category_id")
            if image not in by_id:
                faults.add(location, f'its image_id, {image!r:.60}, is not among the "images"')
            elif category not in names:
                faults.add(location, f"its category_id, {category!r:.60}, is an unknown class")
            elif (corners := _corners(entry.get("bbox"))) is None:
                faults.add(location, "its bbox is not [x, y, width, height]")
            elif (photo := by_id[image]) is not None:
                is_crowd = entry.get("iscrowd") in (1, "1")
                photo.boxes.append(Box(names[category], corners, location, is_crowd))
        return [photo for photo in by_id.values() if photo is not None]

    def _images(self) -> dict[Any, LabelledPhoto | None]:
        """None for an entry whose image is missing."""
        by_id: dict[Any, LabelledPhoto | None] = {}
        for entry in self.list_of("images"):
            location = f"{self._file}, image {entry['id']!r:.60}"
            if entry["id"] in by_id:
                # The boxes with that id could belong to either image.
                self._folder.faults.add(location, "another image has the same id")
                by_id[entry["id"]] = None
                continue
            name = str(entry["file_name"])
            try:
                file = self._folder.images.find(name, self._is_of_this_split)
            except LookupError as error:
                self._folder.faults.add(location, str(error))
                by_id[entry["id"]] = None
                continue
            split = self._split or folder_split(file)
            by_id[entry["id"]] = LabelledPhoto(
                file, [], parse_size(entry.get), location, split=split
            )
        return by_id

    def _is_of_this_split(self, image: str) -> bool:
        return folder_split(image) == self._split


def _corners(box: Any) -> tuple[float, ...] | None:
    try:
        x, y, width, height = map(float, box if isinstance(box, list) else ())
    except (TypeError, ValueError, OverflowError):
        return None
    corners = (x, y, x + width, y + height)
    return corners if all(map(math.isfinite, corners)) else None
