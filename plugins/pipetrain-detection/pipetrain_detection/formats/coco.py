"""COCO: a JSON file for each split, which lists images, categories and annotations."""

import json
import math
import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipetrain import InputError
from pipetrain_detection.formats.labels import (
    Box,
    Folder,
    Labelled,
    Labels,
    folder_split,
    side,
    split_in,
    stem_of,
)
from pipetrain_detection.formats.outlines import CocoRle, Outline, Polygons


def label_files(folder: Folder) -> list[str]:
    """COCO itself has captions and keypoints beside its instances."""
    others = [it for it in folder.files(".json") if stem_of(it).casefold() not in folder.stems]
    chosen = [file for file in others if "instances" in stem_of(file)] or others
    return [file for file in chosen if b'"annotations"' in folder.read(file)]


def read(folder: Folder, files: Sequence[str], classes: Sequence[str] | None) -> Labels:
    photos: list[Labelled] = []
    declared: set[str] = set()
    for file in files:
        document = _Document(folder, file)
        try:
            names = {each["id"]: str(each["name"]).strip() for each in document.of("categories")}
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

    def __init__(self, folder: Folder, file: str) -> None:
        self._folder, self._file, self._split = folder, file, split_in(file)
        self._lines: dict[str, Any] = {}
        try:
            self._content = json.loads(folder.read(file))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{folder.root / file} is not valid JSON: {error}") from None

    def of(self, key: str) -> list[Any]:
        found = self._content.get(key) if isinstance(self._content, dict) else None
        if not isinstance(found, list):
            raise InputError(f'{self._folder.root / self._file} has no list of "{key}"')
        return found

    def photos(self, names: dict[Any, str]) -> list[Labelled]:
        faults, by_id = self._folder.faults, self._images()
        boxes_before = 0
        for entry in self.of("annotations"):
            has_box = "bbox" in entry
            place = partial(self._place, "bbox", boxes_before if has_box else None, entry)
            boxes_before += has_box
            image, category = entry.get("image_id"), entry.get("category_id")
            if image not in by_id:
                faults.add(place(), f'its image_id, {image!r:.60}, is not among the "images"')
            elif category not in names:
                faults.add(place(), f"its category_id, {category!r:.60}, is an unknown class")
            elif (corners := _corners(entry.get("bbox"))) is None:
                faults.add(place(), "its bbox is not [x, y, width, height]")
            elif (photo := by_id[image]) is not None:
                is_crowd = entry.get("iscrowd") in (1, "1")
                outline = _outline(entry.get("segmentation"))
                photo.boxes.append(Box(names[category], corners, place, is_crowd, outline))
        return [photo for photo in by_id.values() if photo is not None]

    def _images(self) -> dict[Any, Labelled | None]:
        """None for an entry whose image is missing."""
        by_id: dict[Any, Labelled | None] = {}
        for at, entry in enumerate(self.of("images")):
            place = partial(self._place, "file_name", at, entry)
            if entry["id"] in by_id:
                # Nobody can tell whose the boxes with that id are.
                self._folder.faults.add(place(), "another image has the same id")
                by_id[entry["id"]] = None
                continue
            name = str(entry["file_name"])
            try:
                file = self._folder.images.find(name, self._is_of_this_split)
            except LookupError as error:
                self._folder.faults.add(place(), str(error))
                by_id[entry["id"]] = None
                continue
            height, width = (side(entry.get(key)) for key in ("height", "width"))
            split = self._split or folder_split(file)
            by_id[entry["id"]] = Labelled(file, split, [], (height, width), place)
        return by_id

    def _is_of_this_split(self, image: str) -> bool:
        return folder_split(image) == self._split

    def _place(self, key: str, count: int | None, entry: Any) -> str:
        """Of the entry in which `key` occurs after `count` others. A file may be one long line."""
        if key not in self._lines:
            found = re.finditer(rf'"{key}"\s*:'.encode(), self._text)
            self._lines[key] = self._line_ends.searchsorted([it.start() for it in found]) + 1
        is_found = count is not None and count < len(self._lines[key])
        line = f", line {self._lines[key][count]}" if is_found else ""
        kind = "annotation" if key == "bbox" else "image"
        return f"{self._file}{line}, {kind} {entry.get('id')!r:.60}"

    @cached_property
    def _text(self) -> bytes:
        return self._folder.read(self._file)

    @cached_property
    def _line_ends(self) -> np.ndarray:
        return np.flatnonzero(np.frombuffer(self._text, np.uint8) == ord("\n"))


def _outline(segmentation: Any) -> Outline | None:
    match segmentation:
        case {"counts": list() | str() as counts, "size": [height, width]}:
            return CocoRle(counts, side(height), side(width))
        case [[_, *_], *_]:
            return Polygons(segmentation)
        case [int() | float(), *_]:
            return Polygons([segmentation])
    return None


def _corners(box: Any) -> tuple[float, ...] | None:
    try:
        x, y, width, height = map(float, box if isinstance(box, list) else ())
    except (TypeError, ValueError, OverflowError):
        return None
    corners = (x, y, x + width, y + height)
    return corners if all(map(math.isfinite, corners)) else None
