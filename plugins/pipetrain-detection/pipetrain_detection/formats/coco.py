"""COCO: a JSON file for each split, which lists images, categories and annotations."""

import posixpath
import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipetrain import InputError
from pipetrain.vision import splits_in
from pipetrain_detection.formats.folder import Folder, name_of, parent_of, stem_of
from pipetrain_detection.formats.labels import (
    Box,
    Labelled,
    Labels,
    Place,
    around,
    number,
    rotated,
    side,
    subset_in,
    subsets_of,
)
from pipetrain_detection.formats.outlines import CocoRle, Outline, Polygons

_OTHER_TASKS = ("captions_", "image_info_", "labels_", "panoptic_", "person_keypoints_", "stuff_")


def label_files(folder: Folder) -> list[str]:
    """COCO itself has captions and keypoints beside its instances."""
    files = folder.label_files(".json")
    if any(name_of(file).startswith("instances") for file in files):
        files = [file for file in files if not name_of(file).startswith(_OTHER_TASKS)]
    objects = (file for file in files if b"[" not in folder.head(file).partition(b"{")[0])
    return [file for file in objects if _has_keys(folder.read(file).replace(b"\0", b""))]


def _has_keys(content: bytes) -> bool:
    return b'"annotations"' in content and b'"images"' in content


def read(folder: Folder, files: Sequence[str]) -> Labels:
    photos, tool = [], None
    declared: set[str] = set()
    for file in sorted({*folder.label_files(".json")} - {*files}):
        # A split's file that was cut short does not look like COCO's, and must not pass unseen.
        if splits_in(file) and not (
            folder.has_image(file) or name_of(file).startswith(_OTHER_TASKS)
        ):
            folder.json(file)
    for file in files:
        document = _Document(folder, file)
        try:
            names = folder.class_names(document.categories())
            photos += document.photos(names)
            tool = tool or document.tool()
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(f"{folder.root / file} is not in COCO's format: {cause}") from None
        declared |= set(names.values())
    listed = {photo.file for photo in photos}
    for image in folder.images.files:
        if image not in listed:
            folder.faults.remark(image, "Images that no JSON file lists are not used")
    return Labels(folder.root, photos, declared, subsets=subsets_of(photos), tool=tool)


class _Document:
    """One JSON file."""

    def __init__(self, folder: Folder, file: str) -> None:
        self._folder, self._file, self._content = folder, file, folder.json(file)
        self._lines: dict[str, Any] = {}
        here, subset = parent_of(file), stem_of(file).removeprefix("instances_")
        folders = ("", "images", "data", f"../images/{subset}", f"../{subset}", subset)
        self._near = [posixpath.join(here, it) for it in folders]
        # Tried first, since a photo of another split may have the same name.
        self._near.sort(key=lambda it: not splits_in(it))

    def tool(self) -> str | None:
        match self._content:
            case {"info": {"contributor": "Label Studio"}}:
                return "label_studio"
            case {"annotations": [{"attributes": {"occluded": _}}, *_]}:
                return "cvat"
        return None

    def categories(self) -> dict[Any, str]:
        names: dict[Any, str] = {}
        for each in self.of("categories"):
            key, name = each["id"], str(each["name"]).strip()
            key = int(key) if isinstance(key, float) and key.is_integer() else key
            if (first := names.setdefault(key, name)) != name:
                raise InputError(
                    f"{self._folder.root / self._file} gives the id {key!r:.60} to both "
                    f"{first!r:.60} and {name!r:.60}; give each category its own"
                )
        return names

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
            elif (box := _box(entry, names[category], place)) is None:
                faults.add(place(), "its bbox is not [x, y, width, height]")
            elif (photo := by_id[image]) is not None:
                photo.boxes.append(box)
        return [photo for photo in by_id.values() if photo is not None]

    def _images(self) -> dict[Any, Labelled | None]:
        """None for an entry whose image is missing."""
        by_id: dict[Any, Labelled | None] = {}
        # Label Studio lists a photo once for each person who labelled it, the latest first.
        annotator = () if self.tool() == "label_studio" else None
        is_likely = self._is_of_this_split
        for at, entry in enumerate(self.of("images")):
            place = partial(self._place, "file_name", at, entry)
            if entry["id"] in by_id:
                # Nobody can tell whose the boxes with that id are.
                self._folder.faults.add(place(), "another image has the same id")
                by_id[entry["id"]] = None
                continue
            name = str(entry["file_name"])
            try:
                file = self._folder.image(name, self._near, is_likely)
            except LookupError as error:
                self._folder.faults.add(place(), str(error))
                by_id[entry["id"]] = None
                continue
            height, width = (side(entry.get(key)) for key in ("height", "width"))
            size = height, width
            by_id[entry["id"]] = Labelled(
                file, None, [], size, place, self._file, annotator, subset_in(entry)
            )
        return by_id

    def _is_of_this_split(self, image: str) -> bool:
        return splits_in(parent_of(image)) == splits_in(self._file)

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


def _box(entry: Any, name: str, place: Place) -> Box | None:
    outline, stated = _outline(entry.get("segmentation")), entry.get("bbox")
    is_crowd, is_difficult = (entry.get(key) in (1, "1") for key in ("iscrowd", "ignore"))
    try:
        if not stated and isinstance(outline, Polygons):
            corners = around(*([*map(number, part)] for part in outline.parts))
        else:
            x, y, width, height = map(number, stated if isinstance(stated, list) else ())
            corners = (x, y, x + width, y + height)
        box = Box(name, corners, place, is_crowd, outline, is_difficult)
        match entry:
            # CVAT writes a rotated box as it was before it was turned.
            case {"attributes": {"rotation": angle}} if outline is None:
                return rotated(box, number(angle))
    except ValueError:
        return None
    return box
